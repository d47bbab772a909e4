//! Reads the lines that gpulaunch itself printed into a log. A launcher knew the exit status of each rank and
//! the state of the node, so its verdict is repeated, and not made again from the workers' output.
//!
//! `line`, `report` and `collective` are the inverse of `crate::report`, also of its wording in earlier versions.
//! The tests read back what `crate::report` writes.

mod collective;
mod limits;
mod line;
mod report;
mod sections;
#[cfg(test)]
mod tests;
mod timeline;

pub use self::limits::MOST_KEPT;
pub use self::sections::Sections;
pub use self::timeline::explains_stop;
