//! Identifies the process that wrote a line of a log.

/// The process that wrote a line, as far as the line's prefixes identify it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriterId {
    /// From `[rank3]:`, which torch puts on its own lines and on an uncaught exception.
    pub rank: Option<u32>,
    /// From `srun --label` or `mpirun --tag-output`. A task can be a launcher with several ranks.
    pub task: Option<u32>,
    /// From torchrun's `--tee`, or `mp.spawn`.
    pub local_rank: Option<u32>,
    /// From `(Worker pid=77)`, which Ray and vLLM put on the lines of their workers.
    pub pid: Option<u32>,
}

impl WriterId {
    /// Whether both can be the same rank. A rank can have several processes, so the pid does not count.
    pub fn may_be(self, other: Self) -> bool {
        let agree = |a: Option<u32>, b: Option<u32>| a.zip(b).is_none_or(|(a, b)| a == b);
        agree(self.rank, other.rank)
            && agree(self.task, other.task)
            && agree(self.local_rank, other.local_rank)
    }
}
