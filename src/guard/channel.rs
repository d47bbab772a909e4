//! The socket on which guards call in, and one guard's end of the conversation.
//!
//! A guard opens with one line of JSON, a [`Greeting`]. After that each byte from us asks for its
//! stacks, and its answer is a line of JSON that repeats the byte.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::kill;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{Pid, geteuid};
use serde::Deserialize;
use socket2::SockRef;

use super::late::LateChange;
use crate::model::finding::Finding;
use crate::model::stacks::{Frame, RankState, Threads};
use crate::sys::proc::{self, Stat};

const GREETING_PATIENCE: Duration = Duration::from_secs(2);
/// For want of descriptors, say. The caller stays in the queue meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);
/// Time to read an answer that is there already, when another rank has used up the deadline.
const SHORTEST_WAIT: Duration = Duration::from_millis(20);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Greeting {
    Rank(u32),
    TooLate(LateChange),
}

#[derive(Deserialize)]
struct Answer {
    serial: u8,
    has_torch: bool,
    stacks: Threads,
}

/// Takes calls on a thread of its own for the rest of our life. The name is abstract: it leaves
/// no file, but every user of the machine can call it.
pub fn listen(
    name: &str,
    arrive: impl Fn(Connection) + Send + 'static,
    warn: impl Fn(Finding) + Send + 'static,
) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    let mut warned = BTreeSet::new();
    thread::Builder::new().name("guard".into()).spawn(move || {
        for stream in listener.incoming() {
            let Ok(stream) = stream else {
                thread::sleep(ACCEPT_PAUSE);
                continue;
            };
            let Some(mut connection) = Connection::from_user(stream, geteuid().as_raw()) else { continue };
            let line = connection.read_line(Instant::now() + GREETING_PATIENCE).unwrap_or_default();
            match serde_json::from_str(&line) {
                Ok(Greeting::Rank(rank)) => arrive(Connection { rank, ..connection }),
                Ok(Greeting::TooLate(change)) if warned.insert(change.variable.clone()) => {
                    warn(change.finding());
                }
                _ => {}
            }
        }
    })?;
    Ok(())
}

/// Whether a Python had imported torch when it last answered, from least to most likely.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Torch {
    Absent,
    Unknown,
    Imported,
}

pub struct Connection {
    pub rank: u32,
    pub torch: Torch,
    pid: i32,
    serial: u8,
    reader: BufReader<UnixStream>,
    /// What had come of a line when we last stopped waiting.
    partial: Vec<u8>,
}

impl Connection {
    fn from_user(stream: UnixStream, user: u32) -> Option<Self> {
        let pid = getsockopt(&stream, PeerCredentials).ok().filter(|peer| peer.uid() == user)?.pid();
        let reader = BufReader::new(stream);
        Some(Self { rank: 0, torch: Torch::Unknown, pid, serial: 0, reader, partial: Vec::new() })
    }

    pub fn has_exited(&self) -> bool {
        matches!(self.process_state(), None | Some('Z' | 'X'))
    }

    pub fn ask(&mut self) {
        self.serial = self.serial.wrapping_add(1);
        let socket = SockRef::from(self.reader.get_ref());
        // If this fails no answer comes, and `answer` says why.
        let _ = socket.send_with_flags(&[self.serial], libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
    }

    pub fn answer(&mut self, deadline: Instant) -> RankState {
        // A forked child holds the connection open after the rank itself has gone.
        if self.has_exited() {
            return RankState::Exited;
        }
        let error = loop {
            match self.read_line(deadline).map(|line| serde_json::from_str::<Answer>(&line)) {
                Ok(Ok(answer)) if answer.serial == self.serial => {
                    self.torch = if answer.has_torch { Torch::Imported } else { Torch::Absent };
                    return RankState::Stacks(answer.stacks);
                }
                Ok(_stale) => {}
                Err(error) => break error,
            }
        };
        match self.process_state() {
            None | Some('Z' | 'X') => RankState::Exited,
            Some('T' | 't') => RankState::Stopped,
            Some('D') => RankState::InKernel,
            _ if error.kind() == ErrorKind::WouldBlock => RankState::NoAnswer,
            _ => RankState::Leaving,
        }
    }

    /// Makes `faulthandler` write the main thread's stack from a signal handler. That needs no
    /// GIL but can crash the process, so it is only for a job that is about to be killed.
    pub fn force(&self) {
        // SAFETY: `tgkill` takes no pointers. A process's main thread has the process's id.
        unsafe { libc::syscall(libc::SYS_tgkill, self.pid, self.pid, libc::SIGURG) };
    }

    pub fn forced_answer(&mut self, deadline: Instant) -> RankState {
        let lines = std::iter::from_fn(|| self.read_line(deadline).ok());
        let main: Vec<_> = lines.filter_map(|line| Frame::from_faulthandler(&line)).collect();
        if main.is_empty() {
            RankState::NoAnswer
        } else {
            RankState::Stacks(Threads { main, threads: Vec::new() })
        }
    }

    fn read_line(&mut self, deadline: Instant) -> io::Result<String> {
        let wait = deadline.saturating_duration_since(Instant::now()).max(SHORTEST_WAIT);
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

    fn answer(serial: u8, function: &str) -> String {
        let frame = format!(r#"{{"file":"t.py","line":1,"function":"{function}","own":true}}"#);
        format!(r#"{{"serial":{serial},"has_torch":true,"stacks":{{"main":[{frame}],"threads":[]}}}}"#) + "\n"
    }

    #[test]
    fn only_our_own_user_is_heard() {
        let user = geteuid().as_raw();
        assert!(Connection::from_user(UnixStream::pair().unwrap().0, user).is_some());
        assert!(Connection::from_user(UnixStream::pair().unwrap().0, user + 1).is_none());
    }

    #[test]
    fn an_answer_that_came_late_is_not_taken_for_the_next() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let mut connection = Connection::from_user(ours, geteuid().as_raw()).unwrap();
        let late = answer(1, "then");
        let (start, rest) = late.split_at(30);
        connection.ask();
        theirs.write_all(start.as_bytes()).unwrap();
        assert!(!matches!(connection.answer(Instant::now()), RankState::Stacks(_)));

        connection.ask();
        write!(theirs, "{rest}{}", answer(2, "now")).unwrap();
        let RankState::Stacks(stacks) = connection.answer(Instant::now()) else { panic!("no answer") };
        assert_eq!(stacks.main[0].function, "now");
    }
}
