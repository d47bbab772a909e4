//! Where the workers' output goes.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::console::Console;
use super::meter::OutputMeter;
use super::stream::StreamSpec;
use super::stream_set::StreamSet;
use super::writer::WriterThread;
use crate::supervise::mailbox::Mailbox;

/// The destinations, which outlast an attempt.
pub struct Outputs {
    pub(super) stdout: Arc<Console>,
    /// The same console as `stdout` if both are the same file.
    pub(super) stderr: Arc<Console>,
    /// Shared by all log files.
    pub(super) files: WriterThread,
    /// `<log dir>/<run id>_<random>`, once it exists.
    pub(super) run_directory: Option<PathBuf>,
    /// The streams that are still open after a successful attempt.
    pub(super) leftovers: StreamSet,
    pub(super) meter: OutputMeter,
}

impl Outputs {
    pub fn open(supervisor: &Mailbox) -> io::Result<Self> {
        let stdout = io::stdout().as_fd().try_clone_to_owned()?;
        let stderr = io::stderr().as_fd().try_clone_to_owned()?;
        Self::on(stdout.into(), stderr.into(), supervisor)
    }

    pub(super) fn on(stdout: File, stderr: File, supervisor: &Mailbox) -> io::Result<Self> {
        let (stdout, stderr) = Console::open_both(stdout, stderr, supervisor)?;
        let files = WriterThread::new(supervisor.clone());
        Ok(Self {
            stdout,
            stderr,
            files,
            run_directory: None,
            leftovers: StreamSet::default(),
            meter: OutputMeter::default(),
        })
    }

    pub fn stderr(&self) -> Arc<Console> {
        Arc::clone(&self.stderr)
    }

    pub fn meter(&self) -> OutputMeter {
        self.meter.clone()
    }

    /// Relays the output of leftover processes, and returns when some has come or one of `others` can be read.
    pub fn relay_leftovers<const N: usize>(&mut self, others: [BorrowedFd; N]) {
        self.leftovers.wait_and_relay(others, None);
    }

    /// The streams that leftover processes still hold, each with its descriptors.
    pub fn hand_over_leftovers(&mut self) -> Vec<(StreamSpec, Vec<BorrowedFd<'_>>)> {
        self.leftovers.drain();
        self.leftovers.iter_mut().filter_map(|stream| stream.hand_over(&self.stdout)).collect()
    }

    pub fn close_leftovers(&mut self) {
        std::mem::take(&mut self.leftovers).close();
    }

    /// Waits until everything is written, or a destination has accepted nothing for `timeout`.
    pub fn flush(&self, timeout: Option<Duration>) {
        for writer in self.writers() {
            writer.flush(timeout);
        }
    }

    pub(super) fn writers(&self) -> Vec<&WriterThread> {
        let mut writers = vec![&self.files, self.stdout.destination().writer()];
        if !Arc::ptr_eq(&self.stdout, &self.stderr) {
            writers.push(self.stderr.destination().writer());
        }
        writers
    }
}
