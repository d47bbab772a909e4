//! The table at the end of torchrun's `ChildFailedError`, which has a rank's host, rank and exit code
//! on a line each.

use std::collections::BTreeMap;

use crate::diagnose::exit_message::ExitMessage;

pub const ROOT_CAUSE: &str = "Root Cause";
const MOST_RANKS: usize = 4096;

#[derive(Debug, Default)]
pub struct Summary {
    pub ranks: BTreeMap<u32, ExitMessage>,
    /// The entry that is being read is the one under [`ROOT_CAUSE`].
    pub is_at_root_cause: bool,
    entry: ExitMessage,
}

impl Summary {
    /// Returns the first failure, once its rows are read. The others are ranks that torchrun may have ended.
    pub fn read(&mut self, mut row: ExitMessage) -> Option<ExitMessage> {
        row.complete(std::mem::take(&mut self.entry));
        if row.status.is_none() {
            self.entry = row;
            return None;
        }
        if let Some(rank) = row.rank.filter(|_| self.ranks.len() < MOST_RANKS) {
            self.ranks.insert(rank, row.clone());
        }
        std::mem::take(&mut self.is_at_root_cause).then_some(row)
    }
}
