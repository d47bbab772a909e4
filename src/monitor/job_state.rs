//! The state that `status` shows, from the answers of a job's launchers.

use super::progress;
use crate::model::history::JobPhase;
use crate::model::status::{NodeStatus, ShownState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobProgress {
    /// The job makes progress, or is not watched.
    Normal,
    /// A collective has been outstanding for a while. That is often healthy.
    Waiting,
    /// The watch reports this as a hang.
    Hung,
}

/// From the launchers that answered `status`. The others make no progress.
pub fn job_progress(nodes: &[NodeStatus]) -> JobProgress {
    match progress::reason(nodes.iter().filter_map(|node| node.progress)) {
        None => JobProgress::Normal,
        Some(reason) if reason.is_timeout() || nodes.iter().any(|node| node.has_reported_hang) => {
            JobProgress::Hung
        }
        Some(_) => JobProgress::Waiting,
    }
}

/// `phase` and `attempt` are those of the launcher that was asked. Its phase is `Running` from the end of the
/// rendezvous, and another launcher can be the first to stop its workers.
pub fn shown_state(phase: JobPhase, attempt: u32, nodes: &[NodeStatus]) -> ShownState {
    match phase {
        JobPhase::Starting => ShownState::Starting,
        JobPhase::Restarting => ShownState::Restarting,
        JobPhase::Stopping => ShownState::Stopping,
        JobPhase::Running if nodes.iter().any(|node| node.attempt == attempt && node.is_stopping) => {
            ShownState::Stopping
        }
        JobPhase::Running if job_progress(nodes) == JobProgress::Hung => ShownState::Hung,
        JobPhase::Running if all_workers_have_started(attempt, nodes) => ShownState::Running,
        JobPhase::Running if attempt == 0 => ShownState::Starting,
        JobPhase::Running => ShownState::Restarting,
    }
}

/// A launcher that did not answer does not count.
fn all_workers_have_started(attempt: u32, nodes: &[NodeStatus]) -> bool {
    nodes.iter().any(|node| node.has_started(attempt)) && !nodes.iter().any(|node| node.is_late_for(attempt))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::snapshot::RankSnapshot;
    use crate::model::stacks::RankState;
    use crate::model::status::RankStatus;

    /// A launcher with one rank in this attempt.
    fn node(attempt: u32, pid: Option<i32>) -> NodeStatus {
        let snapshot = RankSnapshot::new(0, String::new(), RankState::Unguarded);
        let rank =
            RankStatus { snapshot, pid, host_memory: None, collectives: None, since_output: None, gpu: None };
        NodeStatus { attempt, world_size: 2, ranks: vec![rank], ..NodeStatus::default() }
    }

    #[test]
    fn a_job_runs_when_all_launchers_that_answer_have_started_their_workers() {
        use ShownState::{Restarting, Running, Starting, Stopping};

        let idle = NodeStatus::default;
        let started = |attempt| node(attempt, Some(7));
        let stopping = |attempt| NodeStatus { is_stopping: true, ..started(attempt) };
        let assigned = |attempt, node| NodeStatus { assigned_attempt: Some(attempt), ..node };
        let cases = [
            ("one node, before its workers", 0, vec![idle()], Starting),
            ("one node, before their pids", 0, vec![node(0, None)], Starting),
            ("one node", 0, vec![started(0)], Running),
            ("the workers of the earlier attempt", 1, vec![stopping(0)], Restarting),
            ("a late node", 0, vec![assigned(0, started(0)), assigned(0, idle())], Starting),
            ("a late restart", 1, vec![assigned(1, started(1)), assigned(1, stopping(0))], Restarting),
            ("a failure beside a late node", 0, vec![stopping(0), assigned(0, idle())], Stopping),
            ("a node that waits to join", 0, vec![assigned(0, started(0)), idle()], Running),
            ("a removed node", 1, vec![assigned(1, started(1)), assigned(0, stopping(0))], Running),
        ];
        for (name, attempt, nodes, expected) in cases {
            assert_eq!(shown_state(JobPhase::Running, attempt, &nodes), expected, "{name}");
        }
    }
}
