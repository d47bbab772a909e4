//! The plan for this node: the number of workers and the GPUs that they use.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::mask::WorkerMask;
use crate::facts::Facts;
use crate::facts::gpu::{Device, Driver, NO_DEVICE};
use crate::model::mask;
use crate::model::source::{Source, Sourced};
use crate::placer::{Assignment, Role};
use crate::request::{Request, Workers};
use crate::text::join;

pub const LAUNCH_BLOCKING: &str = "CUDA_LAUNCH_BLOCKING";

/// What this node will do, as far as that is known before the rendezvous.
#[derive(Clone, Debug)]
pub struct Plan {
    pub assignment: Assignment,
    pub on_gpus: bool,
    /// The GPUs are AMD's.
    pub on_rocm: bool,
    /// The number of workers requested from this launcher, if the request was a number.
    pub asked: Option<Sourced<u32>>,
    /// The number of workers that it starts.
    pub workers: Sourced<u32>,
    /// Whether they get rank variables.
    pub is_ranked: bool,
    /// The visible GPUs that get a worker, as indices into the driver's list under the mask.
    pub used_gpus: Range<usize>,
    /// Empty if the job has no GPU. On ROCm, these are the indices that the GPUs have when no mask is set.
    pub visible_devices: Sourced<String>,
    pub(super) mask: WorkerMask,
    pub launch_blocking: Sourced<bool>,
}

/// This launcher's ranks and the store's address, for one attempt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// `GROUP_RANK`: launchers on one host under `srun` share it.
    pub node_rank: u32,
    pub nodes: u32,
    pub first_rank: u32,
    pub world_size: u32,
    /// The address of torch's store, which rank 0 runs.
    pub master_addr: String,
    pub master_port: u16,
    pub run_id: String,
}

impl Plan {
    pub fn make(request: &Request, facts: &Facts, assignment: Assignment) -> Self {
        let shape = &request.shape;
        let may_use_cpus = shape.may_use_cpus && shape.free_gpus.is_none();
        let on_gpus = shape.cpu.is_none() && !(may_use_cpus && has_no_gpus(facts, &assignment));
        let visible = facts.gpus.visible.count().filter(|_| on_gpus).unwrap_or(0);

        let requested = assignment.workers.as_ref();
        let asked = requested.and_then(|requested| {
            let count = match requested.value {
                Workers::PerNode(each) => each,
                Workers::Total(total) => total / assignment.nodes,
                Workers::PerGpu | Workers::PerCpu | Workers::Auto => return None,
            };
            Some(requested.source.clone().with_value(count))
        });
        let per_gpu = Source::Driver.with_value((visible / assignment.gpu_share.of).max(1));
        let workers = match (&asked, requested) {
            (Some(asked), _)
                if shape.fit && visible > 0 && shape.unranked.is_none() && asked.value != per_gpu.value =>
            {
                per_gpu
            }
            (Some(asked), _) => asked.clone(),
            (None, _) if on_gpus => per_gpu,
            (None, Some(requested)) if requested.value != Workers::PerGpu => requested
                .source
                .clone()
                .with_value(u32::try_from(facts.host.cpus.len()).unwrap_or(u32::MAX).max(1)),
            (None, _) => Source::Default.with_value(1),
        };

        let is_only_worker = workers.value == 1 && assignment.role == Role::SingleNode;
        let within_visible = |launchers: u32| launchers.saturating_mul(workers.value).min(visible) as usize;
        let mut visible_devices = visible_devices(request, facts, on_gpus);
        let used_on_node = within_visible(assignment.gpu_share.of);
        // Scripts for `deepspeed` may count the visible GPUs to learn the number of workers.
        if request.deepspeed.is_some() && used_on_node < visible as usize {
            let used = join(visible_devices.value.split(',').take(used_on_node), ",");
            visible_devices = workers.source.clone().with_value(used);
        }
        Self {
            on_gpus,
            on_rocm: facts.gpus.rocm.is_some(),
            is_ranked: shape.unranked.is_none() && !(shape.unranked_if_one_worker && is_only_worker),
            used_gpus: within_visible(assignment.gpu_share.index)
                ..within_visible(assignment.gpu_share.index + 1),
            mask: WorkerMask::new(request, facts, &visible_devices),
            visible_devices,
            launch_blocking: launch_blocking(request),
            asked,
            workers,
            assignment,
        }
    }

    pub fn used_devices<'a>(&self, facts: &'a Facts) -> &'a [Device] {
        facts.gpus.visible.devices().get(self.used_gpus.clone()).unwrap_or_default()
    }
}

/// Whether the job was given no NVIDIA GPU, as opposed to GPUs that do not work.
fn has_no_gpus(Facts { gpus, mask, .. }: &Facts, assignment: &Assignment) -> bool {
    let is_expected = if gpus.hardware_suggested {
        // Every container sees its host's GPUs in sysfs. Only a container that was given GPUs has the device.
        matches!(gpus.visible, Driver::Missing | Driver::Failed { code: NO_DEVICE })
            && gpus.system_files.in_container
            && !gpus.system_files.control_device
            && gpus.nvml.gpus.is_empty()
    } else {
        matches!(gpus.visible, Driver::Missing | Driver::Assumed { count: 0 })
    };
    is_expected && mask.is_none() && assignment.grant.is_none()
}

/// The entries of the mask that the driver accepted in the probe.
fn visible_devices(request: &Request, facts: &Facts, on_gpus: bool) -> Sourced<String> {
    if !on_gpus {
        return request.shape.cpu.clone().unwrap_or(Source::Driver).with_value(String::new());
    }
    if let Some(rocm) = &facts.gpus.rocm {
        let source = facts.mask.as_ref().map_or(Source::Driver, |mask| mask.source.clone());
        return source.with_value(join(rocm.indices(), ","));
    }
    let (count, devices) = (facts.gpus.visible.count().unwrap_or(0), facts.gpus.visible.devices());
    match &facts.mask {
        Some(mask) if count == 0 => mask.clone(),
        Some(mask) => {
            mask.clone().map(|mask| join(mask::read(&mask).entries.iter().take(count as usize), ","))
        }
        // An index refers to a whole GPU, not to the MIG instance that the driver chose.
        None if devices.iter().any(Device::is_mig) => {
            Source::Driver.with_value(join(devices.iter().map(|device| &device.uuid), ","))
        }
        None => Source::Driver.with_value(join(0..count, ",")),
    }
}

fn launch_blocking(request: &Request) -> Sourced<bool> {
    let inherited =
        request.environment.sourced(LAUNCH_BLOCKING).map(|text| text.map(|text| text.trim_ascii() == "1"));
    let asked = request.launch_blocking.clone().map(|source| source.with_value(true));
    asked.or(inherited).unwrap_or(Source::Default.with_value(false))
}
