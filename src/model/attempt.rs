//! The end of an attempt: what happened, and what is decided about it.

use serde::{Deserialize, Serialize};

use super::failure::Failure;
use super::finding::Finding;
use super::outcome::Outcome;

/// What happened in an attempt, under one launcher or under all of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptResults {
    pub outcome: Outcome,
    /// What ended the attempt if no worker did: a launcher died, or could not start its workers.
    pub errors: Vec<Finding>,
    /// The smallest `--max-restarts` of these launchers.
    pub max_restarts: u32,
    /// A launcher got a signal that ends the job.
    pub is_stopping: bool,
    /// A launcher of the job has died or is unreachable.
    pub lacks_launcher: bool,
}

/// What one launcher decides for the whole job from the [`AttemptResults`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    /// The job's exit code if it ends here.
    pub exit_code: u8,
    pub failure: Option<Failure>,
    pub restart: bool,
}

/// How an attempt ended, as one launcher is told.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conclusion {
    /// It has every rank only for the coordinator's launcher and for the one that prints the failure.
    pub outcome: Outcome,
    pub errors: Vec<Finding>,
    pub decision: Box<Decision>,
    /// Whether this launcher prints the failure report. The launcher of the failed rank does, because
    /// only it can examine that node.
    pub prints_failure: bool,
}
