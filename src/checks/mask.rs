//! `CUDA_VISIBLE_DEVICES` and `gpu_ids`: what was written against what the driver makes of it.

use super::Case;
use crate::facts::gpu::{Device, Driver};
use crate::model::environment::Environment;
use crate::model::finding::{Code, Finding, Severity, codes};
use crate::model::mask::{self, Entry, Skipped};
use crate::model::source::{Source, Sourced};
use crate::text::{count, join};

codes! {
    /// The driver reads `CUDA_VISIBLE_DEVICES`, which `gpu_ids` becomes, as indices or UUIDs with
    /// commas between. It drops the rest of an entry such as `0-3` or `0 1`, and stops at one such as
    /// `[0`, `all` or `"0"`, without a word. Use the corrected value in the hint.
    MASK_MISREAD = "mask-misread", Environment, Job;

    /// The mask names a GPU that this machine does not have, and the driver drops it with all that
    /// follow. Indices count from 0, and in a container from its own first GPU. Use the corrected
    /// value in the hint, or `--fit` to go on with those that are there.
    MASK_MISSING_GPU = "mask-missing-gpu", Environment, Job;

    /// The mask names a GPU twice. That makes `cuInit` fail, which torch reports as "invalid device
    /// ordinal". Name each GPU once.
    MASK_REPEATS_GPU = "mask-repeats-gpu", Environment, Job;

    /// The mask is empty or `-1`, which hides every GPU, and the job asks for GPUs. Unset it, or say
    /// that the job is for CPUs with `--cpu`.
    GPUS_HIDDEN = "gpus-hidden", Environment, Job;

    /// `gpu_ids` replaces `CUDA_VISIBLE_DEVICES`; it does not index into it. Here it names GPUs that
    /// the inherited mask leaves out. Where a scheduler set that mask they belong to another job, and
    /// this is an error. `--gpu_ids all` keeps the inherited mask.
    GPU_IDS_OUTSIDE_MASK = "gpu-ids-outside-mask", Environment, Job;
}

fn mask_in_use<'a>(case: Case<'a>) -> Option<&'a Sourced<String>> {
    case.request.shape.mask.as_ref().filter(|_| case.plan.on_gpus)
}

/// The mask as it stands in a message.
pub fn described(mask: &Sourced<String>) -> String {
    match &mask.source {
        Source::Variable { name } => format!("{name}=`{}`", mask.value),
        source => format!("gpu_ids `{}`, from {source},", mask.value),
    }
}

pub fn as_written(case: Case<'_>) -> Option<Finding> {
    let (mask, environment) = (mask_in_use(case)?, &case.request.environment);
    if mask::hides_on_purpose(&mask.value) {
        let hint = format!("{}, or pass `--cpu` to run on CPUs", correction(&mask.source, &[], environment));
        return Some(
            GPUS_HIDDEN.error(format!("{} hides every GPU", described(mask)), hint).about(&mask.source),
        );
    }

    let gpus = &case.facts.gpus;
    // A machine that shows no GPU even without the mask has a finding of its own.
    let machine = gpus.unmasked.as_ref().filter(|machine| machine.count().is_some_and(|count| count > 0));
    let shown = gpus.visible.count().filter(|shown| *shown > 0).unwrap_or_else(|| match machine {
        Some(_) => 0,
        None => mask::shows_among(&mask.value, u32::MAX),
    }) as usize;
    // With no mask the driver shows some MIG instances only, so its list cannot tell that one is absent.
    let machine = machine
        .filter(|machine| !(mask.value.contains("MIG-") && machine.devices().iter().any(Device::is_mig)));
    let (code, reason) = trouble(&mask.value, shown, machine)?;

    let meant = mask::meant(&mask.value);
    let is_well_formed = !std::ptr::eq(code, &MASK_REPEATS_GPU) && mask::read(&mask.value).skipped.is_none();
    let absent =
        machine.map_or(0, |machine| meant.iter().filter(|entry| place(entry, machine).is_none()).count());
    if is_well_formed && case.explains_a_lack_of(absent.max(1)) {
        return None;
    }
    let is_enough = case.plan.asked.as_ref().is_some_and(|asked| asked.value as usize <= shown);
    let is_fitted = case.request.shape.fit && std::ptr::eq(code, &MASK_MISSING_GPU);
    let goes_on = shown > 0 && (shown >= meant.len() || is_enough || is_fitted);
    let outcome = match shown {
        0 => "no GPU".to_owned(),
        _ if shown < meant.len() => format!("{} of the {} written", count(shown, "GPU"), meant.len()),
        _ => count(shown, "GPU"),
    };
    let mut better = corrected(meant, machine);
    if is_well_formed && better == mask::read(&mask.value).entries {
        better.truncate(shown);
    }
    let finding = code.at(
        if goes_on { Severity::Warning } else { Severity::Error },
        format!("{} gives {outcome}: {reason}", described(mask)),
        correction(&mask.source, &better, environment),
    );
    Some(finding.about(&mask.source))
}

fn trouble(mask: &str, shown: usize, machine: Option<&Driver>) -> Option<(&'static Code, String)> {
    let mask::Reading { entries, skipped } = mask::read(mask);
    let absent = machine.and_then(|machine| entries.iter().position(|entry| place(entry, machine).is_none()));
    let repeat = mask::first_repeat(&entries[..absent.unwrap_or(entries.len())]).filter(|_| shown == 0);
    Some(match (repeat, skipped, entries.get(shown)) {
        (Some(entry), _, _) => {
            (&MASK_REPEATS_GPU, format!("it names GPU {entry} twice, which the driver refuses"))
        }
        (_, Some(Skipped::Rest { entry, index }), _) => {
            (&MASK_MISREAD, format!("the driver reads `{entry}` as `{index}`"))
        }
        (_, Some(Skipped::From { entry }), None) => {
            (&MASK_MISREAD, format!("the driver stops at `{entry}`, which is neither an index nor a UUID"))
        }
        (_, _, Some(entry)) => match machine.and_then(Driver::count).filter(|_| absent == Some(shown)) {
            Some(all) => {
                (&MASK_MISSING_GPU, format!("there is no GPU {entry} on this machine, which has {all}"))
            }
            None => (&MASK_MISREAD, format!("the driver stops at `{entry}`")),
        },
        (None, None, None) => return None,
    })
}

/// The index of the GPU that an entry names, on a machine with no mask.
fn place(entry: &Entry, machine: &Driver) -> Option<u32> {
    match entry {
        Entry::Index(index) => Some(*index).filter(|index| Some(*index) < machine.count()),
        Entry::Uuid(_) => {
            (0..).zip(machine.devices()).find(|(_, gpu)| entry.is_uuid_of(&gpu.uuid)).map(|(at, _)| at)
        }
    }
}

/// What was meant, without repeats and without GPUs that are not there.
fn corrected(meant: Vec<Entry>, machine: Option<&Driver>) -> Vec<Entry> {
    // The driver stops where indices give way to UUIDs.
    let has_indices = meant.iter().any(|entry| matches!(entry, Entry::Index(_)));
    let mut kept = Vec::new();
    for entry in meant {
        let entry = match machine.map(|machine| place(&entry, machine)) {
            Some(None) => continue,
            Some(Some(index)) if has_indices => Entry::Index(index),
            _ => entry,
        };
        if !kept.contains(&entry) {
            kept.push(entry);
        }
    }
    kept
}

/// Who may have set the inherited mask. Kubernetes grants GPUs by other means.
fn granter(environment: &Environment) -> Option<&'static str> {
    environment.scheduler().filter(|scheduler| *scheduler != "Kubernetes")
}

fn correction(source: &Source, entries: &[Entry], environment: &Environment) -> String {
    let list = if entries.is_empty() { "all".to_owned() } else { join(entries, ",") };
    match source {
        Source::Variable { name } if entries.is_empty() => match granter(environment) {
            Some(scheduler) => format!("ask {scheduler} for GPUs and leave {name} as it sets it"),
            None => format!("use every GPU with `unset {name}`"),
        },
        Source::Variable { name } => format!("use `{name}={list}`"),
        Source::Flag { name } => format!("use `{name} {list}`"),
        _ => format!("write `gpu_ids: \"{list}\"` there, or pass `--gpu_ids {list}`"),
    }
}

pub fn against_inherited(case: Case<'_>) -> Option<Finding> {
    let environment = &case.request.environment;
    let mask =
        mask_in_use(case).filter(|mask| matches!(mask.source, Source::Flag { .. } | Source::File { .. }))?;
    let inherited = environment.get(mask::VARIABLE)?;
    let (granted, devices) = (mask::read(&inherited).entries, case.facts.gpus.visible.devices());
    let is_outside = |at: usize, entry: &Entry| {
        granted.iter().all(|grant| match (grant, entry, devices.get(at)) {
            (Entry::Uuid(_), _, Some(device)) => !grant.is_uuid_of(&device.uuid),
            (Entry::Index(grant), Entry::Index(index), _) => grant != index,
            // Whether these are one GPU cannot be told from here.
            _ => false,
        })
    };
    let entries = mask::read(&mask.value).entries;
    let outside: Vec<_> = entries.iter().enumerate().filter(|(at, entry)| is_outside(*at, entry)).collect();
    if outside.is_empty() {
        return None;
    }

    let (severity, whose) = match granter(environment) {
        Some(scheduler) => (Severity::Error, format!("{scheduler}'s")),
        None => (Severity::Warning, "the inherited".to_owned()),
    };
    let message = format!(
        "{} replaces {whose} {}=`{inherited}`, which leaves out GPU {}",
        described(mask),
        mask::VARIABLE,
        join(outside.iter().map(|(_, entry)| entry), ", "),
    );
    let hint = "pass `--gpu_ids all` to use the GPUs of that mask";
    Some(GPU_IDS_OUTSIDE_MASK.at(severity, message, hint).about(&mask.source))
}
