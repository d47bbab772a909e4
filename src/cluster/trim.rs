//! Cuts what a launcher sends down to its share of the host's memory.

use std::cmp::Reverse;

use serde::Serialize;

use super::message::ToCoordinator;
use super::wire::{self, DOWN_LIMIT, UP_LIMIT};
use crate::model::outcome::{Outcome, RankEnd};

/// Shortens a message until it is one of `launchers` that fit in one frame together.
pub fn to_share(message: &mut ToCoordinator, launchers: u32) {
    let share = (DOWN_LIMIT / launchers.max(1) as usize).min(UP_LIMIT) / 2;
    while size(message) > share && shorten(message) {}
}

fn size(value: &impl Serialize) -> usize {
    wire::encode(value).len()
}

/// Drops what matters least. False where nothing more can go.
fn shorten(message: &mut ToCoordinator) -> bool {
    match message {
        ToCoordinator::Muster { entry, .. } if entry.findings.len() > 1 => {
            entry.findings.sort_by_key(|finding| Reverse((finding.severity, finding.fault)));
            entry.findings.pop().is_some()
        }
        ToCoordinator::Muster { entry, .. } => entry.findings.iter_mut().any(|finding| {
            let longer = std::cmp::max_by_key(&mut finding.message, &mut finding.hint, |text| text.len());
            longer.truncate(longer.floor_char_boundary(longer.len() / 2));
            !longer.is_empty()
        }),
        ToCoordinator::Stacks(ranks) => ranks.pop().is_some(),
        ToCoordinator::Ended(results) => shorten_output(&mut results.outcome),
        ToCoordinator::Decided(blame) => blame.failure.take().is_some(),
        _ => false,
    }
}

/// Halves every rank's output but that of the first to fail, and then that too.
fn shorten_output(outcome: &mut Outcome) -> bool {
    let has_output = |rank: &&mut RankEnd| !rank.tail.is_empty() || rank.error_file.is_some();
    let mut ranks: Vec<_> = outcome.ranks.iter_mut().filter(has_output).collect();
    ranks.sort_by_key(|rank| (rank.status.is_success(), rank.ended));
    let spared = usize::from(ranks.len() > 1);
    for rank in &mut ranks[spared..] {
        if rank.tail.is_empty() {
            rank.error_file = None;
        }
        rank.tail.drain(..rank.tail.len().div_ceil(2));
    }
    !ranks.is_empty()
}
