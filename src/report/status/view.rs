//! The answers of a job's launchers, combined and analysed.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::health::GpuEvent;
use crate::model::snapshot::RankSnapshot;
use crate::model::status::{JobStatus, NodeStatus, RankStatus, ShownState};
use crate::monitor::collectives::Analysis;
use crate::monitor::job_state::{self, JobProgress};
use crate::monitor::response;
use crate::monitor::slow::{self, SampleAnalysis};
use crate::report::hang::JobSnapshot;
use crate::report::slow::SampleReport;

pub struct JobView<'a> {
    pub status: &'a JobStatus,
    pub progress: JobProgress,
    /// Has every rank of the latest attempt, and none while its workers are being started.
    pub snapshot: JobSnapshot,
    /// The ranks whose launcher answered.
    answers: BTreeMap<u32, &'a RankStatus>,
    sample: Option<(SampleAnalysis, Duration)>,
}

impl<'a> JobView<'a> {
    /// `sampled` is the time of `--sample`.
    pub fn new(status: &'a JobStatus, sampled: Option<Duration>) -> Self {
        // Ranks that are about to start must not be shown as unreachable.
        let nodes = if status.starting_attempt().is_some() { &[] } else { &status.nodes[..] };
        let nodes: Vec<_> = NodeStatus::of_latest_attempt(nodes).collect();
        let world_size = nodes.iter().map(|node| node.world_size).max().unwrap_or(0);
        let ranks = nodes.iter().flat_map(|node| &node.ranks);
        let answers: BTreeMap<_, _> = ranks.map(|rank| (rank.snapshot.rank, rank)).collect();
        let snapshots = answers.values().map(|rank| rank.snapshot.clone()).collect();
        let progress = job_state::job_progress(&status.nodes);
        let samples: Vec<_> = nodes.iter().flat_map(|node| node.samples.clone()).collect();
        let sample =
            sampled.filter(|_| world_size > 0).map(|time| (slow::analyse(&samples, world_size), time));
        let snapshot = JobSnapshot::new(snapshots, world_size);
        Self { status, progress, snapshot, answers, sample }
    }

    /// Every rank in order, with its launcher's answer if there is one.
    pub fn ranks(&self) -> impl Iterator<Item = (&RankSnapshot, Option<&'a RankStatus>)> {
        self.snapshot.ranks.iter().map(|snapshot| (snapshot, self.answers.get(&snapshot.rank).copied()))
    }

    /// Why the ranks wait, if the job makes no progress.
    pub fn analysis(&self) -> Option<&Analysis> {
        let is_shown = |analysis: &&Analysis| {
            self.status.state == ShownState::Hung || response::is_worth_showing(analysis)
        };
        self.snapshot.analysis.as_ref().filter(is_shown)
    }

    /// Oldest first.
    pub fn gpu_events(&self) -> Vec<&'a GpuEvent> {
        let mut events: Vec<_> = self.status.nodes.iter().flat_map(|node| &node.gpu_events).collect();
        events.sort_by_key(|event| event.time);
        events
    }

    pub fn sample_report(&self) -> Option<SampleReport<'_>> {
        let (analysis, duration) = self.sample.as_ref()?;
        let hosts = self.answers.iter().map(|(rank, answer)| (*rank, answer.snapshot.host.as_str()));
        let gpus = self.answers.iter().filter_map(|(rank, answer)| Some((*rank, answer.current_gpu()?)));
        Some(SampleReport { analysis, duration: *duration, hosts: hosts.collect(), gpus: gpus.collect() })
    }
}
