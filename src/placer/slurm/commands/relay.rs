//! Runs `srun` and forwards signals to its step. The step ends when this process ends.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{self, Pid};

use super::control::{self, ControlRecord};
use super::srun;
use crate::model::environment::TOKEN_VARIABLE;
use crate::model::exit;
use crate::model::finding::{Finding, codes};
use crate::placer::assignment::Dispatch;
use crate::placer::interface::StepEvent;
use crate::placer::slurm::job::{DISPATCH_VARIABLE, SlurmJob, same_host};
use crate::request::Request;
use crate::sys::signals::{self, FORWARDED};
use crate::text::shell_line;

codes! {
    /// The job needs other nodes, but `srun`, which starts the launchers there, cannot be run. Containers
    /// usually do not have `srun`: put `srun` in front of the command that starts the container. With
    /// `--no-srun` the job runs only on this node.
    NO_SRUN_COMMAND = "slurm-srun-failed", Cluster, Job;

    /// gpulaunch received a signal for the job, but SLURM did not forward it to the step, most likely
    /// because the SLURM controller did not answer. The workers are still running. Send the signal again,
    /// or use `scancel`.
    SIGNAL_LOST = "slurm-signal-lost", Cluster, Job;
}

/// Runs our own command line again on each node, and returns the step's exit code.
///
/// Call it from the main thread: `srun` is ended when the calling thread ends.
pub fn dispatch(
    dispatch: &Dispatch,
    slurm: &SlurmJob,
    request: &Request,
    notify: &mut dyn FnMut(StepEvent),
) -> Result<u8, Finding> {
    let mut run = || {
        let chosen = request.supervision.signals_to_handle.iter().flatten().copied();
        let awaited = signals::job_signals(chosen) | Signal::SIGCHLD;
        let command = command(dispatch, slurm, request, notify)?;
        awaited.thread_block()?;
        relay(spawn(command)?, &awaited, slurm, request, notify)
    };
    run().map_err(|error| {
        let message = format!("cannot run `srun` to reach the nodes of SLURM job {}: {error}", slurm.job_id);
        NO_SRUN_COMMAND.error(message, "put `srun` in front of the whole command, or add `--no-srun`")
    })
}

fn command(
    dispatch: &Dispatch,
    slurm: &SlurmJob,
    request: &Request,
    notify: &mut dyn FnMut(StepEvent),
) -> io::Result<Command> {
    let environment = &request.environment;
    let job = control::job(&slurm.job_id, environment).unwrap_or_default();
    let ours = job.gpus_by_host().into_iter().take(dispatch.hosts.len());
    let (gpus, uneven) = srun::gpus(dispatch, slurm, &ours.map(|(_, gpus)| gpus).collect::<Vec<_>>());
    uneven.map(StepEvent::Warning).map(notify);
    let arguments = srun::arguments(dispatch, slurm, gpus, &std::env::current_exe()?, request);
    tracing::debug!("srun {}", shell_line(&arguments));

    let first = &dispatch.hosts[0];
    let node = control::show("node", first, environment).unwrap_or_default();
    let address = node.first().and_then(|node| node.get("NodeAddr")).unwrap_or(first);
    let mut token = [0; 32];
    getrandom::fill(&mut token).map_err(|error| io::Error::other(error.to_string()))?;

    let mut command = control::command("srun", environment);
    command.args(arguments).stdin(Stdio::null());
    command
        .env(TOKEN_VARIABLE, hex::encode(token))
        .env(DISPATCH_VARIABLE, format!("{} {address}", slurm.job_id));
    Ok(command)
}

/// SIGTERM makes `srun` kill its tasks immediately. That should happen only if this process is killed.
/// `srun` therefore runs in a new session, where it receives no signals from our process group or terminal.
fn spawn(mut command: Command) -> io::Result<Child> {
    let parent = Pid::this();
    let detach = move || {
        unistd::setsid()?;
        SigSet::empty().thread_set_mask()?;
        prctl::set_pdeathsig(Signal::SIGTERM)?;
        if Pid::parent() == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: `detach` only makes system calls that are async-signal-safe, and allocates nothing.
    unsafe { command.pre_exec(detach) }.spawn()
}

fn relay(
    mut srun: Child,
    awaited: &SigSet,
    slurm: &SlurmJob,
    request: &Request,
    notify: &mut dyn FnMut(StepEvent),
) -> io::Result<u8> {
    let pid = Pid::from_raw(srun.id().cast_signed());
    loop {
        if let Some(status) = srun.try_wait()? {
            let code = status.code().and_then(|code| u8::try_from(code).ok());
            return Ok(code.or(status.signal().map(exit::for_signal)).unwrap_or(exit::FAILURE));
        }
        let signal = awaited.wait()?;
        if signals::ends(signal) {
            notify(StepEvent::Ending(signal as i32));
        }
        if signal != Signal::SIGCHLD
            && let Err(reason) = forward(signal, pid, slurm, request, notify)
        {
            let hint = "send it again, or end the job with `scancel`";
            let message = format!("{signal} did not reach the workers: {reason}");
            notify(StepEvent::Warning(SIGNAL_LOST.warning(message, hint)));
        }
    }
}

fn forward(
    signal: Signal,
    srun: Pid,
    slurm: &SlurmJob,
    request: &Request,
    notify: &mut dyn FnMut(StepEvent),
) -> Result<(), String> {
    let environment = &request.environment;
    // While SLURM is ending a job, it signals the steps itself and rejects further requests for them.
    let is_running =
        || control::job(&slurm.job_id, environment).map(|job| job.get("JobState") == Some("RUNNING"));
    let steps = control::show("step", &slurm.job_id, environment)?;
    // A step that waits for resources is listed too, but it cannot receive a signal.
    let mut started = steps.iter().filter(|step| step.get("State") != Some("PENDING"));
    let sent = match started.find(|step| was_started_by(step, srun)).and_then(|step| step.get("StepId")) {
        Some(step) => {
            control::run("scancel", &[&format!("--signal={}", signal as i32), step], "", environment)
                .map(drop)
        }
        None if FORWARDED.contains(&signal) => Err("the step has not started".to_owned()),
        // There are no workers yet, so cancelling the step loses no work.
        None => {
            let killed = kill(srun, Signal::SIGTERM).map_err(|error| error.to_string());
            // If SLURM is ending the job, it may have removed a step that had started.
            if is_running() == Ok(true) {
                notify(StepEvent::CancelledBeforeStart);
            }
            killed
        }
    };
    sent.or_else(|reason| if is_running()? { Err(reason) } else { Ok(()) })
}

/// Compares session ids, because a cluster's `srun` may be a wrapper script around the real `srun`.
fn was_started_by(step: &ControlRecord, srun: Pid) -> bool {
    let Some((host, pid)) = step.get("SrunHost:Pid").and_then(|client| client.rsplit_once(':')) else {
        return false;
    };
    let is_here = unistd::gethostname().is_ok_and(|ours| same_host(&ours.to_string_lossy(), host));
    is_here && pid.parse().is_ok_and(|pid| unistd::getsid(Some(Pid::from_raw(pid))) == Ok(srun))
}
