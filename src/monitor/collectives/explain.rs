//! Decides for each wait whether its cause is in that call, or in a call that a member waits in.

use super::blocking::{Blocking, blocking};
use super::graph::WaitEdge;
use super::operation::{BATCH, is_send, needs_every_member};
use super::waits::{Attendance, CallQueue, JobWaits, Wait, Waiter, has_completed_later_call};
use super::{Absent, SourceLookup, WaitReason, mismatch, sorted};
use crate::model::snapshot::{CallProgress, GpuCondition, RankSnapshot};
use crate::model::stacks::RankState;

/// A possible root.
pub struct Explanation {
    pub wait: usize,
    pub reason: WaitReason,
    pub suspects: Vec<u32>,
    pub is_permanent: bool,
}

/// Every wait has an explanation, or an edge to another wait, or both.
#[derive(Default)]
pub struct WaitGraph {
    pub explanations: Vec<Explanation>,
    pub edges: Vec<WaitEdge>,
    pub has_unknown_member: bool,
}

impl Explanation {
    /// The explanation with the lowest number is reported.
    pub fn priority(&self, job: &JobWaits<'_>) -> u8 {
        let is_current = || job.waits[self.wait].waiters.iter().any(Waiter::is_current);
        match &self.reason {
            WaitReason::Mismatch(_) if self.is_permanent => 0,
            _ if self.is_permanent => 1,
            WaitReason::Mismatch(_) if is_current() => 2,
            WaitReason::Exited(_)
                if is_current() && self.suspects.iter().any(|&rank| !has_error(job, rank)) =>
            {
                3
            }
            WaitReason::Missing(_) if !self.suspects.is_empty() => 4,
            WaitReason::Cycle(_) => 5,
            _ if !self.suspects.is_empty() => 6,
            _ => 7,
        }
    }

    pub fn missing(wait: usize, ranks: Vec<u32>, is_certain: bool) -> Self {
        let ranks = sorted(ranks);
        let reason = WaitReason::Missing(Absent { ranks: ranks.clone(), is_certain });
        Self { wait, reason, suspects: ranks, is_permanent: false }
    }

    pub fn stalled(job: &JobWaits<'_>, index: usize) -> Self {
        let wait = &job.waits[index];
        let is_faulty = |&rank: &u32| {
            job.snapshot(rank)
                .is_some_and(|snapshot| matches!(snapshot.gpu_health, Some(GpuCondition::Faulty(_))))
        };
        let mut suspects = sorted(job.members(wait).into_iter().filter(is_faulty));
        let in_call = |progress| {
            let is_in_call = |waiter: &&Waiter<'_>| {
                wait.queue != CallQueue::Collectives || waiter.first.sequence == wait.call().sequence
            };
            wait.waiters.iter().filter(is_in_call).filter(move |waiter| waiter.first.progress == progress)
        };
        if suspects.is_empty() && in_call(CallProgress::Started).next().is_some() {
            suspects = sorted(in_call(CallProgress::Enqueued).map(Waiter::rank));
        }
        Self { wait: index, reason: WaitReason::Stalled, suspects, is_permanent: false }
    }
}

pub fn all(job: &JobWaits<'_>, source: SourceLookup<'_>) -> WaitGraph {
    let mut graph = WaitGraph::default();
    for (index, wait) in job.waits.iter().enumerate() {
        if matches!(wait.queue, CallQueue::FromAnyRank { .. }) {
            graph.explanations.push(Explanation::missing(index, Vec::new(), false));
            continue;
        }
        let members = AbsentMembers::of(job, wait);
        let edges = edges(job, index, &members);
        let mismatch = mismatch::in_call(job, index, source);
        let found = explain(job, index, &members, !edges.is_empty(), source);
        // A rank that received an error may only be the first to notice a mismatch.
        let is_unexplained = found.as_ref().is_some_and(|found| match &found.reason {
            WaitReason::Stalled => found.suspects.is_empty(),
            WaitReason::Exited(absent) => absent.ranks.iter().all(|&rank| has_error(job, rank)),
            _ => false,
        });
        match mismatch.or_else(|| is_unexplained.then(|| mismatch::near_call(job, index)).flatten()) {
            Some(mismatch) if is_unexplained => graph.explanations.push(mismatch),
            mismatch => graph.explanations.extend(mismatch.into_iter().chain(found)),
        }
        graph.has_unknown_member |= !members.unknown.is_empty();
        graph.edges.extend(edges);
    }
    graph
}

/// The members that have not made a call, or may not have.
#[derive(Default)]
struct AbsentMembers {
    /// They wait in another call.
    waiting: Vec<u32>,
    running: Vec<u32>,
    exited: Vec<u32>,
    /// They may have finished their part before they exited, or exited because of another rank.
    exited_uncertain: Vec<u32>,
    unknown: Vec<u32>,
}

impl AbsentMembers {
    fn of(job: &JobWaits<'_>, wait: &Wait<'_>) -> Self {
        let mut members = Self::default();
        let mut calls = wait.waiters.iter().flat_map(|waiter| [waiter.first, waiter.last]);
        let needs_all = calls.any(|call| needs_every_member(call) || is_send(call));
        for rank in job.members(wait) {
            let attendance = job.attendance(wait, rank);
            let is_exited = job.snapshot(rank).is_some_and(has_exited);
            let is_needed = || match attendance {
                Attendance::NotCalled => !job.may_be_sent(wait),
                _ => needs_all,
            };
            let waits = job.waits_of(rank);
            // An exited rank had been waiting only if its call or the rank itself reported an error.
            let is_waiting = waits.iter().any(|waiter| {
                !is_exited || has_error(job, rank) || waiter.first.progress == CallProgress::Failed
            });
            let list = match attendance {
                Attendance::Called => continue,
                _ if is_waiting => &mut members.waiting,
                _ if is_exited && is_needed() && !has_error(job, rank) => &mut members.exited,
                _ if is_exited => &mut members.exited_uncertain,
                Attendance::NotCalled => &mut members.running,
                Attendance::Unknown => &mut members.unknown,
            };
            list.push(rank);
        }
        members
    }
}

fn edges(job: &JobWaits<'_>, from: usize, members: &AbsentMembers) -> Vec<WaitEdge> {
    let edge = |to: &Waiter<'_>, is_queued| WaitEdge { from, to: to.wait, rank: to.rank(), is_queued };
    if !members.waiting.is_empty() || !members.running.is_empty() {
        return members
            .waiting
            .iter()
            .flat_map(|&rank| job.waits_of(rank))
            .map(|to| edge(to, false))
            .collect();
    }
    let waiters = job.waits[from].waiters.iter();
    waiters.filter_map(|waiter| queued_behind(job, waiter)).map(|to| edge(to, true)).collect()
}

/// The rank's oldest outstanding call, if this call may have to wait for it on the GPU.
fn queued_behind<'a>(job: &'a JobWaits<'a>, waiter: &Waiter<'_>) -> Option<&'a Waiter<'a>> {
    let waits = job.waits_of(waiter.rank()).iter();
    let blocking = waits.filter(|other| !has_completed_later_call(other.snapshot, other.first));
    let oldest = blocking.max_by_key(|other| other.first.age)?;
    let is_same_batch = job.waits[oldest.wait].group == job.waits[waiter.wait].group
        && oldest.first.partner.is_some()
        && waiter.first.partner.is_some()
        && oldest.first.sequence == waiter.first.sequence;
    let has_started = waiter.first.progress == CallProgress::Started;
    (oldest.first.age > waiter.first.age && !is_same_batch && !has_started).then_some(oldest)
}

fn explain(
    job: &JobWaits<'_>,
    index: usize,
    members: &AbsentMembers,
    has_edges: bool,
    source: SourceLookup<'_>,
) -> Option<Explanation> {
    let wait = &job.waits[index];
    let exited = |ranks: &[u32], is_certain| Explanation {
        wait: index,
        reason: WaitReason::Exited(Absent { ranks: sorted(ranks.iter().copied()), is_certain }),
        suspects: sorted(ranks.iter().copied()),
        is_permanent: false,
    };
    if !members.exited.is_empty() {
        // A message that no rank waits for does not stop the job.
        let enough =
            if wait.queue == CallQueue::Collectives { Blocking::Possible } else { Blocking::Certain };
        let is_blocked = |waiter: &Waiter<'_>| is_live(waiter) && blocking(waiter, source) >= enough;
        let is_permanent = wait.call().operation != BATCH && wait.waiters.iter().any(is_blocked);
        Some(Explanation { is_permanent, ..exited(&members.exited, true) })
    } else if !members.running.is_empty() {
        Some(Explanation::missing(index, members.running.clone(), !job.may_be_sent(wait)))
    } else if has_edges {
        None
    } else if !members.unknown.is_empty() {
        Some(Explanation::missing(index, members.unknown.clone(), false))
    } else if !members.exited_uncertain.is_empty() {
        let mut found = exited(&members.exited_uncertain, false);
        // A rank that received an error and left no records has probably waited in this call too.
        found
            .suspects
            .retain(|&rank| !has_error(job, rank) || job.attendance(wait, rank) == Attendance::NotCalled);
        Some(found)
    } else {
        Some(Explanation::stalled(job, index))
    }
}

/// Whether the rank still runs and still expects the call to complete.
pub fn is_live(waiter: &Waiter<'_>) -> bool {
    !has_exited(waiter.snapshot) && waiter.last.progress != CallProgress::Failed && waiter.is_current()
}

pub fn has_exited(snapshot: &RankSnapshot) -> bool {
    snapshot.state == RankState::Exited
}

fn has_error(job: &JobWaits<'_>, rank: u32) -> bool {
    job.snapshot(rank).is_some_and(|snapshot| snapshot.error.is_some())
}
