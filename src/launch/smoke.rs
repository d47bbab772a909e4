//! The steps of `check --smoke`: each launcher tests its GPUs, and then all run one all-reduce as a job.

use std::fs::File;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::preflight::Preflight;
use crate::facts::gpu::ProbeSettings;
use crate::facts::program::{Build, Python};
use crate::model::failure::Failure;
use crate::model::finding::Finding;
use crate::model::outcome::Ending;
use crate::plan::{Placement, Worker};
use crate::report::Reporter;
use crate::smoke::{self, AllReduce};
use crate::supervise::Handle;
use crate::sys::descriptors;
use crate::text::{count, join};

const PROGRESS_EVERY: Duration = Duration::from_secs(15);

/// The tests that have passed so far. A test that fails gives a finding.
pub struct SmokeTest {
    proved: Vec<String>,
}

impl SmokeTest {
    /// The first step: tests this launcher's GPUs.
    pub fn on_gpus(preflight: &Preflight<'_>, reporter: &Reporter) -> (Self, Vec<Finding>) {
        if preflight.facts.gpus.visible.devices().is_empty() {
            let finding = with_torch(preflight).is_none().then(smoke::nothing_to_test);
            return (Self { proved: Vec::new() }, Vec::from_iter(finding));
        }
        let tested = smoke::devices(&own_share(preflight), &progress_printer(preflight, reporter));
        let has_other_launchers =
            preflight.plan.assignment.nodes > 1 || preflight.plan.assignment.gpu_share.of > 1;
        let summary =
            tested.summary + if has_other_launchers { " (each launcher tests its own GPUs)" } else { "" };
        (Self { proved: vec![summary] }, tested.findings)
    }

    /// Adds how the all-reduce ended, on all of its nodes.
    pub fn add_all_reduce(
        &mut self,
        run: AllReduceRun,
        ending: Ending,
        failure: Option<&Failure>,
    ) -> Result<(), Finding> {
        match (ending, AllReduce::read(&run.result)) {
            (Ending::Finished, Some(measured)) => self.proved.push(measured.to_string()),
            (Ending::Hung, _) => return Err(AllReduce::timed_out(run.timeout)),
            _ => return Err(AllReduce::failed(failure)),
        }
        Ok(())
    }

    pub fn summary(&self, preflight: &Preflight<'_>) -> String {
        let skipped = match preflight.facts.python() {
            None => Some("no all-reduce, as the job's Python is not known"),
            Some(Python { torch: None, .. }) => Some("no all-reduce, as the job's Python has no torch"),
            Some(_) => None,
        };
        join(self.proved.iter().map(String::as_str).chain(skipped), "; ")
    }
}

/// This launcher's part of the all-reduce. Its timeout runs until it is dropped.
pub struct AllReduceRun {
    pub workers: Vec<Worker>,
    result: File,
    timeout: Duration,
    _timer: Sender<()>,
}

impl AllReduceRun {
    pub fn prepare(
        preflight: &Preflight<'_>,
        place: &Placement,
        handle: Handle,
        reporter: &Reporter,
    ) -> Result<Self, Finding> {
        let python = with_torch(preflight).ok_or_else(smoke::nothing_to_test)?;
        let has_nccl = python.torch.as_ref().is_some_and(|torch| torch.build != Build::Cpu);
        let (result, path) = descriptors::nameless_file().map_err(AllReduce::not_started)?;
        let mut result_path = Some(path);

        let mut workers = preflight.workers(place, 0);
        for worker in &mut workers {
            worker.executable.clone_from(&python.path);
            worker.command =
                AllReduce::command(&python.path, preflight.plan.on_gpus && has_nccl, result_path.take());
        }
        let (timeout, progress) =
            (preflight.request.checks.smoke_timeout, progress_printer(preflight, reporter));
        progress(&format!("running an all-reduce on {}", count(place.world_size, "rank")));
        let _timer = start_timer(handle, timeout, progress).map_err(AllReduce::not_started)?;
        Ok(Self { workers, result, timeout, _timer })
    }
}

/// Shows progress, and ends the attempt after `timeout`, unless the sender has been dropped.
fn start_timer(
    handle: Handle,
    timeout: Duration,
    progress: impl Fn(&str) + Send + 'static,
) -> io::Result<Sender<()>> {
    let ((sender, done), began) = (mpsc::channel(), Instant::now());
    thread::Builder::new().spawn(move || {
        let pause = || timeout.saturating_sub(began.elapsed()).min(PROGRESS_EVERY);
        while done.recv_timeout(pause()) == Err(RecvTimeoutError::Timeout) {
            if began.elapsed() >= timeout {
                return handle.end_as_hung();
            }
            progress(&format!("still waiting, {} s of {} s", began.elapsed().as_secs(), timeout.as_secs()));
        }
    })?;
    Ok(sender)
}

fn with_torch<'a>(preflight: &'a Preflight<'_>) -> Option<&'a Python> {
    preflight.facts.python().filter(|python| python.torch.is_some())
}

/// If each GPU has its own launcher, a context on another launcher's GPU would make that one find it busy.
fn own_share(preflight: &Preflight<'_>) -> ProbeSettings {
    let plan = &preflight.plan;
    if plan.assignment.gpu_share.of == 1 {
        return preflight.probe_settings();
    }
    let own = plan.visible_devices.value.split(',').take(plan.used_gpus.end).skip(plan.used_gpus.start);
    ProbeSettings { mask: Some(join(own, ",")), ..preflight.probe_settings() }
}

/// Of the launchers that share a log, only the first shows its progress.
fn progress_printer(preflight: &Preflight<'_>, reporter: &Reporter) -> impl Fn(&str) + Send + use<> {
    let reporter = preflight.plan.assignment.role.is_first_to_print().then(|| reporter.clone());
    move |stage| {
        reporter.iter().for_each(|reporter| reporter.info(&format!("gpulaunch: smoke test: {stage}\n")))
    }
}
