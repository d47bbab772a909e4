//! How other threads reach the supervising loop.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::Signal;

use super::output::Console;
use crate::model::finding::Finding;

/// Steers the job from any thread. No method blocks.
#[derive(Clone)]
pub struct Handle {
    mailbox: Mailbox,
    stderr: Arc<Console>,
}

impl Handle {
    pub(super) fn new(mailbox: Mailbox, stderr: Arc<Console>) -> Self {
        Self { mailbox, stderr }
    }

    /// Puts `text` on stderr, on lines of its own, after what the workers have written so far.
    pub fn say(&self, text: &str) {
        self.stderr.say(text);
    }

    /// Raises `Notice::Warning`.
    pub fn warn(&self, finding: Finding) {
        self.mailbox.send(Message::Warning(finding));
    }

    /// Ends that attempt as `Ending::Elsewhere`, even if it has yet to start, and never a later one.
    pub fn stop(&self, attempt: u32) {
        self.mailbox.send(Message::Stop { attempt });
    }

    /// Acts on a signal that another launcher got. It raises no notice, and copies of one signal
    /// count once, so every launcher may tell all the others. SIGKILL kills the workers at once.
    pub fn signal(&self, signal: Signal) {
        self.mailbox.send(Message::Signal(signal));
    }

    /// Answers `Notice::StacksWanted`.
    pub fn stacks_done(&self) {
        self.mailbox.send(Message::StacksDone);
    }

    /// Ends the running attempt as `Ending::Hung`.
    pub fn end_hung(&self) {
        self.mailbox.send(Message::Hung);
    }

    /// Ends `Supervisor::idle`, or the next call of it.
    pub fn wake(&self) {
        self.mailbox.send(Message::Wake);
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Message {
    Stop { attempt: u32 },
    Signal(Signal),
    StacksDone,
    Hung,
    Wake,
    Warning(Finding),
}

/// A queue of messages that `poll` can wait for. Clones share it.
#[derive(Clone)]
pub struct Mailbox(Arc<(Mutex<Vec<Message>>, EventFd)>);

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self(Arc::new((Mutex::default(), bell))))
    }

    pub fn send(&self, message: Message) {
        self.messages().push(message);
        self.ring();
    }

    /// Makes the descriptor readable until the next [`Self::take`].
    pub fn ring(&self) {
        let _ = self.0.1.write(1);
    }

    /// Removes the wanted messages and leaves the others.
    pub fn take(&self, wanted: impl Fn(&Message) -> bool) -> Vec<Message> {
        let _ = self.0.1.read();
        self.messages().extract_if(.., |message| wanted(message)).collect()
    }

    fn messages(&self) -> MutexGuard<'_, Vec<Message>> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}
