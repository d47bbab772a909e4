//! Waits for several streams at once, and moves their bytes.

use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, ppoll};

use super::meter::OutputMeter;
use super::stream::WorkerStream;

const CHUNK: usize = 64 * 1024;

#[derive(Default)]
pub struct StreamSet {
    streams: Vec<WorkerStream>,
    buffer: Vec<u8>,
    meter: OutputMeter,
}

impl StreamSet {
    pub fn new(meter: OutputMeter) -> Self {
        Self { meter, ..Self::default() }
    }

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
        self.meter.set_held_back(!held_back.is_empty());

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
                if stream.read(&mut self.buffer) > 0 {
                    self.meter.record_write();
                    active = true;
                }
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

    /// Reads what a rank that has exited left in this stream.
    pub fn read_final_output(&mut self, index: usize) {
        self.streams[index].read_final_output(&mut self.buffer);
    }

    /// Moves the open streams to a set that has no effect on the meter.
    pub fn take_open(&mut self) -> Self {
        let Self { mut streams, buffer, meter } = std::mem::take(self);
        meter.set_held_back(false);
        streams.retain(|stream| stream.source().is_some());
        Self { streams, buffer, meter: OutputMeter::default() }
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

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::{self, Read, Write};
    use std::os::fd::OwnedFd;

    use super::*;
    use crate::monitor::errors::CommunicationErrorScanner;
    use crate::supervise::mailbox::Mailbox;
    use crate::supervise::output::writer::WriterThread;

    #[test]
    fn a_slow_reader_shows_in_the_meter_and_does_not_hide_a_final_error() {
        let (mut reader, log) = io::pipe().unwrap();
        let writer = WriterThread::new(Mailbox::new().unwrap());
        let log = writer.destination(OwnedFd::from(log).into(), "log").unwrap();
        let scanner = CommunicationErrorScanner::for_stderr();
        let (stream, worker) = WorkerStream::open(None, Some(log.clone()), None, scanner).unwrap();
        let (meter, mut worker) = (OutputMeter::default(), File::from(worker));
        let mut streams = StreamSet::new(meter.clone());
        streams.push(stream);
        let relay = |streams: &mut StreamSet| {
            streams.wait_and_relay([], Some(Instant::now()));
            (meter.state().count, meter.state().is_held_back)
        };

        assert_eq!(relay(&mut streams), (0, false));
        worker.write_all(b"step\n").unwrap();
        assert_eq!(relay(&mut streams), (1, false));

        let mut backlog = vec![0; 4 << 20];
        log.send(&backlog);
        worker.write_all(b"DistBackendError: aborted").unwrap();
        assert_eq!(relay(&mut streams), (1, true));
        streams.read_final_output(0);
        assert_eq!(streams[0].take_errors()[0].text, "DistBackendError: aborted");

        reader.read_exact(&mut backlog).unwrap();
        writer.flush(None);
        assert_eq!(relay(&mut streams), (1, false));
    }
}
