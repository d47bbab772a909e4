//! What `gpulaunch status` asks of the launchers, and what they answer.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::health::{GpuEvent, GpuReading};
use super::history::{AttemptRecord, Timestamp};
use super::progress::NodeProgress;
use super::sample::RankSample;
use super::snapshot::RankSnapshot;

/// The limits of `--sample`.
pub const SHORTEST_SAMPLE: Duration = Duration::from_secs(1);
pub const LONGEST_SAMPLE: Duration = Duration::from_secs(600);
/// A GPU is read every few seconds, so an older reading means that its driver does not answer.
pub const OLDEST_READING_MS: u64 = 10_000;
/// Time to read /proc and the source files, after the ranks have answered.
const READING_TIME: Duration = Duration::from_millis(1500);
/// How much longer than the sample a guard may need.
pub const SAMPLE_MARGIN: Duration = Duration::from_secs(3);
/// How much longer than [`StatusQuery::time_limit`] a launcher waits for the coordinator.
pub const COORDINATOR_MARGIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StatusQuery {
    /// Whole stacks. Otherwise, and without `calls`, a stack has only one frame.
    pub stacks: bool,
    /// For how long the ranks are sampled, to find a slow rank.
    pub sample: Option<Duration>,
    /// The calls in the flight recorders, which only a job without progress needs.
    pub calls: bool,
    /// With `calls`, the line that made each call.
    pub call_frames: bool,
}

impl StatusQuery {
    /// How long a launcher waits for its ranks to answer.
    pub fn rank_timeout(&self) -> Duration {
        Duration::from_secs(if self.calls { 3 } else { 1 })
    }

    /// How long one launcher may need to answer.
    pub fn time_limit(&self) -> Duration {
        let sampling = self.sampling_time().map(|time| time + SAMPLE_MARGIN);
        sampling.unwrap_or_default() + self.rank_timeout() + READING_TIME
    }

    /// How long a launcher may need to answer for its whole job. It waits for the coordinator, may then
    /// read its own workers, and may then ask again for the calls.
    pub fn job_time_limit(&self) -> Duration {
        2 * (self.time_limit() + self.with_calls(true).time_limit() + COORDINATOR_MARGIN)
    }

    pub fn sampling_time(&self) -> Option<Duration> {
        self.sample.map(|time| time.min(LONGEST_SAMPLE))
    }

    /// The second query for a job that makes no progress.
    pub fn with_calls(self, call_frames: bool) -> Self {
        Self { calls: true, call_frames, sample: None, ..self }
    }
}

/// One launcher's answer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub host: String,
    pub pid: u32,
    /// The number of its latest attempt.
    pub attempt: u32,
    /// Of that attempt. 0 before the first attempt.
    pub world_size: u32,
    /// The latest attempt that the coordinator has told it to start. Absent for a spare and a single node.
    pub assigned_attempt: Option<u32>,
    /// It has signalled its workers to end.
    pub is_stopping: bool,
    /// Absent if it has no workers, or does not watch for hangs.
    pub progress: Option<NodeProgress>,
    /// It has reported a hang that cannot resolve.
    pub has_reported_hang: bool,
    /// Empty while it has no workers.
    pub ranks: Vec<RankStatus>,
    /// Empty without `--sample`.
    pub samples: Vec<RankSample>,
    pub gpu_events: Vec<GpuEvent>,
}

impl NodeStatus {
    pub fn has_started(&self, attempt: u32) -> bool {
        self.attempt == attempt && self.world_size > 0 && self.ranks.iter().all(|rank| rank.pid.is_some())
    }

    /// The coordinator has told it to start workers in this attempt, and they do not exist yet.
    pub fn is_late_for(&self, attempt: u32) -> bool {
        self.assigned_attempt == Some(attempt) && !self.has_started(attempt)
    }

    /// The launchers that have workers in the latest attempt. A spare has none, or those of an earlier attempt.
    pub fn of_latest_attempt(nodes: &[Self]) -> impl Iterator<Item = &Self> {
        let with_workers = nodes.iter().filter(|node| node.world_size > 0);
        let latest = with_workers.clone().map(|node| node.attempt).max();
        with_workers.filter(move |node| Some(node.attempt) == latest)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankStatus {
    pub snapshot: RankSnapshot,
    pub pid: Option<i32>,
    /// The resident memory of that process, in bytes.
    pub host_memory: Option<u64>,
    /// How many collectives it has completed.
    pub collectives: Option<u64>,
    /// Absent if it has written nothing in this attempt.
    pub since_output: Option<Duration>,
    pub gpu: Option<GpuReading>,
}

impl RankStatus {
    /// The reading of its GPU, unless that is too old to describe the GPU.
    pub fn current_gpu(&self) -> Option<&GpuReading> {
        self.gpu.as_ref().filter(|reading| reading.age_ms <= OLDEST_READING_MS)
    }
}

/// What a launcher knows about its job without asking a worker or another launcher.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobIdentity {
    /// The same for all launchers of one job. Different jobs can have the same run id.
    pub key: String,
    /// Absent until it is known.
    pub run_id: Option<String>,
    pub slurm_job: Option<String>,
    /// Of the launcher that answered.
    pub host: String,
    pub pid: u32,
    pub started_at: Timestamp,
    /// The user's program and its arguments, as a shell line.
    pub command: String,
    /// This launcher only starts the others, through `srun`.
    pub is_dispatcher: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ShownState {
    Starting,
    Running,
    Hung,
    Restarting,
    Stopping,
}

impl ShownState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Hung => "hung",
            Self::Restarting => "restarting",
            Self::Stopping => "stopping",
        }
    }
}

/// One launcher's answer for its whole job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobStatus {
    pub identity: JobIdentity,
    pub state: ShownState,
    pub attempts: Vec<AttemptRecord>,
    /// How many of `--max-restarts` have been used.
    pub restarts: u32,
    /// The hosts that are ready to replace a node.
    pub spares: Vec<String>,
    /// The launchers that answered in time.
    pub nodes: Vec<NodeStatus>,
    /// If so, `nodes` has only the launcher that was asked.
    pub is_coordinator_unreachable: bool,
}

impl JobStatus {
    pub fn starting(identity: JobIdentity) -> Self {
        let (attempts, spares, nodes) = Default::default();
        let state = ShownState::Starting;
        Self { identity, state, attempts, restarts: 0, spares, nodes, is_coordinator_unreachable: false }
    }

    /// The number of the attempt whose rendezvous is over and whose workers are being started.
    pub fn starting_attempt(&self) -> Option<u32> {
        let attempt = self.attempts.last().filter(|attempt| attempt.ended_at.is_none())?;
        matches!(self.state, ShownState::Starting | ShownState::Restarting).then_some(attempt.number)
    }

    pub fn ranks(&self) -> impl Iterator<Item = &RankStatus> {
        self.nodes.iter().flat_map(|node| &node.ranks)
    }
}

/// A launcher of this user that gave no usable answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SilentLauncher {
    pub host: String,
    pub pid: u32,
    pub reason: SilenceReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SilenceReason {
    /// By a signal or a debugger.
    Stopped,
    NoAnswer,
    OtherVersion,
}

/// The result of one search for jobs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FoundJobs {
    pub jobs: Vec<JobStatus>,
    pub silent: Vec<SilentLauncher>,
}
