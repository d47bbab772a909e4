//! The messages between the launcher and the keeper: lines of JSON, with descriptors attached.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::spawn::SpawnSpec;
use crate::model::outcome::Status;
use crate::supervise::output::StreamSpec;

#[derive(Debug, Serialize, Deserialize)]
pub enum KeeperCommand {
    /// Sent with the descriptors of the worker's stdout and stderr.
    AddWorker {
        index: usize,
        launch: SpawnSpec,
    },
    Start,
    /// A signal that asks each rank's own process to end.
    Stop(i32),
    /// A signal for each rank's own process.
    Forward(i32),
    /// A signal for every process of the job.
    Broadcast(i32),
    /// The ranks have succeeded. Report when their loggers are no longer busy.
    WatchLoggers,
    /// SIGTERM for the processes that remain after the ranks have exited. Loggers are watched instead.
    StopLeftovers,
    /// SIGKILL for every process of the job, until none is left.
    Kill,
    /// A stream to relay after `Release`. Sent with this many descriptors.
    AddStream {
        stream: StreamSpec,
        descriptors: usize,
    },
    /// Kill nothing, and exit when the added streams have ended. Sent with the launcher's stdout and stderr.
    Release,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum KeeperReport {
    Started {
        pids: Vec<i32>,
    },
    /// The workers that had already started have been killed.
    CannotStart {
        index: usize,
        errno: i32,
    },
    /// A process of the previous attempt cannot be killed, so nothing was started.
    PreviousAttemptRemains,
    Exited {
        index: usize,
        exit: Exit,
    },
    /// Sent when the watch of the loggers starts, and then at each change. `true` may be repeated.
    Loggers {
        are_busy: bool,
    },
    /// No process of the job is left. Sent once for each start.
    Empty,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Exit {
    pub status: Status,
    pub at: SystemTime,
    /// When the rank first got a signal to stop.
    pub stopped: Option<SystemTime>,
}

pub struct KeeperLink {
    socket: UnixStream,
    unfinished: Vec<u8>,
    descriptors: VecDeque<OwnedFd>,
}

impl KeeperLink {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, unfinished: Vec::new(), descriptors: VecDeque::new() }
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        let descriptors: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&descriptors)];
        let mut sent = 0;
        while sent < line.len() {
            let attached: &[_] = if sent == 0 && !descriptors.is_empty() { &rights } else { &[] };
            let rest = [IoSlice::new(&line[sent..])];
            match sendmsg::<()>(self.socket.as_raw_fd(), &rest, attached, MsgFlags::MSG_NOSIGNAL, None) {
                Ok(count) => sent += count,
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Reads once, and returns the messages that are then complete. `None` means that the link is closed.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<Vec<T>> {
        let mut buffer = [0; 16 * 1024];
        let mut slices = [IoSliceMut::new(&mut buffer)];
        let mut control = nix::cmsg_space!([RawFd; 3]);
        let socket = self.socket.as_raw_fd();
        let received =
            match recvmsg::<()>(socket, &mut slices, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC) {
                Err(Errno::EINTR) => return Some(Vec::new()),
                result => result.ok().filter(|received| received.bytes > 0)?,
            };
        for message in received.cmsgs().ok()? {
            if let ControlMessageOwned::ScmRights(numbers) = message {
                // SAFETY: the kernel has just made these descriptors for us, and nothing else owns them.
                self.descriptors.extend(numbers.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
            }
        }
        let length = received.bytes;
        self.unfinished.extend_from_slice(&buffer[..length]);
        let whole = memchr::memrchr(b'\n', &self.unfinished).map_or(0, |last| last + 1);
        let lines: Vec<_> = self.unfinished.drain(..whole).collect();
        serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<_, _>>().ok()
    }

    /// The oldest descriptor that came with a message.
    pub fn take_descriptor(&mut self) -> Option<OwnedFd> {
        self.descriptors.pop_front()
    }

    pub fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl AsFd for KeeperLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
