//! The coordinator, which one launcher of a job runs for all.

mod attempt;
mod compare;
pub mod config;
pub mod connections;
mod job;
mod launchers;
mod outbox;
mod rendezvous;
pub mod server;
mod snapshots;
mod start;
