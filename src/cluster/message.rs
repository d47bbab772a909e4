//! What launchers tell each other. No message names a command, a file or a variable.
//!
//! What reaches a worker's environment is checked here. Text is made printable by `report`, as all
//! text from outside is.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::model::attempt::{AttemptResults, Conclusion, Decision};
use crate::model::finding::Finding;
use crate::model::node::{NodeInfo, RendezvousSummary};
use crate::model::stacks::{RankStack, StackReason};

/// Far more than any node has. It keeps sums of worker counts from overflowing.
pub const MOST_WORKERS: u32 = 1 << 16;
const LONGEST_NAME: usize = 255;

/// From a launcher to the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToCoordinator {
    /// Ready for the next attempt, and willing to wait this long for the others.
    Muster {
        entry: Box<NodeInfo>,
        patience: Duration,
    },
    /// A worker here has failed, or the job is to be ended as hung.
    Failing {
        hung: bool,
    },
    /// This launcher got a signal from outside, which ends the job or is only forwarded.
    Signal {
        number: i32,
        stops: bool,
    },
    /// Whether its workers have written nothing for the hang timeout.
    Quiet(bool),
    WantStacks(StackReason),
    Stacks(Vec<RankStack>),
    /// All its workers are gone.
    Ended(AttemptResults),
    /// The answer to [`ToClient::Decide`].
    Decided(Box<Decision>),
}

/// From the host to a launcher.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToClient {
    Notice(Finding),
    Start(Start),
    Refuse(Refusal),
    /// The attempt has failed on another node.
    Stop,
    Signal {
        number: i32,
        stops: bool,
    },
    CollectStacks(StackReason),
    Stacks(StackReason, Vec<RankStack>),
    /// The hosting launcher's own workers are gone, so its going away would not be a death.
    HostEnded,
    /// For the hosting launcher alone: every node's end, to find the cause in.
    Decide(AttemptResults),
    Conclusion(Conclusion),
}

/// A launcher's place in an attempt that goes ahead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    pub node_rank: u32,
    pub nodes: u32,
    pub first_rank: u32,
    pub world_size: u32,
    /// `None` means the endpoint, under the name by which this launcher reached it.
    pub store_host: Option<String>,
    pub store_port: u16,
    /// Where to dial again, once torch's store has taken the endpoint's port.
    pub door: Option<u16>,
    pub launchers: u32,
    pub host_name: String,
    pub office: Office,
    pub summary: RendezvousSummary,
}

/// Who prints for the job where all launchers' output lands in one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Office {
    Host,
    /// Speaks when the host cannot.
    Deputy,
    Member,
}

/// No worker starts anywhere.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub exit_code: u8,
    pub summary: RendezvousSummary,
}

impl ToCoordinator {
    pub fn is_valid(&self) -> bool {
        match self {
            Self::Muster { entry, .. } => entry.is_valid(),
            Self::Signal { number, .. } => can_be_relayed(*number),
            _ => true,
        }
    }
}

impl NodeInfo {
    fn is_valid(&self) -> bool {
        self.host.len() <= LONGEST_NAME
            && self.workers <= MOST_WORKERS
            && self.advertised_addr.as_deref().is_none_or(is_address)
    }
}

impl ToClient {
    /// Whether a launcher that brought this many workers may act on it.
    pub fn is_valid(&self, workers: u32) -> bool {
        match self {
            Self::Start(start) => {
                start.node_rank < start.nodes
                    && start.first_rank.checked_add(workers).is_some_and(|end| end <= start.world_size)
                    && start.store_host.as_deref().is_none_or(is_address)
                    && start.store_port != 0
            }
            Self::Refuse(refusal) => refusal.exit_code != 0,
            Self::Signal { number, .. } => can_be_relayed(*number),
            _ => true,
        }
    }
}

/// A host name or an IP address, and nothing that a shell or an option parser would read as more.
pub fn is_address(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._:%".contains(c);
    (1..=LONGEST_NAME).contains(&text.len()) && !text.starts_with('-') && text.chars().all(is_allowed)
}

/// SIGKILL stands for a second Ctrl-C. Nothing would ever undo a SIGSTOP.
fn can_be_relayed(number: i32) -> bool {
    Signal::try_from(number).is_ok_and(|signal| signal != Signal::SIGSTOP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_and_addresses_can_reach_master_addr() {
        for good in ["node-1.ib", "10.0.0.7", "fe80::1%eth0", "job_master-0"] {
            assert!(is_address(good), "{good}");
        }
        for bad in ["", "a b", "$(id)", "a\nb", "a\0", "-oProxy", "a;b", "é", &"a".repeat(256)] {
            assert!(!is_address(bad), "{bad}");
        }
    }

    #[test]
    fn only_real_signals_are_relayed() {
        let relayed = |number| ToClient::Signal { number, stops: false }.is_valid(1);
        assert!(relayed(libc::SIGUSR1) && relayed(libc::SIGTERM));
        assert!(![0, -1, libc::SIGSTOP, 4096].into_iter().any(relayed));
    }
}
