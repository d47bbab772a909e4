//! Starts the workers, relays their output, and sees every one of them out.
//!
//! [`machine`] decides, [`attempt`] is the loop around it, [`keeper`] is the second process that
//! owns the workers, and [`output`] carries what they write. `docs/supervision.md` has the reasons.

mod attempt;
mod handle;
mod keeper;
mod machine;
mod output;
pub mod signals;
mod trouble;

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;

use self::attempt::Attempt;
pub use self::handle::Handle;
use self::handle::{Mailbox, Message};
use self::keeper::Keeper;
pub use self::keeper::{ARGUMENT as KEEPER_ARGUMENT, main as keeper_main};
use self::machine::{Machine, Policy};
use self::output::Outputs;
use self::signals::{Listener, Received};
use crate::model::finding::Finding;
use crate::model::outcome::{Ending, Outcome, Status};
use crate::plan::Worker;
use crate::request::{Logging, Supervision};
use crate::sys::file_limit;

/// How long a reader may take nothing before a launcher that was told to stop leaves without it.
const READER_PATIENCE: Duration = Duration::from_secs(2);

/// Call this first in `main`.
///
/// From here on, except in [`Supervisor::run`] and [`Supervisor::idle`], SIGTERM, SIGINT, SIGQUIT and
/// SIGHUP end the process at once with 128 + n, whatever it is waiting for, and SIGUSR1 and SIGUSR2 are
/// ignored. No destructor runs then, so nothing may depend on one: see [`signals::before_exit`]. No signal
/// is blocked.
pub fn prepare_process() {
    signals::prepare();
    file_limit::raise();
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub supervision: Supervision,
    pub logging: Logging,
    pub host: String,
    /// Whoever sends us SIGTERM follows it with a SIGKILL of their own.
    pub under_scheduler: bool,
}

/// What happens during an attempt, as it happens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The log files of this run are under this directory.
    LogsAt(PathBuf),
    /// Every worker runs.
    Started,
    /// The first rank has failed, and the others are being stopped.
    Failing { rank: u32, status: Status },
    /// This launcher got a signal that ends the job.
    Signalled(Signal),
    /// This launcher got a signal and passed it on. The job goes on.
    Forwarded(Signal),
    /// These ranks get SIGKILL: `after` their time to stop, or else for a second Ctrl-C.
    Killing { ranks: Vec<u32>, after: Option<Duration> },
    /// No worker has written for the hang timeout. Comes once for each silence.
    Silent,
    /// The silence is over.
    Writing,
    /// SIGQUIT. If `ending`, the job ends at [`Handle::stacks_done`].
    StacksWanted { ending: bool },
    /// A warning for the user.
    Warning(Finding),
}

/// Runs the attempts of one job. Dropping it waits until all output is written, so whatever should
/// follow the workers' last words goes through [`Handle::say`] or comes after the drop.
pub struct Supervisor {
    settings: Settings,
    keeper: Keeper,
    outputs: Outputs,
    mailbox: Mailbox,
    stop_signal: Option<Signal>,
    /// The latest attempt, if all its workers succeeded.
    finished: Option<u32>,
}

impl Supervisor {
    /// Returns while the keeper is still loading, so an early call takes that off the launch's path.
    pub fn start(settings: Settings) -> Result<Self, Finding> {
        signals::end_on(settings.supervision.signals_to_handle.iter().flatten().copied());
        let keeper = Keeper::start().map_err(trouble::no_resources)?;
        let mailbox = Mailbox::new().map_err(trouble::no_resources)?;
        let outputs = Outputs::open(&mailbox).map_err(trouble::no_resources)?;
        Ok(Self { settings, keeper, outputs, mailbox, stop_signal: None, finished: None })
    }

    pub fn handle(&self) -> Handle {
        Handle::new(self.mailbox.clone(), self.outputs.stderr())
    }

    /// The signal that told us to stop, even if something else had ended the attempt before it.
    /// There must be no restart after one.
    pub fn stop_signal(&self) -> Option<Signal> {
        self.stop_signal
    }

    /// Waits outside an attempt for a caller that must act on signals. Returns those that end a job or
    /// are forwarded, which here do nothing else, or none after [`Handle::wake`].
    pub fn idle(&mut self) -> Result<Vec<Signal>, Finding> {
        let listener = Listener::start().map_err(trouble::no_resources)?;
        let mut heard = Vec::new();
        while heard.is_empty() && self.mailbox.take(|message| *message == Message::Wake).is_empty() {
            let mut waits =
                [listener.as_fd(), self.mailbox.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = poll(&mut waits, PollTimeout::NONE);
            for Received { signal, .. } in listener.take() {
                match signal {
                    Signal::SIGTSTP => listener.suspend(),
                    _ if signals::JOB_CONTROL.contains(&signal) => {}
                    _ => heard.push(signal),
                }
            }
        }
        let late = listener.finish().into_iter().map(|received| received.signal);
        heard.extend(late.filter(|signal| !signals::JOB_CONTROL.contains(signal)));
        self.stop_signal = self.stop_signal.or(heard.iter().copied().find(|&signal| signals::ends(signal)));
        Ok(heard)
    }

    /// Starts the workers and returns when all are gone. `notify` is called on this thread and must
    /// not block. After an error no worker is left.
    pub fn run(
        &mut self,
        attempt: u32,
        run_id: &str,
        workers: &[Worker],
        notify: &mut dyn FnMut(Notice),
    ) -> Result<Outcome, Finding> {
        if let Some(signal) = self.stop_signal {
            return Ok(Outcome { ending: Ending::Signalled(signal as i32), ranks: Vec::new() });
        }
        self.finished = None;
        if self.keeper.is_lost() {
            self.keeper = Keeper::start().map_err(trouble::no_resources)?;
        }
        let ranks = workers.iter().map(|worker| worker.rank).collect();
        let mut machine = Machine::new(Policy::new(&self.settings), ranks);
        let relay = self.outputs.relay(&self.settings, attempt, run_id, workers, notify)?;
        let running = Attempt::start(attempt, workers, relay, &mut self.keeper, &self.mailbox, notify)?;
        let outcome = running.supervise(&mut machine, &self.settings.host);
        self.stop_signal = machine.stop_signal();
        let outcome = outcome?;
        self.finished = (outcome.ending == Ending::Finished).then_some(attempt);
        Ok(outcome)
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        // What a successful job leaves running, such as an upload, was meant to outlive it.
        let failed_elsewhere =
            |attempt| !self.mailbox.take(|message| *message == Message::Stop { attempt }).is_empty();
        if self.finished.is_some_and(|attempt| !failed_elsewhere(attempt)) {
            self.keeper.release();
        }
        self.keeper.dismiss();
        self.outputs.flush(self.stop_signal.map(|_| READER_PATIENCE));
    }
}
