//! A job that runs under this launcher alone.

use super::ending::{self, End};
use super::preflight::Preflight;
use super::running::{self, Running};
use super::smoke::Smoke;
use super::{interim, say, store};
use crate::diagnose;
use crate::model::exit;
use crate::model::failure::Failure;
use crate::model::finding::{self, Fault, Finding};
use crate::model::outcome::{Ending, Outcome};
use crate::plan::Placement;
use crate::report::{self, Record, json::Run};
use crate::request::Mode;

pub fn run(mut preflight: Preflight) -> u8 {
    let (held, finding) = store::reserve(&preflight.request.rendezvous);
    let needs_a_port = preflight.plan.is_ranked && preflight.request.preflight.assume_gpus.is_none();
    preflight.add(finding.filter(|_| needs_a_port));
    let place = store::placement(&preflight.request.rendezvous, preflight.plan.workers.value, held.as_ref());
    let _held = held.filter(|_| needs_a_port);

    let is_launch = preflight.request.mode == Mode::Launch;
    if is_launch {
        say(&preflight.request, &preflight.findings);
    }
    let last = if is_launch && finding::refusal(&preflight.findings).is_none() {
        attempts(&mut preflight, &place).unwrap_or_else(|trouble| {
            say(&preflight.request, [&trouble]);
            preflight.findings.push(trouble);
            None
        })
    } else {
        None
    };

    let mut smoke = Smoke::begin(&mut preflight);
    if let Some(interrupted) = smoke.as_mut().and_then(|smoke| smoke.alone(&mut preflight, &place)) {
        return interrupted;
    }
    let smoke = smoke.map(|smoke| smoke.summary(&preflight));

    let refusal = finding::refusal(&preflight.findings);
    let failure = last.as_ref().and_then(|last| last.failure.as_ref());
    let is_bad = refusal == Some(exit::NODE_FAULT)
        || failure.is_some_and(|failure| failure.fault == Some(Fault::Node));
    let workers = match &last {
        None if refusal.is_some() => Vec::new(),
        last => preflight.workers(&place, last.as_ref().map_or(0, |last| last.restarts)),
    };
    let end = End {
        exit_code: refusal
            .or(last.as_ref().map(|last| diagnose::exit_code(&last.outcome)))
            .unwrap_or(exit::SUCCESS),
        workers: &workers,
        smoke: smoke.as_deref(),
        run: last.as_ref().map(|last| Run { restarts: last.restarts, outcome: &last.outcome, failure }),
        nodes: &[],
        bad_hosts: Vec::from_iter(is_bad.then(|| preflight.node_name())),
    };
    ending::finish(&preflight, end)
}

struct Attempt {
    restarts: u32,
    outcome: Outcome,
    failure: Option<Failure>,
}

/// Returns the last one. A GPU that fails its check before a restart leaves an error among the findings.
fn attempts(preflight: &mut Preflight, place: &Placement) -> Result<Option<Attempt>, Finding> {
    let mut running = Running::start(preflight)?;
    let most = preflight.request.supervision.max_restarts;
    if !preflight.request.reporting.quiet {
        running.say(&report::plan::launch_line(preflight.case(), place));
    }
    for restarts in 0.. {
        let workers = preflight.workers(place, restarts);
        let outcome = running.attempt(preflight, (place, restarts), &workers, &mut |_| {})?;
        let keep = |failure: Option<&Failure>| {
            let record = Record { workers: &workers, ..preflight.record() };
            interim::keep(&preflight.request, record, Some(Run { restarts, outcome: &outcome, failure }));
        };
        let mut failure = running::diagnose(preflight, &outcome);
        keep(failure.as_ref());
        if let Some(failure) = &mut failure {
            running.add_evidence(preflight, failure);
            keep(Some(failure));
        }
        running.say(&failure.as_ref().map(report::failure::text).unwrap_or_default());

        let has_failed = matches!(outcome.ending, Ending::RankFailed | Ending::Hung);
        let may_restart = has_failed && restarts < most && running.supervisor.stop_signal().is_none();
        if may_restart {
            running.say_findings(&preflight.recheck());
        }
        if !may_restart || finding::refusal(&preflight.findings).is_some() {
            return Ok(Some(Attempt { restarts, outcome, failure }));
        }
        running.say(&report::plan::restart_line(restarts + 1, most));
    }
    Ok(None)
}
