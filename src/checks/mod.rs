//! The pre-flight checks, which turn the request, the facts and the plan into findings. Each file holds one
//! topic and its manual entries.

mod blocking;
pub mod gpu;
pub mod machine;
mod mask;
mod slurm;
mod workers;

use crate::facts::Facts;
use crate::facts::gpu::Device;
use crate::model::finding::Finding;
use crate::plan::Plan;
use crate::request::Request;

/// Everything that a check may read.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub request: &'a Request,
    pub facts: &'a Facts,
    pub plan: &'a Plan,
}

impl Case<'_> {
    /// Whether the job would see more GPUs if the driver had more.
    fn mask_admits_more(self) -> bool {
        self.facts.mask.is_none() || self.facts.gpus.unmasked.is_some()
    }

    /// Whether another finding explains this number of missing GPUs, so that the job's settings are not the
    /// cause. Either the node has lost the GPUs, or they are MIG instances, of which a process sees only
    /// one.
    fn explains_a_lack_of(self, missing: usize) -> bool {
        let gpus = &self.facts.gpus;
        let lost = if self.mask_admits_more() { gpus.lost() } else { 0 };
        let spans_instances =
            self.plan.workers.value > 1 && gpus.visible.devices().iter().any(Device::is_mig);
        self.plan.part.shortfall(gpus).is_some() || missing <= lost as usize || spans_instances
    }
}

type Check = fn(Case<'_>) -> Vec<Finding>;

const JOB: &[Check] = &[
    |case| Vec::from_iter(mask::as_written(case)),
    |case| Vec::from_iter(mask::against_inherited(case)),
    |case| Vec::from_iter(workers::against_gpus(case)),
    |case| Vec::from_iter(workers::against_machines(case)),
    |case| Vec::from_iter(workers::against_reason(case)),
    |case| Vec::from_iter(blocking::inherited(case)),
    accelerate_version,
];

const CHECKS: &[&[Check]] = &[JOB, gpu::CHECKS, machine::CHECKS, slurm::CHECKS];

pub fn run(case: Case<'_>) -> Vec<Finding> {
    CHECKS.iter().copied().flatten().flat_map(|check| check(case)).collect()
}

fn accelerate_version(Case { request, facts, .. }: Case<'_>) -> Vec<Finding> {
    let installed = facts.python().and_then(|python| python.accelerate.as_deref());
    request.accelerate.iter().flat_map(|settings| settings.against_version(installed)).collect()
}
