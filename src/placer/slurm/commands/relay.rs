//! Runs `srun` and forwards signals to its step. The step ends when this process ends.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{self, Pid};

use super::control::{self, ControlRecord};
use super::job_end::EndListener;
use super::srun;
use crate::model::environment::TOKEN_VARIABLE;
use crate::model::exit;
use crate::model::finding::{Finding, codes};
use crate::placer::assignment::Dispatch;
use crate::placer::interface::StepEvent;
use crate::placer::slurm::job::{DISPATCH_VARIABLE, Place, SlurmJob, same_host};
use crate::request::{Mode, Request};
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

    /// The job has ended, but `srun` still waited for a task five minutes later. Its node or launcher does not answer, and SLURM has
    /// not marked the node as down. gpulaunch ended the step, so that the job does not keep its nodes until the
    /// time limit. The exit code is the job's. Tell the cluster's administrators about the node that was lost.
    STEP_STUCK = "slurm-step-stuck", Cluster, Node;
}

/// After the end of the job, the other launchers have this long to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(300);
/// SLURM's default.
const KILL_WAIT: Duration = Duration::from_secs(30);
/// The command of `--notify` gets this much of `KillWait`, but at most half of it.
const NOTIFY_TIME: Duration = Duration::from_secs(5);

/// Runs our own command line again on each node, and returns the job's exit code.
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
        let (mut command, mut variable) = command(dispatch, slurm, request, notify)?;
        awaited.thread_block()?;
        let notifies = request.mode == Mode::Launch && request.reporting.notify.is_some();
        let listener = (notifies || dispatch.outlasts_nodes).then(|| EndListener::start(wake)).transpose()?;
        variable.extend(listener.iter().map(|listener| format!(" {} {}", listener.port, listener.secret)));
        command.env(DISPATCH_VARIABLE, variable);
        let step = RunningStep {
            // A firewall may keep the step from reaching a login host, and then the event would be sent twice.
            unreported: listener.as_ref().filter(|_| notifies && !matches!(slurm.place, Place::Login { .. })),
            result: listener.as_ref().filter(|_| dispatch.outlasts_nodes),
            slurm,
            request,
        };
        step.relay(spawn(command)?, &awaited, notify)
    };
    run().map_err(|error| {
        let message = format!("cannot run `srun` to reach the nodes of SLURM job {}: {error}", slurm.job_id);
        NO_SRUN_COMMAND.error(message, "put `srun` in front of the whole command, or add `--no-srun`")
    })
}

/// The command, and the start of the value of [`DISPATCH_VARIABLE`].
fn command(
    dispatch: &Dispatch,
    slurm: &SlurmJob,
    request: &Request,
    notify: &mut dyn FnMut(StepEvent),
) -> io::Result<(Command, String)> {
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
    command.args(arguments).stdin(Stdio::null()).env(TOKEN_VARIABLE, hex::encode(token));
    Ok((command, format!("{} {address}", slurm.job_id)))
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

struct RunningStep<'a> {
    slurm: &'a SlurmJob,
    request: &'a Request,
    /// Present if the exit code that the step reports replaces that of `srun`.
    result: Option<&'a EndListener>,
    /// Present if this launcher reports the job's end when the step does not.
    unreported: Option<&'a EndListener>,
}

impl RunningStep<'_> {
    fn relay(&self, mut srun: Child, awaited: &SigSet, notify: &mut dyn FnMut(StepEvent)) -> io::Result<u8> {
        let pid = Pid::from_raw(srun.id().cast_signed());
        let (mut exit_deadline, mut kill_deadlines) = (None, Vec::new());
        loop {
            if let Some(status) = srun.try_wait()? {
                let code = status.code().and_then(|code| u8::try_from(code).ok());
                let code = code.or(status.signal().map(exit::for_signal)).unwrap_or(exit::FAILURE);
                self.report_end(code, notify);
                return Ok(self.result.and_then(EndListener::exit_code).unwrap_or(code));
            }
            if let Some(code) = self.result.and_then(EndListener::final_code)
                // With that timeout, the coordinator's launcher can exit while other workers still run.
                && self.request.rendezvous.exit_barrier_timeout.is_none()
                && Instant::now() >= *exit_deadline.get_or_insert_with(|| wake_after(EXIT_TIMEOUT))
            {
                let message = "the job has ended, but a task of `srun` has not: ending the step";
                notify(StepEvent::Warning(STEP_STUCK.warning(message, "")));
                // The exit of this process ends `srun`, which kills its tasks.
                return Ok(code);
            }
            for (_, code) in kill_deadlines.extract_if(.., |(deadline, _)| Instant::now() >= *deadline) {
                // If the signal did not come from SLURM's end of the job, no SIGKILL follows.
                if control::is_running(&self.slurm.job_id, &self.request.environment) == Ok(false) {
                    self.report_end(code, notify);
                }
            }
            let signal = awaited.wait()?;
            if signals::ends(signal) {
                notify(StepEvent::Ending(signal as i32));
                kill_deadlines
                    .extend(self.last_time_to_report().map(|time| (time, exit::for_signal(signal as i32))));
            }
            if signal != Signal::SIGCHLD
                && let Err(reason) = forward(signal, pid, self.slurm, self.request, notify)
            {
                let hint = "send it again, or end the job with `scancel`";
                let message = format!("{signal} did not reach the workers: {reason}");
                notify(StepEvent::Warning(SIGNAL_LOST.warning(message, hint)));
            }
        }
    }

    /// SLURM kills this launcher `KillWait` after its signal, and `srun` waits longer than that for a lost node.
    fn last_time_to_report(&self) -> Option<Instant> {
        self.unreported?;
        let kill_wait = control::kill_wait(&self.request.environment).unwrap_or(KILL_WAIT);
        Some(wake_after(kill_wait - NOTIFY_TIME.min(kill_wait / 2)))
    }

    fn report_end(&self, exit_code: u8, notify: &mut dyn FnMut(StepEvent)) {
        if exit_code != exit::SUCCESS && self.unreported.is_some_and(EndListener::claim) {
            notify(StepEvent::EndNotReported(exit_code));
        }
    }
}

/// Makes the loop of [`RunningStep::relay`] continue.
fn wake() {
    let _ = kill(Pid::this(), Signal::SIGCHLD);
}

fn wake_after(delay: Duration) -> Instant {
    let time = Instant::now() + delay;
    let _ = thread::Builder::new().spawn(move || {
        thread::sleep(delay);
        wake();
    });
    time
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
    let is_running = || control::is_running(&slurm.job_id, environment);
    let steps = control::show("step", &slurm.job_id, environment)?;
    // A step that waits for resources is listed too, but it cannot receive a signal.
    let mut started = steps.iter().filter(|step| step.get("State") != Some("PENDING"));
    let sent = match started.find(|step| was_started_by(step, srun)).and_then(|step| step.get("StepId")) {
        Some(step) => {
            control::run("scancel", &[&format!("--signal={}", signal as i32), step], environment).map(drop)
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
