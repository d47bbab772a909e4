//! The keeper's descendants, as /proc shows them.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::wrapper::{Process, ProcessKind};
use crate::sys::proc::{self, Stat};

/// The children of each process, by their ids in /proc. The scan is made once, and only if it is needed.
pub struct Tree {
    /// The keeper's id in /proc. It differs from its process id if /proc belongs to an outer PID namespace.
    root: i32,
    children: OnceCell<HashMap<i32, Vec<i32>>>,
}

impl Tree {
    pub fn new() -> Self {
        Self { root: proc::own_id().unwrap_or(-1), children: OnceCell::new() }
    }

    pub fn descendants(&self) -> Vec<i32> {
        let mut found = self.children(self.root).to_vec();
        let mut next = 0;
        while let Some(&pid) = found.get(next) {
            found.extend(self.children(pid));
            next += 1;
        }
        if proc::is_our_namespace() {
            return found;
        }
        let ids = |pid| -> Vec<i32> {
            ProcStatus::of(pid).field("NSpid:").split_whitespace().filter_map(|id| id.parse().ok()).collect()
        };
        let our_depth = ids(self.root).len().checked_sub(1);
        found.into_iter().filter_map(|pid| ids(pid).get(our_depth?).copied()).collect()
    }

    /// The process, with its children if it is a wrapper.
    pub fn process_with_children(&self, pid: i32) -> Process {
        let status = ProcStatus::of(pid);
        let mask = |name| u64::from_str_radix(status.field(name), 16).unwrap_or(0);
        // A script's process has the script's name. Only its executable shows that it is a shell.
        let executable = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        let kind = ProcessKind::of(
            status.field("Name:"),
            &executable.file_name().unwrap_or_default().to_string_lossy(),
        );
        let children =
            if kind == ProcessKind::Wrapper && proc::is_our_namespace() { self.children(pid) } else { &[] };
        let children = children.iter().map(|&child| self.process_with_children(child)).collect();
        Process { pid, kind, caught: mask("SigCgt:"), ignored: mask("SigIgn:"), children }
    }

    fn children(&self, pid: i32) -> &[i32] {
        self.children.get_or_init(|| self.scan()).get(&pid).map_or(&[], Vec::as_slice)
    }

    /// Leaves out the root's own parent, so that an id that is reused during the scan cannot create a cycle.
    fn scan(&self) -> HashMap<i32, Vec<i32>> {
        let mut children: HashMap<_, Vec<_>> = HashMap::new();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
        for pid in pids.filter(|&pid| pid != self.root) {
            if let Some(Stat { parent, .. }) = Stat::of(pid) {
                children.entry(parent).or_default().push(pid);
            }
        }
        children
    }
}

/// /proc/PID/status, which is empty for a process that is gone.
struct ProcStatus(String);

impl ProcStatus {
    fn of(pid: i32) -> Self {
        Self(
            String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).unwrap_or_default())
                .into_owned(),
        )
    }

    fn field(&self, name: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(name)).unwrap_or("").trim()
    }
}

/// A process may end at any moment, so errors are ignored.
pub fn signal(pid: i32, signal: Signal) {
    let _ = kill(Pid::from_raw(pid), signal);
}

pub fn signal_group(leader: i32, signal: Signal) {
    let _ = killpg(Pid::from_raw(leader), signal);
}

pub fn exists(pid: i32) -> bool {
    kill(Pid::from_raw(pid), None) != Err(Errno::ESRCH)
}
