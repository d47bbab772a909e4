//! Decides whether ranks that wait for each other can still continue.

use std::time::Duration;

use super::blocking::{Blocking, activity, blocking, has_other_caller, is_synchronising, is_synchronous};
use super::explain::{Explanation, WaitGraph, is_live};
use super::graph::{WaitEdge, find_cycle};
use super::operation::BATCH;
use super::waits::{Attendance, JobWaits, Waiter};
use super::{Dependency, SourceLookup, WaitReason, sorted};
use crate::model::snapshot::{CallProgress, CpuUse};
use crate::monitor::stacks::ThreadActivity;

/// A younger call may be about to return or complete, or may have completed while another rank was read.
const MINIMUM_AGE: Duration = Duration::from_secs(5);

/// The evidence that an edge's rank cannot take part in one call before another call completes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EdgeEvidence {
    Unlikely,
    Possible,
    /// The rank waits for its GPU, and has made both calls. This proves nothing for one rank. But if every
    /// edge of a cycle is like this, the ranks use the groups in different orders, which NCCL does not support.
    Ordered,
    Certain,
}

/// Explains a job in which every wait depends on another wait.
pub fn explain(job: &JobWaits<'_>, graph: &WaitGraph, source: SourceLookup<'_>) -> Option<Explanation> {
    use EdgeEvidence::{Certain, Ordered, Possible, Unlikely};
    let any_cycle = find_cycle(&graph.edges)?;
    let mut waiters = job.waits.iter().flat_map(|wait| &wait.waiters);
    let has_timing = waiters.any(|waiter| waiter.first.progress == CallProgress::Started);
    let youngest = job.waits.iter().map(|wait| wait.waiters.iter().map(|waiter| waiter.first.age).min());
    let is_old = youngest.map(|age| age >= Some(MINIMUM_AGE)).collect();
    let judge = EdgeJudge { job, source, has_timing, is_old };

    let judged: Vec<_> = graph.edges.iter().map(|edge| (*edge, judge.evidence(edge))).collect();
    let cycle_of = |accepts: &dyn Fn(&WaitEdge, EdgeEvidence) -> bool| {
        let accepted = judged.iter().filter(|(edge, evidence)| accepts(edge, *evidence));
        find_cycle(&accepted.map(|(edge, _)| *edge).collect::<Vec<_>>())
    };
    let proven = cycle_of(&|_, evidence| evidence == Certain)
        .or_else(|| cycle_of(&|edge, evidence| edge.is_queued && matches!(evidence, Certain | Ordered)));
    if let Some(steps) = proven {
        return Some(describe(job, &steps, !graph.has_unknown_member));
    }
    if let Some(steps) = cycle_of(&|_, evidence| matches!(evidence, Certain | Ordered | Possible)) {
        return Some(describe(job, &steps, false));
    }
    // There is no cycle of blocked ranks, so the root is a step whose ranks are not blocked.
    let step = any_cycle.iter().find(|step| step.iter().all(|edge| judge.evidence(edge) == Unlikely))?;
    Some(match step[0] {
        WaitEdge { from, is_queued: true, .. } => Explanation::stalled(job, from),
        WaitEdge { from, .. } => {
            Explanation::missing(from, step.iter().map(|edge| edge.rank).collect(), true)
        }
    })
}

struct EdgeJudge<'a> {
    job: &'a JobWaits<'a>,
    source: SourceLookup<'a>,
    has_timing: bool,
    /// For each wait, whether all its calls have the minimum age.
    is_old: Vec<bool>,
}

impl EdgeJudge<'_> {
    fn evidence(&self, edge: &WaitEdge) -> EdgeEvidence {
        let Some(waiter) = self.job.waiter(edge.rank, edge.to) else { return EdgeEvidence::Unlikely };
        let evidence = if edge.is_queued { self.queued(edge, waiter) } else { self.not_called(edge, waiter) };
        let can_be_permanent = self.is_old[edge.from] && waiter.last.age >= MINIMUM_AGE && is_live(waiter);
        if can_be_permanent || evidence == EdgeEvidence::Unlikely { evidence } else { EdgeEvidence::Possible }
    }

    fn not_called(&self, edge: &WaitEdge, waiter: &Waiter<'_>) -> EdgeEvidence {
        let wait = &self.job.waits[edge.from];
        // Only gloo's `recv` blocks the CPU, and it takes a buffered message at once.
        let is_in_receive =
            |other: &Waiter<'_>| activity(other.snapshot) == ThreadActivity::Collective("recv".into());
        let is_needed = self.job.attendance(wait, edge.rank) == Attendance::NotCalled
            && wait.call().operation != BATCH
            && (!self.job.may_be_sent(wait) || wait.waiters.iter().any(is_in_receive));
        match blocking(waiter, self.source) {
            Blocking::Certain if is_needed && !has_other_caller(waiter.snapshot) => EdgeEvidence::Certain,
            Blocking::Certain | Blocking::Possible => EdgeEvidence::Possible,
            Blocking::Unlikely => EdgeEvidence::Unlikely,
        }
    }

    /// On NCCL, a synchronous call delays the rank's later calls on the GPU, wherever its CPU is.
    fn queued(&self, edge: &WaitEdge, waiter: &Waiter<'_>) -> EdgeEvidence {
        let Waiter { snapshot, first, .. } = waiter;
        let is_behind_kernel = self.has_timing && first.progress == CallProgress::Enqueued;
        if !self.is_old[edge.from] || is_behind_kernel {
            return EdgeEvidence::Unlikely;
        }
        // A busy rank with outstanding messages is normal in a pipeline.
        let waits_for_gpu =
            is_synchronising(snapshot) || first.partner.is_none() && snapshot.cpu == Some(CpuUse::Busy);
        match (is_synchronous(first, self.source), blocking(waiter, self.source)) {
            (Some(true), _) if !has_other_caller(snapshot) => EdgeEvidence::Certain,
            (Some(false), _) | (None, Blocking::Unlikely) => EdgeEvidence::Unlikely,
            _ if waits_for_gpu => EdgeEvidence::Ordered,
            _ => EdgeEvidence::Possible,
        }
    }
}

fn describe(job: &JobWaits<'_>, steps: &[Vec<WaitEdge>], is_permanent: bool) -> Explanation {
    let ranks = |step: &[WaitEdge]| sorted(step.iter().map(|edge| edge.rank));
    let previous_steps = steps.iter().cycle().skip(steps.len() - 1);
    let dependency = |(previous, step): (&Vec<WaitEdge>, &Vec<WaitEdge>)| Dependency {
        ranks: ranks(previous),
        call: job.waiter(previous[0].rank, previous[0].to).map(|waiter| waiter.first.clone()),
        awaited: ranks(step),
    };
    Explanation {
        wait: steps[0][0].from,
        reason: WaitReason::Cycle(previous_steps.zip(steps).map(dependency).collect()),
        suspects: ranks(&steps.concat()),
        is_permanent,
    }
}
