//! Waits for several streams at once, and moves their bytes.

use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, ppoll};

use super::stream::WorkerStream;

const CHUNK: usize = 64 * 1024;

#[derive(Default)]
pub struct StreamSet {
    streams: Vec<WorkerStream>,
    buffer: Vec<u8>,
}

impl StreamSet {
    pub fn push(&mut self, stream: WorkerStream) {
        self.buffer.resize(CHUNK, 0);
        self.streams.push(stream);
    }

    pub fn any_open(&self) -> bool {
        self.streams.iter().any(|stream| stream.source().is_some())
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

    /// Relays the output that is already there, even if destinations are full.
    pub fn drain(&mut self) {
        for stream in &mut self.streams {
            stream.drain(&mut self.buffer);
        }
    }

    /// Forgets the streams that have ended, which closes their log files.
    pub fn retain_open(&mut self) {
        self.streams.retain(|stream| stream.source().is_some());
    }

    /// Relays the output that is already there, and closes every stream.
    pub fn close(&mut self) {
        self.drain();
        self.streams.iter_mut().for_each(WorkerStream::close);
    }
}

impl Deref for StreamSet {
    type Target = [WorkerStream];

    fn deref(&self) -> &Self::Target {
        &self.streams
    }
}

impl DerefMut for StreamSet {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.streams
    }
}
