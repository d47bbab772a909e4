//! The streams of one attempt: connects them, moves their bytes, and collects what is left at the end.

use std::ffi::OsString;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nix::poll::{PollFd, PollFlags, ppoll};

use super::Outputs;
use super::lines::StreamId;
use super::logs::{Duplicate, ErrorFile, Logs};
use super::route::{self, OutputRoute, StdStream};
use super::stream::{ConsoleOutput, WorkerStream};
use super::tail::Tail;
use super::terminal::Modes;
use crate::model::finding::Finding;
use crate::model::outcome::TailLine;
use crate::plan::Worker;
use crate::supervise::{SupervisorSettings, findings};

const CHUNK: usize = 64 * 1024;
/// Time for a helper such as `tee` to pass on a rank's final output. A daemon may never close the pipe.
const FINAL_OUTPUT_TIMEOUT: Duration = Duration::from_millis(100);
/// How long the end of an attempt waits for the writers, so that a report comes after the output.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

/// A worker's ends of its streams, and its `TORCHELASTIC_ERROR_FILE`.
pub struct WorkerIo {
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub error_file: OsString,
}

/// What a worker leaves for the failure report.
pub struct CapturedOutput {
    pub tail: Vec<TailLine>,
    pub last_stdout: Option<SystemTime>,
    pub error_file: ErrorFile,
}

pub struct Relay<'a> {
    outputs: &'a Outputs,
    settings: &'a SupervisorSettings,
    attempt: u32,
    logs: Logs,
    /// For stdout and for stderr.
    duplicates: [Option<Duplicate>; 2],
    streams: Vec<WorkerStream>,
    error_files: Vec<ErrorFile>,
    modes: Option<Modes>,
    buffer: Vec<u8>,
}

impl<'a> Relay<'a> {
    pub(super) fn new(
        outputs: &'a Outputs,
        settings: &'a SupervisorSettings,
        attempt: u32,
        logs: Logs,
    ) -> Result<Self, Finding> {
        let [stdout, stderr] =
            StdStream::BOTH.map(|side| logs.duplicate(side, side.duplicate_filters(&settings.logging)));
        let duplicates = [stdout?, stderr?];
        // With `| less`, the pager controls the terminal's modes.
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

    pub fn connect(&mut self, worker: &Worker) -> Result<WorkerIo, Finding> {
        let directory = self.logs.rank_directory(worker.local_rank)?;
        let directory = directory.as_deref();
        let [out, err] =
            StdStream::BOTH.map(|side| OutputRoute::of(&self.settings.logging, worker.local_rank, side));
        // The order between the two streams is kept only if they share one pipe.
        let are_merged = Arc::ptr_eq(&self.outputs.stdout, &self.outputs.stderr)
            && out == err
            && err.shown
            && !(err.logged && directory.is_some());
        let stdout = (!are_merged).then(|| self.open(worker, StdStream::Stdout, directory)).transpose()?;
        let stderr = self.open(worker, StdStream::Stderr, directory)?;
        let stdout = stdout.map_or_else(|| stderr.try_clone(), Ok).map_err(findings::no_resources)?;

        let error_file = directory.map_or_else(ErrorFile::nameless, ErrorFile::in_directory);
        let io_ends = WorkerIo { stdout, stderr, error_file: error_file.path() };
        self.error_files.push(error_file);
        Ok(io_ends)
    }

    fn open(
        &mut self,
        worker: &Worker,
        side: StdStream,
        directory: Option<&Path>,
    ) -> Result<OwnedFd, Finding> {
        let SupervisorSettings { logging, host, .. } = self.settings;
        let route = OutputRoute::of(logging, worker.local_rank, side);
        let (console, duplicate, tail) = match side {
            StdStream::Stdout => (&self.outputs.stdout, &self.duplicates[0], None),
            StdStream::Stderr => (&self.outputs.stderr, &self.duplicates[1], Some(Tail::default())),
        };
        let stream_id = StreamId { attempt: self.attempt, stream: self.streams.len() };
        let display = match route {
            OutputRoute::TEED => Some(ConsoleOutput::new(
                console,
                stream_id,
                route::prefix(logging, worker, host),
                duplicate.clone(),
            )),
            OutputRoute::PLAIN => Some(ConsoleOutput::new(console, stream_id, Vec::new(), None)),
            _ => None,
        };
        let log = self.logs.stream_file(directory.filter(|_| route.logged), side)?;
        let (stream, their_end) = WorkerStream::open(display, log, tail).map_err(findings::no_resources)?;
        self.streams.push(stream);
        Ok(their_end)
    }

    /// Waits for output, for one of `others` or for the deadline, and relays what has come. Returns
    /// which of `others` can be read, and whether a worker wrote or was kept from writing.
    pub fn wait_and_relay<const N: usize>(
        &mut self,
        others: [BorrowedFd; N],
        deadline: Option<Instant>,
    ) -> ([bool; N], bool) {
        let open = self.streams.iter_mut().filter(|stream| stream.source().is_some());
        let (held_back, mut flowing): (Vec<_>, Vec<_>) = open.partition(|stream| stream.is_held_back());

        let deadline = flowing.iter().filter_map(|stream| stream.show_at()).chain(deadline).min();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
        let sources = flowing.iter().filter_map(|stream| stream.source());
        let mut waits: Vec<_> =
            others.iter().copied().chain(sources).map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // A signal interrupts `ppoll` with nothing ready. That does not show that a stream has paused.
        let polled_until = ppoll(&mut waits, timeout, None).ok().map(|_| Instant::now());
        let ready: Vec<_> = waits.iter().map(|wait| wait.any() == Some(true)).collect();

        let mut active = !held_back.is_empty();
        for (stream, &has_more) in flowing.iter_mut().zip(&ready[N..]) {
            if has_more {
                active |= stream.read(&mut self.buffer) > 0;
            } else if stream.show_at().zip(polled_until).is_some_and(|(show_at, now)| now >= show_at) {
                stream.show_held();
            }
        }
        (std::array::from_fn(|index| ready[index]), active)
    }

    /// After `| head` the workers get a broken pipe, as they would without gpulaunch.
    pub fn close_unread(&mut self) {
        self.streams.iter_mut().filter(|stream| stream.is_unread()).for_each(WorkerStream::close);
    }

    /// Gives the workers' terminals the size of our terminal. Returns whether they have any.
    pub fn resize(&self) -> bool {
        self.streams.iter().filter(|stream| stream.resize()).count() > 0
    }

    /// A rank's `tee` has little time to end, and must not spend it waiting for the reader of our output.
    pub fn allow_final_output(&mut self) {
        self.streams.iter_mut().for_each(WorkerStream::allow_final_output);
    }

    /// Reads the workers' final output, even if destinations are full. Returns it in the workers' order.
    pub fn finish(&mut self, succeeded: bool) -> Vec<CapturedOutput> {
        self.allow_final_output();
        let deadline = Instant::now() + FINAL_OUTPUT_TIMEOUT;
        while self.streams.iter().any(|stream| stream.source().is_some()) && Instant::now() < deadline {
            self.wait_and_relay([], Some(deadline));
        }
        for stream in &mut self.streams {
            stream.drain(&mut self.buffer);
        }
        if !succeeded {
            self.modes.iter().for_each(Modes::restore);
        }
        let deadline = Instant::now() + FINAL_FLUSH_TIMEOUT;
        self.outputs.writers().iter().for_each(|writer| writer.flush_until(deadline));

        // A worker's stderr comes after its stdout, if it has one of its own.
        let workers = self.streams.split_inclusive_mut(|stream| stream.has_tail());
        let captured = |(streams, error_file): (&mut [WorkerStream], ErrorFile)| {
            let (stderr, stdout) = streams.split_last_mut()?;
            Some(CapturedOutput {
                tail: stderr.take_tail(),
                last_stdout: stdout.first().and_then(WorkerStream::last_read),
                error_file,
            })
        };
        workers.zip(self.error_files.drain(..)).filter_map(captured).collect()
    }
}
