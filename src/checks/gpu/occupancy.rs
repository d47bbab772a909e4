//! Checks that the job is allowed to use its GPUs, and that no other process uses them.

use super::problem::{GpuProblem, to_findings};
use crate::facts::gpu::health::{ComputeMode, GpuProcess, Health, Usage};
use crate::facts::gpu::{Device, Gpus};
use crate::model::finding::{Finding, codes};
use crate::text::join;

codes! {
    /// Other processes are using a GPU that this job will use, so the job may run out of memory or run
    /// slowly. These processes are often workers that remained after their launcher was killed. Stop them if
    /// they are yours, or choose other GPUs with `--gpu_ids`. Inside a container, their pids may be the
    /// host's pids, or may be hidden. To share the GPU on purpose, pass `--allow gpu-busy`.
    BUSY = "gpu-busy", Gpus, Node;

    /// The GPU's compute mode allows only one process and a process is already using it, or the mode allows
    /// no process. Workers would fail with "CUDA-capable device(s) is/are busy or unavailable". Wait for that
    /// process to end, choose other GPUs with `--gpu_ids`, or ask the administrator to run `nvidia-smi -c
    /// DEFAULT`.
    UNAVAILABLE = "gpu-unavailable", Gpus, Node;
}

const MIB: u64 = 1 << 20;
/// Drivers and monitoring tools use less memory than this.
const MAX_IDLE_BYTES: u64 = 512 * MIB;
const MAX_PROCESSES_LISTED: usize = 4;
/// `nvidia-cuda-mps-server`, truncated by the kernel. MPS clients use the GPU through this process.
const MPS_SERVER: &str = "nvidia-cuda-mps";

pub fn check(gpus: &Gpus, used: &[Device]) -> Vec<Finding> {
    to_findings(used.iter().filter_map(|device| {
        let card = gpus.health_of(device)?;
        problem(card, card.usage_of(&device.uuid)?, gpus.system_files.mps)
    }))
}

fn problem(card: &Health, usage: &Usage, under_mps: bool) -> Option<GpuProblem> {
    let listed = usage.processes.as_deref().unwrap_or_default();
    let others: Vec<_> =
        listed.iter().filter(|process| process.name.as_deref() != Some(MPS_SERVER)).collect();
    let free_the_gpu = "stop the remaining processes of an earlier job with `kill PID`, or choose other GPUs with `--gpu_ids`";

    if card.compute_mode == Some(ComputeMode::Prohibited) {
        let hint = "run `sudo nvidia-smi -c DEFAULT -i {gpus}`, or use another node";
        Some(GpuProblem::error(&UNAVAILABLE, card, "the compute mode \"prohibited\"", hint))
    } else if others.is_empty() {
        let unexplained = |bytes: &u64| *bytes > MAX_IDLE_BYTES && listed.is_empty() && !usage.has_graphics;
        let bytes = usage.used_bytes.filter(unexplained)?;
        let description = format!("{} MiB held by processes that cannot be seen from here", bytes / MIB);
        Some(GpuProblem::warning(
            &BUSY,
            card,
            description,
            "run `nvidia-smi` on the host, or choose other GPUs with `--gpu_ids`",
        ))
    } else if card.compute_mode == Some(ComputeMode::Exclusive) && !under_mps {
        Some(GpuProblem::error(
            &UNAVAILABLE,
            card,
            format!("exclusive use by {}", described(others)),
            free_the_gpu,
        ))
    } else {
        Some(GpuProblem::warning(&BUSY, card, described(others), free_the_gpu))
    }
}

/// "pid 4242 (python, 30210 MiB), pid 7", the largest first.
fn described(mut processes: Vec<&GpuProcess>) -> String {
    processes.sort_by_key(|process| std::cmp::Reverse(process.bytes));
    let one = |process: &&GpuProcess| {
        let memory = process.bytes.map(|bytes| format!("{} MiB", bytes / MIB));
        match join(process.name.iter().chain(&memory), ", ") {
            details if details.is_empty() => format!("pid {}", process.pid),
            details => format!("pid {} ({details})", process.pid),
        }
    };
    let first = join(processes.iter().take(MAX_PROCESSES_LISTED).map(one), ", ");
    match processes.len().saturating_sub(MAX_PROCESSES_LISTED) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
