//! What a running job is doing, as pure functions of what its ranks report.

pub mod collectives;
pub mod errors;
pub mod health;
pub mod job_state;
pub mod progress;
pub mod response;
pub mod slow;
pub mod stacks;
