//! Why the ranks of a job wait, as `--report` stores it.

use serde::{Deserialize, Serialize};

/// The collective at the root of a hang or a timeout. All ranks are global ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collective {
    pub problem: CollectiveProblem,
    pub operation: String,
    pub sequence: u64,
    pub group: Vec<u32>,
    pub waiting: Vec<u32>,
    pub suspects: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CollectiveProblem {
    /// A rank that is alive has not called it.
    Missing,
    /// A rank that it needs has exited.
    Exited,
    /// The ranks called different operations, or used different sizes or dtypes.
    Mismatch,
    /// Ranks wait for each other in different groups, or in sends and receives.
    Cycle,
    /// Every member has called it, and it does not complete.
    Stalled,
}
