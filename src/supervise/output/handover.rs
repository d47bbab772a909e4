//! The output of processes that a successful job leaves running. The launcher hands their streams to the
//! keeper, which relays them after the launcher has exited.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::Outputs;
use super::console::Console;
use super::lines::StreamId;
use super::logs::Duplicate;
use super::stream::{ConsoleOutput, WorkerStream};
use crate::supervise::handle::Mailbox;

/// A caller that reads our output through a pipe waits until the pipe is closed. An idle daemon must not
/// make it wait for ever, so the pipe is closed after this long without output.
const IDLE_PIPE_TIMEOUT: Duration = Duration::from_secs(5);

/// Where one stream goes. Its descriptors are its source, its log file if it has one, and the file of its
/// duplicate filters if it has any.
#[derive(Debug, Serialize, Deserialize)]
pub struct StreamSpec {
    pub(super) console: Option<ConsoleSpec>,
    pub(super) has_log: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ConsoleSpec {
    pub is_stdout: bool,
    pub prefix: Vec<u8>,
    pub duplicate_filters: Vec<Vec<u8>>,
}

/// The keeper's side.
pub struct LeftoverRelay {
    outputs: Outputs,
    mailbox: Mailbox,
}

impl LeftoverRelay {
    /// `descriptors` has those of each stream, in order.
    pub fn new(
        [stdout, stderr]: [OwnedFd; 2],
        streams: Vec<StreamSpec>,
        descriptors: Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let mailbox = Mailbox::new()?;
        let mut outputs = Outputs::on(stdout.into(), stderr.into(), &mailbox)?;
        let mut descriptors = descriptors.into_iter();
        let mut next_file = || descriptors.next().map(File::from).ok_or(Errno::EBADF);
        for (stream, StreamSpec { console, has_log }) in streams.into_iter().enumerate() {
            let source = next_file()?;
            let mut next_log = || outputs.files.destination(next_file()?, "a log file");
            let log = has_log.then(&mut next_log).transpose()?;
            let mut display = None;
            if let Some(ConsoleSpec { is_stdout, prefix, duplicate_filters }) = console {
                let file = (!duplicate_filters.is_empty()).then(&mut next_log).transpose()?;
                let duplicate = file.map(|file| Duplicate::new(file, &duplicate_filters));
                let console = if is_stdout { &outputs.stdout } else { &outputs.stderr };
                display =
                    Some(ConsoleOutput::new(console, StreamId { attempt: 0, stream }, prefix, duplicate));
            }
            outputs.leftovers.push(WorkerStream::from_source(source, display, log));
        }
        Ok(Self { outputs, mailbox })
    }

    /// Returns when every stream has ended. What a destination does not accept is dropped, so that the
    /// processes can always go on writing.
    pub fn run(mut self) {
        let mut close_pipes_at = Some(Instant::now() + IDLE_PIPE_TIMEOUT);
        while self.outputs.leftovers.any_open() {
            let (_, active) = self.outputs.leftovers.wait_and_relay([self.mailbox.as_fd()], close_pipes_at);
            self.mailbox.take(|_| true);
            if active {
                close_pipes_at = close_pipes_at.map(|_| Instant::now() + IDLE_PIPE_TIMEOUT);
            } else if close_pipes_at.take_if(|at| Instant::now() >= *at).is_some() {
                self.outputs.flush(None);
                let _ = close_if_pipe(&self.outputs.stdout).and(close_if_pipe(&self.outputs.stderr));
            }
        }
        self.outputs.flush(None);
    }
}

/// Later output for this console goes to /dev/null.
fn close_if_pipe(console: &Console) -> io::Result<()> {
    let file = console.destination().file();
    let kind = file.metadata()?.file_type();
    if kind.is_fifo() || kind.is_socket() {
        let null = File::options().write(true).open("/dev/null")?;
        // SAFETY: both descriptors are open, and `file` still owns an open descriptor afterwards.
        Errno::result(unsafe { libc::dup2(null.as_raw_fd(), file.as_raw_fd()) })?;
    }
    Ok(())
}
