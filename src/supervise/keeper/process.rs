//! The keeper's own `main`: it carries out orders, reaps, and kills everything when the link closes.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant, SystemTime};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{getsockopt, sockopt};

use super::link::{Exit, Link, Order, Report};
use super::spawn::{self, Launch};
use super::tree::{self, Tree};
use super::wrapper::{self, Heir, Kind};
use crate::model::exit;
use crate::model::outcome::Status;

/// How long the keeper waits for killed processes when the launcher is not there to time it.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_MILLISECONDS: u8 = 100;

/// The link is our stdout, which leaves stdin for the workers.
pub fn main() -> u8 {
    if getsockopt(&io::stdout(), sockopt::SockType).is_err() {
        return exit::USAGE;
    }
    spawn::shed_inheritance();
    let Ok(mut keeper) = Keeper::new() else {
        return exit::FAILURE;
    };
    if keeper.serve() == Parting::LinkClosed {
        keeper.kill_and_wait();
    }
    exit::SUCCESS
}

#[derive(PartialEq, Eq)]
enum Parting {
    Released,
    LinkClosed,
}

struct Keeper {
    link: Link,
    children: SignalFd,
    enlisted: Vec<(Launch, OwnedFd, OwnedFd)>,
    /// Those whose end has not been reported.
    ranks: Vec<Rank>,
    /// Whether any process of the job is left.
    occupied: bool,
    killing: bool,
}

struct Rank {
    index: usize,
    pid: i32,
    stopped: Option<SystemTime>,
    /// Set once `pid` has been reaped.
    status: Option<Status>,
    /// What a wrapper was running when it was told to stop. The rank lasts as long as they do.
    heirs: Vec<Heir>,
}

impl Keeper {
    fn new() -> io::Result<Self> {
        prctl::set_name(&CString::new(super::NAME)?)?;
        prctl::set_child_subreaper(true)?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self {
            link: Link::new(io::stdout().as_fd().try_clone_to_owned()?.into()),
            children: SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags)?,
            enlisted: Vec::new(),
            ranks: Vec::new(),
            occupied: false,
            killing: false,
        })
    }

    fn serve(&mut self) -> Parting {
        loop {
            let mut waits =
                [self.link.as_fd(), self.children.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = poll(&mut waits, PollTimeout::NONE);
            let has_orders = waits[0].any() == Some(true);
            // Before any order, so that a rank that ended by itself is not taken for one that we stopped.
            self.reap();
            if has_orders {
                let Some(orders) = self.link.receive() else {
                    return Parting::LinkClosed;
                };
                for order in orders {
                    if let Some(parting) = self.obey(order) {
                        return parting;
                    }
                }
            }
            // Again after each death, for a child that was forked while we were looking.
            if self.killing {
                self.broadcast(Signal::SIGKILL);
            }
        }
    }

    fn obey(&mut self, order: Order) -> Option<Parting> {
        match order {
            Order::Enlist { index, launch } => {
                self.enlisted.truncate(index);
                self.enlisted.push((launch, self.link.take_descriptor()?, self.link.take_descriptor()?));
            }
            Order::Start => {
                let report = self.start();
                self.report(&report);
            }
            Order::Stop(signal) => self.stop(signal.try_into().ok()?),
            Order::Forward(signal) => self.forward(signal.try_into().ok()?),
            Order::Broadcast(signal) => self.broadcast(signal.try_into().ok()?),
            Order::Sweep => self.sweep(),
            Order::Kill => self.killing = true,
            Order::Release => return Some(Parting::Released),
        }
        None
    }

    fn start(&mut self) -> Report {
        let enlisted = std::mem::take(&mut self.enlisted);
        self.kill_and_wait();
        if self.occupied {
            return Report::Occupied;
        }
        self.killing = false;
        for (index, (launch, stdout, stderr)) in enlisted.into_iter().enumerate() {
            match launch.spawn(stdout, stderr) {
                Ok(pid) => {
                    self.ranks.push(Rank { index, pid, stopped: None, status: None, heirs: Vec::new() })
                }
                Err(error) => {
                    self.kill_and_wait();
                    return Report::CannotStart {
                        index,
                        errno: error.raw_os_error().unwrap_or(libc::EINVAL),
                    };
                }
            }
            self.occupied = true;
        }
        Report::Started { pids: self.ranks.iter().map(|rank| rank.pid).collect() }
    }

    fn stop(&mut self, signal: Signal) {
        let tree = Tree::new();
        for rank in &mut self.ranks {
            rank.stopped.get_or_insert_with(SystemTime::now);
            let stopping = wrapper::stopping(&tree.family(rank.pid), signal);
            for pid in stopping.recipients {
                tree::signal(pid, signal);
            }
            rank.heirs = stopping.heirs;
            // A stopped process would not act on the signal.
            tree::signal_group(rank.pid, Signal::SIGCONT);
        }
    }

    fn forward(&self, signal: Signal) {
        let tree = Tree::new();
        for rank in &self.ranks {
            let heads = match rank.status {
                None => vec![rank.pid],
                Some(_) => rank.heirs.iter().map(|heir| heir.pid).collect(),
            };
            for pid in heads.into_iter().flat_map(|head| wrapper::recipients(&tree.family(head), signal)) {
                tree::signal(pid, signal);
            }
        }
    }

    fn sweep(&self) {
        let tree = Tree::new();
        for pid in if self.occupied { tree.descendants() } else { Vec::new() } {
            // A `tee` may still hold a rank's last lines, and ends by itself once its writers have.
            if tree.family(pid).kind != Kind::Filter {
                tree::signal(pid, Signal::SIGTERM);
            }
            tree::signal(pid, Signal::SIGCONT);
        }
    }

    fn broadcast(&self, signal: Signal) {
        if self.occupied {
            // The groups first, since they also catch what is forked while we look.
            self.ranks.iter().for_each(|rank| tree::signal_group(rank.pid, signal));
            Tree::new().descendants().into_iter().for_each(|pid| tree::signal(pid, signal));
        }
    }

    fn kill_and_wait(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        while self.occupied && Instant::now() < deadline {
            self.broadcast(Signal::SIGKILL);
            let _ = poll(&mut [PollFd::new(self.children.as_fd(), PollFlags::POLLIN)], RETRY_MILLISECONDS);
            self.reap();
        }
    }

    fn reap(&mut self) {
        let _ = self.children.read_signal();
        let any_left = loop {
            let mut raw = 0;
            // SAFETY: `raw` outlives the call. nix's wrapper loses a death by a real-time signal.
            match unsafe { libc::waitpid(-1, &mut raw, libc::WNOHANG) } {
                pid if pid > 0 => self.reaped(pid, decode(ExitStatus::from_raw(raw))),
                result => break result == 0,
            }
        };
        if self.occupied && !any_left {
            self.occupied = false;
            self.report(&Report::Empty);
        }
    }

    fn reaped(&mut self, pid: i32, status: Status) {
        for mut rank in std::mem::take(&mut self.ranks) {
            rank.note_death(pid, status);
            match rank.status.filter(|_| rank.heirs.is_empty()) {
                Some(status) => {
                    let exit = Exit { status, at: SystemTime::now(), stopped: rank.stopped };
                    self.report(&Report::Exited { index: rank.index, exit });
                }
                None => self.ranks.push(rank),
            }
        }
    }

    /// A launcher that is gone shows when we next read.
    fn report(&self, report: &Report) {
        let _ = self.link.send(report, &[]);
    }
}

impl Rank {
    fn note_death(&mut self, pid: i32, status: Status) {
        let is_heir = self.heirs.iter().any(|heir| heir.pid == pid);
        // A wrapper that our signal killed has no say in how the rank ended.
        if pid == self.pid || (is_heir && matches!(self.status, Some(Status::Signal(_)))) {
            self.status = Some(status);
        }
        if self.status.is_some() {
            self.heirs.retain(|heir| tree::exists(heir.pid));
            for heir in &mut self.heirs {
                if let Some(signal) = heir.owed.take() {
                    tree::signal(heir.pid, signal);
                }
            }
        }
    }
}

fn decode(status: ExitStatus) -> Status {
    match status.signal() {
        Some(signal) => Status::Signal(signal),
        None => Status::Code(status.code().and_then(|code| code.try_into().ok()).unwrap_or(exit::FAILURE)),
    }
}
