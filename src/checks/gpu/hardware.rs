//! The health of one GPU. The limits are those at which DCGM and its kin take a GPU out of service.

use super::Trouble;
use crate::facts::gpu::health::{Fabric, Health, NvmlState, Recovery, Slowdown};
use crate::model::finding::{Finding, codes};
use crate::text::count;

codes! {
    /// A GPU has fallen off the PCIe bus (Xid 79; `nvidia-smi` says "GPU is lost" or "Unable to determine the
    /// device handle"), so the job would fail on it or run without it. Only a reboot brings it back; if it
    /// happens again, suspect its power, cooling or seating. Meanwhile use another node, or `--fit` for the
    /// GPUs that are left.
    LOST = "gpu-lost", Gpus, Node;

    /// After a fault, the driver asks for the GPU to be reset or the node rebooted before more work runs.
    /// A reset needs root and an idle GPU. Use another node meanwhile.
    RECOVERY = "gpu-needs-reset", Gpus, Node;

    /// The GPU has found bad memory, and can take it out of use (remap a row, or retire a page) only at its
    /// next reset. Until then a job can hit it and die of an ECC error. Reset the GPU, or use another node.
    REPAIR_PENDING = "gpu-memory-repair-pending", Gpus, Node;

    /// The GPU's memory is beyond its own repair: a row could not be remapped, or 512 rows have been, or
    /// 63 pages are retired. A reset does not help. Have the GPU replaced, and use another meanwhile.
    WORN_OUT = "gpu-memory-worn-out", Gpus, Node;

    /// The GPU has had uncorrectable memory errors since the driver was loaded, or over 50 million corrected
    /// ones, or has passed NVIDIA's limit for SRAM errors. It may run well, or kill a long job. Tell the
    /// node's administrator, and prefer another GPU.
    ECC = "gpu-ecc-errors", Gpus, Node;

    /// The GPU has not joined the NVSwitch fabric, so NCCL would fail or fall back to PCIe. Check the
    /// `nvidia-fabricmanager` service and /var/log/fabricmanager.log. Just after a boot it may only need a minute.
    FABRIC = "gpu-fabric-not-ready", Gpus, Node;

    /// The GPU has cut its clocks to half or less, for heat or at the power supply's request, or is at the
    /// temperature where it will. Every rank waits for the slowest. Check the cooling and the power cables.
    /// Idle clocks and an ordinary power cap are not reported.
    THROTTLED = "gpu-throttled", Gpus, Node;

    /// The GPU has fewer NVLinks up than others of its model in this node, so collectives will be slower, or
    /// fail. `nvidia-smi nvlink -s` shows which. A reset often brings them back.
    NVLINK = "nvlink-down", Gpus, Node;

    /// A server GPU runs on fewer PCIe lanes than it could and than others of its model in this node do, so
    /// copies to it are slower. It usually needs reseating. If the board is wired that way, pass
    /// `--allow pcie-link-narrow`.
    PCIE = "pcie-link-narrow", Gpus, Node;
}

const MOST_REMAPPED_ROWS: u64 = 511;
const MOST_RETIRED_PAGES: u64 = 62;
const MOST_CORRECTED_ERRORS: u64 = 50_000_000;

const RESET: &str = "reset with `sudo nvidia-smi -r -i {gpus}`, or use another node";
const REBOOT: &str = "reboot the node, or use another";

/// `node` is every GPU that NVML knows, this one included.
pub fn troubles(card: &Health, node: &[Health]) -> Vec<Trouble> {
    let alike: Vec<_> = node.iter().filter(|other| other.name == card.name).collect();
    let found = [
        recovery(card),
        memory(card),
        fabric(card),
        throttling(card),
        nvlink(card, &alike),
        pcie(card, &alike),
    ];
    found.into_iter().flatten().collect()
}

/// A GPU so sick that NVML does not start at all.
pub fn unnamed(nvml: &NvmlState) -> Option<Finding> {
    match nvml {
        NvmlState::GpuLost => Some(LOST.error("NVML does not start, because a GPU is lost", REBOOT)),
        NvmlState::ResetRequired => {
            Some(RECOVERY.error("NVML does not start, because a GPU needs a reset", REBOOT))
        }
        _ => None,
    }
}

pub fn recovery(card: &Health) -> Option<Trouble> {
    if card.lost {
        return Some(Trouble::error(&LOST, card, "a lost connection", REBOOT));
    }
    let (action, hint) = match card.recovery? {
        Recovery::Nothing => return None,
        Recovery::Reset => ("a reset".to_owned(), RESET),
        Recovery::Reboot => ("a reboot".to_owned(), REBOOT),
        Recovery::DrainPeerTraffic => ("a halt to peer-to-peer traffic".to_owned(), RESET),
        Recovery::DrainAndReset => ("draining and a reset".to_owned(), RESET),
        Recovery::Other(number) => (format!("recovery action {number}"), REBOOT),
    };
    Some(Trouble::error(&RECOVERY, card, format!("a fault that needs {action}"), hint))
}

/// The worst that can be said of the GPU's memory.
fn memory(card: &Health) -> Option<Trouble> {
    let memory = &card.memory;
    let over = |reading: Option<u64>, most, noun| reading.filter(|n| *n > most).map(|n| count(n, noun));
    let flagged = |flag: Option<bool>, words: &str| (flag == Some(true)).then(|| words.to_owned());

    let worn_out = flagged(memory.remap_failed, "a bad memory row that could not be remapped")
        .or(over(memory.remapped_rows, MOST_REMAPPED_ROWS, "remapped memory row"))
        .or(over(memory.retired_pages, MOST_RETIRED_PAGES, "retired memory page"));
    let pending = flagged(memory.remap_pending, "a bad memory row that is not yet remapped")
        .or(flagged(memory.retirement_pending, "a bad memory page that is not yet retired"));
    let errors = over(memory.uncorrected_errors, 0, "uncorrectable ECC error")
        .or(flagged(memory.sram_threshold_exceeded, "SRAM errors over NVIDIA's limit"))
        .or(over(memory.corrected_errors, MOST_CORRECTED_ERRORS, "corrected ECC error"));

    let replace = "use another node, and show its administrator `nvidia-smi -q -d ROW_REMAPPER,PAGE_RETIREMENT -i {gpus}`";
    let inspect = "see `nvidia-smi -q -d ECC -i {gpus}`, and prefer another node for a long job";
    (worn_out.map(|seen| Trouble::error(&WORN_OUT, card, seen, replace)))
        .or(pending.map(|seen| Trouble::error(&REPAIR_PENDING, card, seen, RESET)))
        .or(errors.map(|seen| Trouble::warning(&ECC, card, seen, inspect)))
}

fn fabric(card: &Health) -> Option<Trouble> {
    // MIG takes a GPU out of the fabric.
    let state = match card.fabric.as_ref().filter(|_| card.mig.is_none())? {
        Fabric::Ready => return None,
        Fabric::NotStarted => "has not started".to_owned(),
        Fabric::InProgress => "has not finished".to_owned(),
        Fabric::Failed { status } => format!("failed with status {status}"),
    };
    let hint = "see `systemctl status nvidia-fabricmanager`, or use another node";
    Some(Trouble::error(&FABRIC, card, format!("that NVSwitch fabric registration {state}"), hint))
}

fn throttling(card: &Health) -> Option<Trouble> {
    let slowed = |kind| card.slowdowns.iter().flatten().any(|slowdown| *slowdown == kind);
    let seen = match card.celsius.zip(card.slowdown_celsius) {
        Some((now, limit)) if limit > 0 && now >= limit => {
            format!("{now} °C (it slows down from {limit} °C)")
        }
        _ if slowed(Slowdown::Thermal) => "a thermal slowdown".to_owned(),
        _ if slowed(Slowdown::PowerBrake) => "a power brake".to_owned(),
        _ if slowed(Slowdown::Hardware) => "a hardware slowdown".to_owned(),
        _ => return None,
    };
    let hint =
        "see `nvidia-smi -q -d PERFORMANCE,TEMPERATURE -i {gpus}`, and check the cooling and the power";
    Some(Trouble::warning(&THROTTLED, card, seen, hint))
}

fn nvlink(card: &Health, alike: &[&Health]) -> Option<Trouble> {
    let up = card.nvlinks_up.filter(|_| card.mig.is_none())?;
    let most = alike.iter().filter_map(|other| other.nvlinks_up).max()?;
    // A PCIe card with no link at all simply has no bridge.
    let is_wired =
        up > 0 || card.fabric.is_some() || card.name.as_ref().is_some_and(|name| name.contains("SXM"));
    let seen = format!("only {up} of {most} NVLinks up");
    let hint = "see `nvidia-smi nvlink -s`; `sudo nvidia-smi -r` may bring them back";
    (up < most && is_wired).then(|| Trouble::warning(&NVLINK, card, seen, hint))
}

/// Cloud machines give every GPU half its lanes, and desktop cards (no ECC) drop lanes when idle.
fn pcie(card: &Health, alike: &[&Health]) -> Option<Trouble> {
    let lanes = card.pcie_lanes.filter(|_| card.memory.uncorrected_errors.is_some())?;
    let most = alike.iter().filter_map(|other| other.pcie_lanes).max()?.min(card.pcie_max_lanes?);
    let hint = "see `nvidia-smi -q -i {gpus}`, and have the card reseated";
    (lanes < most).then(|| Trouble::warning(&PCIE, card, format!("only {lanes} of {most} PCIe lanes"), hint))
}
