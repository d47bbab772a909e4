//! This launcher's workers, attempt after attempt, and what we say while they run.

use super::preflight::Preflight;
use super::watch::Watch;
use crate::diagnose;
use crate::facts::aftermath::Baseline;
use crate::model::failure::Failure;
use crate::model::finding::Finding;
use crate::model::outcome::Outcome;
use crate::plan::{Placement, Worker};
use crate::report;
use crate::supervise::{Handle, Notice, Settings, Supervisor};

/// While this lives, our own words go through it, so that they never tear a worker's line.
/// Dropping it waits until all output is written.
pub struct Running {
    pub supervisor: Supervisor,
    pub watch: Watch,
    handle: Handle,
    quiet: bool,
    baseline: Option<Baseline>,
}

impl Running {
    pub fn start(preflight: &Preflight) -> Result<Self, Finding> {
        let request = &preflight.request;
        let supervisor = Supervisor::start(Settings {
            supervision: request.supervision.clone(),
            logging: request.logging.clone(),
            host: preflight.node_name(),
            under_scheduler: request.environment.scheduler().is_some(),
        })?;
        let (handle, watch) = (supervisor.handle(), Watch::start(request, supervisor.handle()));
        Ok(Self { supervisor, watch, handle, quiet: request.reporting.quiet, baseline: None })
    }

    pub fn say(&self, text: &str) {
        self.handle.say(&report::for_stderr(text));
    }

    pub fn say_findings(&self, findings: &[Finding]) {
        self.say(&report::findings::in_launch(findings, self.quiet));
    }

    /// Runs `workers` to their end. `also` hears each notice, and must not block.
    pub fn attempt(
        &mut self,
        preflight: &mut Preflight,
        (place, attempt): (&Placement, u32),
        workers: &[Worker],
        also: &mut dyn FnMut(&Notice),
    ) -> Result<Outcome, Finding> {
        self.baseline = Some(Baseline::take());
        let (handle, quiet) = (&self.handle, self.quiet);
        let workers = self.watch.arm(workers, &preflight.request.environment);
        self.supervisor.run(attempt, &place.run_id, &workers, &mut |notice| {
            match &notice {
                Notice::Started => preflight.linger.workers_started(),
                Notice::Warning(finding) => preflight.findings.push(finding.clone()),
                _ => {}
            }
            if let Some(text) = report::notices::text(&notice, quiet) {
                handle.say(&report::for_stderr(&text));
            }
            self.watch.notice(&notice);
            also(&notice);
        })
    }

    /// Why the latest attempt failed, by its ranks' output and by what it left on this node.
    pub fn explain(&self, preflight: &Preflight, outcome: &Outcome) -> Option<Failure> {
        let mut failure = diagnose(preflight, outcome)?;
        self.add_evidence(preflight, &mut failure);
        Some(failure)
    }

    /// Adds what the latest attempt left on this node.
    pub fn add_evidence(&self, preflight: &Preflight, failure: &mut Failure) {
        if let Some(baseline) = &self.baseline {
            failure.add_evidence(&baseline.look(failure.concerns_gpu().then_some(&preflight.request)));
        }
    }
}

/// Why an attempt failed, by its ranks' output alone. They may be those of any node.
pub fn diagnose(Preflight { request, plan, .. }: &Preflight, outcome: &Outcome) -> Option<Failure> {
    let (rerun, launch_blocking) = (&request.again_with("--launch-blocking"), plan.launch_blocking.value);
    diagnose::job(outcome, &diagnose::Context { rerun, launch_blocking })
}
