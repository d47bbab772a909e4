//! The nodes that were asked for against the nodes that SLURM gave.

use crate::model::finding::{Finding, codes};
use crate::model::source::Source;
use crate::placer::assignment::Assignment;
use crate::placer::flags;
use crate::request::{Request, Workers};
use crate::text::count;

codes! {
    /// More nodes were asked for than SLURM allocated, so the job would wait for nodes that never come.
    /// Allocate more (`#SBATCH --nodes`), ask for fewer, or add `--fit`. To join launchers of several
    /// SLURM jobs on purpose, add `--allow slurm-too-few-nodes`.
    TOO_FEW = "slurm-too-few-nodes", Shape, Job;

    /// `--fit` replaced the number of nodes or workers that was asked for with what SLURM allocated.
    pub FITTED = "slurm-fitted", Shape, Job;

    /// The job uses less than SLURM allocated, because an option or a config says so. Under `srun`, one
    /// node means that every task runs a separate job. This is a warning where only accelerate's default
    /// config says so, which is rarely meant: add `--fit` or `--no-config`.
    pub UNUSED = "slurm-allocation-unused", Shape, Job;
}

pub enum Asked {
    /// Nothing that differs from the allocation.
    All,
    /// Something else, which `--fit` has set aside.
    Fitted(Finding),
    Fewer {
        nodes: u32,
        by: Source,
    },
    More(Finding),
}

/// Compares the request with the `given` nodes, which `giver` names for a message.
pub fn asked(request: &Request, given: u32, giver: &str) -> Asked {
    let nodes = request.shape.nodes.as_ref();
    if let Some(nodes) = nodes.filter(|nodes| nodes.value.min > given) {
        let both = format!("{} asks for {} nodes, but {giver} has {given}", nodes.source, nodes.value.min);
        if request.shape.fit {
            return Asked::Fitted(FITTED.note(format!("{both}: using that"), "").about(&nodes.source));
        }
        let hint = format!("allocate `--nodes={}`, or add `--fit` to use what is there", nodes.value.min);
        return Asked::More(TOO_FEW.error(both, hint).about(&nodes.source));
    }
    let asked = single(request).map(|source| (1, source));
    match asked.or(nodes.map(|nodes| (nodes.value.max, &nodes.source))) {
        Some((nodes, _)) if nodes >= given => Asked::All,
        // A config is written for some machine, and an option for this launch.
        Some((nodes, by @ Source::File { .. })) if request.shape.fit && request.shape.unranked.is_none() => {
            let message =
                format!("{by} asks for {}, but {giver} has {given}: using all", count(nodes, "node"));
            Asked::Fitted(FITTED.note(message, "").about(by))
        }
        Some((nodes, by)) => Asked::Fewer { nodes, by: by.clone() },
        None => Asked::All,
    }
}

/// What asked for a job that no other launcher joins, if anything did.
pub fn single(request: &Request) -> Option<&Source> {
    let (shape, rendezvous) = (&request.shape, &request.rendezvous);
    if let Some(nodes) = shape.nodes.as_ref().filter(|nodes| nodes.value.min > 1) {
        return shape.unranked.as_ref().filter(|_| matches!(nodes.source, Source::File { .. }));
    }
    let is_local = rendezvous.host.as_ref().is_some_and(|host| flags::is_loopback(&host.value));
    let free_local_port = rendezvous.port.as_ref().filter(|port| is_local && port.value == 0);
    let one_node = shape.nodes.as_ref().filter(|nodes| nodes.value.max == 1);
    let one_worker = shape.workers.as_ref().filter(|workers| workers.value == Workers::Total(1));
    let askers = [
        rendezvous.standalone.as_ref(),
        free_local_port.map(|port| &port.source),
        shape.unranked.as_ref(),
        one_node.map(|nodes| &nodes.source),
        one_worker.map(|workers| &workers.source),
    ];
    askers.into_iter().flatten().min_by_key(|source| matches!(source, Source::File { .. }))
}

/// Says that `by` leaves some of the allocation out, with the given consequence.
pub fn unused(request: &Request, by: &Source, message: String) -> Finding {
    let is_default_config =
        matches!(by, Source::File { .. }) && request.config.as_ref().is_some_and(|config| config.is_default);
    let finding = if is_default_config {
        UNUSED.warning(message, "add `--no-config` to run one job on the whole allocation")
    } else {
        UNUSED.note(message, "")
    };
    finding.about(by)
}

/// The `srun` for one launcher a node. Without `--ntasks` it would keep the job's number of tasks.
pub fn srun_a_node(nodes: usize) -> String {
    format!("`srun --ntasks={nodes} --ntasks-per-node=1`")
}

/// The part that the options describe, if the job may reach beyond SLURM's nodes on purpose.
pub fn beyond(request: &Request) -> Option<Assignment> {
    request.preflight.policy.allow.contains(TOO_FEW.name).then(|| flags::assign(request))
}

impl Assignment {
    /// A total that was meant for another number of machines gives way to one worker a GPU.
    pub(super) fn fitted(mut self) -> Self {
        self.workers.take_if(|workers| matches!(workers.value, Workers::Total(_)));
        self
    }
}
