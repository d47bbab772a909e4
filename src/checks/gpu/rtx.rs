//! accelerate's demand for two NCCL variables on machines with several RTX 40 cards.

use super::Case;
use crate::accelerate::{FIRST_DRIVER_FOR_RTX_40, release};
use crate::model::finding::{Finding, codes};
use crate::plan::Placement;
use crate::text::join;

codes! {
    /// On a machine with several RTX 40 cards and a driver before 550.40.07, accelerate (and so transformers'
    /// `Trainer`) stops with "Using RTX 4000 series doesn't support faster communication" unless both
    /// `NCCL_P2P_DISABLE` and `NCCL_IB_DISABLE` are set, even if the job uses one card. Releases 0.25 to 0.28
    /// do so with any driver. Set both to `1`. A job that does not use accelerate may allow this finding.
    DEMANDED = "rtx-40-needs-variables", Environment, Job;
}

const VARIABLES: [&str; 2] = ["NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"];
const FIRST_TO_DEMAND: [u32; 3] = [0, 25, 0];
const FIRST_TO_ASK_THE_DRIVER: [u32; 3] = [0, 29, 0];

pub fn check(case: Case<'_>) -> Option<Finding> {
    let Case { request, facts, plan } = case;
    // accelerate asks `nvidia-smi`, which lists every card whatever the mask.
    let cards = &facts.gpus.nvml.gpus;
    let model = cards.iter().filter_map(|card| card.name.as_ref()).find(|name| name.contains("RTX 40"))?;
    let (accelerate, driver) = (facts.python()?.accelerate.as_ref()?, facts.gpus.versions.driver.as_ref()?);
    let demands = release(accelerate) >= FIRST_TO_DEMAND
        && (release(accelerate) < FIRST_TO_ASK_THE_DRIVER || release(driver) < FIRST_DRIVER_FOR_RTX_40);
    let may_use_it = facts.program.as_ref().is_none_or(|program| program.uses_torch);
    // A shape that is refused anyway may have more workers than can be planned.
    if cards.len() < 2 || !demands || !may_use_it || plan.used_gpus.len() < plan.workers.value as usize {
        return None;
    }

    let is_set = |name: &str| request.environment.contains(name) || is_set_by_us(case, name);
    let missing: Vec<_> = VARIABLES.into_iter().filter(|name| !is_set(name)).collect();
    let message = format!(
        "accelerate {accelerate} refuses a machine with the {model} and driver {driver} without {}",
        missing.join(" and ")
    );
    let hint = format!("`export {}`", join(missing.iter().map(|name| format!("{name}=1")), " "));
    (!missing.is_empty()).then(|| DEMANDED.warning(message, hint))
}

/// Under an accelerate config we may set it, as its launcher does. Of the placement only the size matters.
fn is_set_by_us(Case { request, facts, plan }: Case<'_>, name: &str) -> bool {
    let place = Placement {
        node_rank: 0,
        nodes: plan.part.nodes,
        first_rank: 0,
        world_size: plan.workers.value.saturating_mul(plan.part.nodes).saturating_mul(plan.part.gpu_share.of),
        master_addr: String::new(),
        master_port: 0,
        run_id: String::new(),
    };
    plan.workers(request, facts, &place, 0).iter().any(|worker| worker.variables.contains_key(name))
}
