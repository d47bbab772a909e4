//! A driver that is there and does not work.

use super::{Case, absent};
use crate::facts::gpu::health::NvmlState;
use crate::facts::gpu::{Driver, Gpus, NO_DEVICE};
use crate::model::finding::{Finding, codes};

codes! {
    /// The `libcuda.so.1` that the workers would load is the CUDA toolkit's stub, which exists only to
    /// link against (error 34). Take its folder, usually `lib64/stubs`, out of `LD_LIBRARY_PATH`. A
    /// stub that is named `libcuda.so` alone does no harm and is not reported.
    STUB = "driver-stub", Driver, Job;

    /// `libcuda.so.1` is there but the loader rejects it: it is empty, or for another architecture, or
    /// lacks a library of its own. In a container it is often an empty file left in the image by a build
    /// under the NVIDIA runtime. Remove that file, or install the driver again.
    UNLOADABLE = "driver-unloadable", Driver, Node;

    /// The driver's libraries and its kernel module are of different versions (error 803, or NVML's
    /// "Driver/library version mismatch"). Usually an upgrade replaced the libraries under the running
    /// module: old jobs go on, and new ones fail until a reboot. It can also be a copy of the library
    /// in a container or on `LD_LIBRARY_PATH`.
    MISMATCH = "driver-mismatch", Driver, Node;

    /// `libcuda.so.1` is newer than the kernel module, which only data-centre GPUs allow (error 804).
    /// It comes from a `cuda-compat` package, or from an upgrade with no reboot. Take the `compat` folder
    /// off the library path, or bring the module up to the library's version.
    COMPAT = "driver-compat-unsupported", Driver, Node;

    /// On a machine with NVSwitches (HGX, DGX), CUDA starts only once NVIDIA's fabric manager has set
    /// them up (error 802). Install the `nvidia-fabricmanager` of exactly the driver's version and start
    /// its service. Just after a boot it may only need a minute.
    FABRIC_MANAGER = "fabric-manager-down", Driver, Node;

    /// CUDA found the pipes of an MPS daemon and could not use it (errors 805 to 809). The daemon is
    /// dead or full, or runs outside this container. Restart it, or start one in the container, or
    /// point `CUDA_MPS_PIPE_DIRECTORY` at an empty folder to do without.
    MPS = "mps-unreachable", Driver, Node;

    /// `cuInit` failed with error 999, torch's "CUDA unknown error". Most often the `nvidia-uvm` module is
    /// not loaded, its device files were not passed to the container, or it did not survive a suspend.
    /// Load it again, or reboot.
    UVM = "driver-unknown-error", Driver, Node;

    /// The driver failed with an error that has no one known cause; `CUresult` in NVIDIA's driver API lists
    /// the numbers. `nvidia-smi` and the `NVRM` lines of `dmesg` usually say more.
    FAILED = "driver-error", Driver, Node;

    /// The probe process crashed inside the driver, as each worker would. Look for `NVRM` lines in `dmesg`,
    /// and for a library in `LD_PRELOAD` that hooks CUDA. Use another node meanwhile.
    CRASHED = "driver-crashed", Driver, Node;

    /// The driver did not answer in time, so the workers would hang too. A sick GPU does this, and usually
    /// needs a reboot. A healthy node with many GPUs and no `nvidia-persistenced` can also be slow: give
    /// it longer with `--probe-timeout`.
    SILENT = "driver-hung", Driver, Node;

    /// CUDA works, but NVML, the library behind `nvidia-smi`, crashed or hung, so the GPUs' health is not
    /// fully known. torch and NCCL call NVML too, and may do the same. See whether `nvidia-smi` answers.
    NVML_SICK = "nvml-unresponsive", Driver, Node;
}

const LOOK_FURTHER: &str = "run `nvidia-smi` and `dmesg | grep NVRM`, or use another node";
const REBOOT: &str = "reboot the node, so that the kernel module is the libraries' version, or use another";

/// Why the driver gives the job no GPU, unless the job's own mask or device order is the reason.
pub fn cuda(case: Case<'_>) -> Option<Finding> {
    let gpus = &case.facts.gpus;
    if gpus.visible.count().is_some_and(|count| count > 0) {
        return None;
    }
    match gpus.of_node() {
        Driver::NotAsked | Driver::Ready { .. } | Driver::Assumed { count: 1.. } => None,
        Driver::Missing if gpus.load_error.is_some() => Some(UNLOADABLE.error(
            format!("the NVIDIA driver's library cannot be loaded: {}", gpus.load_error.as_ref()?),
            "remove that file or install the driver again, or pass `--cpu` to run on CPUs",
        )),
        // NVML has named the cause.
        Driver::Failed { code } if gpus.nvml.state == NvmlState::Mismatch && *code != STUB_LIBRARY => None,
        Driver::Missing | Driver::Assumed { count: 0 } | Driver::Failed { code: NO_DEVICE } => {
            Some(absent::explain(case))
        }
        Driver::Failed { code } => Some(refusal(*code, gpus)),
        Driver::Crashed { how } => {
            Some(CRASHED.error(format!("the probe of the CUDA driver {how}"), LOOK_FURTHER))
        }
        Driver::Silent => {
            let timeout = humantime::format_duration(case.request.preflight.probe_timeout);
            let hint = format!("{LOOK_FURTHER}; `--probe-timeout SECONDS` waits longer");
            Some(SILENT.error(format!("the CUDA driver did not answer within {timeout}"), hint))
        }
    }
}

const STUB_LIBRARY: u32 = 34;

fn refusal(code: u32, gpus: &Gpus) -> Finding {
    let library = gpus.library.as_deref().unwrap_or("libcuda.so.1");
    let failed = |because: &str| format!("the CUDA driver fails with error {code}: {because}");
    // Had an upgrade replaced the host's libraries, NVML would most likely have said so.
    let wrong_library = "take that copy off LD_LIBRARY_PATH and /etc/ld.so.conf.d, or out of the image; \
                         if it is the host's own, reboot the node";
    match code {
        STUB_LIBRARY => STUB.error(
            failed(&format!("{library} is the CUDA toolkit's stub, not a driver")),
            "take its folder out of LD_LIBRARY_PATH, or remove that file",
        ),
        802 => FABRIC_MANAGER.error(
            failed("the fabric manager has not set up the NVSwitches"),
            "run `sudo systemctl start nvidia-fabricmanager` (its version must be the driver's), or use another node",
        ),
        803 => MISMATCH.error(failed(&format!("{library} does not match {}", module(gpus))), wrong_library),
        804 => COMPAT.error(
            failed(&format!("{library} is newer than {}, which these GPUs do not allow", module(gpus))),
            wrong_library,
        ),
        805..=809 => MPS.error(
            failed("it cannot use the MPS daemon"),
            "start one here with `nvidia-cuda-mps-control -d`, or do without: `export CUDA_MPS_PIPE_DIRECTORY=$(mktemp -d)`",
        ),
        999 if !gpus.signs.uvm_device => UVM.error(
            failed("/dev/nvidia-uvm is missing"),
            "run `sudo nvidia-modprobe -u -c 0` on the host, and pass /dev/nvidia-uvm to any container",
        ),
        999 => UVM.error(
            failed("its state is broken, as it can be after a suspend"),
            "run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`, or reboot",
        ),
        2 => FAILED.error(failed("it is out of memory"), "check that `ulimit -v` is unlimited, or use another node"),
        46 => FAILED.error(failed("the GPUs are busy or unavailable"), LOOK_FURTHER),
        304 => FAILED.error(failed("a system call failed or was forbidden"), LOOK_FURTHER),
        _ => FAILED.error(format!("the CUDA driver fails with error {code}"), LOOK_FURTHER),
    }
}

pub fn nvml(gpus: &Gpus) -> Option<Finding> {
    let what = match &gpus.nvml.state {
        NvmlState::Mismatch if gpus.visible != Driver::Missing => {
            let message = format!("NVML reports a driver/library version mismatch with {}", module(gpus));
            return Some(MISMATCH.error(message, REBOOT));
        }
        NvmlState::Crashed { how } => how,
        NvmlState::Silent => "did not answer",
        _ => return None,
    };
    let message = format!("the probe of NVML {what}, so the GPUs' health is not fully known");
    (!gpus.visible.devices().is_empty())
        .then(|| NVML_SICK.warning(message, "see whether `nvidia-smi` answers"))
}

fn module(gpus: &Gpus) -> String {
    let version = gpus.signs.kernel_module.as_ref().map(|version| format!(" ({version})"));
    format!("the loaded kernel module{}", version.unwrap_or_default())
}
