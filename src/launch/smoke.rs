//! The steps of `check --smoke`: each node tries its GPUs, then all run one all-reduce as a job.

use std::fs::File;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::preflight::Preflight;
use super::running::Running;
use crate::diagnose;
use crate::facts::program::{Build, Python};
use crate::facts::slurm::Place;
use crate::model::failure::Failure;
use crate::model::finding::{self, Finding};
use crate::model::outcome::Ending;
use crate::plan::{Placement, Worker};
use crate::report;
use crate::request::{Logging, Request};
use crate::smoke::{self, AllReduce};
use crate::supervise::Handle;
use crate::sys::descriptors;
use crate::text::{count, join};

const PROGRESS_EVERY: Duration = Duration::from_secs(15);

/// What has been proved so far. What fails becomes a finding of the pre-flight.
pub struct Smoke {
    proved: Vec<String>,
}

impl Smoke {
    /// Tries this launcher's GPUs, if `--smoke` was given and nothing has refused the job.
    pub fn begin(preflight: &mut Preflight) -> Option<Self> {
        if !preflight.request.preflight.smoke || finding::refusal(&preflight.findings).is_some() {
            return None;
        }
        // The options for the job's output are not meant for ours.
        preflight.request.logging = Logging::default();
        let mut proved = Vec::new();
        if !preflight.facts.gpus.visible.devices().is_empty() {
            let prints = is_chatty(preflight);
            let progress = |stage: &str| report::to_stderr(&progress_line(stage, prints));
            let tried = smoke::devices(&own_share(preflight), &progress);
            preflight.add(tried.findings);
            let has_company = preflight.plan.part.nodes > 1 || preflight.plan.part.gpu_share.of > 1;
            proved.push(tried.summary + if has_company { " (each launcher tries its own)" } else { "" });
        } else if with_torch(preflight).is_none() {
            preflight.add([smoke::nothing_to_try()]);
        }
        Some(Self { proved })
    }

    /// Runs the all-reduce among this launcher's workers. A signal that ends it gives the exit code.
    pub fn alone(&mut self, preflight: &mut Preflight, place: &Placement) -> Option<u8> {
        let mut run = |preflight: &mut Preflight| {
            let mut running = Running::start(preflight)?;
            let Some(trial) = Trial::begin(preflight, place, &running)? else { return Ok(None) };
            let outcome = running.attempt(preflight, (place, 0), &trial.workers, &mut |_| {})?;
            if matches!(outcome.ending, Ending::Signalled(_)) {
                return Ok(Some(diagnose::exit_code(&outcome)));
            }
            let failure =
                running.explain(preflight, &outcome).filter(|_| outcome.ending == Ending::RankFailed);
            running.say(&failure.as_ref().map(report::failure::text).unwrap_or_default());
            self.conclude(trial, outcome.ending, failure.as_ref()).map(|()| None)
        };
        if finding::refusal(&preflight.findings).is_some() {
            return None;
        }
        run(preflight).unwrap_or_else(|finding| {
            preflight.add([finding]);
            None
        })
    }

    /// Takes in how the all-reduce ended, on all its nodes.
    pub fn conclude(
        &mut self,
        trial: Trial,
        ending: Ending,
        failure: Option<&Failure>,
    ) -> Result<(), Finding> {
        match (ending, AllReduce::read(&trial.result)) {
            (Ending::Finished, Some(measured)) => self.proved.push(measured.to_string()),
            (Ending::Hung, _) => return Err(AllReduce::overdue(trial.timeout)),
            _ => return Err(AllReduce::failed(failure)),
        }
        Ok(())
    }

    pub fn summary(&self, preflight: &Preflight) -> String {
        let excuse = match preflight.facts.python() {
            None => Some("no all-reduce, as the job's Python is not known"),
            Some(Python { torch: None, .. }) => Some("no all-reduce, as the job's Python has no torch"),
            Some(_) => None,
        };
        join(self.proved.iter().map(String::as_str).chain(excuse), "; ")
    }
}

/// This launcher's part in the all-reduce. The deadline runs until it is dropped.
pub struct Trial {
    pub workers: Vec<Worker>,
    result: File,
    timeout: Duration,
    _deadline: Sender<()>,
}

impl Trial {
    /// `None` where the job's Python has no torch.
    pub fn begin(
        preflight: &Preflight,
        place: &Placement,
        running: &Running,
    ) -> Result<Option<Self>, Finding> {
        let Some(python) = with_torch(preflight) else { return Ok(None) };
        let has_nccl = python.torch.as_ref().is_some_and(|torch| torch.build != Build::Cpu);
        let (result, path) = descriptors::nameless_file().map_err(AllReduce::not_started)?;
        let mut result_path = Some(path);

        let mut workers = preflight.workers(place, 0);
        for worker in &mut workers {
            worker.executable.clone_from(&python.path);
            worker.command =
                AllReduce::command(&python.path, preflight.plan.on_gpus && has_nccl, result_path.take());
        }
        let (timeout, prints) = (preflight.request.preflight.smoke_timeout, is_chatty(preflight));
        running.say(&progress_line(
            &format!("running an all-reduce on {}", count(place.world_size, "rank")),
            prints,
        ));
        let _deadline =
            keep_time(running.supervisor.handle(), timeout, prints).map_err(AllReduce::not_started)?;
        Ok(Some(Self { workers, result, timeout, _deadline }))
    }
}

/// Shows progress and ends the attempt after `timeout`, unless the sender has been dropped.
fn keep_time(handle: Handle, timeout: Duration, prints: bool) -> io::Result<Sender<()>> {
    let ((sender, done), began) = (mpsc::channel(), Instant::now());
    thread::Builder::new().spawn(move || {
        let pause = || timeout.saturating_sub(began.elapsed()).min(PROGRESS_EVERY);
        while done.recv_timeout(pause()) == Err(RecvTimeoutError::Timeout) {
            if began.elapsed() >= timeout {
                return handle.end_hung();
            }
            let stage = format!("still waiting, {} s of {} s", began.elapsed().as_secs(), timeout.as_secs());
            handle.say(&report::for_stderr(&progress_line(&stage, prints)));
        }
    })?;
    Ok(sender)
}

fn with_torch(preflight: &Preflight) -> Option<&Python> {
    preflight.facts.python().filter(|python| python.torch.is_some())
}

/// Where `srun` runs a launcher for each GPU, a context on another's would make that one find it busy.
fn own_share(Preflight { request, plan, .. }: &Preflight) -> Request {
    let mut request = request.clone();
    if plan.part.gpu_share.of > 1 {
        let own =
            |mask: String| join(mask.split(',').take(plan.used_gpus.end).skip(plan.used_gpus.start), ",");
        request.shape.mask = Some(plan.visible_devices.clone().map(own));
    }
    request
}

/// Of the launchers that share a log, the first shows the progress.
fn is_chatty(Preflight { request, facts, .. }: &Preflight) -> bool {
    let place = facts.slurm.as_ref().map(|slurm| &slurm.place);
    !request.reporting.quiet && !matches!(place, Some(Place::Task(step)) if step.task > 0)
}

fn progress_line(stage: &str, prints: bool) -> String {
    if prints { format!("gpulaunch: smoke test: {stage}\n") } else { String::new() }
}
