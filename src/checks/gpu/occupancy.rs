//! Whether the job will have its GPUs to itself, and may use them at all.

use super::{Trouble, gather};
use crate::facts::gpu::health::{ComputeMode, Health, Occupant, Usage};
use crate::facts::gpu::{Device, Gpus};
use crate::model::finding::{Finding, codes};
use crate::text::join;

codes! {
    /// Other processes are using a GPU that this job will use, so it may run out of memory or run slowly. They
    /// are often workers left by a launcher that was killed. End them if they are yours, or choose other GPUs
    /// with `--gpu_ids`. Inside a container their pids may be the host's, or hidden. To share on purpose,
    /// pass `--allow gpu-busy`.
    BUSY = "gpu-busy", Gpus, Node;

    /// The GPU's compute mode admits one process and it has one, or admits none. Workers would fail with
    /// "CUDA-capable device(s) is/are busy or unavailable". Wait for that process, choose other GPUs with
    /// `--gpu_ids`, or have the mode changed with `nvidia-smi -c DEFAULT`.
    UNAVAILABLE = "gpu-unavailable", Gpus, Node;
}

const MIB: u64 = 1 << 20;
/// More than drivers and monitors take for themselves.
const MOST_IDLE_BYTES: u64 = 512 * MIB;
const MOST_PROCESSES_NAMED: usize = 4;
/// `nvidia-cuda-mps-server`, as the kernel cuts it short. It is how MPS clients reach the GPU.
const MPS_SERVER: &str = "nvidia-cuda-mps";

pub fn check(gpus: &Gpus, used: &[Device]) -> Vec<Finding> {
    gather(used.iter().filter_map(|device| {
        let card = gpus.health_of(device)?;
        trouble(card, card.usage_of(&device.uuid)?, gpus.signs.mps)
    }))
}

fn trouble(card: &Health, usage: &Usage, under_mps: bool) -> Option<Trouble> {
    let listed = usage.processes.as_deref().unwrap_or_default();
    let others: Vec<_> =
        listed.iter().filter(|process| process.name.as_deref() != Some(MPS_SERVER)).collect();
    let make_room =
        "end what is left of an earlier job with `kill PID`, or choose other GPUs with `--gpu_ids`";

    if card.compute_mode == Some(ComputeMode::Prohibited) {
        let hint = "run `sudo nvidia-smi -c DEFAULT -i {gpus}`, or use another node";
        Some(Trouble::error(&UNAVAILABLE, card, "the compute mode \"prohibited\"", hint))
    } else if others.is_empty() {
        let unexplained = |bytes: &u64| *bytes > MOST_IDLE_BYTES && listed.is_empty() && !usage.draws;
        let bytes = usage.used_bytes.filter(unexplained)?;
        let seen = format!("{} MiB held by processes that cannot be seen from here", bytes / MIB);
        Some(Trouble::warning(
            &BUSY,
            card,
            seen,
            "run `nvidia-smi` on the host, or choose other GPUs with `--gpu_ids`",
        ))
    } else if card.compute_mode == Some(ComputeMode::Exclusive) && !under_mps {
        Some(Trouble::error(&UNAVAILABLE, card, format!("exclusive use by {}", described(others)), make_room))
    } else {
        Some(Trouble::warning(&BUSY, card, described(others), make_room))
    }
}

/// "pid 4242 (python, 30210 MiB), pid 7", the largest first.
fn described(mut processes: Vec<&Occupant>) -> String {
    processes.sort_by_key(|process| std::cmp::Reverse(process.bytes));
    let one = |process: &&Occupant| {
        let memory = process.bytes.map(|bytes| format!("{} MiB", bytes / MIB));
        match join(process.name.iter().chain(&memory), ", ") {
            details if details.is_empty() => format!("pid {}", process.pid),
            details => format!("pid {} ({details})", process.pid),
        }
    };
    let first = join(processes.iter().take(MOST_PROCESSES_NAMED).map(one), ", ");
    match processes.len().saturating_sub(MOST_PROCESSES_NAMED) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
