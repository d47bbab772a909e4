//! How long one launcher's workers have made no progress.

use serde::{Deserialize, Serialize};

/// A length of time, only as exact as the decisions need it. So a launcher sends a message when a limit is
/// passed, and none while its workers make progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Elapsed {
    #[default]
    Short,
    /// Long enough to look for a problem that can never resolve.
    Stall,
    /// At least `--hang-timeout`.
    Timeout,
}

/// The default means that the workers make progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeProgress {
    /// Since any of its workers completed a collective, or since they started.
    pub since_collective: Elapsed,
    /// How long a collective has been outstanding, if one is.
    pub waiting: Option<Elapsed>,
    /// None of its workers has written for `--hang-timeout`.
    pub is_silent: bool,
    /// Rises a few seconds after a worker made a call or exited, which can change the analysis.
    pub changes: u32,
}
