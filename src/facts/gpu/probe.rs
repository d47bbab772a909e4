//! The probe process: the only one of ours that loads the driver or NVML.
//!
//! Its standard input is a socket to the launcher. It answers there, one line of JSON a message,
//! and ends as soon as the other end closes, whatever the driver is doing on its other thread.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{io, panic, thread};

use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};

use super::cuda::{self, Cuda, Gpu, Unusable};
use super::exercise::{self, Event};
use super::health::{Health, NvmlState};
use super::{Device, nvml};
use crate::model::exit;
use crate::sys::descriptors;

/// The first argument that makes this binary a probe.
pub const PROBE_ARGUMENT: &str = "__probe";

/// How long the probe keeps the driver open for the workers: enough to import torch from a slow disk.
const LINGER: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug)]
pub enum Task {
    Devices,
    Health,
    Exercise,
}

impl Task {
    const ALL: [Self; 3] = [Self::Devices, Self::Health, Self::Exercise];

    pub fn argument(self) -> &'static str {
        match self {
            Self::Devices => "cuda",
            Self::Health => "nvml",
            Self::Exercise => "smoke",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    Loaded {
        path: Option<String>,
        cuda: Option<(u32, u32)>,
    },
    Unloadable {
        complaint: Option<String>,
    },
    Shadowed {
        driver: OsString,
    },
    Devices(Result<Vec<Device>, u32>),
    DriverVersion(Option<String>),
    Health(Box<Health>),
    /// NVML's last message.
    Surveyed(NvmlState),
    Exercise(Event),
    Panicked(String),
}

/// Runs the task named by the last argument.
pub fn probe_main(arguments: &[OsString]) -> u8 {
    let named = |task: &Task| arguments.last().is_some_and(|last| last == task.argument());
    let Some(task) = Task::ALL.into_iter().find(named) else { return exit::USAGE };
    // SAFETY: nothing else in a probe uses standard input.
    let launcher = unsafe { UnixStream::from_raw_fd(libc::STDIN_FILENO) };
    if launcher.local_addr().is_err() {
        return exit::USAGE;
    }
    stand_apart();
    panic::set_hook(Box::new(|panic| {
        send(&Message::Panicked(panic.payload_as_str().unwrap_or("?").to_owned()))
    }));
    thread::spawn(move || match task {
        Task::Devices => with_cuda(|_, _| {}),
        Task::Exercise => {
            with_cuda(|cuda, gpus| exercise::run(cuda, gpus, &|event| send(&Message::Exercise(event))))
        }
        Task::Health => send(&Message::Surveyed(survey().err().unwrap_or(NvmlState::Ready))),
    });
    await_dismissal(&launcher);
    // SAFETY: it only ends the process. `exit` would run the driver's own handlers, which can hang.
    unsafe { libc::_exit(exit::SUCCESS.into()) }
}

/// A probe that cannot be killed must not keep a pipe of the launcher's open, nor a crash leave a core file.
fn stand_apart() {
    // SAFETY: no other thread runs yet, and nothing here owns a descriptor above 2.
    unsafe { descriptors::close_inherited() };
    // A scheduler may send its warnings to every process of the job.
    let _ = [Signal::SIGUSR1, Signal::SIGUSR2].into_iter().collect::<SigSet>().thread_block();
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let _ = prctl::set_name(c"gpulaunch-probe");
}

/// Returns when the launcher has gone, or a fixed while after it has sent a byte.
fn await_dismissal(mut launcher: &UnixStream) {
    while launcher.read_exact(&mut [0]).is_ok() && launcher.set_read_timeout(Some(LINGER)).is_ok() {}
}

fn send(message: &Message) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let Ok(mut line) = serde_json::to_vec(message) else { return };
    line.push(b'\n');
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let _ = nix::unistd::dup(io::stdin()).map(|socket| UnixStream::from(socket).write_all(&line));
}

/// Reports on the library and the GPUs, then goes on to `more` if there are any.
fn with_cuda(more: impl FnOnce(&Cuda, &[Gpu])) {
    let cuda = match Cuda::load() {
        Ok(cuda) => cuda,
        Err(Unusable::Unloadable(complaint)) => return send(&Message::Unloadable { complaint }),
        Err(Unusable::Shadowed(driver)) => return send(&Message::Shadowed { driver: driver.into() }),
    };
    let path = cuda.path.as_ref().map(|path| path.display().to_string());
    send(&Message::Loaded { path, cuda: cuda.version() });
    let gpus = cuda.gpus();
    let devices = gpus.clone().and_then(|gpus| gpus.into_iter().map(Gpu::describe).collect());
    send(&Message::Devices(devices.map_err(|cuda::Error(code)| code)));
    if let Ok(gpus) = gpus {
        more(&cuda, &gpus);
    }
}

fn survey() -> Result<(), NvmlState> {
    let library = nvml::Library::start()?;
    send(&Message::DriverVersion(library.driver_version()));
    library.survey(|health| send(&Message::Health(Box::new(health))))
}
