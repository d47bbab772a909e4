//! Identifies the process that wrote a line of a log.

/// The process that wrote a line, as far as the line's prefixes identify it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriterId {
    /// From `[rank3]:`, which torch puts on its own lines and on an uncaught exception.
    pub rank: Option<u32>,
    /// From `srun --label`, `--tee` or `mpirun --tag-output`, which mark every line.
    pub label: Option<u32>,
}

impl WriterId {
    /// Whether both can be the same process.
    pub fn may_be(self, other: Self) -> bool {
        let agree = |a: Option<u32>, b: Option<u32>| a.zip(b).is_none_or(|(a, b)| a == b);
        agree(self.rank, other.rank) && agree(self.label, other.label)
    }
}
