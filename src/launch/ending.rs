//! The last words of a launch or a check: the answer, the report, and what SLURM is asked to do.

use super::preflight::Preflight;
use super::{interim, say};
use crate::model::exit;
use crate::model::finding::{self, Finding};
use crate::model::node::NodeInfo;
use crate::plan::Worker;
use crate::report::json::Run;
use crate::report::{self, Record};
use crate::request::{Format, Mode, Request};
use crate::scheduler;

/// Refuses a job before this node has been looked at.
pub fn unexamined(request: &Request, findings: &[Finding]) -> u8 {
    let exit_code = finding::refusal(findings).unwrap_or(exit::JOB_FAULT);
    if request.mode == Mode::Launch {
        say(request, findings);
    }
    publish(request, Record { exit_code, findings, ..Record::default() }, None);
    exit_code
}

/// How things came out. In a launch, the findings and the failure have been printed already.
#[derive(Default)]
pub struct End<'a> {
    pub exit_code: u8,
    pub workers: &'a [Worker],
    pub smoke: Option<&'a str>,
    pub run: Option<Run<'a>>,
    pub nodes: &'a [NodeInfo],
    /// The nodes to keep away from, where they and not the job are at fault.
    pub bad_hosts: Vec<String>,
}

/// Only one launcher of a job may do this.
pub fn finish(preflight: &Preflight, end: End<'_>) -> u8 {
    let (request, End { exit_code, workers, smoke, run, nodes, bad_hosts }) = (&preflight.request, end);
    let slurm = preflight.facts.slurm.as_ref().filter(|_| !bad_hosts.is_empty());
    let (advice, requeue) =
        slurm.map(|slurm| scheduler::after_node_fault(request, slurm, &bad_hosts)).unzip();
    if request.mode == Mode::Launch {
        report::to_stderr(&report::findings::in_launch(&advice, false));
    }
    let findings = &[&preflight.findings, advice.as_slice()].concat();
    publish(
        request,
        Record { exit_code, findings, case: Some(preflight.case()), workers, smoke, nodes },
        run,
    );
    if let Some(Err(failure)) = requeue.flatten().map(|requeue| requeue.carry_out(&request.environment)) {
        say(request, [&failure]);
    }
    exit_code
}

fn publish(request: &Request, record: Record<'_>, run: Option<Run<'_>>) {
    match (request.mode, request.reporting.format) {
        (Mode::Launch, _) => {}
        // As in a launch, so that a dry run reads the same and its stdout is the plan alone.
        (Mode::DryRun, Format::Text) => {
            say(request, record.findings);
            report::to_stdout(&report::answer(record, Mode::DryRun, Format::Text));
        }
        (mode, format) => report::to_stdout(&report::answer(record, mode, format)),
    }
    let _writing = interim::withdraw();
    let text = || report::json::launch(record, run).with_exit_code(record.exit_code);
    if let Some(file) = &request.reporting.file
        && let Err(failure) = report::file::write(file, &text())
        && !record.findings.contains(&failure)
    {
        say(request, [&failure]);
    }
}
