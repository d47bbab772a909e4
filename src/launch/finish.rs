//! The end of a launch or a check: the result, the report, and what the scheduler is asked to do.

use std::thread;
use std::time::Duration;

use super::preflight::Preflight;
use super::records::JobRecords;
use super::state::JobState;
use crate::model::exit;
use crate::model::finding::{self, Finding};
use crate::model::history::{JobHistory, Timestamp};
use crate::placer::Scheduler;
use crate::report::{self, Record, Reporter};
use crate::request::{Format, Mode, Request};
use crate::sys::signals;

/// With `srun --kill-on-bad-exit`, the exit of one launcher can kill the launcher that is about to requeue the job.
const TIME_FOR_REQUEUE: Duration = Duration::from_millis(1500);

/// Refuses a job that has not reached its rendezvous.
pub fn refuse(records: &JobRecords<'_>, findings: &[Finding], notifies: bool) -> u8 {
    let JobRecords { request, reporter, .. } = *records;
    let exit_code = finding::refusal(findings).unwrap_or(exit::JOB_FAULT);
    if request.mode == Mode::Launch {
        reporter.findings(findings);
    }
    let record = Record { exit_code, findings, ..Record::default() };
    let record = Record { exit_code: print_result(request, reporter, record), ..record };
    records.write_report(record, None);
    records.notify_end(record, None, notifies);
    record.exit_code
}

/// A launch has already printed its findings and its failure.
pub fn end(
    preflight: &Preflight<'_>,
    state: &JobState,
    exit_code: u8,
    scheduler: Option<&dyn Scheduler>,
    records: &JobRecords<'_>,
) -> u8 {
    let JobRecords { request, reporter, .. } = *records;
    let bad_nodes = state.bad_nodes(exit_code, preflight.facts.node_name());
    let scheduler = scheduler.filter(|_| !bad_nodes.is_empty());
    let handles_bad_nodes = state.prints && state.duties.handles_bad_nodes;
    let (advice, requeue) = scheduler
        .filter(|_| handles_bad_nodes)
        .map(|scheduler| scheduler.advise_on_bad_nodes(request, &bad_nodes))
        .unzip();

    let findings = &[&state.findings, advice.as_slice()].concat();
    let mut record = Record { exit_code, findings, ..state.record(preflight) };
    if state.prints {
        if request.mode == Mode::Launch {
            print_history(state, &records.history.get(), exit_code, reporter);
            // It is a note, but it contains the `--exclude` option that the user needs, so `--quiet` does not hide it.
            reporter.print(&report::findings::in_launch(&advice, false));
        } else if !state.is_interrupted {
            record.exit_code = print_result(request, reporter, record);
        }
        records.write_report(record, state.run());
    }
    let requeue = scheduler.zip(requeue.flatten());
    let waits_for_requeue =
        scheduler.is_some() && !handles_bad_nodes && request.rendezvous.requeue_bad_nodes > 0;
    if requeue.is_some() || waits_for_requeue {
        // The requeue causes a SIGTERM, and so can the exit of another launcher.
        signals::ignore_ending_signals();
    }
    records.notify_end(record, state.run(), state.notifies);
    if waits_for_requeue {
        thread::sleep(TIME_FOR_REQUEUE);
    } else if let Some((scheduler, requeue)) = requeue
        && let Err(warning) = scheduler.requeue(requeue, &request.environment)
    {
        reporter.warn(warning);
    }
    record.exit_code
}

/// A spare has printed nothing about the job, so it prints the summary even after one attempt.
fn print_history(state: &JobState, history: &JobHistory, exit_code: u8, reporter: &Reporter) {
    // Otherwise the log of a job that finished could end with a hang report.
    let has_recovered = history.has_reported_hang && exit_code == exit::SUCCESS;
    if state.leaves_job {
        reporter.info("gpulaunch: this launcher has left the job\n");
    } else if has_recovered || history.attempts.len() > usize::from(state.has_workers()) {
        reporter.print(&report::history::summary(history, exit_code, Timestamp::now()));
    }
}

/// Prints the result of `check` or `--dry-run`, and returns the exit code.
fn print_result(request: &Request, reporter: &Reporter, record: Record<'_>) -> u8 {
    match (request.mode, request.reporting.format) {
        (Mode::Launch, _) => return record.exit_code,
        // The findings go to stderr, as in a launch, so that stdout has only the plan.
        (Mode::DryRun, Format::Text) => reporter.findings(record.findings),
        _ => {}
    }
    reporter
        .print_result(&report::result_text(record, request.mode, request.reporting.format), record.exit_code)
}
