//! The output of processes that a successful job leaves running. The launcher hands their streams to the
//! keeper, which relays them after the launcher has exited.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::console::Console;
use super::lines::StreamId;
use super::logs::Duplicate;
use super::outputs::Outputs;
use super::stream::{ConsoleOutput, ConsoleSpec, StreamSpec, WorkerStream};
use crate::supervise::mailbox::Mailbox;

/// A caller that reads our output through a pipe waits until the pipe is closed. An idle daemon must not
/// make it wait for ever, so the pipe is closed after this long without output.
const IDLE_PIPE_TIMEOUT: Duration = Duration::from_secs(5);
const PIPE_CLOSED: &str = "gpulaunch: closing this pipe, because the processes that the job left running are \
    silent. Their later output goes only to the log files, or is dropped if there are none. To keep it, \
    redirect gpulaunch to a file, or use --log-dir with --tee 3.";

/// The keeper's side.
pub struct LeftoverRelay {
    outputs: Outputs,
    mailbox: Mailbox,
    /// Whether any stream is shown on a pipe, so that closing the pipes can lose output.
    shows_on_pipe: bool,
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
        let mut shows_on_pipe = false;
        for (stream, StreamSpec { console, has_log }) in streams.into_iter().enumerate() {
            let source = next_file()?;
            let mut next_log = || outputs.files.destination(next_file()?, "a log file");
            let log = has_log.then(&mut next_log).transpose()?;
            let mut display = None;
            if let Some(ConsoleSpec { is_stdout, prefix, duplicate_filters }) = console {
                let file = (!duplicate_filters.is_empty()).then(&mut next_log).transpose()?;
                let duplicate = file.map(|file| Duplicate::new(file, &duplicate_filters));
                let console = if is_stdout { &outputs.stdout } else { &outputs.stderr };
                shows_on_pipe |= is_pipe(console);
                display =
                    Some(ConsoleOutput::new(console, StreamId { attempt: 0, stream }, prefix, duplicate));
            }
            outputs.leftovers.push(WorkerStream::from_source(source, display, log));
        }
        Ok(Self { outputs, mailbox, shows_on_pipe })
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
            } else if close_pipes_at.take_if(|at| Instant::now() >= *at).is_some()
                && self.outputs.leftovers.any_open()
            {
                self.close_pipes();
            }
        }
        self.outputs.flush(None);
    }

    fn close_pipes(&self) {
        // The notice goes to stderr if both are pipes, because a program may parse stdout.
        let pipes =
            [&self.outputs.stderr, &self.outputs.stdout].into_iter().filter(|console| is_pipe(console));
        if let Some(pipe) = pipes.clone().next().filter(|_| self.shows_on_pipe) {
            pipe.print(PIPE_CLOSED);
        }
        self.outputs.flush(None);
        for pipe in pipes {
            let _ = replace_with_null(pipe.destination().file());
        }
    }
}

fn is_pipe(console: &Console) -> bool {
    let kind = console.destination().file().metadata().map(|metadata| metadata.file_type());
    kind.is_ok_and(|kind| kind.is_fifo() || kind.is_socket())
}

fn replace_with_null(file: &File) -> io::Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    // SAFETY: both descriptors are open, and `file` still owns an open descriptor afterwards.
    Errno::result(unsafe { libc::dup2(null.as_raw_fd(), file.as_raw_fd()) })?;
    Ok(())
}
