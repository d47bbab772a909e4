//! The keeper: a second process that is the parent of the workers and adopts all their orphans.
//!
//! It runs in its own session and blocks every signal, so it survives if the launcher or the launcher's
//! whole process group is killed. The link between them then closes, and the keeper ends the job's processes.
//! This file is the launcher's side of it.

mod link;
mod loggers;
mod process;
mod spawn;
mod tree;
mod wrapper;

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::SigSet;
use nix::unistd::setsid;

use self::link::KeeperLink;
pub use self::link::{Exit, KeeperCommand, KeeperReport};
pub use self::process::main;
use self::spawn::SpawnSpec;
pub use self::tree::signal_group;
use super::output::{StreamSpec, WorkerIo};
use crate::plan::Worker;

pub const ARGUMENT: &str = "__keeper";
/// Without "gpulaunch" in it, so that `pkill -9 gpulaunch` leaves the keeper to clean up.
const NAME: &str = "gpu-keeper";
/// This path still refers to our own binary after an upgrade has replaced the file.
const OWN_BINARY: &str = "/proc/self/exe";

pub struct Keeper {
    process: Child,
    link: KeeperLink,
    is_lost: bool,
    /// It got `Kill`, and has not yet reported that all processes are gone.
    is_stuck: bool,
    /// It was released with streams to relay, so it outlives the launcher.
    keeps_relaying: bool,
}

impl Keeper {
    pub fn start() -> io::Result<Self> {
        let (our_end, their_end) = UnixStream::pair()?;
        let mut command = Command::new(OWN_BINARY);
        command.arg0(NAME).arg(ARGUMENT).stdout(OwnedFd::from(their_end)).stderr(Stdio::null());
        // SAFETY: `sigprocmask` and `setsid` are async-signal-safe, and nothing is allocated.
        unsafe {
            command.pre_exec(|| {
                SigSet::all().thread_set_mask()?;
                setsid()?;
                Ok(())
            });
        }
        let process =
            command.spawn().map_err(|error| io::Error::other(format!("cannot run {OWN_BINARY}: {error}")))?;
        Ok(Self {
            process,
            link: KeeperLink::new(our_end),
            is_lost: false,
            is_stuck: false,
            keeps_relaying: false,
        })
    }

    /// Adds a worker for the next [`KeeperCommand::Start`]. Index 0 begins a new list.
    pub fn add_worker(&mut self, index: usize, worker: &Worker, io_ends: WorkerIo) -> io::Result<()> {
        // Any rank may stop in a debugger, but piped input would be useless if it were split between ranks.
        let reads_stdin = index == 0 || io::stdin().is_terminal();
        let launch = SpawnSpec::new(worker, io_ends.error_file, reads_stdin);
        self.link.send(
            &KeeperCommand::AddWorker { index, launch },
            &[io_ends.stdout.as_fd(), io_ends.stderr.as_fd()],
        )
    }

    /// Ignores errors: if the keeper is gone, [`Self::reports`] returns `None`.
    pub fn send(&mut self, command: &KeeperCommand) {
        self.is_stuck |= matches!(command, KeeperCommand::Kill);
        let _ = self.link.send(command, &[]);
    }

    /// Call when the descriptor is readable. `None` means that the keeper is gone.
    pub fn reports(&mut self) -> Option<Vec<KeeperReport>> {
        let reports = self.link.receive();
        self.is_lost = reports.is_none();
        self.is_stuck &= !reports.iter().flatten().any(|report| matches!(report, KeeperReport::Empty));
        reports
    }

    pub fn is_lost(&mut self) -> bool {
        self.is_lost | matches!(self.process.try_wait(), Ok(Some(_)))
    }

    /// Lets whatever the workers left running continue. After [`Self::shut_down`], the keeper relays `streams`.
    pub fn release(&mut self, streams: Vec<(StreamSpec, Vec<BorrowedFd>)>) {
        self.keeps_relaying = !streams.is_empty();
        for (stream, descriptors) in streams {
            let command = KeeperCommand::AddStream { stream, descriptors: descriptors.len() };
            let _ = self.link.send(&command, &descriptors);
        }
        let _ = self.link.send(&KeeperCommand::Release, &[io::stdout().as_fd(), io::stderr().as_fd()]);
    }

    /// Makes the keeper kill the remaining processes and exit. Waits for it, unless an earlier kill is stuck
    /// or it has streams to relay.
    pub fn shut_down(&mut self) {
        self.link.close();
        if !self.is_stuck && !self.keeps_relaying {
            let _ = self.process.wait();
        }
    }
}

impl AsFd for Keeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}
