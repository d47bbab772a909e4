//! This launcher's role in its job, as a placer assigns it.

use std::time::Duration;

use crate::facts::gpu::{Driver, Gpus};
use crate::model::finding::Finding;
use crate::model::source::Sourced;
use crate::request::{Request, Workers};

/// What this launcher does, decided before any GPU is looked at.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub role: Role,
    /// The most nodes that the job can have.
    pub nodes: u32,
    /// To be planned in place of the request's count. `PerNode` is what this launcher starts, `Total`
    /// has yet to be divided by `nodes`, and one worker a GPU means a GPU of this launcher's [`GpuShare`].
    pub workers: Option<Sourced<Workers>>,
    pub gpu_share: GpuShare,
    /// The GPUs that SLURM gave this launcher, where it says.
    pub grant: Option<Grant>,
    pub findings: Vec<Finding>,
}

/// Our place among the launchers of this job that see the same GPUs, as the tasks of `srun` may.
///
/// A launcher's share is `visible / of` GPUs. With `n` workers, their `LOCAL_RANK`s (and GPUs) are
/// `index * n..(index + 1) * n`, and `LOCAL_WORLD_SIZE` is `of * n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuShare {
    pub index: u32,
    pub of: u32,
}

impl GpuShare {
    pub const ONLY: Self = Self { index: 0, of: 1 };
}

/// The GPUs that the scheduler gave this launcher.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    /// For all the step's tasks on this node.
    pub on_node: u32,
    /// How many of them this launcher should see.
    pub visible: u32,
    /// It sees only some of them, and not by the choice of `gpu_ids`.
    pub is_bound: bool,
    /// The indices of all `on_node`, where SLURM gives them.
    pub(super) indices: Option<Vec<usize>>,
    /// The mask in force names only granted GPUs, so it is not to blame if one is not there.
    pub(super) mask_is_sound: bool,
}

impl Assignment {
    pub(super) fn new(role: Role, nodes: u32, request: &Request) -> Self {
        let workers = request.shape.workers.clone();
        Self { role, nodes, workers, gpu_share: GpuShare::ONLY, grant: None, findings: Vec::new() }
    }

    pub(super) fn single_node(request: &Request) -> Self {
        Self::new(Role::SingleNode, 1, request)
    }

    /// How many GPUs the driver shows and how many it should, where the node is to blame for the gap.
    pub fn shortfall(&self, gpus: &Gpus) -> Option<(u32, u32)> {
        let grant = self.grant.as_ref().filter(|_| !matches!(gpus.visible, Driver::Assumed { .. }))?;
        let seen = if grant.mask_is_sound { &gpus.visible } else { gpus.unmasked.as_ref()? };
        Some((seen.count()?, grant.visible)).filter(|(seen, granted)| seen < granted)
    }

    pub(super) fn with(mut self, finding: impl Into<Option<Finding>>) -> Self {
        self.findings.extend(finding.into());
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// The whole job runs under this launcher.
    SingleNode,
    /// One of several launchers, which meet before any starts a worker.
    MultiNode(Box<RendezvousPlan>),
    /// Starts no worker itself, but one launcher a node through `srun`.
    Dispatcher(Dispatch),
    /// A task of `srun` that the job, as asked for, leaves out. It has nothing to do.
    Idle,
}

impl Role {
    /// False for all but the first of the launchers whose output goes to one place.
    pub fn is_first_to_print(&self) -> bool {
        !matches!(self, Self::MultiNode(plan) if plan.placer.merges_output && plan.is_coordinator != Some(true))
    }
}

/// Where launchers meet, and whom they wait for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RendezvousPlan {
    pub host: Sourced<String>,
    pub port: Sourced<u16>,
    /// Where to meet when `port` is taken, in order. Only a port that we chose has any.
    pub spare_ports: Vec<u16>,
    /// Static flags name the port of torch's store, so the roll call hands it over to rank 0.
    pub store_takes_port: bool,
    /// Tells this job's launchers from another's.
    pub job_key: String,
    /// `TORCHELASTIC_RUN_ID`
    pub run_id: String,
    /// How many launchers: one a node, or one a task under `srun`.
    pub min_launchers: u32,
    pub max_launchers: u32,
    /// This launcher's place among them, where flags or SLURM give one.
    pub rank: Option<Sourced<u32>>,
    pub placer: PlacerProperties,
    /// Who is expected, by place, where the scheduler says. Else empty.
    pub expected_hosts: Vec<String>,
    /// Whether this launcher hosts the meeting, where that is not left to the address.
    pub is_coordinator: Option<bool>,
    /// `--local-addr`
    pub advertised_addr: Option<String>,
    pub join_timeout: Duration,
    pub last_call_timeout: Duration,
}

/// How a placer runs the launchers of one job. The rest of the program asks for one of these
/// properties, and never for the placer's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlacerProperties {
    /// The output of all launchers goes to one place, so only one prints what concerns the whole job.
    pub merges_output: bool,
    /// One command starts all launchers, so they can wait for each other even in `check`.
    pub starts_all_launchers: bool,
    /// A launcher that has exited can be started again, so the others wait for it.
    pub launchers_can_return: bool,
    /// A launcher is a task, and the tasks on one host form one node. Otherwise a launcher is a node.
    pub launchers_are_tasks: bool,
}

impl PlacerProperties {
    /// A person, a script or Kubernetes starts each launcher, and its flags give its place.
    pub const FLAGS: Self = Self {
        merges_output: false,
        starts_all_launchers: false,
        launchers_can_return: true,
        launchers_are_tasks: false,
    };
    pub const SRUN: Self = Self {
        merges_output: true,
        starts_all_launchers: true,
        launchers_can_return: false,
        launchers_are_tasks: true,
    };
}

/// The step to ask `srun` for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dispatch {
    pub hosts: Vec<String>,
    /// The shell of `srun --pty` holds the job's resources, so the step has to share them.
    pub overlap: bool,
}
