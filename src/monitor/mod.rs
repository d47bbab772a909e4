//! What a running job is doing, as pure functions of what its ranks report.

pub mod stacks;
