//! What the supervisor is given, and what it reports while an attempt runs.

use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::model::finding::Finding;
use crate::model::outcome::Status;
use crate::request::{Logging, Supervision};

#[derive(Clone, Debug, Default)]
pub struct SupervisorSettings {
    pub supervision: Supervision,
    pub logging: Logging,
    pub host: String,
    /// Whether a scheduler runs us. A scheduler sends its own SIGKILL some time after its SIGTERM.
    pub under_scheduler: bool,
    /// Whether a failure after a communication error waits for [`Notice::EvidenceWanted`] to be answered.
    pub inspects_errors: bool,
}

/// What happens during an attempt, as it happens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The log files of this run are under this directory.
    LogsAt(PathBuf),
    /// `--log-dir` was given, but no option sends output there.
    NoOutputLogged,
    /// All workers have started.
    Started,
    /// The first line of this rank in this attempt that is an error or a timeout of NCCL or gloo.
    CommunicationError { rank: u32, line: String },
    /// A rank has failed with a communication error. The other ranks are stopped at `Handle::stacks_done`.
    EvidenceWanted,
    /// The first rank has failed, and the others are being stopped. It has no status if it has not exited
    /// after its watchdog's announcement.
    Failing { rank: u32, status: Option<Status> },
    /// This launcher got a signal that ends the job.
    Signalled(Signal),
    /// This launcher got a signal and passed it on. The job continues.
    Forwarded(Signal),
    /// These ranks get SIGKILL: because the time `after` has passed, or else because of a second Ctrl-C.
    Killing { ranks: Vec<u32>, after: Option<Duration> },
    /// torch's watchdog in this rank has reported a timeout. By default it aborts the rank 60 s later.
    WatchdogTimeout { rank: u32 },
    /// SIGQUIT. If `ending`, the job ends at `Handle::stacks_done`.
    StacksWanted { ending: bool },
    /// A warning for the user.
    Warning(Finding),
}
