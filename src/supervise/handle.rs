//! How other threads reach the supervising loop.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::Signal;

use super::output::{Console, OutputMeter, OutputState};
use crate::model::finding::Finding;

/// Controls the job from any thread. No method blocks.
#[derive(Clone)]
pub struct Handle {
    mailbox: Mailbox,
    stderr: Arc<Console>,
    meter: OutputMeter,
}

impl Handle {
    pub(super) fn new(mailbox: Mailbox, stderr: Arc<Console>, meter: OutputMeter) -> Self {
        Self { mailbox, stderr, meter }
    }

    pub fn output_state(&self) -> OutputState {
        self.meter.state()
    }

    /// Puts `text` on stderr, on lines of its own, after what the workers have written so far.
    pub fn print(&self, text: &str) {
        self.stderr.print(text);
    }

    /// Emits `Notice::Warning`.
    pub fn warn(&self, finding: Finding) {
        self.mailbox.send(LoopMessage::Warning(finding));
    }

    /// Ends that attempt, and no later one, as `Ending::Elsewhere`, even if it has not started yet.
    pub fn stop(&self, attempt: u32) {
        self.mailbox.send(LoopMessage::Stop { attempt });
    }

    /// Acts on a signal that another launcher got. It emits no notice, and copies of one signal
    /// count once, so every launcher may forward it to all others. SIGKILL kills the workers at once.
    pub fn signal(&self, signal: Signal) {
        self.mailbox.send(LoopMessage::Signal(signal));
    }

    /// Answers `Notice::WatchdogTimeout`: the rank counts as failed now, without the watchdog's wait.
    pub fn fail_before_abort(&self, rank: u32) {
        self.mailbox.send(LoopMessage::WillBeAborted { rank });
    }

    /// Answers `Notice::StacksWanted` and `Notice::EvidenceWanted`.
    pub fn stacks_done(&self) {
        self.mailbox.send(LoopMessage::StacksDone);
    }

    /// Ends the running attempt as `Ending::Hung`.
    pub fn end_as_hung(&self) {
        self.mailbox.send(LoopMessage::Hung);
    }

    /// Makes the current or the next call of `Supervisor::idle` return.
    pub fn wake(&self) {
        self.mailbox.send(LoopMessage::Wake);
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum LoopMessage {
    Stop { attempt: u32 },
    Signal(Signal),
    StacksDone,
    Hung,
    WillBeAborted { rank: u32 },
    Wake,
    Warning(Finding),
}

/// A queue of messages that `poll` can wait for. Clones share it.
#[derive(Clone)]
pub struct Mailbox(Arc<(Mutex<Vec<LoopMessage>>, EventFd)>);

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let event_fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self(Arc::new((Mutex::default(), event_fd))))
    }

    pub fn send(&self, message: LoopMessage) {
        self.messages().push(message);
        self.make_readable();
    }

    /// Makes the descriptor readable until the next [`Self::take`].
    pub fn make_readable(&self) {
        let _ = self.0.1.write(1);
    }

    /// Removes the wanted messages and leaves the others.
    pub fn take(&self, wanted: impl Fn(&LoopMessage) -> bool) -> Vec<LoopMessage> {
        let _ = self.0.1.read();
        self.messages().extract_if(.., |message| wanted(message)).collect()
    }

    fn messages(&self) -> MutexGuard<'_, Vec<LoopMessage>> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}
