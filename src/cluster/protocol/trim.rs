//! Shortens a client's messages, to limit the memory that the coordinator needs.

use std::cmp::Reverse;

use serde::Serialize;

use super::message::ToCoordinator;
use super::wire::{self, TO_CLIENT_LIMIT, TO_COORDINATOR_LIMIT};
use crate::model::outcome::{Outcome, RankEnd};

/// Shortens a message until one such message from each of `launchers` would fit in a single frame.
pub fn shorten_to_fit(message: &mut ToCoordinator, launchers: u32) {
    let share = (TO_CLIENT_LIMIT / launchers.max(1) as usize).min(TO_COORDINATOR_LIMIT) / 2;
    while size(message) > share && shorten(message) {}
}

fn size(value: &impl Serialize) -> usize {
    wire::encode(value).len()
}

/// Removes the least important part. Returns false if nothing more can be removed.
fn shorten(message: &mut ToCoordinator) -> bool {
    match message {
        ToCoordinator::Join { node, .. } if node.findings.len() > 1 => {
            node.findings.sort_by_key(|finding| Reverse((finding.severity, finding.fault)));
            node.findings.pop().is_some()
        }
        ToCoordinator::Join { node, .. } => node.findings.iter_mut().any(|finding| {
            let longer = std::cmp::max_by_key(&mut finding.message, &mut finding.hint, |text| text.len());
            longer.truncate(longer.floor_char_boundary(longer.len() / 2));
            !longer.is_empty()
        }),
        ToCoordinator::Stacks(ranks) => ranks.pop().is_some(),
        ToCoordinator::Ended(results) => shorten_output(&mut results.outcome),
        ToCoordinator::Decided(decision) => decision.failure.take().is_some(),
        _ => false,
    }
}

/// Halves the output of every rank except the first that failed. When no other output is left, halves that
/// rank's output.
fn shorten_output(outcome: &mut Outcome) -> bool {
    let has_output = |rank: &&mut RankEnd| !rank.tail.is_empty() || rank.error_file.is_some();
    let mut ranks: Vec<_> = outcome.ranks.iter_mut().filter(has_output).collect();
    ranks.sort_by_key(|rank| (rank.status.is_success(), rank.ended));
    let kept = usize::from(ranks.len() > 1);
    for rank in &mut ranks[kept..] {
        if rank.tail.is_empty() {
            rank.error_file = None;
        }
        rank.tail.drain(..rank.tail.len().div_ceil(2));
    }
    !ranks.is_empty()
}
