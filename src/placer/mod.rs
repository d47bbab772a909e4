//! This launcher's part in a job that may span nodes.

mod allocation;
#[cfg(test)]
mod cases;
mod flags;
mod grant;
mod nodes;
mod share;
mod step;

use std::time::Duration;

pub use self::flags::is_loopback;
pub use self::grant::Grant;
use crate::facts::slurm::{Place, Slurm};
use crate::model::finding::{Finding, codes};
use crate::model::source::Sourced;
use crate::request::{Request, Workers};

codes! {
    /// One of SLURM's variables is missing or malformed, so the job's nodes and tasks are not known.
    /// A container or wrapper usually passed on only some of them. Pass on every `SLURM_*` variable, or
    /// unset `SLURM_JOB_ID` and describe the job with `--nnodes`, `--node-rank` and `--master-addr`.
    UNREADABLE = "slurm-unreadable", Cluster, Job;
}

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

pub fn decide(request: &Request, slurm: Option<&Slurm>, host_name: &str) -> Assignment {
    let Some(slurm) = slurm else { return flags::part(request) };
    let part = match (&slurm.unreadable, &slurm.place) {
        (Some(problem), _) => flags::part(request).with(UNREADABLE.error(
            format!("this is SLURM job {}, but {problem}", slurm.job_id),
            "pass on all of SLURM's variables, or `unset SLURM_JOB_ID` to launch without them",
        )),
        (None, Place::Task(step)) => step::part(request, slurm, step),
        (None, _) => allocation::part(request, slurm, host_name),
    };
    let starts_workers = matches!(part.role, Role::SingleNode | Role::MultiNode(_));
    Assignment { grant: Grant::of(request, slurm).filter(|_| starts_workers), ..part }
}

impl Assignment {
    fn new(role: Role, nodes: u32, request: &Request) -> Self {
        let workers = request.shape.workers.clone();
        Self { role, nodes, workers, gpu_share: GpuShare::ONLY, grant: None, findings: Vec::new() }
    }

    fn alone(request: &Request) -> Self {
        Self::new(Role::SingleNode, 1, request)
    }

    fn with(mut self, finding: impl Into<Option<Finding>>) -> Self {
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
