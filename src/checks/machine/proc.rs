//! Checks that `/proc` is mounted.

use super::common::runs_here;
use crate::checks::case::Case;
use crate::model::finding::{Finding, codes};

codes! {
    /// gpulaunch needs `/proc` to start its helper processes and to find the processes of a job. CUDA needs
    /// it too. It is often missing in a chroot or a minimal sandbox, or it belongs to another PID namespace
    /// that does not contain gpulaunch. Run `mount -t proc proc /proc` there, or start the sandbox with
    /// `unshare --mount-proc` or `bwrap --proc /proc`.
    PROC_NOT_MOUNTED = "proc-not-mounted", Host, Node;
}

pub fn is_missing(case: Case<'_>) -> bool {
    case.facts.host.lacks_proc && runs_here(case)
}

pub fn not_mounted(case: Case<'_>) -> Vec<Finding> {
    Vec::from_iter(is_missing(case).then(|| {
        PROC_NOT_MOUNTED.error(
            "/proc is not mounted for this process, and gpulaunch needs it to start workers",
            "run `mount -t proc proc /proc` in this container or chroot",
        )
    }))
}
