//! From exits and output to the first cause.
//!
//! `scan` finds the incidents in a text, `incident` ranks them, and `signatures` names them. `job` does
//! that for each rank of a job that we ran, and `log` for a saved log.

mod assertion;
mod failure;
mod incident;
mod job;
mod log;
mod scan;
mod signatures;
mod suspect;
#[cfg(test)]
mod tests;
mod verdict;

pub use self::job::{Context, exit_code, job};
pub use self::log::log;
pub use self::signatures::Signature;
