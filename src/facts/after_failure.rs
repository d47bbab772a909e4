//! Facts about this node after a failed attempt: OOM kills, a full /dev/shm, a faulty GPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::gpu::ProbeSettings;
use super::gpu::{self, Gpus, Xid};
use super::host::{self, Space};

/// The counters from before the workers started.
#[derive(Clone, Debug)]
pub struct Baseline {
    taken: SystemTime,
    memory: Option<MemoryCgroup>,
}

#[derive(Clone, Debug, Default)]
pub struct FactsAfterFailure {
    /// How many processes of the launcher's cgroup the OOM killer has ended since the baseline, if the kernel
    /// reports that.
    pub oom_kills: Option<u64>,
    pub memory_limit: Option<u64>,
    pub shared_memory: Option<Space>,
}

#[derive(Clone, Debug, Default)]
pub struct GpusAfterFailure {
    pub gpus: Gpus,
    /// The value of `CUDA_VISIBLE_DEVICES` for that probe.
    pub mask: Option<String>,
    /// The Xids since the baseline, if the kernel's log can be read.
    pub xids: Option<Vec<Xid>>,
}

impl Baseline {
    pub fn take() -> Self {
        Self { taken: SystemTime::now(), memory: MemoryCgroup::of_this_process() }
    }

    pub fn collect(&self) -> FactsAfterFailure {
        let memory = self.memory.as_ref();
        FactsAfterFailure {
            oom_kills: memory.and_then(MemoryCgroup::new_kills),
            memory_limit: memory.and_then(MemoryCgroup::limit),
            shared_memory: host::space("/dev/shm"),
        }
    }

    /// This is slow, and takes the probe's whole timeout if the driver hangs.
    pub fn probe_gpus(&self, settings: &ProbeSettings) -> GpusAfterFailure {
        GpusAfterFailure {
            gpus: gpu::collect(settings).0,
            mask: settings.mask.clone(),
            xids: gpu::xids_since(self.taken),
        }
    }
}

/// The files of the memory controller in one version of cgroups.
#[derive(Debug)]
struct MemoryController {
    /// As `/proc/self/cgroup` lists it.
    name: &'static str,
    events: &'static str,
    limit: &'static str,
}

const CONTROLLERS: &[MemoryController] = &[
    MemoryController { name: "memory", events: "memory.oom_control", limit: "memory.limit_in_bytes" },
    MemoryController { name: "", events: "memory.events", limit: "memory.max" },
];

/// Version 1 writes "no limit" as a number near 2^63.
const NO_LIMIT: u64 = 1 << 60;

/// The nearest enclosing cgroup that counts OOM kills, and its count at the baseline.
#[derive(Clone, Debug)]
struct MemoryCgroup {
    controller: &'static MemoryController,
    folder: PathBuf,
    kills: u64,
}

impl MemoryCgroup {
    fn of_this_process() -> Option<Self> {
        Self::find(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
    }

    fn find(mounts: &Path, membership: &str) -> Option<Self> {
        CONTROLLERS.iter().find_map(|controller| {
            let mut entries = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let (_, path) =
                entries.find(|(names, _)| names.split(',').any(|name| name == controller.name))?;
            // A container has its own cgroup mounted as the root, but `/proc/self/cgroup` may show the host's path.
            Path::new(path.trim_start_matches('/')).ancestors().find_map(|path| {
                let folder = mounts.join(controller.name).join(path);
                Some(Self { controller, kills: kills(&folder.join(controller.events))?, folder })
            })
        })
    }

    fn new_kills(&self) -> Option<u64> {
        kills(&self.folder.join(self.controller.events))?.checked_sub(self.kills)
    }

    /// SLURM sets the limit on the job or the step, above the task.
    fn limit(&self) -> Option<u64> {
        let read =
            |folder: &Path| fs::read_to_string(folder.join(self.controller.limit)).ok()?.trim().parse().ok();
        self.folder.ancestors().filter_map(read).filter(|limit| *limit < NO_LIMIT).min()
    }
}

/// Kernels before 4.13 have no such count.
fn kills(events: &Path) -> Option<u64> {
    fs::read_to_string(events).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, name: &str, text: &str) {
        let file = root.join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }

    #[test]
    fn only_new_kills_count_and_the_limit_may_be_further_up() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "job/memory.max", "8000\n");
        write(root.path(), "job/step/memory.max", "max\n");
        write(root.path(), "job/step/memory.events", "oom 9\noom_kill 2\noom_group_kill 0\n");
        let memory = MemoryCgroup::find(root.path(), "0::/job/step/task\n").unwrap();
        write(root.path(), "job/step/memory.events", "oom 9\noom_kill 3\n");
        assert_eq!((memory.new_kills(), memory.limit()), (Some(1), Some(8000)));
    }

    #[test]
    fn version_1_is_read_in_a_container() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 0\n");
        write(root.path(), "memory/memory.limit_in_bytes", "9223372036854771712\n");
        let memory = MemoryCgroup::find(root.path(), "4:memory:/docker/abc\n0::/\n").unwrap();
        assert_eq!((memory.new_kills(), memory.limit()), (Some(0), None));
    }

    #[test]
    fn an_old_kernel_has_no_count() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\n");
        assert!(MemoryCgroup::find(root.path(), "4:memory:/\n").is_none());
    }
}
