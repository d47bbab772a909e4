//! What can go wrong with meeting, and with staying in touch.

use std::time::Duration;

use super::line::SILENCE;
use super::wire::{Denial, VERSION};
use crate::model::environment::TOKEN_VARIABLE;
use crate::model::finding::{Finding, Severity, codes};
use crate::placer::{RendezvousPlan, is_loopback};
use crate::text::{count, listed};

codes! {
    /// Not every launcher of the job came to the roll call in time, so no worker was started. Run the
    /// same command on every node, with the same endpoint and `--rdzv-id`, and read the output of those
    /// that are named. `--rdzv-conf join_timeout=SECONDS` changes how long the others wait.
    pub NODES_MISSING = "nodes-missing", Cluster, Job;

    /// This launcher found no roll call at the endpoint: the name does not resolve, nothing listens, a
    /// firewall is in the way, or another program answers. The endpoint must be an address of the node
    /// with rank 0 that every node can reach, that node included.
    pub ENDPOINT_UNREACHABLE = "endpoint-unreachable", Cluster, Job;

    /// The launchers are to meet at a loopback address, which leads each node to itself. That works only
    /// where all of them run on one machine. Scripts often end up with `localhost` when `scontrol` or
    /// `hostname` failed in them. Give an address of the first node that the others can reach.
    pub LOOPBACK_ENDPOINT = "loopback-endpoint", Cluster, Job;

    /// A roll call answers at the endpoint, but it is not one that this launcher can join: it is another
    /// job's, has another `GPULAUNCH_TOKEN`, expects another number of nodes, has already started, or is
    /// held by a release of gpulaunch that speaks another protocol. That job is not disturbed.
    pub TURNED_AWAY = "turned-away", Cluster, Job;

    /// The launcher that hosts the roll call could not open its sockets. It needs the endpoint's port,
    /// one more for torch's store, and an open file for each launcher.
    pub CANNOT_HOST = "cannot-host", Cluster, Node;

    /// Another node's launcher was killed or crashed, which ends the job on all nodes. Look on that node
    /// for the out-of-memory killer (`dmesg`), an eviction, or a `kill -9`. If that launcher says
    /// the same of this one, something between them reset the connection and let no new one through.
    pub LAUNCHER_LOST = "launcher-lost", Cluster, Node;

    /// Nothing has come from another node's launcher for 20 seconds. The job goes on, since its own
    /// traffic may use another network, and the launchers keep trying to reach each other. Until they
    /// do, failures and signals do not cross, and the job cannot restart.
    pub NODE_SILENT = "node-silent", Cluster, Node;
}

pub fn endpoint(meeting: &RendezvousPlan) -> String {
    let (host, port) = (&meeting.host.value, meeting.port.value);
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub fn seconds(time: Duration) -> String {
    format!("{:.0} s", time.as_secs_f64())
}

/// Why nobody else may be coming, where the endpoint is a loopback address.
pub fn loopback(meeting: &RendezvousPlan, severity: Severity) -> Option<Finding> {
    let host = &meeting.host;
    is_loopback(&host.value).then(|| {
        let message = format!(
            "the launchers are to meet at {} (from {}), which no other machine can reach",
            endpoint(meeting),
            host.source
        );
        let hint = "give every node the first node's address, with `--master-addr` or `--rdzv-endpoint`";
        LOOPBACK_ENDPOINT.at(severity, message, hint).about(&host.source)
    })
}

pub fn unreachable(meeting: &RendezvousPlan, severity: Severity, why: &str, waited: Duration) -> Finding {
    let lead = if severity == Severity::Error { "found no roll call" } else { "waiting for the roll call" };
    let message = format!(
        "{lead} at {} (from {}) after {}: {why}",
        endpoint(meeting),
        meeting.host.source,
        seconds(waited)
    );
    let hint = match meeting.is_coordinator {
        Some(true) => "the endpoint must be an address of this node, which has rank 0",
        Some(false) if meeting.placer.starts_all_launchers => {
            "the first task of `srun` holds it: look above for why that task is late or has ended"
        }
        Some(false) => {
            "start the node with rank 0, and see that this is its address and that the port is open"
        }
        None => {
            "start the node with that address and see that the port is open; if the address only forwards to \
             a node, give that one `--rdzv-conf is_host=1`"
        }
    };
    ENDPOINT_UNREACHABLE.at(severity, message, hint).about(&meeting.host.source)
}

pub fn not_an_address(text: &str) -> Finding {
    let message = format!("`--local-addr` is `{text}`, which is neither a host name nor an IP address");
    ENDPOINT_UNREACHABLE.error(message, "give one address alone, or leave the option out")
}

pub fn denied(meeting: &RendezvousPlan, denial: Denial) -> Finding {
    let size =
        |min: u32, max: u32| if min == max { count(min, "node") } else { format!("{min} to {max} nodes") };
    let (what, hint) = match denial {
        Denial::OtherJob => (
            "belongs to another job".to_owned(),
            "give each job a port of its own, and all nodes of one job the same `--rdzv-id`".to_owned(),
        ),
        Denial::WrongToken => (
            format!("does not share this launcher's {}", TOKEN_VARIABLE),
            format!("set {} to the same value on every node", TOKEN_VARIABLE),
        ),
        Denial::OtherSize { min, max } => (
            format!(
                "is for {}, and this launcher was told {}",
                size(min, max),
                size(meeting.min_launchers, meeting.max_launchers)
            ),
            "give every node the same `--nnodes`, or each job a port of its own".to_owned(),
        ),
        Denial::Started => (
            "is over: the job has started, and does not grow".to_owned(),
            "start all nodes together, or raise `--rdzv-conf last_call_timeout=SECONDS`".to_owned(),
        ),
    };
    TURNED_AWAY.error(format!("the roll call at {} {what}", endpoint(meeting)), hint)
}

pub fn other_version(meeting: &RendezvousPlan, theirs: u32) -> Finding {
    let message = format!(
        "the roll call at {} speaks protocol {theirs}, and this gpulaunch speaks {VERSION}",
        endpoint(meeting)
    );
    TURNED_AWAY.error(message, "install the same release of gpulaunch on every node")
}

pub fn lost(names: &[String]) -> Finding {
    LAUNCHER_LOST.error(
        format!("the launcher on {} died", listed(names)),
        "look there for the out-of-memory killer (`dmesg`), an eviction or a `kill -9`",
    )
}

pub fn silent(names: &[String]) -> Finding {
    NODE_SILENT.warning(
        format!("nothing heard from {} for {}; the job goes on", listed(names), seconds(SILENCE)),
        "if the job has stalled too, look at that node and its network",
    )
}

pub fn back(names: &[String]) -> Finding {
    NODE_SILENT.note(format!("in touch with {} again", listed(names)), "")
}
