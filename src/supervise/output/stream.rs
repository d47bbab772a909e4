//! One pipe or terminal that a worker writes to, and the places its bytes go.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde::{Deserialize, Serialize};

use super::console::Console;
use super::lines::{ConsoleState, LineBuffer, StreamId};
use super::logs::Duplicate;
use super::route::StdStream;
use super::tail::Tail;
use super::terminal;
use super::writer::Destination;
use crate::model::outcome::TailLine;
use crate::monitor::errors::{CommunicationErrorLine, CommunicationErrorScanner};

/// The most that a pipe can hold. At the end of an attempt, any further output comes from a daemon.
const MAX_PIPE_BYTES: usize = 1024 * 1024;

pub struct WorkerStream {
    /// Absent once it has ended.
    source: Option<File>,
    is_terminal: bool,
    display: Option<ConsoleOutput>,
    log: Option<Arc<Destination>>,
    tail: Option<Tail>,
    scanner: Option<CommunicationErrorScanner>,
    last_read: Option<SystemTime>,
    /// How much may still be read, however far behind its destinations are.
    allowance: usize,
}

/// Shows one stream on a console.
pub struct ConsoleOutput {
    console: Arc<Console>,
    stream_id: StreamId,
    prefix: Vec<u8>,
    held: LineBuffer,
    /// The filter has its own buffer, because it needs whole lines even if a worker pauses in the middle
    /// of one.
    duplicate: Option<(Duplicate, LineBuffer)>,
}

impl ConsoleOutput {
    pub fn new(
        console: &Arc<Console>,
        stream_id: StreamId,
        prefix: Vec<u8>,
        duplicate: Option<Duplicate>,
    ) -> Self {
        let held = LineBuffer::new(console.is_terminal());
        let duplicate = duplicate.map(|duplicate| (duplicate, LineBuffer::new(false)));
        Self { console: Arc::clone(console), stream_id, prefix, held, duplicate }
    }

    fn push(&mut self, chunk: &[u8]) {
        let now = Instant::now();
        let (released, following) = self.held.push(chunk, self.console.record_write(self.stream_id), now);
        self.show(&released);
        self.show(following);
        if let Some((duplicate, held)) = &mut self.duplicate {
            let (released, following) = held.push(chunk, ConsoleState::OtherStreamWrote, now);
            duplicate.offer(&self.prefix, &released);
            duplicate.offer(&self.prefix, following);
        }
    }

    fn show_held(&mut self) {
        let held = self.held.take();
        self.show(&held);
    }

    fn close(&mut self) {
        self.show_held();
        if let Some((duplicate, held)) = &mut self.duplicate {
            duplicate.offer(&self.prefix, &held.take());
        }
    }

    fn show(&self, piece: &[u8]) {
        if !piece.is_empty() {
            self.console.show(self.stream_id, &self.prefix, piece);
        }
    }
}

/// Where a stream goes that is handed over to the keeper. Its descriptors are its source, its log file
/// if it has one, and the file of its duplicate filters if it has any.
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

impl WorkerStream {
    /// Also returns the worker's end, which is a terminal if the stream goes only to a terminal.
    pub fn open(
        display: Option<ConsoleOutput>,
        log: Option<Arc<Destination>>,
        tail: Option<Tail>,
        scanner: CommunicationErrorScanner,
    ) -> io::Result<(Self, OwnedFd)> {
        let direct =
            display.as_ref().filter(|display| display.prefix.is_empty() && display.console.is_terminal());
        // If no pseudo-terminal is available, use a pipe.
        let terminal =
            direct.and_then(|display| terminal::open_like(display.console.destination().file()).ok());
        let is_terminal = terminal.is_some();
        let (our_end, their_end) = terminal.map_or_else(pipe, Ok)?;
        Ok((
            Self { is_terminal, tail, scanner: Some(scanner), ..Self::from_source(our_end, display, log) },
            their_end,
        ))
    }

    pub fn from_source(source: File, display: Option<ConsoleOutput>, log: Option<Arc<Destination>>) -> Self {
        Self {
            source: Some(source),
            is_terminal: false,
            display,
            log,
            tail: None,
            scanner: None,
            last_read: None,
            allowance: 0,
        }
    }

    /// What another process needs to continue this stream. `None` if the stream has ended.
    pub fn hand_over(&mut self, stdout: &Arc<Console>) -> Option<(StreamSpec, Vec<BorrowedFd<'_>>)> {
        self.display.iter_mut().for_each(ConsoleOutput::close);
        let mut descriptors = vec![self.source()?];
        descriptors.extend(self.log.as_ref().map(|log| log.file().as_fd()));
        let console = self.display.as_ref().map(|display| {
            let duplicate = display.duplicate.as_ref().map(|(duplicate, _)| duplicate);
            descriptors.extend(duplicate.map(|duplicate| duplicate.file().as_fd()));
            ConsoleSpec {
                is_stdout: Arc::ptr_eq(&display.console, stdout),
                prefix: display.prefix.clone(),
                duplicate_filters: duplicate.map(Duplicate::filters).unwrap_or_default(),
            }
        });
        Some((StreamSpec { console, has_log: self.log.is_some() }, descriptors))
    }

    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.source.as_ref().map(File::as_fd)
    }

    pub fn is_held_back(&self) -> bool {
        self.allowance == 0 && self.console().into_iter().chain(self.log.as_deref()).any(Destination::is_full)
    }

    /// From now on, the worker's final output is read even if a destination is full.
    pub fn allow_final_output(&mut self) {
        self.allowance = MAX_PIPE_BYTES;
    }

    /// Reads the output that is already there, even if a destination is full, and shows all of it.
    pub fn drain(&mut self, buffer: &mut [u8]) {
        self.read_final_output(buffer);
        self.show_held();
    }

    /// Reads and scans the output that is already there, even if a destination is full.
    pub fn read_final_output(&mut self, buffer: &mut [u8]) {
        self.allow_final_output();
        while self.allowance > 0 && self.read(buffer) > 0 {}
        self.allowance = 0;
        self.scanner.iter_mut().for_each(CommunicationErrorScanner::end_line);
    }

    pub fn take_errors(&mut self) -> Vec<CommunicationErrorLine> {
        self.scanner.as_mut().map(CommunicationErrorScanner::take).unwrap_or_default()
    }

    /// When the unfinished line must be shown.
    pub fn show_at(&self) -> Option<Instant> {
        self.display.as_ref()?.held.show_at()
    }

    /// Reads once without blocking, and returns how much there was.
    pub fn read(&mut self, buffer: &mut [u8]) -> usize {
        let Some(source) = &mut self.source else { return 0 };
        let chunk = match source.read(buffer) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return 0,
            // A terminal ends with EIO.
            Ok(0) | Err(_) => {
                self.close();
                return 0;
            }
            Ok(length) => &buffer[..length],
        };
        self.allowance = self.allowance.saturating_sub(chunk.len());
        if let Some(display) = &mut self.display {
            display.push(chunk);
        }
        if let Some(log) = &self.log {
            log.send(chunk);
        }
        if let Some(scanner) = &mut self.scanner {
            scanner.push(chunk);
        }
        let now = *self.last_read.insert(SystemTime::now());
        if let Some(tail) = &mut self.tail {
            tail.push(chunk, now);
        }
        chunk.len()
    }

    pub fn show_held(&mut self) {
        if let Some(display) = &mut self.display {
            display.show_held();
        }
    }

    /// Whether its only destination is a pipe that nobody reads any more.
    pub fn is_unread(&self) -> bool {
        self.log.is_none() && self.console().is_some_and(Destination::reader_closed)
    }

    pub fn close(&mut self) {
        if let Some(display) = &mut self.display {
            display.close();
        }
        self.source = None;
    }

    /// Returns whether this is a terminal.
    pub fn resize(&self) -> bool {
        if let (true, Some(console), Some(source)) = (self.is_terminal, self.console(), &self.source) {
            terminal::copy_size(console.file(), source);
        }
        self.is_terminal
    }

    pub fn last_read(&self) -> Option<SystemTime> {
        self.last_read
    }

    pub fn is_stderr(&self) -> bool {
        self.tail.as_ref().is_some_and(|tail| tail.side == StdStream::Stderr)
    }

    pub fn take_tail(&mut self) -> Vec<TailLine> {
        self.tail.take().map(Tail::into_lines).unwrap_or_default()
    }

    fn console(&self) -> Option<&Destination> {
        self.display.as_ref().map(|display| display.console.destination())
    }
}

fn pipe() -> io::Result<(File, OwnedFd)> {
    let (our_end, their_end) = io::pipe()?;
    fcntl(&our_end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok((OwnedFd::from(our_end).into(), their_end.into()))
}
