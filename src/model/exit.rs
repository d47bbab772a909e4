//! Our exit codes. Every other code is a worker's own.

pub const SUCCESS: u8 = 0;
/// The job failed, and there is no worker's exit code to return.
pub const FAILURE: u8 = 1;
pub const USAGE: u8 = 2;
/// `EX_UNAVAILABLE`: this node is at fault, and another node may help.
pub const NODE_FAULT: u8 = 69;
/// `EX_CONFIG`: the job is wrong, and another node would not help.
pub const JOB_FAULT: u8 = 78;
pub const NOT_EXECUTABLE: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// The shell's convention for a process that a signal killed.
pub fn for_signal(signal: i32) -> u8 {
    u8::try_from(signal).map_or(u8::MAX, |signal| signal.saturating_add(128))
}
