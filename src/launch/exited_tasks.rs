//! Ends the wait for a task of `srun` that has exited before its launcher could join the rendezvous.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::records::{JobRecords, SharedHistory};
use crate::cluster::{ClusterClient, ClusterEvent};
use crate::model::finding::{Finding, codes};
use crate::model::history::JobPhase;
use crate::model::node::NodeInfo;
use crate::model::source::Source;
use crate::placer::{self, RendezvousPlan};
use crate::report::Reporter;
use crate::request::Request;

codes! {
    /// A task of `srun` exited before its launcher had joined the rendezvous. Usually a command before gpulaunch
    /// failed on that node, or the node lacks a file system with gpulaunch, the environment or the container
    /// image. `srun` prints the task's exit code. A spare replaces the node, unless it is the first node.
    TASK_EXITED = "slurm-task-exited", Cluster, Node;
}

const HINT: &str = "read the task's output above, and check that the node has the same files as the others";

/// Most rendezvous are complete before this, so most jobs never ask. Each later pause is twice as long.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
/// Between the first requests of the launchers that ask, so that SLURM does not get all at once.
const PAUSE_PER_LAUNCHER: Duration = Duration::from_secs(5);
/// SLURM does not list a task that it is still starting, so only two equal answers count.
const CONFIRMATION_PAUSE: Duration = Duration::from_secs(2);

/// Call this just before the first rendezvous.
pub fn watch(plan: &RendezvousPlan, records: &JobRecords<'_>) {
    let (plan, history) = (plan.clone(), records.history.clone());
    let (request, reporter) = (records.request.clone(), records.reporter.clone());
    // Without this thread, the join timeout ends the wait.
    let _ = thread::Builder::new()
        .name("exited tasks".into())
        .spawn(move || run(&plan, &request, &reporter, &history));
}

fn run(plan: &RendezvousPlan, request: &Request, reporter: &Reporter, history: &SharedHistory) -> Option<()> {
    let is_waiting =
        || history.update(|history| history.attempts.is_empty() && history.phase != JobPhase::Stopping);
    // The others ask only about the first, so a few of them on different nodes are enough.
    let last = plan.max_launchers + plan.recovery.spare_launchers - 1;
    let asks = |rank: &u32| [0, last].contains(rank) || rank.is_power_of_two();
    let rank = plan.rank.as_ref().map(|rank| rank.value).filter(asks)?;
    thread::sleep(FIRST_PAUSE + PAUSE_PER_LAUNCHER * (0..rank).filter(asks).count() as u32);
    let placer = is_waiting().then(|| placer::detect(&request.environment))?;
    let scheduler = placer.scheduler()?;
    let (mut suspected, mut handled, mut pause) = (Vec::new(), Vec::new(), FIRST_PAUSE);
    while is_waiting() {
        let mut exited = scheduler.exited_launchers(plan, &request.environment);
        exited.retain(|launcher| !handled.contains(launcher) && is_waiting());
        for launcher @ (rank, host) in exited.iter().filter(|launcher| suspected.contains(*launcher)) {
            if *rank == 0 {
                let message =
                    "the first task of `srun` has exited, so there is no rendezvous: ending the step";
                reporter
                    .findings([&Finding { node: Some(host.clone()), ..TASK_EXITED.error(message, HINT) }]);
                scheduler.wait_for_output();
                scheduler.end_launchers(&request.environment);
                return None;
            }
            join_in_place_of(*rank, host, plan, request);
            handled.push(launcher.clone());
        }
        if exited.iter().all(|launcher| handled.contains(launcher)) {
            thread::sleep(pause);
            pause = pause.saturating_mul(2);
        } else {
            thread::sleep(CONFIRMATION_PAUSE);
        }
        suspected = exited;
    }
    None
}

/// To the coordinator this is a launcher that failed pre-flight, so the job is refused or a spare takes over.
fn join_in_place_of(rank: u32, host: &str, plan: &RendezvousPlan, request: &Request) {
    let plan = RendezvousPlan {
        rank: Some(Source::Slurm.with_value(rank)),
        is_coordinator: Some(false),
        ..plan.clone()
    };
    let (sender, events) = mpsc::channel();
    let Ok(mut client) = ClusterClient::open(&plan, request, move |event| drop(sender.send(event))) else {
        return;
    };
    let error = TASK_EXITED.error("a task of `srun` has exited without joining the rendezvous", HINT);
    let node = NodeInfo { host: host.to_owned(), findings: vec![error], workers: 1, ..NodeInfo::default() };
    client.join(node, Vec::new());
    let _ = thread::Builder::new().spawn(move || {
        events.iter().find(|event| matches!(event, ClusterEvent::Start(..) | ClusterEvent::Refused(_)));
        drop(client);
    });
}
