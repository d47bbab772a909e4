//! A real all-reduce with the job's own torch, started in the same way as the job's workers.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, io};

use serde::Deserialize;

use crate::model::failure::Failure;
use crate::model::finding::{Finding, codes};
use crate::text::count;

codes! {
    /// The GPUs work, but an all-reduce with the job's torch failed, gave a wrong sum or did not finish. Run
    /// the check again with `NCCL_DEBUG=INFO`. If `NCCL_P2P_DISABLE=1` fixes a hang, the IOMMU or PCIe ACS
    /// blocks peer-to-peer traffic. Between nodes, check `NCCL_SOCKET_IFNAME` and the firewall.
    FAILED = "smoke-all-reduce-failed", Smoke, Node;
}

const DEBUG_HINT: &str = "run the check again with `NCCL_DEBUG=INFO`";

/// What one rank measured, after every rank had verified the sum.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct AllReduce {
    backend: String,
    ranks: u32,
    bytes: u32,
    /// For one all-reduce.
    seconds: f64,
}

impl AllReduce {
    /// One rank's command line. Its output goes to stderr, and its measurement to `result_file`.
    pub fn command(python: &Path, on_gpus: bool, result_file: Option<PathBuf>) -> Vec<OsString> {
        let backend = if on_gpus { "nccl" } else { "gloo" };
        let words = [python.into(), "-c".into(), include_str!("all_reduce.py").into(), backend.into()];
        words.into_iter().chain(result_file.map(OsString::from)).collect()
    }

    pub fn read(result: impl io::Read) -> Option<Self> {
        serde_json::from_reader(io::BufReader::new(result)).ok()
    }

    pub fn not_started(error: io::Error) -> Finding {
        FAILED.error(format!("the all-reduce could not be started: {error}"), "check TMPDIR and `ulimit -a`")
    }

    pub fn timed_out(timeout: Duration) -> Finding {
        let message = format!("the all-reduce did not finish within {}", humantime::format_duration(timeout));
        FAILED.error(message, format!("{DEBUG_HINT} or `NCCL_P2P_DISABLE=1`; `--smoke-timeout` waits longer"))
    }

    /// The node is at fault, unless the diagnosis shows that the job is.
    pub fn failed(failure: Option<&Failure>) -> Finding {
        let Some(Failure { rank, status, error, fault, .. }) = failure else {
            return FAILED.error("the all-reduce ended without a result", DEBUG_HINT);
        };
        let place = rank.map(|rank| format!(" on rank {rank}")).unwrap_or_default();
        let error = error.as_ref().and_then(|error| error.lines().next().map(str::to_owned));
        let how = error.or(status.map(|status| format!("it {status}"))).map(|how| format!(": {how}"));
        let finding =
            FAILED.error(format!("the all-reduce failed{place}{}", how.unwrap_or_default()), DEBUG_HINT);
        Finding { fault: fault.unwrap_or(finding.fault), ..finding }
    }

    /// In bytes per second, scaled as in nccl-tests so that it can be compared with the speed of the links.
    fn bus_bandwidth(&self) -> f64 {
        let ranks = f64::from(self.ranks);
        f64::from(self.bytes) / self.seconds * 2.0 * (ranks - 1.0) / ranks
    }
}

impl fmt::Display for AllReduce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = count(self.ranks, "rank");
        write!(f, "{} all-reduce of {} MiB verified on {ranks}", self.backend, self.bytes >> 20)?;
        match self.ranks {
            0 | 1 => f.write_str(" (no bandwidth to measure)"),
            _ => write!(f, ", bus bandwidth {:.2} GB/s", self.bus_bandwidth() / 1e9),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bandwidth_needs_two_ranks() {
        let on =
            |ranks| AllReduce { backend: "nccl".into(), ranks, bytes: 1 << 27, seconds: 0.001 }.to_string();
        assert_eq!(on(8), "nccl all-reduce of 128 MiB verified on 8 ranks, bus bandwidth 234.88 GB/s");
        assert_eq!(on(1), "nccl all-reduce of 128 MiB verified on 1 rank (no bandwidth to measure)");
    }
}
