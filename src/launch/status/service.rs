//! What one launcher knows about its workers and its job, for any thread to ask.

use std::sync::{Arc, OnceLock};

use super::identity;
use super::workers::WorkerSources;
use crate::launch::preflight::Preflight;
use crate::launch::records::SharedHistory;
use crate::launch::runner::Runner;
use crate::model::history::JobHistory;
use crate::model::status::{JobIdentity, JobStatus, NodeStatus, StatusQuery};
use crate::monitor::job_state::{self, JobProgress};
use crate::status::server::{self, JobSource};

/// Asks all launchers of a multi-node job.
pub trait OtherLaunchers: Send + Sync {
    /// The answers that came in time, including this launcher's. Empty if the coordinator is unreachable.
    fn statuses(&self, query: StatusQuery) -> Vec<NodeStatus>;
}

#[derive(Clone)]
pub struct StatusService(Arc<StatusSources>);

struct StatusSources {
    identity: JobIdentity,
    history: SharedHistory,
    workers: OnceLock<WorkerSources>,
    others: OnceLock<Arc<dyn OtherLaunchers>>,
}

impl StatusService {
    /// Opens the socket through which `gpulaunch status` finds this launcher.
    pub fn start(preflight: &Preflight<'_>, history: SharedHistory) -> Self {
        let Preflight { request, plan, facts, .. } = preflight;
        let identity = identity::of_launcher(request, &plan.assignment.role, facts.node_name());
        let service = Self(Arc::new(StatusSources {
            identity,
            history,
            workers: OnceLock::new(),
            others: OnceLock::new(),
        }));
        server::start(service.clone());
        service
    }

    /// Only the first call has an effect.
    pub fn attach(&self, runner: &Runner) {
        self.0.workers.get_or_init(|| WorkerSources::of(runner));
    }

    pub fn connect(&self, others: Arc<dyn OtherLaunchers>) {
        self.0.others.get_or_init(|| others);
    }

    /// Blocks for at most [`StatusQuery::time_limit`].
    pub fn local(&self, query: StatusQuery) -> NodeStatus {
        let workers = self.0.workers.get().and_then(|workers| workers.read(query));
        NodeStatus {
            host: self.0.identity.host.clone(),
            pid: self.0.identity.pid,
            ..workers.unwrap_or_default()
        }
    }

    fn ask_others(&self, query: StatusQuery) -> Option<Vec<NodeStatus>> {
        Some(self.0.others.get()?.statuses(query)).filter(|nodes| !nodes.is_empty())
    }
}

impl JobSource for StatusService {
    fn identity(&self) -> JobIdentity {
        let (JobHistory { run_id, started_at, .. }, own) = (self.0.history.get(), self.0.identity.clone());
        JobIdentity { run_id: run_id.or(own.run_id), started_at, ..own }
    }

    /// Reading the flight recorders costs the ranks time. So the launchers are first asked without that,
    /// and asked again only if the job makes no progress.
    fn status(&self, query: StatusQuery) -> JobStatus {
        let all = self.ask_others(query);
        let has_others = all.is_some();
        let mut nodes = all.unwrap_or_else(|| vec![self.local(query)]);
        let progress = job_state::job_progress(&nodes);
        if matches!(progress, JobProgress::Waiting | JobProgress::Hung) {
            let query = query.with_calls(progress == JobProgress::Hung);
            let again = has_others.then(|| self.ask_others(query)).flatten();
            for later in again.unwrap_or_else(|| vec![self.local(query)]) {
                let is_same = |node: &&mut NodeStatus| (&node.host, node.pid) == (&later.host, later.pid);
                if let Some(node) = nodes.iter_mut().find(is_same) {
                    *node = NodeStatus { samples: std::mem::take(&mut node.samples), ..later };
                }
            }
        }
        let is_coordinator_unreachable = self.0.others.get().is_some() && !has_others;
        let JobHistory { phase, attempts, restarts, spares, .. } = self.0.history.get();
        let attempt = attempts.last().map_or(0, |attempt| attempt.number);
        let state = job_state::shown_state(phase, attempt, &nodes);
        JobStatus {
            identity: self.identity(),
            state,
            attempts,
            restarts,
            spares,
            nodes,
            is_coordinator_unreachable,
        }
    }
}
