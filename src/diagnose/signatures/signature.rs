//! One entry of the table of known failures.

use crate::model::finding::Fault;

/// How much an error says about why the job failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ErrorRole {
    Cause,
    /// This rank's own failure, but a cause that was printed near it says more.
    Symptom,
    /// It gave up waiting for another rank.
    Timeout,
    /// The scheduler ended the job, and said why.
    EndedByScheduler,
    /// Another rank went away.
    ConnectionLost,
    /// It was told to stop.
    Stopped,
    /// The last words of a rank that then stood still. Harmless where anything follows.
    Stall,
    /// A launcher's own exception, which only says that a worker failed.
    Launcher,
}

impl ErrorRole {
    /// Whether the rank that printed it is the one that went wrong.
    pub fn is_own(self) -> bool {
        self <= Self::Symptom
    }
}

#[derive(Debug)]
pub struct Signature {
    pub code: &'static str,
    /// The text that people search for.
    pub heading: &'static str,
    /// Any of these. Case and white space do not count, so wrapped lines match too.
    pub patterns: &'static [&'static str],
    /// Deaths by these signals mean it too.
    pub signals: &'static [i32],
    pub role: ErrorRole,
    /// The codes that explain it better where they are in the same log. A symptom that names none
    /// yields to every cause.
    pub explained_by: &'static [&'static str],
    /// It counts even in a line that calls itself a warning.
    pub in_warnings: bool,
    /// Who has to change, where the text alone says so.
    pub fault: Option<Fault>,
    pub gpu: GpuRelation,
    pub cause: &'static str,
    pub hint: &'static str,
}

/// What an error has to do with the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuRelation {
    Unrelated,
    /// A sick GPU can be behind it.
    PossibleCause,
    /// As `Suspect`, and CUDA reports it at some later call than the one that caused it.
    Asynchronous,
}

/// The defaults of a table entry.
pub const CAUSE: Signature = Signature {
    code: "",
    heading: "",
    patterns: &[],
    signals: &[],
    role: ErrorRole::Cause,
    explained_by: &[],
    in_warnings: false,
    fault: None,
    gpu: GpuRelation::Unrelated,
    cause: "",
    hint: "",
};

impl PartialEq for Signature {
    fn eq(&self, other: &Self) -> bool {
        self.code == other.code
    }
}

impl Signature {
    pub fn is_explained_by(&self, other: &Self) -> bool {
        match (self.role, self.explained_by) {
            (ErrorRole::Symptom, []) => other.role == ErrorRole::Cause,
            (_, codes) => codes.contains(&other.code),
        }
    }
}
