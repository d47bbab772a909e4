//! Requests to SLURM: start a step, send signals to it, list its tasks, and requeue a job.

mod bad_nodes;
mod control;
pub mod job_end;
mod overlap;
mod relay;
mod requeue;
mod srun;
pub mod tasks;

pub use self::bad_nodes::after_node_fault;
pub use self::control::batch_script;
pub use self::overlap::RunningSlurmJob;
pub use self::relay::dispatch;
pub use self::requeue::requeue;
