//! Why a job failed, as data: what the failure report shows and `--report` stores.

use serde::{Deserialize, Serialize};

use super::finding::Fault;
use super::outcome::Status;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// The rank that failed first. This and the next three are absent where a log does not say.
    pub rank: Option<u32>,
    pub host: Option<String>,
    /// Its entry of `CUDA_VISIBLE_DEVICES`.
    pub gpu: Option<String>,
    /// How it ended, unless we ended it.
    pub status: Option<Status>,
    /// Where the failure starts in a saved log, from 1.
    pub log_line: Option<u64>,
    /// Its exception or error message, in one line or a few.
    pub error: Option<String>,
    /// The innermost frame in the user's own code.
    pub frame: Option<UserFrame>,
    /// The line that shows the cause, where `error` does not.
    pub evidence: Option<String>,
    /// Absent for a failure that we do not know.
    pub cause: Option<Cause>,
    /// Whether the node or the job has to change, where that is known.
    pub fault: Option<Fault>,
    /// What the GPU's health says about `fault`.
    pub verdict: Option<String>,
    pub notes: Vec<String>,
    /// The command that finds the true line of an asynchronous CUDA error.
    pub rerun: Option<String>,
    /// What the rank printed last, where it gave no error.
    pub last_lines: Vec<String>,
    pub others: Others,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserFrame {
    pub file: String,
    pub line: Option<u32>,
    pub function: Option<String>,
    pub source: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// A stable name, such as `cuda-oom`.
    pub code: String,
    pub message: String,
    pub hint: String,
}

/// What became of the other ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Others {
    pub same_error: Vec<u32>,
    pub other_error: Vec<u32>,
    /// They lost a peer or timed out.
    pub consequence: Vec<u32>,
    /// The launcher stopped them.
    pub stopped: Vec<u32>,
}
