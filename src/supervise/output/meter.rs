//! Lets other threads see whether the workers are writing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutputState {
    /// Changes whenever a worker writes.
    pub count: u64,
    /// The workers' writes block, because the reader of our output or a log file is slow.
    pub is_held_back: bool,
}

/// Clones share the state.
#[derive(Clone, Default)]
pub struct OutputMeter(Arc<(AtomicU64, AtomicBool)>);

impl OutputMeter {
    pub fn state(&self) -> OutputState {
        OutputState { count: self.0.0.load(Relaxed), is_held_back: self.0.1.load(Relaxed) }
    }

    pub(super) fn record_write(&self) {
        self.0.0.fetch_add(1, Relaxed);
    }

    pub(super) fn set_held_back(&self, is_held_back: bool) {
        self.0.1.store(is_held_back, Relaxed);
    }
}
