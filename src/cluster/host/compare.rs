//! What only shows when the nodes are laid side by side.

use std::collections::{BTreeMap, BTreeSet};

use super::roll::Roll;
use crate::cluster::findings::LOOPBACK_ENDPOINT;
use crate::model::finding::{Code, Finding, codes};
use crate::model::node::NodeInfo;
use crate::placer::is_loopback;
use crate::text::{count, join, listed};

codes! {
    /// Two launchers claim the same node rank, so their workers would have the same ranks. Give each
    /// node its own `--node-rank` (or `machine_rank`, when one config file is copied to all), counting
    /// from 0. With `--rdzv-backend c10d` no node needs one.
    REPEATED_RANK = "repeated-rank", Cluster, Job;

    /// Two launchers would each put a worker on the same GPU, which NCCL rejects with "Duplicate GPU
    /// detected". Start one launcher a node, or give each its own GPUs in `CUDA_VISIBLE_DEVICES`.
    SHARED_GPU = "shared-gpu", Cluster, Job;

    /// The nodes run different NVIDIA drivers. That often works, but is a common reason why one node
    /// alone crashes or hangs, and usually means that it missed an update.
    DRIVERS_DIFFER = "drivers-differ", Cluster, Node;

    /// The nodes have different GPU models. Every step then takes as long as on the slowest, and a batch
    /// that fits one may not fit another. Under SLURM, ask for one type: `--gres=gpu:TYPE:N`.
    GPU_MODELS_DIFFER = "gpu-models-differ", Cluster, Job;

    /// The nodes have different releases of torch, and with them of NCCL and gloo, whose wire formats
    /// change between releases. Use the same environment or image on every node.
    TORCH_VERSIONS_DIFFER = "torch-versions-differ", Cluster, Job;
}

/// Something that should be the same on every node, where it is known.
struct Trait {
    code: &'static Code,
    what: &'static str,
    hint: &'static str,
    of: fn(&NodeInfo) -> Option<String>,
}

const TRAITS: &[Trait] = &[
    Trait {
        code: &DRIVERS_DIFFER,
        what: "drivers",
        hint: "install the same driver on every node",
        of: |entry| entry.driver.clone(),
    },
    Trait {
        code: &GPU_MODELS_DIFFER,
        what: "GPU models",
        hint: "choose nodes of one kind, or expect the pace of the slowest and the memory of the smallest",
        of: |entry| {
            let models: BTreeSet<_> = entry.gpus.iter().map(|gpu| &gpu.model).collect();
            (!models.is_empty()).then(|| join(models, " and "))
        },
    },
    Trait {
        code: &TORCH_VERSIONS_DIFFER,
        what: "torch versions",
        hint: "use the same environment on every node",
        of: |entry| entry.torch.clone(),
    },
];

pub fn all(roll: &Roll<'_>) -> Vec<Finding> {
    let differences = TRAITS.iter().filter_map(|one| difference(roll, one));
    let waivable = [shared_gpu(roll), loopback_store(roll)].into_iter().flatten().chain(differences);
    repeated_rank(roll).into_iter().chain(roll.terms.policy.apply(waivable)).collect()
}

fn grouped<K: Ord, V>(pairs: impl Iterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups = BTreeMap::<K, Vec<V>>::new();
    for (key, value) in pairs {
        groups.entry(key).or_default().push(value);
    }
    groups
}

fn repeated_rank(roll: &Roll<'_>) -> Option<Finding> {
    let claims = roll.entries().filter_map(|(_, entry)| {
        let rank = entry.rank.as_ref()?;
        Some((rank.value, (&entry.host, &rank.source)))
    });
    let (rank, claimants) = grouped(claims).into_iter().find(|(_, claimants)| claimants.len() > 1)?;
    let who = listed(claimants.iter().map(|(host, source)| format!("{host} (from {source})")));
    let message = format!("{} claim node rank {rank}: {who}", count(claimants.len(), "launcher"));
    let last = roll.terms.meeting.max_launchers.saturating_sub(1);
    let hint = format!("give each node its own `--node-rank` or `--machine_rank`, from 0 to {last}");
    Some(REPEATED_RANK.error(message, hint).about(claimants.last()?.1))
}

fn shared_gpu(roll: &Roll<'_>) -> Option<Finding> {
    let uses = roll.entries().flat_map(|(name, entry)| {
        let uuids: BTreeSet<_> =
            entry.gpus.iter().map(|gpu| &gpu.uuid).filter(|uuid| !uuid.is_empty()).collect();
        uuids.into_iter().map(move |uuid| (uuid, name))
    });
    let mut shared = grouped(uses).into_iter().filter(|(_, users)| users.len() > 1);
    let (uuid, users) = shared.next()?;
    let more = match shared.count() {
        0 => String::new(),
        more => format!(", and the same goes for {}", count(more, "more GPU")),
    };
    let message = format!("the launchers on {} would each put a rank on {uuid}{more}", listed(users));
    let hint = if roll.terms.meeting.placer.launchers_are_tasks {
        "run one task of `srun` on each node, or one for each GPU"
    } else {
        "start one launcher a machine, or give each its own GPUs in CUDA_VISIBLE_DEVICES"
    };
    Some(SHARED_GPU.error(message, hint))
}

fn loopback_store(roll: &Roll<'_>) -> Option<Finding> {
    let address = roll.store().0.filter(|address| is_loopback(address))?;
    let home = roll.arrivals.first()?.remote;
    let (_, far) = roll.arrivals.iter().zip(&roll.names).find(|(arrival, _)| arrival.remote != home)?;
    let message =
        format!("rank 0 is to be found at {address} (from `--local-addr`), which {far} cannot reach");
    Some(
        LOOPBACK_ENDPOINT
            .error(message, "leave `--local-addr` out, or give an address that all nodes can reach"),
    )
}

fn difference(roll: &Roll<'_>, Trait { code, what, hint, of }: &Trait) -> Option<Finding> {
    const MOST_KINDS: usize = 4;
    let mut kinds: Vec<_> =
        grouped(roll.entries().filter_map(|(name, entry)| Some((of(entry)?, name)))).into_iter().collect();
    // The odd ones out are the news.
    kinds.sort_by_key(|(_, names)| names.len());
    let described = kinds.iter().take(MOST_KINDS).map(|(kind, names)| format!("{kind} on {}", listed(names)));
    (kinds.len() > 1)
        .then(|| code.warning(format!("the nodes' {what} differ: {}", join(described, "; ")), *hint))
}
