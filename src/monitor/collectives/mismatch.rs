//! Finds ranks that made different calls where they must make the same call.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::blocking::{Blocking, blocking};
use super::explain::{Explanation, has_exited, is_live};
use super::operation::{family, payload};
use super::waits::{CallQueue, JobWaits, Waiter};
use super::{MismatchSide, SourceLookup, WaitReason, sorted};
use crate::model::snapshot::Call;

/// How many of the following calls are compared. This keeps the work linear in the number of ranks.
const LATER_CALLS: usize = 8;

/// A mismatch in the call that the ranks wait in.
pub fn in_call(job: &JobWaits<'_>, index: usize, source: SourceLookup<'_>) -> Option<Explanation> {
    let wait = &job.waits[index];
    if wait.queue == CallQueue::Collectives {
        return in_collective(job, index, wait.call().sequence);
    }
    // With several messages outstanding, the records do not show which send belongs to which receive.
    let [one, other] = &wait.waiters[..] else { return None };
    if one.first != one.last || other.first != other.last || job.may_be_sent(wait) {
        return None;
    }
    let sides = split(&[(one.rank(), one.first), (other.rank(), other.first)], |call| payload(call, 2))?;
    // Asynchronous messages with different tags can be unrelated.
    let least = blocking(one, source).min(blocking(other, source));
    let is_permanent = least == Blocking::Certain && wait.waiters.iter().all(is_live);
    let reason = WaitReason::Mismatch(sides);
    (least > Blocking::Unlikely).then(|| Explanation {
        wait: index,
        reason,
        suspects: Vec::new(),
        is_permanent,
    })
}

/// A mismatch in the previous call or in a later outstanding call, for a wait that has no other explanation.
pub fn near_call(job: &JobWaits<'_>, index: usize) -> Option<Explanation> {
    let wait = &job.waits[index];
    if wait.queue != CallQueue::Collectives {
        return None;
    }
    let sequence = wait.call().sequence;
    // Every member has completed the previous call, so the job may be able to continue.
    let previous = in_collective(job, index, sequence.saturating_sub(1))
        .map(|found| Explanation { is_permanent: false, ..found });
    let calls = wait.ranks().flat_map(|rank| job.collectives(wait, rank));
    let later: BTreeSet<_> = calls.map(|call| call.sequence).filter(|&later| later > sequence).collect();
    later.into_iter().take(LATER_CALLS).find_map(|later| in_collective(job, index, later)).or(previous)
}

fn in_collective(job: &JobWaits<'_>, index: usize, sequence: u64) -> Option<Explanation> {
    let wait = &job.waits[index];
    let members = job.members(wait);
    let only_call = |&rank: &u32| {
        let mut calls = job.collectives(wait, rank).filter(|call| call.sequence == sequence);
        // The calls of a batch have one number, and are not compared.
        calls.next().filter(|_| calls.next().is_none()).map(|call| (rank, call))
    };
    let calls: Vec<_> = members.iter().filter_map(only_call).collect();
    let sides = split(&calls, family).or_else(|| split(&calls, |call| payload(call, members.len())))?;
    let has_majority = 2 * sides[0].ranks.len() > members.len();
    let minority = sides[1..].iter().filter(|_| has_majority).flat_map(|side| side.ranks.iter().copied());
    // Some different calls do complete together, for example a barrier and a small all-reduce on NCCL. So the
    // mismatch is permanent only if no member is left that could still make a call.
    let is_stuck = |&rank: &u32| match job.waiter(rank, index) {
        Some(waiter) => waiter.last.sequence >= sequence,
        None => job.snapshot(rank).is_some_and(has_exited),
    };
    let is_permanent = members.iter().all(is_stuck)
        && wait.waiters.iter().all(Waiter::is_current)
        && wait.waiters.iter().any(is_live);
    Some(Explanation {
        wait: index,
        suspects: sorted(minority),
        reason: WaitReason::Mismatch(sides),
        is_permanent,
    })
}

/// The sides, largest first, if the calls have different keys. A call without a key is on no side.
fn split<'a, K: Ord>(
    calls: &[(u32, &'a Call)],
    key: impl Fn(&'a Call) -> Option<K>,
) -> Option<Vec<MismatchSide>> {
    let mut sides: BTreeMap<K, Vec<(u32, &Call)>> = BTreeMap::new();
    for &(rank, call) in calls {
        if let Some(key) = key(call) {
            sides.entry(key).or_default().push((rank, call));
        }
    }
    if sides.len() < 2 {
        return None;
    }
    let side = |calls: Vec<(u32, &Call)>| MismatchSide {
        ranks: sorted(calls.iter().map(|(rank, _)| *rank)),
        call: calls[0].1.clone(),
    };
    let mut sides: Vec<_> = sides.into_values().map(side).collect();
    sides.sort_by_key(|side| (Reverse(side.ranks.len()), side.ranks[0]));
    Some(sides)
}
