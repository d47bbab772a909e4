//! One thing that went wrong in a log, and which of many is the cause.

use super::scan::{Notice, Writer};
use super::signatures::{HOST_OOM, Role, Signature, WORKER_FAILED};
use crate::model::failure::Frame;
use crate::model::outcome::Status;

/// How sure it is that an error ended its process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fatality {
    /// Only a dying process prints it so.
    Certain,
    /// It looks like an uncaught exception, as one that was caught at the top level does too.
    Likely,
    /// It was caught and logged, and the script may have given up afterwards.
    Logged,
    /// A known phrase in an ordinary line.
    #[default]
    Mentioned,
    /// It ended a thread or a destructor at most. It can only explain another incident.
    Harmless,
}

/// How good a claim an incident has to be the cause. Of equal claims, the earliest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    Fatal,
    /// A rank's own error, which may not have been fatal.
    Doubtful,
    /// A process ended with no error of its own.
    Silent,
    Timeout,
    Evicted,
    Consequence,
    /// Better than nothing.
    Weak,
}

#[derive(Clone, Debug, Default)]
pub struct Incident {
    /// Where it starts, from 1.
    pub line: u64,
    /// Where its error is, which in a traceback is further down.
    pub error_line: u64,
    pub writer: Writer,
    pub fatality: Fatality,
    /// The error's lines. Empty for an exit.
    pub text: String,
    pub signature: Option<&'static Signature>,
    /// The line that shows the signature.
    pub evidence: Option<String>,
    pub frame: Option<Frame>,
    pub in_notebook: bool,
    /// Set where this is the news of an exit, not an error.
    pub exit: Option<Notice>,
    /// What was printed last before an exit.
    pub last_lines: Vec<String>,
}

impl Incident {
    pub fn of_exit(line: u64, notice: Notice, last_lines: Vec<String>) -> Self {
        let signature = notice.signal().and_then(Signature::of_signal);
        let writer = Writer { rank: notice.rank, label: None };
        Self {
            line,
            error_line: line,
            writer,
            fatality: Fatality::Likely,
            signature,
            exit: Some(notice),
            last_lines,
            ..Self::default()
        }
    }

    pub fn headline(&self) -> &str {
        self.text.lines().next().unwrap_or_default()
    }

    /// An exception that we do not know is the rank's own.
    pub fn role(&self) -> Role {
        self.signature.map_or(Role::Cause, |signature| signature.role)
    }

    pub fn status(&self) -> Option<Status> {
        self.exit.as_ref()?.status
    }

    pub fn is_own_error(&self) -> bool {
        self.exit.is_none() && self.role().is_own()
    }

    #[must_use]
    pub fn recognised(mut self) -> Self {
        if let Some((signature, evidence)) = Signature::of_lines(&self.text) {
            (self.signature, self.evidence) = (Some(signature), evidence.map(str::to_owned));
        } else if self.headline().split(':').next() == Some("MemoryError") {
            // As a pattern, it would match every OutOfMemoryError too.
            self.signature = Some(&HOST_OOM);
        } else if self.frame.is_none() && self.headline().contains("CalledProcessError") {
            // With no frame of the user's, it is how accelerate says that a worker failed.
            self.signature = Some(&WORKER_FAILED);
        }
        self
    }

    /// Takes over what matters of the exception that was being handled when this one was raised.
    pub fn follow(&mut self, earlier: Self) {
        self.line = earlier.line;
        let clean_up_failed =
            matches!(self.role(), Role::PeerLost | Role::Timeout) && earlier.frame.is_some();
        let is_a_download = earlier.frame.is_none() && earlier.headline().starts_with("ConnectionResetError");
        let says_more = earlier.signature.is_some() && earlier.role() < self.role();
        if says_more || (clean_up_failed && earlier.role().is_own()) {
            let frame = earlier.frame.or(self.frame.take());
            *self = Self {
                error_line: self.error_line,
                fatality: self.fatality,
                writer: self.writer,
                frame,
                ..earlier
            };
        } else if self.signature.is_none() && earlier.role() != Role::Launcher && !is_a_download {
            (self.signature, self.evidence) = (earlier.signature, earlier.evidence);
        }
    }

    /// Its claim, given the incidents before it.
    fn claim(&self, before: &[Self]) -> Claim {
        let role = self.role();
        let is_schedulers = self.fatality == Fatality::Certain && self.frame.is_none() && role == Role::Cause;
        if !is_schedulers && before.iter().any(|earlier| earlier.role() == Role::Evicted) {
            return Claim::Weak;
        }
        match (role, &self.exit) {
            (Role::Cause | Role::Symptom, Some(exit)) => self.claim_as_exit(exit, before),
            (Role::Cause | Role::Symptom, None) if self.fatality <= Fatality::Likely => Claim::Fatal,
            (Role::Cause | Role::Symptom, None) => Claim::Doubtful,
            (Role::Timeout, _) => Claim::Timeout,
            (Role::Evicted, _) => Claim::Evicted,
            (Role::PeerLost | Role::Stopped, _) => Claim::Consequence,
            (Role::Stall | Role::Launcher, _) => Claim::Weak,
        }
    }

    fn claim_as_exit(&self, exit: &Notice, before: &[Self]) -> Claim {
        let mut before = before.iter().filter(|earlier| earlier.fatality < Fatality::Harmless);
        // A process that gives up, with a code or `abort()`, has usually said why.
        if self.signature.is_none() || exit.signal() == Some(libc::SIGABRT) {
            let writer = Writer { rank: exit.local_rank.and(exit.rank).or(exit.local_rank), label: None };
            let has_spoken =
                before.any(|earlier| earlier.role() < Role::Stall && earlier.writer.may_be(writer));
            return if has_spoken { Claim::Weak } else { Claim::Silent };
        }
        // torchrun reports only its node's first failure, but srun also the tasks that it ends itself.
        let is_clean_up = before.any(|earlier| earlier.exit.is_some() || earlier.role() == Role::Stopped);
        if is_clean_up && exit.local_rank.is_none() { Claim::Weak } else { Claim::Fatal }
    }
}

/// The incident that is to blame, and the one that says most about it, which may be the same.
#[derive(Clone, Copy, Debug)]
pub struct Blame<'a> {
    pub claim: Claim,
    pub incident: &'a Incident,
    pub explanation: &'a Incident,
}

/// `incidents` are in the order of the log.
pub fn blame(incidents: &[Incident]) -> Option<Blame<'_>> {
    let candidates =
        incidents.iter().enumerate().filter(|(_, incident)| incident.fatality < Fatality::Harmless);
    let (claim, incident) = candidates
        .map(|(index, incident)| (incident.claim(&incidents[..index]), incident))
        .min_by_key(|(claim, incident)| match claim {
            Claim::Doubtful => (*claim, Some(incident.fatality)),
            _ => (*claim, None),
        })?;
    let explains = |other: &&Incident| {
        incident.signature.zip(other.signature).is_some_and(|(ours, theirs)| ours.is_explained_by(theirs))
    };
    Some(Blame { claim, incident, explanation: incidents.iter().find(explains).unwrap_or(incident) })
}
