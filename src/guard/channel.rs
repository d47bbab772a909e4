//! The socket that guards connect to, and the launcher's end of one connection.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::kill;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{Pid, geteuid};
use socket2::SockRef;

use super::protocol::{self, FirstMessage, GuardIdentity, ReplyBody, StacksReply};
use crate::model::finding::Finding;
use crate::model::stacks::{RankState, StackFrame, Threads};
use crate::sys::proc::{self, Stat};

const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(2);
/// `accept` can fail, for example if we have no free descriptor. The guard stays queued until the retry.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(200);
/// Time to read a reply that has already arrived, if the wait for another rank lasted until the deadline.
const MIN_READ_TIMEOUT: Duration = Duration::from_millis(20);

/// Accepts connections on a new thread until the launcher exits. The socket's name is abstract: it
/// leaves no file, but every user of the machine can connect to it.
pub fn listen(
    name: &str,
    on_connect: impl Fn(GuardConnection) + Send + 'static,
    warn: impl Fn(Finding) + Send + 'static,
) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    let mut warned = BTreeSet::new();
    thread::Builder::new().name("guard".into()).spawn(move || {
        for stream in listener.incoming() {
            let Ok(stream) = stream else {
                thread::sleep(ACCEPT_RETRY_DELAY);
                continue;
            };
            let Some(mut connection) = GuardConnection::from_user(stream, geteuid().as_raw()) else {
                continue;
            };
            let line = connection.read_line(Instant::now() + FIRST_MESSAGE_TIMEOUT).unwrap_or_default();
            match serde_json::from_str(&line) {
                Ok(FirstMessage::Ready(identity)) => on_connect(GuardConnection { identity, ..connection }),
                Ok(FirstMessage::TooLate(change)) if warned.insert(change.variable.clone()) => {
                    warn(change.finding());
                }
                _ => {}
            }
        }
    })?;
    Ok(())
}

/// Whether a Python had imported torch at its last reply, ordered from least to most likely.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TorchImport {
    Absent,
    Unknown,
    Imported,
}

pub struct GuardConnection {
    pub identity: GuardIdentity,
    pub torch: TorchImport,
    pid: i32,
    serial: u32,
    reader: BufReader<UnixStream>,
    /// The start of a line whose end had not arrived at the last timeout.
    partial: Vec<u8>,
}

impl GuardConnection {
    fn from_user(stream: UnixStream, user: u32) -> Option<Self> {
        let pid = getsockopt(&stream, PeerCredentials).ok().filter(|other| other.uid() == user)?.pid();
        let reader = BufReader::new(stream);
        Some(Self {
            identity: GuardIdentity::default(),
            torch: TorchImport::Unknown,
            pid,
            serial: 0,
            reader,
            partial: Vec::new(),
        })
    }

    pub fn has_exited(&self) -> bool {
        matches!(self.process_state(), None | Some('Z' | 'X'))
    }

    /// Sends a request without blocking. The reply to any earlier request is ignored from now on.
    pub fn request<Body: ReplyBody>(&mut self) {
        self.serial = self.serial.wrapping_add(1);
        let line = protocol::request_line::<Body>(self.serial);
        let socket = SockRef::from(self.reader.get_ref());
        // If this fails no reply comes, and `reply` returns the reason.
        let _ = socket.send_with_flags(line.as_bytes(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
    }

    /// Waits for the reply to the latest request. The error is the state that explains why there is none.
    pub fn reply<Body: ReplyBody>(&mut self, deadline: Instant) -> Result<Body, RankState> {
        // A forked child keeps the connection open after the rank itself has exited.
        if self.has_exited() {
            return Err(RankState::Exited);
        }
        loop {
            let line = self.read_line(deadline).map_err(|error| self.state_after(&error))?;
            if let Some(body) = protocol::parse_reply(&line, self.serial) {
                return Ok(body);
            }
        }
    }

    /// Waits for the reply to a request for the stacks.
    pub fn read_stacks(&mut self, deadline: Instant) -> RankState {
        match self.reply(deadline) {
            Ok(StacksReply { has_torch, stacks }) => {
                self.torch = if has_torch { TorchImport::Imported } else { TorchImport::Absent };
                RankState::Stacks(stacks)
            }
            Err(state) => state,
        }
    }

    fn state_after(&self, error: &io::Error) -> RankState {
        match self.process_state() {
            None | Some('Z' | 'X') => RankState::Exited,
            Some('T' | 't') => RankState::Stopped,
            Some('D') => RankState::InKernel,
            _ if error.kind() == ErrorKind::WouldBlock => RankState::NoAnswer,
            _ => RankState::Disconnected,
        }
    }

    /// Makes `faulthandler` write the main thread's stack from a signal handler. That needs no
    /// GIL but can crash the process, so it is only for a job that is about to be killed.
    pub fn force_stack(&self) {
        // The handler writes to a descriptor number, which the script may have reused for its own file.
        if !proc::has_socket(self.pid, self.identity.descriptor, self.identity.inode) {
            return;
        }
        // SAFETY: `tgkill` takes no pointers. A process's main thread has the process's id.
        unsafe { libc::syscall(libc::SYS_tgkill, self.pid, self.pid, libc::SIGURG) };
    }

    pub fn read_forced_stack(&mut self, deadline: Instant) -> RankState {
        let lines = std::iter::from_fn(|| self.read_line(deadline).ok());
        let main: Vec<_> = lines.filter_map(|line| StackFrame::from_faulthandler(&line)).collect();
        if main.is_empty() {
            RankState::NoAnswer
        } else {
            RankState::Stacks(Threads { main, threads: Vec::new() })
        }
    }

    fn read_line(&mut self, deadline: Instant) -> io::Result<String> {
        let wait = deadline.saturating_duration_since(Instant::now()).max(MIN_READ_TIMEOUT);
        self.reader.get_ref().set_read_timeout(Some(wait))?;
        if self.reader.read_until(b'\n', &mut self.partial)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(String::from_utf8_lossy(&std::mem::take(&mut self.partial)).into_owned())
    }

    fn process_state(&self) -> Option<char> {
        // In the /proc of another PID namespace, this id is some other process's.
        if !proc::is_our_namespace() {
            return kill(Pid::from_raw(self.pid), None).is_ok().then_some('R');
        }
        Some(Stat::of(self.pid)?.state)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn reply_line(serial: u32, function: &str) -> String {
        let frame = format!(r#"{{"file":"t.py","line":1,"function":"{function}","own":true}}"#);
        format!(
            r#"{{"serial":{serial},"body":{{"has_torch":true,"stacks":{{"main":[{frame}],"threads":[]}}}}}}"#
        ) + "\n"
    }

    #[test]
    fn only_our_own_user_can_connect() {
        let user = geteuid().as_raw();
        assert!(GuardConnection::from_user(UnixStream::pair().unwrap().0, user).is_some());
        assert!(GuardConnection::from_user(UnixStream::pair().unwrap().0, user + 1).is_none());
    }

    #[test]
    fn a_late_reply_is_not_used_for_the_next_request() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let mut connection = GuardConnection::from_user(ours, geteuid().as_raw()).unwrap();
        let late = reply_line(1, "then");
        let (start, rest) = late.split_at(30);
        connection.request::<StacksReply>();
        theirs.write_all(start.as_bytes()).unwrap();
        assert!(!matches!(connection.read_stacks(Instant::now()), RankState::Stacks(_)));

        connection.request::<StacksReply>();
        write!(theirs, "{rest}{}", reply_line(2, "now")).unwrap();
        let RankState::Stacks(stacks) = connection.read_stacks(Instant::now()) else { panic!("no reply") };
        assert_eq!(stacks.main[0].function, "now");
    }
}
