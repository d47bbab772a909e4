//! The errors and warnings of supervision itself.

use std::io::{self, ErrorKind};
use std::path::Path;

use crate::model::finding::{Fault, Finding, codes};
use crate::plan::Worker;
use crate::text;

codes! {
    /// The system refused to run a worker's command, although pre-flight found no problem with it.
    /// The message has the system's reason. Run the command by hand on the same node to see more.
    /// The workers that had started were ended.
    CANNOT_START = "cannot-start", Host, NotExecutable;

    /// The launcher could not get the processes, threads, memory or open files that the workers need.
    /// It needs up to five files for each worker, and raises its own soft limit to the hard one.
    /// Check `ulimit -Hn`, `ulimit -u` and the container's limit on processes.
    NO_RESOURCES = "no-resources", Host, Node;

    /// The directory or a file for `--log-dir`, `--redirects` or `--tee` could not be created.
    /// Name a directory that you can write to. A full disk is only a warning, and so is any such
    /// error at a restart: see `output-lost`.
    LOGS_UNWRITABLE = "logs-unwritable", Host, Job;

    /// A write to a log file, or to gpulaunch's own output, failed: most often the disk or the quota is full.
    /// At a restart, it can also mean that the new log files could not be created.
    /// The job continues, and what cannot be written is dropped. Writing resumes when there is room.
    OUTPUT_LOST = "output-lost", Host, Node;

    /// A process of the job did not end on SIGKILL, so it is stuck in the kernel: usually in the GPU
    /// driver or on a network file system. It may still hold its GPU, so the job is not restarted.
    /// Check `dmesg`; the node may need a reboot.
    UNKILLABLE = "unkillable-process", Host, Node;

    /// `gpu-keeper`, the process of gpulaunch that is the workers' parent, was killed from outside.
    /// The workers and their process groups ended with it. A descendant that had moved to a group of
    /// its own may still run: `nvidia-smi` lists the processes that hold a GPU.
    KEEPER_LOST = "keeper-lost", Host, Node;
}

pub fn cannot_start(worker: &Worker, error: io::Error) -> Finding {
    let fault = match error.raw_os_error() {
        Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE) => return no_resources(error),
        Some(libc::ENOENT) => Fault::NotFound,
        _ => Fault::NotExecutable,
    };
    let program = text::shell_word(&worker.executable);
    let message = format!("rank {} could not run `{program}`: {error}", worker.rank);
    Finding { fault, ..CANNOT_START.error(message, format!("check that `{program}` runs on this node")) }
}

pub fn no_resources(error: io::Error) -> Finding {
    NO_RESOURCES.error(
        format!("the workers could not be started: {error}"),
        "raise the limits on open files (`ulimit -Hn`) and processes (`ulimit -u`), or start fewer workers",
    )
}

pub fn logs_unwritable(path: &Path, error: &io::Error) -> Finding {
    LOGS_UNWRITABLE.error(
        format!("cannot create {} for the logs: {error}", shown(path)),
        "give `--log-dir` a directory that you can write to",
    )
}

pub fn output_lost(path: &Path, error: &io::Error) -> Finding {
    let hint = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "make room on that disk",
        ErrorKind::FileTooLarge => "raise the limit on a file's size (`ulimit -f`)",
        ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied => "make that directory writable again",
        _ => "check that its terminal or file system is still available",
    };
    OUTPUT_LOST.warning(
        format!("cannot write to {}: {error}; the job continues without that output", shown(path)),
        hint,
    )
}

const STUCK_HINT: &str = "look for state D in `ps x`, and check `dmesg`; the node may need a reboot";

pub fn left_behind() -> Finding {
    UNKILLABLE.warning("a process of the job has not ended on SIGKILL, and is left behind", STUCK_HINT)
}

pub fn previous_attempt_remains() -> Finding {
    UNKILLABLE.error("a process of the previous attempt has not ended on SIGKILL", STUCK_HINT)
}

pub fn keeper_lost() -> Finding {
    KEEPER_LOST.warning(
        "gpu-keeper, the workers' parent process, was killed, which also killed the workers",
        "to end a job, send the signal to gpulaunch itself",
    )
}

fn shown(path: &Path) -> String {
    text::printable(&path.to_string_lossy())
}
