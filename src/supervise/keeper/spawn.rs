//! Starts one worker, without the launcher's signal settings, descriptors or raised file limit.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{io, ptr};

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpid, getppid, setsid};
use serde::{Deserialize, Serialize};

use crate::plan::Worker;
use crate::sys::descriptors;
use crate::sys::file_limit;

/// Undoes what the keeper inherited and would pass on: ignored signals and open descriptors.
pub fn reset_inherited_state() {
    let default_action = [0_u64; 4];
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: all zeroes are the kernel's `sigaction` for SIG_DFL. The C library's own call
        // refuses the two signals that it reserves, which its `posix_spawn` leaves ignored.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, ptr::null::<u8>(), 8) };
    }
    // SAFETY: this runs before the keeper opens anything, and the keeper has one thread.
    unsafe { descriptors::close_inherited() };
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SpawnSpec {
    executable: OsString,
    command: Vec<OsString>,
    variables: Vec<(String, VariableValue)>,
    cpus: Option<Vec<usize>>,
    reads_stdin: bool,
    file_limit: Option<(u64, u64)>,
}

/// Nearly every value is text, which is much faster to send than bytes in JSON.
#[derive(Debug, Serialize, Deserialize)]
enum VariableValue {
    Text(String),
    Bytes(OsString),
}

impl SpawnSpec {
    pub fn new(worker: &Worker, error_file: OsString, reads_stdin: bool) -> Self {
        let variables = worker.variables.iter().map(|(name, set)| (name.clone(), set.value.clone()));
        let variables = variables.chain([("TORCHELASTIC_ERROR_FILE".to_owned(), error_file)]);
        let packed =
            |value: OsString| value.into_string().map_or_else(VariableValue::Bytes, VariableValue::Text);
        Self {
            executable: worker.executable.clone().into(),
            command: worker.command.clone(),
            variables: variables.map(|(name, value)| (name, packed(value))).collect(),
            cpus: worker.cpus.clone(),
            reads_stdin,
            file_limit: file_limit::for_workers(),
        }
    }

    /// Returns the id of the worker, which is also the id of its session and its process group.
    pub fn spawn(self, stdout: OwnedFd, stderr: OwnedFd) -> io::Result<i32> {
        let mut command = Command::new(&self.executable);
        if let Some((name, arguments)) = self.command.split_first() {
            command.arg0(name).args(arguments);
        }
        command.envs(self.variables.into_iter().map(|(name, value)| match value {
            VariableValue::Text(text) => (name, text.into()),
            VariableValue::Bytes(bytes) => (name, bytes),
        }));
        let stdin = if self.reads_stdin { Stdio::inherit() } else { Stdio::null() };
        command.stdin(stdin).stdout(stdout).stderr(stderr);

        let (keeper, cpus, file_limit) = (getpid(), self.cpus.as_deref().map(cpu_set), self.file_limit);
        let set_up = move || {
            setsid()?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != keeper {
                return Err(Errno::ESRCH.into());
            }
            // These two must not fail the job: a cpuset or a limit may have shrunk since pre-flight.
            if let Some(cpus) = &cpus {
                let _ = sched_setaffinity(Pid::from_raw(0), cpus);
            }
            if let Some((soft, hard)) = file_limit {
                let _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
            }
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: the keeper has one thread, and `set_up` only makes system calls.
        unsafe { command.pre_exec(set_up) };
        Ok(command.spawn()?.id().cast_signed())
    }
}

fn cpu_set(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        let _ = set.set(cpu);
    }
    set
}
