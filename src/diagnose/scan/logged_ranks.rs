//! What a log says about the job's processes: how many there are, who started them, and which is which rank.

use std::collections::{BTreeMap, BTreeSet};

use super::forms::LineForms;
use crate::diagnose::pattern::number;
use crate::diagnose::writer::WriterId;

const MOST_PROCESSES: usize = 4096;

pub static FORMS: LineForms = LineForms::new(&[
    ("world_size", r"\b(?:dist_)?world_size(?:=|: )(?<size>[0-9]+)"),
    ("WORLD_SIZE", r"\bWORLD_SIZE(?:=|: )(?<size>[0-9]+)"),
    ("MEMBER: ", r"MEMBER: [0-9]+/(?<size>[0-9]+)"),
    // NCCL prints this for subgroups too.
    (" nranks ", r" nranks (?<least>[0-9]+)"),
    ("nnodes=", r"\bnnodes=(?<nodes>[0-9]+)"),
    // Ray Train
    (") world_rank=", r"pid=(?<pid>[0-9]+)\) world_rank=(?<rank>[0-9]+)"),
    ("DistributedContext(", r"distributed_context=DistributedContext\(world_rank=(?<dead>[0-9]+)"),
    // torchrun stops the other workers of its node, and then names the one that failed.
    ("closing signal", r"Sending process (?<stopped>[0-9]+) closing signal"),
    ("failed (exitcode", r"(?<failed>failed) \(exitcode"),
    ("  exitcode", r"  exitcode *: \S+ \(pid: (?<listed>[0-9]+)"),
    ("torch/distributed/run.py", "(?<launcher>)"),
    ("torch/distributed/elastic/", "(?<launcher>)"),
    ("torch/distributed/launch.py", "(?<launcher>)"),
    ("torch.distributed.run", "(?<launcher>)"),
    ("torch.distributed.elastic", "(?<launcher>)"),
    ("accelerate/commands/", "(?<launcher>)"),
    // DeepSpeed, behind the host's name if pdsh runs it on several nodes.
    ("] [launch.py:", r"(?<launcher>)(?<remote>^[\w.-]+: \[[0-9]{4}-)?"),
]);

#[derive(Clone, Debug, Default)]
pub struct LoggedRanks {
    /// The world size, if the log states it.
    pub world_size: Option<u32>,
    /// torchrun, accelerate or DeepSpeed started the workers.
    pub has_launcher: bool,
    pub is_multi_node: bool,
    /// The last worker that Ray Train has described because it failed its health check.
    pub dead_rank: Option<u32>,
    least_size: u32,
    /// `None` for a pid that several ranks have, on different nodes.
    ranks_by_pid: BTreeMap<u32, Option<u32>>,
    /// The workers that torchrun has stopped, until it names the one that failed.
    stopped_pids: BTreeSet<u32>,
    /// Those of the last failure that are not in torchrun's summary. Older versions list none of them.
    unlisted_pids: BTreeSet<u32>,
}

impl LoggedRanks {
    /// A larger number in a log is not taken for a world size.
    pub const MOST_RANKS: u32 = 1 << 17;

    pub fn read(&mut self, writer: WriterId, text: &str) {
        if let Some((pid, rank)) = writer.pid.zip(writer.rank) {
            self.add_pid(pid, Some(rank));
        }
        for found in FORMS.matches(text) {
            let size = |name| number(&found, name).filter(|size| *size <= Self::MOST_RANKS);
            self.world_size = self.world_size.max(size("size"));
            self.include(size("least").unwrap_or(0));
            self.has_launcher |= found.name("launcher").is_some();
            self.is_multi_node |= found.name("remote").is_some() || size("nodes") > Some(1);
            self.dead_rank = number(&found, "dead").or(self.dead_rank);
            if let Some(pid) = number(&found, "pid") {
                self.add_pid(pid, number(&found, "rank"));
            }
            if self.stopped_pids.len() < MOST_PROCESSES {
                self.stopped_pids.extend(number::<u32>(&found, "stopped"));
            }
            if found.name("failed").is_some() {
                self.unlisted_pids = std::mem::take(&mut self.stopped_pids);
                self.include(self.unlisted_pids.len() as u32 + 1);
            }
            if let Some(pid) = number(&found, "listed") {
                self.unlisted_pids.remove(&pid);
            }
        }
    }

    /// Records that the job has at least `size` ranks.
    pub fn include(&mut self, size: u32) {
        self.least_size = self.least_size.max(size);
    }

    /// The job has at least this many ranks, by what its launcher or its ranks said.
    pub fn least_size(&self) -> u32 {
        self.least_size.max(self.world_size.unwrap_or(0))
    }

    /// Whether torchrun stopped a worker that is not in its summary.
    pub fn has_unlisted_workers(&self) -> bool {
        !self.unlisted_pids.is_empty()
    }

    pub fn rank_of(&self, pid: u32) -> Option<u32> {
        *self.ranks_by_pid.get(&pid)?
    }

    pub fn append(&mut self, other: Self) {
        self.world_size = self.world_size.max(other.world_size);
        self.include(other.least_size);
        self.dead_rank = self.dead_rank.or(other.dead_rank);
        self.has_launcher |= other.has_launcher;
        self.unlisted_pids.extend(other.unlisted_pids);
        self.is_multi_node |= other.is_multi_node;
        for (pid, rank) in other.ranks_by_pid {
            self.add_pid(pid, rank);
        }
    }

    fn add_pid(&mut self, pid: u32, rank: Option<u32>) {
        if self.ranks_by_pid.len() < MOST_PROCESSES {
            self.ranks_by_pid.entry(pid).or_insert(rank).take_if(|known| Some(*known) != rank);
        }
    }
}
