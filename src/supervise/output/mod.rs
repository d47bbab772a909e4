//! Relays what the workers write to our own stdout and stderr, and to log files.
//!
//! The supervising thread reads and never writes: each destination has a [`writer`] thread. If a thread
//! falls behind, its streams are not read, so the workers' writes block.

mod console;
mod lines;
mod logs;
mod relay;
mod route;
mod stream;
mod tail;
mod terminal;
mod writer;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use self::console::Console;
use self::logs::Logs;
pub use self::relay::{Relay, WorkerIo};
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
}

impl Outputs {
    pub fn open(supervisor: &Mailbox) -> io::Result<Self> {
        let (stdout, stderr) = Console::open_both(supervisor)?;
        Ok(Self { stdout, stderr, files: WriterThread::new(supervisor.clone()), run_directory: None })
    }

    pub fn stderr(&self) -> Arc<Console> {
        Arc::clone(&self.stderr)
    }

    pub fn relay<'a>(
        &'a mut self,
        settings: &'a SupervisorSettings,
        attempt: u32,
        run_id: &str,
        workers: &[Worker],
        notify: &mut dyn FnMut(Notice),
    ) -> Result<Relay<'a>, Finding> {
        let mut logs = Logs::none(&self.files);
        let root = settings.logging.directory.as_deref().filter(|root| !root.as_os_str().is_empty());
        let keeps_files = match root {
            Some(root) => root != Path::new("/dev/null"),
            None => route::needs_files(&settings.logging, workers),
        };
        if keeps_files && self.run_directory.is_none() {
            self.run_directory = logs.create_run(root, run_id)?;
            self.run_directory.iter().for_each(|directory| notify(Notice::LogsAt(directory.clone())));
        }
        if let Some(run) = &self.run_directory {
            logs.enter(run, attempt)?;
        }
        Relay::new(self, settings, attempt, logs)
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
