//! The Python stacks of the ranks.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankStack {
    pub rank: u32,
    pub state: RankState,
}

/// A rank's stacks, or the reason why there are none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RankState {
    Stacks(Threads),
    /// Alive, but the guard's thread did not run in time.
    NoAnswer,
    /// Stopped by a signal or a debugger.
    Stopped,
    /// In uninterruptible sleep.
    InKernel,
    /// Alive, but its guard has closed the connection.
    Disconnected,
    Exited,
    Unguarded,
    /// Its launcher, on another node, did not answer.
    NodeUnreachable,
}

/// The stacks of one process. In each stack, the innermost frame is first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Threads {
    pub main: Vec<StackFrame>,
    pub threads: Vec<Thread>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread {
    pub name: String,
    pub frames: Vec<StackFrame>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StackFrame {
    pub file: String,
    pub line: u32,
    pub function: String,
    /// True for the user's code, false for the code of Python or of an installed package.
    pub own: bool,
}

impl StackFrame {
    /// Reads `  File "train.py", line 88 in step`.
    pub fn from_faulthandler(line: &str) -> Option<Self> {
        let (file, rest) = line.trim().strip_prefix("File \"")?.rsplit_once("\", line ")?;
        let (number, function) = rest.split_once(" in ")?;
        let own = !["<frozen ", "/lib/python", "/lib64/python"].iter().any(|mark| file.contains(mark));
        Some(Self { file: file.into(), line: number.parse().ok()?, function: function.into(), own })
    }
}

/// Ranks that are at the same place, as `--report` stores them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StackGroup {
    pub ranks: Vec<u32>,
    /// `running` if there are frames, otherwise the reason why there are none.
    pub state: String,
    /// Of the main thread of the first rank. The innermost frame is first.
    pub frames: Vec<StackFrame>,
    pub differs_from_others: bool,
}
