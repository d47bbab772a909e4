//! A launch, a dry run or a check, from the request to the exit code.
//!
//! [`life_cycle`] is the one loop for every job. [`group`] hides how many launchers the job has,
//! [`state`] holds what has happened, and [`restart`] decides what follows an attempt.

mod describe;
mod exited_tasks;
mod finish;
mod free_gpus;
mod group;
mod health;
mod life_cycle;
mod notify;
mod preflight;
mod records;
mod report_file;
pub mod restart;
mod runner;
mod smoke;
mod state;
mod status;
mod watch;

use self::preflight::Preflight;
use self::records::JobRecords;
use self::report_file::step::{self, StepReport};
use crate::cli::JobArguments;
use crate::model::environment::Environment;
use crate::model::exit;
use crate::model::finding::{self, Finding, Topic};
use crate::placer::{self, Dispatch, Role, Scheduler, StepEvent};
use crate::report::{Record, Reporter};
use crate::sys::signals;
use crate::{accelerate, deepspeed, facts, supervise};

pub fn run(job: JobArguments, environment: Environment) -> u8 {
    supervise::prepare_process();
    let file = job.config_file(|| accelerate::default_config(&environment));
    let config = file.as_ref().map(|file| accelerate::read(&file.path)).transpose();
    let (mut request, mut findings) =
        job.request(file, config.as_ref().ok().and_then(Option::as_ref), environment);
    facts::gpu::rocm::use_inherited_mask(&mut request);
    findings.extend(deepspeed::apply(&mut request));
    let reporter = Reporter::new(request.checks.policy.clone(), request.reporting.quiet);
    let placer = placer::detect(&request.environment);
    let records = JobRecords::new(&request, &reporter, placer.scheduler());
    // `--allow` does not apply to this error: the job would run without its settings.
    let config_error = config.err();

    let assignment = placer.assign(&request, &facts::host::name());
    tracing::debug!(role = ?assignment.role, "assigned");
    findings.extend_from_slice(&assignment.findings);
    match (&assignment.role, placer.scheduler()) {
        // The config may be missing only on this node. Then the other launchers must be told.
        (Role::MultiNode(_), _) => {}
        _ if config_error.is_some() => return finish::refuse(&records, config_error.as_slice(), true),
        (Role::Dispatcher(step), Some(scheduler)) => {
            return dispatch(&records, scheduler, step, findings);
        }
        // The launchers that form the job print the reason.
        (Role::Idle, _) => return exit::SUCCESS,
        (Role::Refusing { is_first }, _) => return finish::refuse(&records, &findings, *is_first),
        _ => {}
    }

    report_file::write_on_signal(&request);
    let step = match &assignment.role {
        Role::MultiNode(plan) if plan.placer.starts_all_launchers => placer.scheduler().zip(Some(plan)),
        _ => None,
    };
    if assignment.role.is_first_to_print() {
        records.draft(Record { findings: &findings, ..Record::default() }, None);
        findings.extend(step.and_then(|(scheduler, plan)| scheduler.check_recovery(&request, plan)));
    }
    let examine = || {
        let (preflight, found) = Preflight::run(&request, placer.scheduler(), assignment.clone());
        let mut findings = reporter.apply_policy([findings.clone(), found].concat());
        findings.extend(config_error.clone());
        (preflight, findings)
    };
    let (preflight, findings) = free_gpus::acquire(examine, &reporter);
    step.inspect(|(_, plan)| exited_tasks::watch(plan, &records));
    let exit_code = life_cycle::run(preflight, findings, placer.scheduler(), &records);
    if let Some(scheduler) = placer.scheduler().filter(|_| assignment.role.is_known_to_lead()) {
        scheduler.send_exit_code(exit_code);
    }
    if let Some((scheduler, _)) = step {
        signals::ignore_ending_signals();
        scheduler.wait_for_output();
    }
    exit_code
}

/// The launchers that the scheduler starts check their own nodes, and normally write the report.
fn dispatch(
    records: &JobRecords<'_>,
    scheduler: &dyn Scheduler,
    launchers: &Dispatch,
    findings: Vec<Finding>,
) -> u8 {
    let JobRecords { request, reporter, .. } = *records;
    let mut findings = reporter.apply_policy(findings);
    if finding::refusal(&findings).is_some() {
        return finish::refuse(records, &findings, true);
    }
    // Those launchers repeat the findings about the config, but they cannot see the whole allocation.
    reporter.findings(findings.iter().filter(|finding| finding.topic != Topic::Config));
    let draft = [findings.as_slice(), &[step::before_start()]].concat();
    records.draft(Record { findings: &draft, ..Record::default() }, None);
    report_file::write_on_signal(request);

    let report = request.reporting.file.as_ref().map(|file| StepReport::new(file, records.history.get()));
    status::serve_dispatcher(request);
    let mut was_cancelled = false;
    let ended = scheduler.start_launchers(launchers, request, &mut |event| match event {
        StepEvent::Warning(warning) => findings.extend(reporter.warn(warning)),
        StepEvent::Ending(signal) => {
            report.iter().for_each(|report| report.write_preliminary(exit::for_signal(signal), &findings))
        }
        StepEvent::CancelledBeforeStart => was_cancelled = true,
        StepEvent::EndNotReported(exit_code) => {
            let findings = &[findings.as_slice(), &[step::end_not_reported()]].concat();
            records.notify_end(Record { exit_code, findings, ..Record::default() }, None, true);
        }
    });
    match ended {
        Err(error) => finish::refuse(records, &[error], true),
        Ok(exit_code) => {
            report.inspect(|report| report.finish(exit_code, was_cancelled, &findings, reporter));
            exit_code
        }
    }
}
