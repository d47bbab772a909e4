//! The driver and the GPUs that this job will use.

mod absent;
mod driver;
mod hardware;
mod lineup;
mod occupancy;
mod rtx;

use super::Case;
use crate::facts::gpu::health::Health;
use crate::facts::gpu::{Device, Gpus};
use crate::model::finding::{Code, Finding, Severity};
use crate::text::{join, numbered};

pub const CHECKS: &[super::Check] = &[|case| if case.plan.on_gpus { all(case) } else { Vec::new() }];

fn all(case: Case<'_>) -> Vec<Finding> {
    let (gpus, used) = (&case.facts.gpus, used(case));
    let whole_node = [
        driver::cuda(case),
        driver::nvml(gpus),
        hardware::unnamed(&gpus.nvml.state),
        lineup::mig(case),
        lineup::order(case),
        rtx::check(case),
    ];
    let each_gpu = [lineup::lost(case), faults(gpus, used), occupancy::check(gpus, used)];
    whole_node.into_iter().flatten().chain(each_gpu.concat()).collect()
}

/// What is wrong with the hardware of these devices. An error means that one is unfit for work.
pub fn faults(gpus: &Gpus, devices: &[Device]) -> Vec<Finding> {
    let cards = gpus.nvml.gpus.iter().filter(|card| devices.iter().any(|device| card.covers(&device.uuid)));
    gather(cards.flat_map(|card| hardware::troubles(card, &gpus.nvml.gpus)))
}

fn used<'a>(case: Case<'a>) -> &'a [Device] {
    case.plan.used_devices(case.facts)
}

/// Something that NVML reports of one GPU.
struct Trouble {
    code: &'static Code,
    severity: Severity,
    /// As `nvidia-smi` counts.
    gpu: u32,
    /// Reads well in "NVML reports ... on GPU 3".
    seen: String,
    /// `{gpus}` stands for the list that `nvidia-smi -i` takes.
    hint: &'static str,
}

impl Trouble {
    fn error(code: &'static Code, card: &Health, seen: impl Into<String>, hint: &'static str) -> Self {
        Self { code, severity: Severity::Error, gpu: card.index, seen: seen.into(), hint }
    }

    fn warning(code: &'static Code, card: &Health, seen: impl Into<String>, hint: &'static str) -> Self {
        Self { severity: Severity::Warning, ..Self::error(code, card, seen, hint) }
    }
}

/// One finding for each kind of trouble, however many GPUs have it.
fn gather(troubles: impl IntoIterator<Item = Trouble>) -> Vec<Finding> {
    let kinds = grouped(troubles, |trouble| (trouble.code.name, trouble.severity, trouble.hint));
    let finding = |kind: Vec<Trouble>| {
        let Trouble { code, severity, hint, .. } = kind[0];
        let hint = hint.replace("{gpus}", &join(kind.iter().map(|trouble| trouble.gpu), ","));
        let alike = grouped(kind, |trouble| trouble.seen.clone());
        let sightings = alike.iter().map(|alike| {
            format!("{} on {}", alike[0].seen, numbered("GPU", alike.iter().map(|one| one.gpu)))
        });
        code.at(severity, format!("NVML reports {}", join(sightings, "; ")), hint)
    };
    kinds.into_iter().map(finding).collect()
}

/// Groups that are never empty, in the order of their first members.
fn grouped<T, K: PartialEq>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        match groups.iter_mut().find(|group| key(&group[0]) == key(&item)) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}
