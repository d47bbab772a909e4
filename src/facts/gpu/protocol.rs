//! What the launcher asks a probe to do, and the messages that the probe sends back.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::health::{Health, NvmlState};
use super::inventory::Device;

/// The first argument that makes this binary a probe.
pub const PROBE_ARGUMENT: &str = "__probe";

#[derive(Clone, Copy, Debug)]
pub enum ProbeTask {
    Devices,
    Health,
    SmokeTest,
}

impl ProbeTask {
    pub const ALL: [Self; 3] = [Self::Devices, Self::Health, Self::SmokeTest];

    pub fn argument(self) -> &'static str {
        match self {
            Self::Devices => "cuda",
            Self::Health => "nvml",
            Self::SmokeTest => "smoke",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ProbeMessage {
    Loaded {
        path: Option<String>,
        cuda: Option<(u32, u32)>,
    },
    Unloadable {
        loader_error: Option<String>,
    },
    Shadowed {
        driver: OsString,
    },
    Devices(Result<Vec<Device>, u32>),
    DriverVersion(Option<String>),
    Health(Box<Health>),
    /// NVML's last message.
    NvmlFinished(NvmlState),
    SmokeTest(TestEvent),
    Panicked(String),
}

/// GPUs have the numbers that the workers see, under the mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GpuTest {
    Compute { gpu: usize },
    PeerCopy { from: usize, to: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TestStep {
    Context,
    Copy,
    Kernel,
    PeerCopy,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TestFailure {
    DriverError { step: TestStep, error: String },
    WrongData { step: TestStep, wrong: usize, of: usize },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TestEvent {
    Started(GpuTest),
    Completed(GpuTest, Option<TestFailure>),
    Finished,
}
