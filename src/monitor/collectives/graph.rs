//! Follows the edges between waits.

use std::collections::{BTreeMap, BTreeSet};

use super::waits::JobWaits;
use super::{Dependency, sorted};

/// The wait `from` needs `rank`, which is in the wait `to`.
#[derive(Clone, Copy)]
pub struct WaitEdge {
    pub from: usize,
    pub to: usize,
    pub rank: u32,
    /// True if the rank has made both calls, `to` first. False if it has not made the call `from`.
    pub is_queued: bool,
}

/// The steps of one cycle, in order. Each step has all the edges between two waits, and is not empty.
pub fn find_cycle(edges: &[WaitEdge]) -> Option<Vec<Vec<WaitEdge>>> {
    let (outgoing, incoming) = (group_by(edges, |edge| edge.from), group_by(edges, |edge| edge.to));
    // Remove the waits that have no edge left. Every wait that remains then leads to a cycle.
    let mut remaining: BTreeMap<_, _> = outgoing.iter().map(|(&wait, edges)| (wait, edges.len())).collect();
    let mut removed: Vec<_> = incoming.keys().copied().filter(|wait| !remaining.contains_key(wait)).collect();
    while let Some(wait) = removed.pop() {
        for edge in incoming.get(&wait).into_iter().flatten() {
            let count = remaining.get_mut(&edge.from)?;
            *count -= 1;
            if *count == 0 {
                remaining.remove(&edge.from);
                removed.push(edge.from);
            }
        }
    }
    let mut wait = *remaining.keys().next()?;
    let mut steps = Vec::new();
    let mut positions = BTreeMap::new();
    while !positions.contains_key(&wait) {
        positions.insert(wait, steps.len());
        let next = outgoing[&wait].iter().find(|edge| remaining.contains_key(&edge.to))?.to;
        steps.push(outgoing[&wait].iter().copied().filter(|edge| edge.to == next).collect());
        wait = next;
    }
    Some(steps.split_off(positions[&wait]))
}

/// The ranks that wait in other calls because of `root`, by their distance from it. A rank appears once.
pub fn chain(job: &JobWaits<'_>, edges: &[WaitEdge], root: usize, suspects: &[u32]) -> Vec<Dependency> {
    let incoming = group_by(edges, |edge| edge.to);
    let mut seen_ranks: BTreeSet<_> = job.waits[root].ranks().chain(suspects.iter().copied()).collect();
    let mut seen_waits = BTreeSet::from([root]);
    let mut level = seen_waits.clone();
    let mut chain = Vec::new();
    while !level.is_empty() {
        let arriving = level.iter().filter_map(|wait| incoming.get(wait)).flatten();
        let edges: Vec<_> = arriving.filter(|edge| !seen_waits.contains(&edge.from)).collect();
        level = edges.iter().map(|edge| edge.from).collect();
        seen_waits.extend(&level);
        let waiters = level.iter().flat_map(|&wait| &job.waits[wait].waiters);
        let waiters: Vec<_> = waiters.filter(|waiter| seen_ranks.insert(waiter.rank())).collect();
        let Some(call) = waiters.first().map(|waiter| waiter.first) else { continue };
        let is_one_call = waiters
            .iter()
            .all(|waiter| waiter.first.operation == call.operation && waiter.first.sequence == call.sequence);
        chain.push(Dependency {
            ranks: sorted(waiters.iter().map(|waiter| waiter.rank())),
            call: is_one_call.then(|| call.clone()),
            awaited: sorted(edges.iter().map(|edge| edge.rank)),
        });
    }
    chain
}

fn group_by(edges: &[WaitEdge], key: impl Fn(&WaitEdge) -> usize) -> BTreeMap<usize, Vec<WaitEdge>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for edge in edges {
        groups.entry(key(edge)).or_default().push(*edge);
    }
    groups
}
