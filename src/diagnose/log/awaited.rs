//! Finds the rank that the others waited for, from what torch's watchdogs printed in a saved log.
//!
//! A rank that times out is rarely the cause. The cause is the rank that did not time out, that enqueued fewer
//! collectives, or that called a different one.

use std::collections::{BTreeMap, BTreeSet};

use crate::diagnose::scan::{LoggedRanks, WatchdogReport, WatchedCall};
use crate::model::collective::{Collective, CollectiveProblem};

/// For these operations, every rank must pass the same number of elements.
const SAME_SIZE: &[&str] = &["all_reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor"];
/// The members of a group can be in different calls of these kinds.
const POINT_TO_POINT: &[&str] = &["send", "recv", "coalesced"];

#[derive(Debug)]
pub struct Awaited<'a> {
    pub problem: CollectiveProblem,
    /// The call that `waiting` made, if the log shows one call to be the root.
    pub call: Option<&'a WatchedCall>,
    pub waiting: Vec<u32>,
    pub suspects: Vec<u32>,
    /// The log shows that the suspects are the cause. Otherwise their lines may just be missing from it.
    pub is_certain: bool,
}

impl Awaited<'_> {
    pub fn rank(&self) -> Option<u32> {
        match self.suspects[..] {
            [rank] if self.is_certain => Some(rank),
            _ => None,
        }
    }

    pub fn collective(&self) -> Option<Collective> {
        let call = self.call.filter(|_| self.is_certain || self.problem == CollectiveProblem::Mismatch)?;
        Some(Collective {
            problem: self.problem,
            operation: call.operation.clone(),
            sequence: call.sequence?,
            group: Vec::from_iter(BTreeSet::from_iter(self.waiting.iter().chain(&self.suspects).copied())),
            waiting: self.waiting.clone(),
            suspects: self.suspects.clone(),
        })
    }
}

/// What a log shows about the ranks at a timeout.
pub struct Timeouts<'a> {
    pub reports: &'a BTreeMap<u32, WatchdogReport>,
    /// The ranks that printed a timeout of any backend.
    pub timed_out: BTreeSet<u32>,
    /// The ranks that lost a connection in another call than those that timed out. gloo does not let them time out.
    pub waited_elsewhere: BTreeSet<u32>,
    pub logged_ranks: &'a LoggedRanks,
    /// The highest rank that printed any error.
    pub highest_rank: Option<u32>,
    /// Ray prints equal lines of several ranks only once.
    pub has_merged_lines: bool,
}

impl<'a> Timeouts<'a> {
    pub fn awaited(&self) -> Option<Awaited<'a>> {
        if self.has_subgroups() {
            return self.in_subgroups();
        }
        let Some(call) = self.most_common_call() else { return self.by_silence() };
        self.mismatch(call).or_else(|| self.in_one_group(call))
    }

    fn calls(&self) -> impl Iterator<Item = (u32, &'a WatchedCall)> + use<'a> {
        self.reports.iter().filter_map(|(&rank, report)| Some((rank, report.call.as_ref()?)))
    }

    fn has_subgroups(&self) -> bool {
        let groups = BTreeSet::from_iter(self.reports.values().filter_map(|report| report.group.as_ref()));
        groups.len() > 1
            || self.calls().any(|(rank, call)| {
                call.rank_in_group != rank || POINT_TO_POINT.contains(&call.operation.as_str())
            })
    }

    /// The job has at least this many ranks.
    pub fn size(&self) -> u32 {
        let seen = self.reports.keys().chain(&self.timed_out).copied().chain(self.highest_rank).max();
        seen.map_or(0, |rank| rank.saturating_add(1))
            .max(self.logged_ranks.least_size())
            .min(LoggedRanks::MOST_RANKS)
    }

    pub fn has_timed_out(&self, rank: u32) -> bool {
        self.timed_out.contains(&rank) || self.reports.get(&rank).is_some_and(WatchdogReport::has_failed)
    }

    /// One rank's timeout proves little: the log may be cut, or hold only that rank's output.
    fn trusts_silence(&self, waiting: &[u32], suspects: &[u32]) -> bool {
        let is_complete = waiting.len() > 1 || self.logged_ranks.least_size() == self.size();
        suspects.len() == 1 && is_complete && !self.has_merged_lines
    }

    fn most_common_call(&self) -> Option<&'a WatchedCall> {
        let mut counts = BTreeMap::new();
        for (_, call) in self.calls() {
            counts.entry((call.sequence, signature_of(call))).or_insert((0, call)).0 += 1;
        }
        counts.into_values().max_by_key(|(count, _)| *count).map(|(_, call)| call)
    }

    fn mismatch(&self, call: &'a WatchedCall) -> Option<Awaited<'a>> {
        let at_same_place = self.calls().filter(|(_, other)| other.sequence == call.sequence);
        let (same, different): (Vec<_>, Vec<_>) =
            at_same_place.partition(|(_, other)| signature_of(other) == signature_of(call));
        let ranks = |calls: Vec<(u32, _)>| Vec::from_iter(calls.into_iter().map(|(rank, _)| rank));
        (!different.is_empty() && call.sequence.is_some()).then(|| {
            let is_certain = same.len() > different.len();
            let (mut waiting, mut suspects) = (ranks(same), ranks(different));
            if !is_certain {
                waiting.append(&mut suspects);
                waiting.sort_unstable();
            }
            Awaited { problem: CollectiveProblem::Mismatch, call: Some(call), waiting, suspects, is_certain }
        })
    }

    fn in_one_group(&self, call: &'a WatchedCall) -> Option<Awaited<'a>> {
        // Every rank prints the counts of the default group. They help only if that is the group of the call.
        let counts = |rank| self.reports.get(&rank)?.default_group.as_ref().zip(call.sequence);
        let is_outstanding =
            |rank| counts(rank).is_some_and(|(counts, number)| counts.is_outstanding(number));
        let is_default_group = self.calls().any(|(rank, _)| is_outstanding(rank));
        let (mut waiting, mut behind, mut silent) = (Vec::new(), Vec::new(), Vec::new());
        for rank in 0..self.size() {
            let own_call = self.reports.get(&rank).and_then(|report| report.call.as_ref());
            match (own_call, counts(rank).filter(|_| is_default_group)) {
                (Some(own), _) if own.sequence < call.sequence => behind.push(rank),
                (None, Some((counts, number))) if counts.enqueued < number => behind.push(rank),
                _ if self.has_timed_out(rank) => waiting.push(rank),
                (_, Some(_)) => waiting.extend(is_outstanding(rank).then_some(rank)),
                (_, None) => silent.push(rank),
            }
        }
        let (problem, is_certain, suspects) = if !behind.is_empty() {
            let is_certain =
                waiting.len() > behind.len() || !behind.iter().any(|&rank| self.has_timed_out(rank));
            (CollectiveProblem::Missing, is_certain, behind)
        } else if !silent.is_empty() {
            (CollectiveProblem::Missing, self.trusts_silence(&waiting, &silent), silent)
        } else if waiting.len() > 1 && self.calls().all(|(_, other)| other.sequence == call.sequence) {
            (CollectiveProblem::Stalled, self.logged_ranks.world_size == Some(self.size()), silent)
        } else {
            // A rank that is further has made an extra call, or a collective completed only for it.
            let is_ahead = |(_, own): &(u32, &WatchedCall)| own.sequence > call.sequence;
            let ahead = Vec::from_iter(self.calls().filter(is_ahead).map(|(rank, _)| rank));
            if ahead.is_empty() {
                return None;
            }
            waiting.retain(|rank| !ahead.contains(rank));
            (CollectiveProblem::Missing, false, ahead)
        };
        Some(Awaited { problem, call: Some(call), waiting, suspects, is_certain })
    }

    /// Every rank that waits, directly or through other ranks, times out in the end.
    fn by_silence(&self) -> Option<Awaited<'a>> {
        let (waiting, mut suspects): (Vec<_>, Vec<_>) =
            (0..self.size()).partition(|&rank| self.has_timed_out(rank));
        let is_silent = |rank: &u32| !self.waited_elsewhere.contains(rank);
        if suspects.iter().any(is_silent) {
            suspects.retain(is_silent);
        }
        let is_certain = self.trusts_silence(&waiting, &suspects);
        let has_both = !waiting.is_empty() && !suspects.is_empty();
        has_both.then_some(Awaited {
            problem: CollectiveProblem::Missing,
            call: None,
            waiting,
            suspects,
            is_certain,
        })
    }

    fn in_subgroups(&self) -> Option<Awaited<'a>> {
        let found = self.by_silence()?;
        let Some(silent) = found.rank() else { return Some(found) };
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (rank, call) in self.calls() {
            groups
                .entry((&self.reports[&rank].group, call.sequence, &call.operation))
                .or_default()
                .push((rank, call));
        }
        Some(match groups.into_values().find(|waiters| is_whole_group(waiters, silent, self.size())) {
            Some(waiters) => {
                let waiting = waiters.iter().map(|(rank, _)| *rank).collect();
                Awaited { call: waiters.first().map(|(_, call)| *call), waiting, ..found }
            }
            None => found,
        })
    }
}

/// What must be equal in the calls of all ranks.
fn signature_of(call: &WatchedCall) -> (&str, Option<u64>) {
    (&call.operation, call.elements.filter(|_| SAME_SIZE.contains(&call.operation.as_str())))
}

/// A log does not list a group's members. This tells whether `waiters` and `silent` form a row or a column of a
/// grid of `size` ranks, in which each waiter has the place that it printed.
fn is_whole_group(waiters: &[(u32, &WatchedCall)], silent: u32, size: u32) -> bool {
    let members = Vec::from_iter(BTreeSet::from_iter(waiters.iter().map(|(rank, _)| *rank).chain([silent])));
    let [first, second, ..] = members[..] else { return false };
    let stride = second - first;
    let block = stride.saturating_mul(members.len() as u32);
    size.is_multiple_of(block)
        && first % block < stride
        && members.windows(2).all(|pair| pair[1] - pair[0] == stride)
        && waiters.iter().all(|(rank, call)| members.get(call.rank_in_group as usize) == Some(rank))
}
