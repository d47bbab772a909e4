//! What `gpulaunch diagnose` finds in saved logs: the jobs, their attempts, and how each job ended.

use serde::{Deserialize, Serialize};

use super::failure::Failure;
use super::history::Timestamp;

/// The result for one log, or for the logs that belong together.
#[derive(Clone, Debug, Default)]
pub struct Diagnosis {
    /// The files, or the run directories of `--log-dir`.
    pub logs: Vec<String>,
    /// In the order in which they ran. There is at least one.
    pub jobs: Vec<LoggedJob>,
    /// The logs hold only what the workers wrote.
    pub lacks_launcher_output: bool,
}

impl Diagnosis {
    /// The attempt that ended the last job that failed.
    pub fn failed_attempt(&self) -> Option<&LoggedAttempt> {
        self.jobs.iter().rev().map(|job| &job.last).find(|attempt| attempt.failure.is_some())
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failed_attempt()?.failure.as_ref()
    }
}

#[derive(Clone, Debug, Default)]
pub struct LoggedJob {
    pub ending: JobEnding,
    pub exit_code: Option<u8>,
    pub earlier: Vec<LoggedAttempt>,
    /// For a job that was refused, this holds only the reason.
    pub last: LoggedAttempt,
}

impl LoggedJob {
    pub fn attempts(&self) -> impl Iterator<Item = &LoggedAttempt> {
        self.earlier.iter().chain((self.ending != JobEnding::Refused).then_some(&self.last))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobEnding {
    /// The log does not show the end. The job may have finished, or may still be running.
    #[default]
    Unknown,
    /// It made no progress when the log ended.
    Hung,
    /// A signal stopped the launcher.
    Stopped,
    Failed,
    Refused,
    Finished,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct LoggedAttempt {
    pub number: u32,
    /// This field and the next are absent if the log does not show them.
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// How it ended, in one line, if gpulaunch printed that.
    pub summary: Option<String>,
    /// The name of the signal, if `summary` says that one stopped the attempt.
    #[serde(skip)]
    pub stop_signal: Option<String>,
    pub failure: Option<Failure>,
    /// The file that `log_line` of the failure refers to.
    pub failure_log: Option<String>,
    #[serde(skip)]
    pub basis: FailureBasis,
}

/// Where the failure of an attempt was read, from the least to the most reliable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum FailureBasis {
    /// The output of the workers and of other launchers. All others are gpulaunch's own lines.
    #[default]
    Output,
    /// The report of a job that makes no progress, but may still continue.
    Stall,
    /// The report of a hang that cannot resolve, in a job that was left running.
    Hang,
    /// One line about a report that is elsewhere.
    Summary,
    /// An error of a launcher, such as a lost node.
    Finding,
    Report,
}

/// What a node of a multi-node job writes into the directory of each attempt. torchrun's layout has only local
/// ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeRecord {
    pub host: String,
    pub ranks: Vec<u32>,
    /// In the same order as `ranks`.
    pub local_ranks: Vec<u32>,
    pub world_size: u32,
    pub started_at: Timestamp,
}

impl NodeRecord {
    pub const FILE: &str = "node.json";

    pub fn rank_of(&self, local_rank: u32) -> Option<u32> {
        self.local_ranks
            .iter()
            .zip(&self.ranks)
            .find(|(local, _)| **local == local_rank)
            .map(|(_, rank)| *rank)
    }
}
