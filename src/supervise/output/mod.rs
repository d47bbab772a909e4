//! Relays what the workers write to our own stdout and stderr, and to log files.
//!
//! The supervising thread reads and never writes: each destination has a [`writer`] thread. If a thread
//! falls behind, its streams are not read, so the workers' writes block.

mod console;
mod handover;
mod lines;
mod logs;
mod meter;
mod outputs;
mod relay;
mod route;
mod stream;
mod stream_set;
mod tail;
mod terminal;
mod writer;

pub use self::console::Console;
pub use self::handover::LeftoverRelay;
pub use self::meter::{OutputMeter, OutputState};
pub use self::outputs::Outputs;
pub use self::relay::{Relay, WorkerIo};
pub use self::stream::StreamSpec;
