//! The GPUs that SLURM gave this launcher, against those that the driver shows.

use super::Assignment;
use crate::facts::gpu::{Driver, Gpus};
use crate::facts::slurm::{Place, Slurm};
use crate::model::finding::{Finding, codes};
use crate::model::mask::{self, Entry};
use crate::model::source::{Source, Sourced};
use crate::request::Request;
use crate::text::join;

codes! {
    /// `CUDA_VISIBLE_DEVICES` holds the host's indices, but the container has only the job's GPUs and
    /// numbers them from 0. They are the same GPUs, so the workers get the mask that reaches them.
    RENUMBERED = "slurm-gpus-renumbered", Gpus, Job;

    /// SLURM set no `CUDA_VISIBLE_DEVICES`, as with `--gpu-bind=none`, and the node shows more GPUs than it
    /// granted. The workers get a mask of the granted ones. Where SLURM does not say which those are, this
    /// is a warning, since the first ones may be another job's: allocate with `--gpus-per-node`.
    UNMASKED = "slurm-gpus-unmasked", Gpus, Job;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    /// For all the step's tasks on this node.
    pub on_node: u32,
    /// How many of them this launcher should see.
    pub visible: u32,
    /// It sees only some of them, and not by the choice of `gpu_ids`.
    pub is_bound: bool,
    /// The indices of all `on_node`, where SLURM gives them.
    indices: Option<Vec<usize>>,
    /// The mask in force names only granted GPUs, so it is not to blame if one is not there.
    mask_is_sound: bool,
}

impl Grant {
    /// `None` where the job has no GPU here, wants none, or SLURM does not say.
    pub(super) fn of(request: &Request, slurm: &Slurm) -> Option<Self> {
        let on_node = slurm.gpus_on_node.filter(|gpus| *gpus > 0 && request.shape.cpu.is_none())?;
        let indices: Option<Vec<_>> = slurm.gpu_ids.iter().map(|id| id.parse().ok()).collect();
        let indices = indices.filter(|indices| indices.len() == on_node as usize);
        let Some(in_force) = request.shape.mask.as_ref().map(|mask| &mask.value) else {
            // Some sites confine each task and set no mask.
            let visible = match &slurm.place {
                Place::Task(step) if step.gpu_binding.is_some() => (on_node / step.tasks_here()).max(1),
                _ => on_node,
            };
            return Some(Self {
                on_node,
                visible,
                is_bound: visible < on_node,
                indices,
                mask_is_sound: true,
            });
        };
        let named = u32::try_from(mask::meant(in_force).len()).unwrap_or(u32::MAX);
        if named == 0 || mask::hides_on_purpose(in_force) {
            return None;
        }
        let reading = mask::read(in_force);
        let is_granted = |entry: &Entry| match entry {
            Entry::Index(index) => {
                *index < on_node || slurm.gpu_ids.is_empty() || slurm.gpu_ids.contains(&index.to_string())
            }
            Entry::Uuid(_) => true,
        };
        let is_inherited = request.environment.get(mask::VARIABLE).as_ref() == Some(in_force);
        let mask_is_sound = is_inherited
            && named <= on_node
            && reading.skipped.is_none()
            && mask::first_repeat(&reading.entries).is_none()
            && reading.entries.iter().all(is_granted);
        Some(Self {
            on_node,
            visible: named.min(on_node),
            is_bound: is_inherited && named < on_node,
            indices,
            mask_is_sound,
        })
    }
}

impl Assignment {
    /// Where SLURM's mask does not lead to just the granted GPUs, puts one that does into `request`,
    /// and what the driver shows under it into `gpus`.
    pub fn renumber(&self, request: &mut Request, gpus: &mut Gpus) -> Option<Finding> {
        let grant = self.grant.as_ref().filter(|grant| grant.mask_is_sound)?;
        match &mut request.shape.mask {
            Some(mask) => count_from_zero(grant.visible, mask, gpus),
            mask @ None => keep_to_grant(grant, mask, gpus),
        }
    }

    /// How many GPUs the driver shows and how many it should, where the node is to blame for the gap.
    pub fn shortfall(&self, gpus: &Gpus) -> Option<(u32, u32)> {
        let grant = self.grant.as_ref().filter(|_| !matches!(gpus.visible, Driver::Assumed { .. }))?;
        let seen = if grant.mask_is_sound { &gpus.visible } else { gpus.unmasked.as_ref()? };
        Some((seen.count()?, grant.visible)).filter(|(seen, granted)| seen < granted)
    }
}

/// A container may show just the granted GPUs, under other numbers than the host's.
fn count_from_zero(granted: u32, mask: &mut Sourced<String>, gpus: &mut Gpus) -> Option<Finding> {
    let has_indices = mask::read(&mask.value).entries.iter().all(|entry| matches!(entry, Entry::Index(_)));
    let is_short = gpus.visible.count()? < granted;
    gpus.visible = gpus.unmasked.take_if(|all| has_indices && is_short && all.count() == Some(granted))?;
    let corrected = join(0..granted, ",");
    let message = format!("SLURM's GPUs {} are numbered {corrected} in here", mask.value);
    *mask = Source::Slurm.gave(corrected);
    Some(RENUMBERED.note(message, "").about(&Source::variable(mask::VARIABLE)))
}

fn keep_to_grant(grant: &Grant, mask: &mut Option<Sourced<String>>, gpus: &mut Gpus) -> Option<Finding> {
    let (all, granted) = (gpus.visible.devices(), grant.on_node as usize);
    if all.len() <= granted {
        return None;
    }
    let indices = grant.indices.clone().unwrap_or_else(|| (0..granted).collect());
    let devices = indices.iter().map(|index| all.get(*index).cloned()).collect::<Option<_>>()?;
    let chosen = join(indices, ",");
    let message =
        format!("SLURM granted {granted} of this node's {} GPUs but set no {}", all.len(), mask::VARIABLE);
    let finding = match grant.indices {
        Some(_) => UNMASKED.note(format!("{message}: using {chosen}"), ""),
        None => UNMASKED.warning(
            format!("{message}: using {chosen}, which may be another job's"),
            "allocate with `--gpus-per-node`, and leave out `--gpu-bind`",
        ),
    };
    gpus.visible = Driver::Ready { devices };
    *mask = Some(Source::Slurm.gave(chosen));
    Some(finding.about(&Source::Slurm))
}

#[cfg(test)]
mod tests {
    use super::super::cases::Job;
    use super::*;
    use crate::facts::gpu::Device;
    use crate::facts::slurm::samples::BATCH;
    use crate::model::finding::Severity;

    fn showing(count: u32) -> Driver {
        Driver::Ready { devices: vec![Device::default(); count as usize] }
    }

    /// The mask that the workers get and the node's shortfall, on a machine that shows `present` GPUs.
    fn probed(words: &str, present: u32) -> (String, Option<(u32, u32)>) {
        let mut job = Job::new(BATCH, &format!("SLURM_JOB_NODELIST=node1 {words}"));
        let part = job.part();
        let mask = |job: &Job| job.request.shape.mask.clone().unwrap().value;
        let visible = showing(mask::shows_among(&mask(&job), present));
        let mut gpus = Gpus { visible, unmasked: Some(showing(present)), ..Gpus::default() };
        part.renumber(&mut job.request, &mut gpus);
        (mask(&job), part.shortfall(&gpus))
    }

    const UPPER_HALF: &str = "SLURM_JOB_GPUS=4,5,6,7 CUDA_VISIBLE_DEVICES=4,5,6,7";

    #[test]
    fn a_node_that_lacks_a_granted_gpu_is_at_fault() {
        assert_eq!(probed("", 4).1, None);
        assert_eq!(probed("", 3).1, Some((3, 4)));
        assert_eq!(probed("fit", 3).1, Some((3, 4)));
        assert_eq!(probed(UPPER_HALF, 7), ("4,5,6,7".into(), Some((3, 4))));
        assert_eq!(probed(UPPER_HALF, 3), ("4,5,6,7".into(), Some((0, 4))));
    }

    #[test]
    fn a_container_that_only_renumbers_gets_the_right_mask() {
        assert_eq!(probed(UPPER_HALF, 4), ("0,1,2,3".into(), None));
        assert_eq!(probed(UPPER_HALF, 8), ("4,5,6,7".into(), None));
        let overlapping = "SLURM_GPUS_ON_NODE=2 SLURM_JOB_GPUS=1,2 CUDA_VISIBLE_DEVICES=1,2";
        assert_eq!(probed(overlapping, 2), ("0,1".into(), None));
    }

    #[test]
    fn without_a_mask_the_workers_keep_to_the_grant() {
        for (ids, present, expected) in [
            ("2,3", 4, Some(("2,3", Severity::Note))),
            ("", 4, Some(("0,1", Severity::Warning))),
            ("2,3", 2, None),
        ] {
            let mut job = Job::new(
                BATCH,
                &format!("SLURM_JOB_NODELIST=node1 SLURM_GPUS_ON_NODE=2 SLURM_JOB_GPUS={ids}"),
            );
            job.request.shape.mask = None;
            let mut gpus = Gpus { visible: showing(present), ..Gpus::default() };
            let severity = job.part().renumber(&mut job.request, &mut gpus).map(|finding| finding.severity);
            let mask = job.request.shape.mask.as_ref().map(|mask| mask.value.as_str());
            assert_eq!((mask.zip(severity), gpus.visible.count()), (expected, Some(2)));
        }
    }

    #[test]
    fn a_mask_that_the_job_got_wrong_is_neither_blamed_on_the_node_nor_corrected() {
        for mask in ["0,1,2,3,4,5,6,7", "4,5,6,7", "5", "0;1", "0,0", "[0,1]"] {
            assert_eq!(probed(&format!("CUDA_VISIBLE_DEVICES={mask}"), 4), (mask.into(), None));
        }
    }
}
