//! From exits and output to the first cause.
//!
//! `scan` finds the incidents in a text, `incident` ranks them, and `signatures` names them. `job` does
//! that for each rank of a job that we ran, and `log` for a saved log.

mod assertion;
mod exit_message;
mod failure;
mod incident;
mod job;
mod log;
mod node_evidence;
mod pattern;
mod rank;
mod scan;
mod signatures;
#[cfg(test)]
mod tests;
mod writer;

pub use self::JobContext as Context; // OLD NAME
pub use self::job::{JobContext, exit_code, job};
pub use self::log::log;
pub use self::signatures::Signature;
