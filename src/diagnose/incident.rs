//! An error or an exit in a log, and the choice of the root cause among several.

use std::collections::BTreeSet;

use super::exit_message::{ExitMessage, signal_described_by};
use super::signatures::{
    CHILD_DIED, COLLECTIVE_TIMEOUT, ErrorRole, FAILED_OR_TIMED_OUT, HOST_OOM, LOADER_WORKER_DIED, Signature,
    WORKER_FAILED,
};
use super::writer::WriterId;
use crate::model::failure::UserFrame;
use crate::model::outcome::Status;

/// What `multiprocessing` raises when the process at the other end of a pipe has ended.
const PIPE_ERRORS: &[&str] =
    &["BrokenPipeError", "ConnectionRefusedError", "ConnectionResetError", "EOFError", "FileNotFoundError"];

/// After an error of NCCL, torch's watchdog waits for a dump. If that wait fails, this replaces the error.
const WATCHDOG_DUMP_FAILED: &str = "watchdog thread terminated with exception: std::future_error";

/// How certain it is that an error ended its process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fatality {
    /// It has a form that only a process that is ending prints.
    Certain,
    /// It looks like an uncaught exception. An exception that was caught at the top level looks the same.
    Likely,
    /// It was caught and logged, and the script may have exited because of it.
    Logged,
    /// A known phrase in an ordinary line.
    #[default]
    Mentioned,
    /// It ended at most a thread or a destructor. It is used only to explain another incident.
    Harmless,
}

/// The order in which incidents are preferred as the root cause, best first. Among incidents of equal
/// priority, the earliest is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    FatalError,
    /// A rank's own error, which may not have been fatal.
    PossiblyFatal,
    /// A process ended with no error of its own.
    ExitWithoutError,
    Timeout,
    /// The scheduler or a signal ended the process, or it failed after it was told to stop.
    EndedFromOutside,
    Consequence,
    /// Chosen only if there is no other incident.
    Fallback,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RaisedIn {
    /// The main thread of a worker or a launcher, unless the text shows anything else.
    #[default]
    Main,
    Thread,
    /// A process that `multiprocessing` or Ray started.
    Child,
    /// The shell that runs the job script.
    Shell,
}

#[derive(Clone, Debug, Default)]
pub struct Incident {
    /// Which of a job's logs it is in, counted from 0.
    pub log: usize,
    /// The line on which it starts, counted from 1.
    pub line: u64,
    /// The line of its error message. In a traceback this comes after `line`.
    pub error_line: u64,
    /// The line of `text`. It comes before `error_line` if an earlier exception of a chain is shown.
    pub text_line: u64,
    pub writer: WriterId,
    /// Further ranks that printed the same error, when there was no room to keep theirs.
    pub copied_by: BTreeSet<u32>,
    /// No other process can have written any of its lines.
    pub has_one_writer: bool,
    pub raised_in: RaisedIn,
    pub fatality: Fatality,
    /// The error's lines. Empty for an exit. Those that were indented start with one space.
    pub text: String,
    /// The innermost frames of its traceback, those of libraries too, outermost first. Each is a line
    /// `FILE in FUNCTION`, and an indented line of source if the traceback has one.
    pub stack: String,
    /// The last exception of its chain, if an earlier one is shown.
    pub last_of_chain: Option<String>,
    pub signature: Option<&'static Signature>,
    /// The line that shows the signature.
    pub evidence: Option<String>,
    pub frame: Option<UserFrame>,
    pub in_notebook: bool,
    /// The rank in which a distributed checkpoint's error began. It counts within the checkpoint's process group.
    pub checkpoint_rank: Option<u32>,
    /// Set if the incident is an exit and not an error.
    pub exit: Option<ExitMessage>,
    /// What was printed last before an exit.
    pub last_lines: Vec<String>,
}

impl Incident {
    pub fn of_exit(line: u64, exit_message: ExitMessage, last_lines: Vec<String>) -> Self {
        let signature = exit_message.signal().and_then(Signature::of_signal);
        // A shell also prints "Terminated" when a healthy script ends one of its background jobs.
        let may_be_harmless =
            exit_message.is_signal_notice && signature.is_some_and(|known| known.role == ErrorRole::Stopped);
        Self {
            line,
            error_line: line,
            text_line: line,
            writer: WriterId { rank: exit_message.rank, task: exit_message.task, ..WriterId::default() },
            fatality: if may_be_harmless { Fatality::Logged } else { Fatality::Likely },
            signature,
            exit: Some(exit_message),
            last_lines,
            ..Self::default()
        }
    }

    pub fn headline(&self) -> &str {
        self.text.lines().next().unwrap_or_default()
    }

    /// The name of the exception's class, without its module.
    pub fn class(&self) -> &str {
        let path = self.headline().split(':').next().unwrap_or_default();
        path.rsplit('.').next().unwrap_or_default()
    }

    /// What follows the class in the first line.
    pub fn message(&self) -> &str {
        self.headline().split_once(": ").map_or("", |(_, message)| message.trim_start())
    }

    /// Whether Python itself printed it, because it could not start the script.
    pub fn is_from_interpreter(&self) -> bool {
        let writer = self.headline().split(": ").next().unwrap_or_default();
        writer.rsplit('/').next().is_some_and(|name| name.starts_with("python") && !name.contains(' '))
    }

    pub fn is(&self, signature: &Signature) -> bool {
        self.signature == Some(signature)
    }

    /// Whether it is a known error that healthy jobs do not raise and catch.
    pub fn has_distinct_signature(&self) -> bool {
        self.signature.is_some_and(|signature| !signature.only_in_exceptions)
    }

    pub fn is_pipe_error(&self) -> bool {
        let innermost = self.stack.lines().rfind(|line| !line.starts_with(' '));
        PIPE_ERRORS.contains(&self.class())
            && innermost.is_some_and(|frame| frame.contains("/multiprocessing/"))
    }

    /// Whether it only shows that a parent or a child of its process has ended.
    pub fn is_about_another_process(&self) -> bool {
        self.is(&CHILD_DIED) || self.is_pipe_error()
    }

    /// An unknown exception counts as the rank's own error.
    pub fn role(&self) -> ErrorRole {
        self.signature.map_or(ErrorRole::Cause, |signature| signature.role)
    }

    /// Whether it only shows that its rank needed another rank.
    pub fn is_from_waiting(&self) -> bool {
        matches!(self.role(), ErrorRole::Timeout | ErrorRole::ConnectionLost)
    }

    pub fn note_on_checkpoint(&self) -> Option<String> {
        let rank = self.checkpoint_rank?;
        Some(format!(
            "this error began in rank {rank} of the checkpoint's process group; torch raises it on all \
             ranks of that group"
        ))
    }

    pub fn status(&self) -> Option<Status> {
        self.exit.as_ref()?.status
    }

    pub fn is_own_error(&self) -> bool {
        self.exit.is_none() && self.role().is_own()
    }

    /// Whether it is a process's own error, in a form that the process can survive.
    pub fn is_possibly_caught(&self) -> bool {
        self.is_own_error() && self.fatality > Fatality::Likely
    }

    #[must_use]
    pub fn recognised(mut self) -> Self {
        if let Some((signature, evidence)) = Signature::of_error(&self.text, &self.stack) {
            (self.signature, self.evidence) = (Some(signature), evidence.map(|line| line.trim().to_owned()));
            // The signal says more than that the worker has died.
            if self.is(&LOADER_WORKER_DIED) {
                let signal = self
                    .headline()
                    .split_once("killed by signal: ")
                    .and_then(|(_, rest)| signal_described_by(rest));
                self.signature = signal.and_then(Signature::of_signal).or(self.signature);
            }
        } else if self.headline().split(':').next() == Some("MemoryError") {
            // As a pattern, it would match every OutOfMemoryError too.
            self.signature = Some(&HOST_OOM);
        } else if self.headline() == "Exception:" && self.stack.contains("multiprocessing/spawn.py in join") {
            // Old versions of `mp.spawn` report a worker's failure with this class.
            self.signature = Some(&WORKER_FAILED);
        } else if self.frame.is_none() && self.headline().contains("CalledProcessError") {
            // Without a frame in the user's code, this is accelerate's report that a worker failed.
            self.signature = Some(&WORKER_FAILED);
        }
        self
    }

    /// Its priority, given the incidents before it in its log, and those in the job's other logs.
    fn priority(&self, before: &[&Self], elsewhere: &[&Self]) -> Priority {
        let role = self.role();
        let is_from_scheduler =
            self.fatality == Fatality::Certain && self.frame.is_none() && role == ErrorRole::Cause;
        if !is_from_scheduler && before.iter().any(|earlier| earlier.role() == ErrorRole::EndedByScheduler) {
            return Priority::Fallback;
        }
        // The script went on after it, so anything else that ended the job says more.
        if self.raised_in == RaisedIn::Shell && self.fatality == Fatality::Mentioned {
            return Priority::Fallback;
        }
        let has_lost_connection =
            |earlier: &&Self| earlier.role() == ErrorRole::ConnectionLost && earlier.writer == self.writer;
        if self.text.contains(WATCHDOG_DUMP_FAILED)
            || (self.text.contains(FAILED_OR_TIMED_OUT) && before.iter().any(has_lost_connection))
        {
            return Priority::Fallback;
        }
        let mut others = before.iter().chain(elsewhere);
        if self.is_own_error()
            && (self.is_about_another_process() || others.any(|other| self.follows_from(other)))
        {
            return Priority::Consequence;
        }
        match (role, &self.exit) {
            (ErrorRole::Cause | ErrorRole::Symptom, Some(exit)) => {
                self.priority_of_exit(exit, before, elsewhere)
            }
            (ErrorRole::Cause | ErrorRole::Symptom, None) if self.fatality <= Fatality::Likely => {
                Priority::FatalError
            }
            (ErrorRole::Cause | ErrorRole::Symptom, None) => Priority::PossiblyFatal,
            (ErrorRole::Timeout, _) => Priority::Timeout,
            (ErrorRole::EndedByScheduler, _) => Priority::EndedFromOutside,
            (ErrorRole::ConnectionLost | ErrorRole::Stopped, _) => Priority::Consequence,
            (ErrorRole::Stall | ErrorRole::Launcher, _) => Priority::Fallback,
        }
    }

    /// Whether this error, which looks like a process's own, is only the result of `earlier`.
    fn follows_from(&self, earlier: &Self) -> bool {
        if earlier.fatality > Fatality::Logged {
            return false;
        }
        let is_in_worker_of_self = (earlier.raised_in == RaisedIn::Child
            && self.raised_in != RaisedIn::Child)
            || (earlier.writer.pid.is_some() && earlier.writer.pid != self.writer.pid);
        match earlier.role() {
            // Every process of a stopped job loses its pipes and its children.
            ErrorRole::Stopped | ErrorRole::EndedByScheduler if earlier.log == self.log => {
                self.fatality > Fatality::Likely
                    || self.is(&LOADER_WORKER_DIED)
                    || self.class() == "BrokenPipeError"
            }
            // A driver fails in any way at all when a worker that it needs is gone.
            _ if is_in_worker_of_self && !earlier.stack.is_empty() => {
                self.signature.is_none() && !earlier.is_about_another_process()
            }
            role => self.raised_in == RaisedIn::Thread && !role.is_own() && earlier.log == self.log,
        }
    }

    fn priority_of_exit(&self, exit: &ExitMessage, before: &[&Self], elsewhere: &[&Self]) -> Priority {
        // A process that exits with a code or calls `abort()` has usually printed the reason first.
        if self.signature.is_none() || exit.signal() == Some(libc::SIGABRT) {
            let writer =
                WriterId { rank: exit.local_rank.and(exit.rank).or(exit.local_rank), ..WriterId::default() };
            // After one rank's timeout, the watchdogs of all ranks abort.
            let has_printed_error = before.iter().chain(elsewhere).any(|earlier| {
                earlier.role() < ErrorRole::Stall
                    && (earlier.writer.may_be(writer) || earlier.is(&COLLECTIVE_TIMEOUT))
            });
            return if has_printed_error { Priority::Fallback } else { Priority::ExitWithoutError };
        }
        // torchrun reports only the first failure on its node. srun also reports the tasks that srun itself
        // ended.
        let is_clean_up =
            before.iter().any(|earlier| earlier.exit.is_some() || earlier.role() == ErrorRole::Stopped);
        if is_clean_up && exit.local_rank.is_none() { Priority::Fallback } else { Priority::FatalError }
    }
}

/// The incident that caused the failure, and the incident that explains it best. They may be the same.
#[derive(Clone, Copy, Debug)]
pub struct RootCause<'a> {
    pub priority: Priority,
    pub incident: &'a Incident,
    pub explanation: &'a Incident,
}

/// `incidents` are in the order of their logs.
pub fn root_cause(incidents: &[Incident]) -> Option<RootCause<'_>> {
    let candidates =
        Vec::from_iter(incidents.iter().filter(|incident| incident.fatality < Fatality::Harmless));
    let priorities = candidates.chunk_by(|a, b| a.log == b.log).flat_map(|log| {
        let elsewhere = Vec::from_iter(candidates.iter().copied().filter(|other| other.log != log[0].log));
        log.iter()
            .enumerate()
            .map(move |(index, &incident)| (incident.priority(&log[..index], &elsewhere), incident))
    });
    let (priority, incident) = priorities.min_by_key(|(priority, incident)| match priority {
        Priority::PossiblyFatal => (*priority, Some(incident.fatality)),
        _ => (*priority, None),
    })?;
    let explains = |other: &&Incident| {
        incident.signature.zip(other.signature).is_some_and(|(own, other)| own.is_explained_by(other))
    };
    Some(RootCause { priority, incident, explanation: incidents.iter().find(explains).unwrap_or(incident) })
}
