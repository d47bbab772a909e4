//! Whether the GPUs that CUDA lists are the ones that the user has in mind.

use std::collections::BTreeSet;

use super::{Case, gather, hardware, used};
use crate::facts::gpu::{Device, ORDER_VARIABLE};
use crate::model::finding::{Finding, Severity, codes};
use crate::model::mask::{self, Entry};
use crate::model::source::Source;
use crate::text::{count, join};

codes! {
    /// A GPU here is divided into MIG instances, which suit one process each. Before driver 570 a process that
    /// sees an instance sees no other device, and NCCL does not support them. Run one worker on the instance
    /// that `--gpu_ids MIG-UUID` names, or choose whole GPUs, or turn MIG off with `nvidia-smi -mig 0`.
    MIG = "mig-workers", Gpus, Job;

    /// This machine has GPUs of different models. CUDA then puts the fastest first, while `nvidia-smi` and SLURM
    /// count by PCI address, so an index may name another card than the one you looked up. Set
    /// `CUDA_DEVICE_ORDER=PCI_BUS_ID` (or `FASTEST_FIRST`, to keep CUDA's order), or name GPUs by UUID.
    ORDER = "mixed-gpu-order", Gpus, Job;
}

/// Whether there are fewer GPUs than workers.
fn is_short(case: Case<'_>) -> bool {
    used(case).len() < case.plan.workers.value as usize
}

/// Whether the job starts a worker on every GPU, and would have started more if there were more.
fn takes_all(case: Case<'_>) -> bool {
    case.plan.workers.source == Source::Driver && case.mask_admits_more()
}

/// Sick GPUs that CUDA does not list, or that NVML cannot identify, if the job would have used one.
pub fn lost(case: Case<'_>) -> Vec<Finding> {
    let gpus = &case.facts.gpus;
    let is_unidentified = used(case).iter().any(|device| gpus.health_of(device).is_none());
    let is_missed = takes_all(case) || (is_short(case) && case.mask_admits_more());
    if !(is_unidentified || is_missed || gpus.visible.devices().is_empty()) {
        return renumbered(case);
    }
    let goes_on = case.request.shape.fit && !is_unidentified && !is_short(case);
    let mut findings = gather(gpus.unlisted().filter_map(hardware::recovery));
    findings.iter_mut().filter(|_| goes_on).for_each(|finding| finding.severity = Severity::Warning);
    findings
}

/// CUDA closes the gap that a lost GPU leaves, so the indices from there on name other cards.
fn renumbered(case: Case<'_>) -> Vec<Finding> {
    let last = chosen_by_index(case).into_iter().map(|(index, _)| index).max();
    let last = last.filter(|_| case.request.shape.mask.is_some());
    let gaps = case.facts.gpus.unlisted().filter(|card| card.lost && Some(card.index) <= last);
    let warning = |finding: Finding| Finding {
        severity: Severity::Warning,
        message: format!("{}, so the mask's indices now name other cards", finding.message),
        hint: format!("name the GPUs by UUID (`nvidia-smi -L`), or {}", finding.hint),
        ..finding
    };
    gather(gaps.filter_map(hardware::recovery)).into_iter().map(warning).collect()
}

/// The job's GPUs with their indices, less those that the mask names by UUID.
fn chosen_by_index(case: Case<'_>) -> Vec<(u32, &Device)> {
    let entries = case.request.shape.mask.as_ref().map(|mask| mask::read(&mask.value).entries);
    let index_of = |place: usize| match entries.as_ref().map(|entries| entries.get(place)) {
        None => u32::try_from(place).ok(),
        Some(Some(Entry::Index(index))) => Some(*index),
        Some(_) => None,
    };
    let places = case.plan.used_gpus.clone().zip(used(case));
    places.filter_map(|(place, device)| Some((index_of(place)?, device))).collect()
}

pub fn mig(case: Case<'_>) -> Option<Finding> {
    let (gpus, workers) = (&case.facts.gpus, &case.plan.workers);
    let visible = gpus.visible.devices();
    let instance = visible.iter().find(|device| device.is_mig())?;
    let in_all: usize = gpus.nvml.gpus.iter().map(|card| card.mig.as_ref().map_or(1, Vec::len)).sum();
    let sees =
        format!("MIG is on, and a process sees only {} ({})", count(visible.len(), "device"), instance.name);
    let hint =
        "start one worker for each launch with `--gpu_ids MIG-UUID` (see `nvidia-smi -L`), or use whole GPUs";

    let finding = if is_short(case) {
        MIG.error(
            format!("{sees}, too few for the {} from {}", count(workers.value, "worker"), workers.source),
            hint,
        )
    } else if workers.value > 1 && used(case).iter().any(Device::is_mig) {
        let message =
            format!("{} workers would run on MIG instances, which NCCL does not support", workers.value);
        MIG.warning(message, hint)
    } else if takes_all(case) && in_all > visible.len() && !case.request.shape.fit {
        MIG.warning(format!("{sees} of the {in_all} here, so the others stay idle"), hint)
    } else {
        return None;
    };
    Some(finding.about(&workers.source))
}

pub fn order(case: Case<'_>) -> Option<Finding> {
    let gpus = &case.facts.gpus;
    if case.request.environment.contains(ORDER_VARIABLE) || used(case).iter().any(Device::is_mig) {
        return None;
    }
    let by_index = chosen_by_index(case);
    let surprise = by_index.iter().find_map(|(index, device)| {
        let listed = gpus.nvml.gpus.iter().find(|card| card.index == *index)?.name.as_ref()?;
        let own = gpus.health_of(device)?.name.as_ref()?;
        (listed != own).then(|| format!("GPU {index} is the {own} to CUDA, but the {listed} to nvidia-smi"))
    });
    let models: BTreeSet<_> = by_index.iter().map(|(_, device)| &device.name).collect();
    let mixture = (models.len() > 1)
        .then(|| format!("the job's GPUs are of different models ({})", join(models, ", ")));
    Some(ORDER.warning(
        format!("{ORDER_VARIABLE} is not set, and {}", surprise.or(mixture)?),
        format!(
            "`export {ORDER_VARIABLE}=PCI_BUS_ID` to count as nvidia-smi does, or `=FASTEST_FIRST` to keep these GPUs"
        ),
    ))
}
