//! Relays what the workers write to our own stdout and stderr, and to log files.
//!
//! The supervising thread reads and never writes: each destination has a [`writer`] thread. If a thread
//! falls behind, its streams are not read, so the workers' writes block.

mod console;
mod handover;
mod lines;
mod logs;
mod meter;
mod relay;
mod route;
mod stream;
mod stream_set;
mod tail;
mod terminal;
mod writer;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use self::console::Console;
pub use self::handover::{LeftoverRelay, StreamSpec};
use self::logs::Logs;
pub use self::meter::{OutputMeter, OutputState};
pub use self::relay::{Relay, WorkerIo};
use self::stream_set::StreamSet;
use self::writer::WriterThread;
use super::handle::Mailbox;
use super::{Notice, SupervisorSettings};
use crate::model::finding::Finding;
use crate::plan::Worker;

/// The destinations, which outlast an attempt.
pub struct Outputs {
    stdout: Arc<Console>,
    /// The same console as `stdout` if both are the same file.
    stderr: Arc<Console>,
    /// Shared by all log files.
    files: WriterThread,
    /// `<log dir>/<run id>_<random>`, once it exists.
    run_directory: Option<PathBuf>,
    /// The streams that are still open after a successful attempt.
    leftovers: StreamSet,
    meter: OutputMeter,
}

impl Outputs {
    pub fn open(supervisor: &Mailbox) -> io::Result<Self> {
        let stdout = io::stdout().as_fd().try_clone_to_owned()?;
        let stderr = io::stderr().as_fd().try_clone_to_owned()?;
        Self::on(stdout.into(), stderr.into(), supervisor)
    }

    fn on(stdout: File, stderr: File, supervisor: &Mailbox) -> io::Result<Self> {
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

    pub fn relay<'a>(
        &'a mut self,
        settings: &'a SupervisorSettings,
        attempt: u32,
        run_id: &str,
        workers: &[Worker],
        notify: &mut dyn FnMut(Notice),
    ) -> Result<Relay<'a>, Finding> {
        self.close_leftovers();
        let mut logs = Logs::none(&self.files, attempt > 0);
        let root = settings.logging.directory.as_deref().filter(|root| !root.as_os_str().is_empty());
        let keeps_files = match root {
            Some(root) => root != Path::new("/dev/null"),
            None => route::needs_files(&settings.logging, workers),
        };
        if keeps_files && self.run_directory.is_none() {
            self.run_directory = logs.create_run(root, run_id)?;
            if let Some(directory) = self.run_directory.clone() {
                let has_output = route::logs_any_stream(&settings.logging, workers);
                notify(if has_output { Notice::LogsAt(directory) } else { Notice::NoOutputLogged });
            }
        }
        if let Some(run) = &self.run_directory {
            logs.enter(run, attempt)?;
        }
        Relay::new(self, settings, attempt, logs)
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

    fn writers(&self) -> Vec<&WriterThread> {
        let mut writers = vec![&self.files, self.stdout.destination().writer()];
        if !Arc::ptr_eq(&self.stdout, &self.stderr) {
            writers.push(self.stderr.destination().writer());
        }
        writers
    }
}
