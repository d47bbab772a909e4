//! The keeper's own `main`: it carries out commands, reaps, and kills everything when the link closes.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use nix::poll::{PollFd, PollFlags, poll, ppoll};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd;

use super::link::{Exit, KeeperCommand, KeeperLink, KeeperReport};
use super::loggers::{Leftover, LoggerWatch};
use super::spawn::{self, SpawnSpec};
use super::tree::{self, Tree};
use super::wrapper::{self, ProcessKind, WrappedProcess};
use crate::model::exit;
use crate::model::outcome::Status;
use crate::supervise::output::{LeftoverRelay, StreamSpec};

/// How long the keeper waits for killed processes if the launcher does not set the deadline.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_MILLISECONDS: u8 = 100;
/// How long a process that was forked just before its rank's exit may take to connect its stdin.
const LOGGER_START_TIMEOUT: Duration = Duration::from_millis(200);
const LOGGER_START_INTERVAL: Duration = Duration::from_millis(10);

/// The link is our stdout, which leaves stdin for the workers.
pub fn main() -> u8 {
    if getsockopt(&io::stdout(), sockopt::SockType).is_err() {
        return exit::USAGE;
    }
    spawn::reset_inherited_state();
    let Ok(mut keeper) = KeeperProcess::new() else {
        return exit::FAILURE;
    };
    match keeper.serve() {
        ExitReason::LinkClosed => keeper.kill_and_wait(),
        ExitReason::Released => drop(keeper.relay_leftovers()),
    }
    exit::SUCCESS
}

enum ExitReason {
    Released,
    LinkClosed,
}

struct KeeperProcess {
    link: KeeperLink,
    children: SignalFd,
    pending: Vec<(SpawnSpec, OwnedFd, OwnedFd)>,
    /// The ranks whose exit has not been reported.
    ranks: Vec<Rank>,
    /// Whether any process of the job is left.
    has_processes: bool,
    killing: bool,
    logger_watch: Option<LoggerWatch>,
    /// The streams to relay after the release, and their descriptors.
    streams: Vec<StreamSpec>,
    stream_descriptors: Vec<OwnedFd>,
}

struct Rank {
    index: usize,
    pid: i32,
    stopped: Option<SystemTime>,
    /// Set once `pid` has been reaped.
    status: Option<Status>,
    /// The processes that a wrapper was running when it got the signal to stop. The rank ends when they do.
    wrapped: Vec<WrappedProcess>,
}

impl KeeperProcess {
    fn new() -> io::Result<Self> {
        prctl::set_name(&CString::new(super::NAME)?)?;
        prctl::set_child_subreaper(true)?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self {
            link: KeeperLink::new(io::stdout().as_fd().try_clone_to_owned()?.into()),
            children: SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags)?,
            pending: Vec::new(),
            ranks: Vec::new(),
            has_processes: false,
            killing: false,
            logger_watch: None,
            streams: Vec::new(),
            stream_descriptors: Vec::new(),
        })
    }

    fn serve(&mut self) -> ExitReason {
        loop {
            let mut waits =
                [self.link.as_fd(), self.children.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let next_sample = self.logger_watch.as_ref().map(|watch| watch.next_sample);
            let timeout = next_sample.map(|at| at.saturating_duration_since(Instant::now()).into());
            let _ = ppoll(&mut waits, timeout, None);
            let has_commands = waits[0].any() == Some(true);
            // Reap before any command, so that a rank that ended by itself is not recorded as stopped by us.
            self.reap();
            if has_commands {
                let Some(commands) = self.link.receive() else {
                    return ExitReason::LinkClosed;
                };
                for command in commands {
                    if let Some(reason) = self.execute(command) {
                        return reason;
                    }
                }
            }
            // Repeat after each exit, because a child may have been forked during the last scan of /proc.
            if self.killing {
                self.broadcast(Signal::SIGKILL);
            }
            self.sample_loggers();
        }
    }

    fn execute(&mut self, command: KeeperCommand) -> Option<ExitReason> {
        match command {
            KeeperCommand::AddWorker { index, launch } => {
                self.pending.truncate(index);
                self.pending.push((launch, self.link.take_descriptor()?, self.link.take_descriptor()?));
            }
            KeeperCommand::Start => {
                let report = self.start();
                self.report(&report);
            }
            KeeperCommand::Stop(signal) => self.stop(signal.try_into().ok()?),
            KeeperCommand::Forward(signal) => self.forward(signal.try_into().ok()?),
            KeeperCommand::Broadcast(signal) => self.broadcast(signal.try_into().ok()?),
            KeeperCommand::WatchLoggers => {
                self.wait_for_loggers_to_start();
                self.logger_watch = Some(LoggerWatch::new(true, Instant::now()));
            }
            KeeperCommand::StopLeftovers => self.stop_leftovers(),
            KeeperCommand::Kill => self.killing = true,
            KeeperCommand::AddStream { stream, descriptors } => {
                self.streams.push(stream);
                for _ in 0..descriptors {
                    self.stream_descriptors.push(self.link.take_descriptor()?);
                }
            }
            KeeperCommand::Release => return Some(ExitReason::Released),
        }
        None
    }

    fn start(&mut self) -> KeeperReport {
        let pending = std::mem::take(&mut self.pending);
        self.kill_and_wait();
        if self.has_processes {
            return KeeperReport::PreviousAttemptRemains;
        }
        (self.killing, self.logger_watch) = (false, None);
        for (index, (launch, stdout, stderr)) in pending.into_iter().enumerate() {
            match launch.spawn(stdout, stderr) {
                Ok(pid) => {
                    self.ranks.push(Rank { index, pid, stopped: None, status: None, wrapped: Vec::new() })
                }
                Err(error) => {
                    self.kill_and_wait();
                    return KeeperReport::CannotStart {
                        index,
                        errno: error.raw_os_error().unwrap_or(libc::EINVAL),
                    };
                }
            }
            self.has_processes = true;
        }
        KeeperReport::Started { pids: self.ranks.iter().map(|rank| rank.pid).collect() }
    }

    fn stop(&mut self, signal: Signal) {
        let tree = Tree::new();
        for rank in &mut self.ranks {
            rank.stopped.get_or_insert_with(SystemTime::now);
            let stop_plan = wrapper::stop_plan(&tree.process_with_children(rank.pid), signal);
            for pid in stop_plan.recipients {
                tree::signal(pid, signal);
            }
            rank.wrapped = stop_plan.wrapped;
            // A stopped process would not act on the signal.
            tree::signal_group(rank.pid, Signal::SIGCONT);
        }
    }

    fn forward(&self, signal: Signal) {
        let tree = Tree::new();
        for rank in &self.ranks {
            let roots = match rank.status {
                None => vec![rank.pid],
                Some(_) => rank.wrapped.iter().map(|process| process.pid).collect(),
            };
            for pid in roots
                .into_iter()
                .flat_map(|root| wrapper::recipients(&tree.process_with_children(root), signal))
            {
                tree::signal(pid, signal);
            }
        }
    }

    /// In `exec > >(logger); exit 1`, the rank can exit before the logger has the pipe on its stdin.
    fn wait_for_loggers_to_start(&self) {
        let deadline = Instant::now() + LOGGER_START_TIMEOUT;
        let may_be_starting = |process: &Leftover| process.is_running && !process.is_logger;
        while self.has_processes
            && Instant::now() < deadline
            && Tree::new().leftovers().iter().any(may_be_starting)
        {
            // This keeps the wait from using up the time between SIGTERM and SIGKILL.
            self.report(&KeeperReport::Loggers { are_busy: true });
            thread::sleep(LOGGER_START_INTERVAL);
        }
    }

    fn stop_leftovers(&mut self) {
        self.wait_for_loggers_to_start();
        let tree = Tree::new();
        for Leftover { pid, is_logger, .. } in if self.has_processes { tree.leftovers() } else { Vec::new() }
        {
            // These may still hold a rank's last lines, and end by themselves when their writers have ended.
            if !is_logger && tree.process_with_children(pid).kind != ProcessKind::Filter {
                tree::signal(pid, Signal::SIGTERM);
            }
            tree::signal(pid, Signal::SIGCONT);
        }
        self.logger_watch = Some(LoggerWatch::new(false, Instant::now()));
    }

    fn sample_loggers(&mut self) {
        self.logger_watch.take_if(|_| self.killing || !self.has_processes);
        let Some(mut watch) = self.logger_watch.take_if(|watch| Instant::now() >= watch.next_sample) else {
            return;
        };
        if let Some(are_busy) = watch.update(Tree::new().leftovers(), Instant::now()) {
            self.report(&KeeperReport::Loggers { are_busy });
        }
        self.logger_watch = Some(watch).filter(LoggerWatch::is_needed);
    }

    /// Relays what the job left running, from the launcher's exit until the last stream has ended.
    fn relay_leftovers(mut self) -> Option<()> {
        if self.streams.is_empty() {
            return None;
        }
        let consoles = [self.link.take_descriptor()?, self.link.take_descriptor()?];
        // SAFETY: this installs no function. From now on the kernel reaps our children.
        let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) };
        self.reap();
        // We must not keep the caller's input open, or its file system mounted.
        let _ = File::open("/dev/null").map(unistd::dup2_stdin);
        let _ = unistd::chdir("/");
        while self.link.receive::<KeeperCommand>().is_some() {}
        LeftoverRelay::new(consoles, self.streams, self.stream_descriptors).ok().map(LeftoverRelay::run)
    }

    fn broadcast(&self, signal: Signal) {
        if self.has_processes {
            // Signal the groups first, because that also reaches children that are forked during the scan.
            self.ranks.iter().for_each(|rank| tree::signal_group(rank.pid, signal));
            Tree::new().descendants().into_iter().for_each(|pid| tree::signal(pid, signal));
        }
    }

    fn kill_and_wait(&mut self) {
        let deadline = Instant::now() + KILL_TIMEOUT;
        while self.has_processes && Instant::now() < deadline {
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
        if self.has_processes && !any_left {
            self.has_processes = false;
            self.report(&KeeperReport::Empty);
        }
    }

    fn reaped(&mut self, pid: i32, status: Status) {
        for mut rank in std::mem::take(&mut self.ranks) {
            rank.record_exit(pid, status);
            match rank.status.filter(|_| rank.wrapped.is_empty()) {
                Some(status) => {
                    let exit = Exit { status, at: SystemTime::now(), stopped: rank.stopped };
                    self.report(&KeeperReport::Exited { index: rank.index, exit });
                }
                None => self.ranks.push(rank),
            }
        }
    }

    /// Ignores errors: if the launcher is gone, the next read fails.
    fn report(&self, report: &KeeperReport) {
        let _ = self.link.send(report, &[]);
    }
}

impl Rank {
    fn record_exit(&mut self, pid: i32, status: Status) {
        let is_wrapped = self.wrapped.iter().any(|process| process.pid == pid);
        // If a signal killed the wrapper, the rank's status is the status of the wrapped process.
        if pid == self.pid || (is_wrapped && matches!(self.status, Some(Status::Signal(_)))) {
            self.status = Some(status);
        }
        if self.status.is_some() {
            self.wrapped.retain(|process| tree::exists(process.pid));
            for process in &mut self.wrapped {
                if let Some(signal) = process.pending_signal.take() {
                    tree::signal(process.pid, signal);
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
