//! The streams of one attempt: connects them, moves their bytes, and collects what is left at the end.

use std::ffi::OsString;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nix::poll::{PollFd, PollFlags, ppoll};

use super::Outputs;
use super::lines::Author;
use super::logs::{Duplicate, ErrorFile, Logs};
use super::route::{self, Route, Side};
use super::stream::{Display, Stream};
use super::tail::Tail;
use super::terminal::Modes;
use crate::model::finding::Finding;
use crate::model::outcome::TailLine;
use crate::plan::Worker;
use crate::supervise::{Settings, trouble};

const CHUNK: usize = 64 * 1024;
/// For a helper such as `tee` to pass on a rank's last words. A daemon may hold the pipe for ever.
const LINGER: Duration = Duration::from_millis(100);
/// How long the end of an attempt waits for the writers, so that a report comes after the output.
const SETTLE: Duration = Duration::from_millis(200);

/// A worker's ends of its streams, and its `TORCHELASTIC_ERROR_FILE`.
pub struct Wiring {
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub error_file: OsString,
}

/// What a worker leaves for the failure report.
pub struct Remains {
    pub tail: Vec<TailLine>,
    pub last_stdout: Option<SystemTime>,
    pub error_file: ErrorFile,
}

pub struct Relay<'a> {
    outputs: &'a Outputs,
    settings: &'a Settings,
    attempt: u32,
    logs: Logs,
    /// For stdout and for stderr.
    duplicates: [Option<Duplicate>; 2],
    streams: Vec<Stream>,
    error_files: Vec<ErrorFile>,
    modes: Option<Modes>,
    buffer: Vec<u8>,
}

impl<'a> Relay<'a> {
    pub(super) fn new(
        outputs: &'a Outputs,
        settings: &'a Settings,
        attempt: u32,
        logs: Logs,
    ) -> Result<Self, Finding> {
        let [stdout, stderr] =
            Side::BOTH.map(|side| logs.duplicate(side, side.duplicate_filters(&settings.logging)));
        let duplicates = [stdout?, stderr?];
        // Behind `| less` the terminal's modes are the pager's.
        let modes = outputs.stdout.is_terminal().then(Modes::save).flatten();
        let (streams, error_files) = Default::default();
        Ok(Self {
            outputs,
            settings,
            attempt,
            logs,
            duplicates,
            streams,
            error_files,
            modes,
            buffer: vec![0; CHUNK],
        })
    }

    pub fn connect(&mut self, worker: &Worker) -> Result<Wiring, Finding> {
        let directory = self.logs.rank_directory(worker.local_rank)?;
        let directory = directory.as_deref();
        let [out, err] = Side::BOTH.map(|side| Route::of(&self.settings.logging, worker.local_rank, side));
        // Only one pipe for both keeps the order between them.
        let are_one = Arc::ptr_eq(&self.outputs.stdout, &self.outputs.stderr)
            && out == err
            && err.shown
            && !(err.filed && directory.is_some());
        let stdout = (!are_one).then(|| self.open(worker, Side::Stdout, directory)).transpose()?;
        let stderr = self.open(worker, Side::Stderr, directory)?;
        let stdout = stdout.map_or_else(|| stderr.try_clone(), Ok).map_err(trouble::no_resources)?;

        let error_file = directory.map_or_else(ErrorFile::nameless, ErrorFile::in_directory);
        let wiring = Wiring { stdout, stderr, error_file: error_file.path() };
        self.error_files.push(error_file);
        Ok(wiring)
    }

    fn open(&mut self, worker: &Worker, side: Side, directory: Option<&Path>) -> Result<OwnedFd, Finding> {
        let Settings { logging, host, .. } = self.settings;
        let route = Route::of(logging, worker.local_rank, side);
        let (console, duplicate, tail) = match side {
            Side::Stdout => (&self.outputs.stdout, &self.duplicates[0], None),
            Side::Stderr => (&self.outputs.stderr, &self.duplicates[1], Some(Tail::default())),
        };
        let author = Author { attempt: self.attempt, stream: self.streams.len() };
        let display = match route {
            Route::TEED => {
                Some(Display::new(console, author, route::prefix(logging, worker, host), duplicate.clone()))
            }
            Route::PLAIN => Some(Display::new(console, author, Vec::new(), None)),
            _ => None,
        };
        let log = self.logs.stream_file(directory.filter(|_| route.filed), side)?;
        let (stream, theirs) = Stream::open(display, log, tail).map_err(trouble::no_resources)?;
        self.streams.push(stream);
        Ok(theirs)
    }

    /// Waits for output, for one of `others` or for the deadline, and relays what has come. Returns
    /// which of `others` can be read, and whether a worker wrote or was kept from writing.
    pub fn pump<const N: usize>(
        &mut self,
        others: [BorrowedFd; N],
        deadline: Option<Instant>,
    ) -> ([bool; N], bool) {
        let open = self.streams.iter_mut().filter(|stream| stream.source().is_some());
        let (held_back, mut flowing): (Vec<_>, Vec<_>) = open.partition(|stream| stream.is_held_back());

        let deadline = flowing.iter().filter_map(|stream| stream.due()).chain(deadline).min();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
        let sources = flowing.iter().filter_map(|stream| stream.source());
        let mut waits: Vec<_> =
            others.iter().copied().chain(sources).map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // A signal interrupts it with nothing ready, and a pause is only one if we were listening.
        let listened_until = ppoll(&mut waits, timeout, None).ok().map(|_| Instant::now());
        let ready: Vec<_> = waits.iter().map(|wait| wait.any() == Some(true)).collect();

        let mut active = !held_back.is_empty();
        for (stream, &has_more) in flowing.iter_mut().zip(&ready[N..]) {
            if has_more {
                active |= stream.read(&mut self.buffer) > 0;
            } else if stream.due().zip(listened_until).is_some_and(|(due, now)| now >= due) {
                stream.show_held();
            }
        }
        (std::array::from_fn(|index| ready[index]), active)
    }

    /// After `| head` the workers meet a broken pipe, as they would without us.
    pub fn close_unread(&mut self) {
        self.streams.iter_mut().filter(|stream| stream.is_unread()).for_each(Stream::close);
    }

    /// Gives the workers' terminals the size of ours. Returns whether they have any.
    pub fn resize(&self) -> bool {
        self.streams.iter().filter(|stream| stream.resize()).count() > 0
    }

    /// A `tee` behind a rank has little time to end, and must not spend it waiting for our reader.
    pub fn allow_last_words(&mut self) {
        self.streams.iter_mut().for_each(Stream::allow_last_words);
    }

    /// Takes in the workers' last words, however far behind the readers are. In the workers' order.
    pub fn finish(&mut self, succeeded: bool) -> Vec<Remains> {
        self.allow_last_words();
        let deadline = Instant::now() + LINGER;
        while self.streams.iter().any(|stream| stream.source().is_some()) && Instant::now() < deadline {
            self.pump([], Some(deadline));
        }
        for stream in &mut self.streams {
            stream.drain(&mut self.buffer);
        }
        if !succeeded {
            self.modes.iter().for_each(Modes::restore);
        }
        let deadline = Instant::now() + SETTLE;
        self.outputs.writers().iter().for_each(|writer| writer.flush_until(deadline));

        // A worker's stderr comes after its stdout, if it has one of its own.
        let workers = self.streams.split_inclusive_mut(|stream| stream.has_tail());
        let remains = |(streams, error_file): (&mut [Stream], ErrorFile)| {
            let (stderr, stdout) = streams.split_last_mut()?;
            Some(Remains {
                tail: stderr.take_tail(),
                last_stdout: stdout.first().and_then(Stream::last_read),
                error_file,
            })
        };
        workers.zip(self.error_files.drain(..)).filter_map(remains).collect()
    }
}
