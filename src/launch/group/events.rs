//! Handles the events of this launcher's client, on the client's thread.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use nix::sys::signal::Signal;

use super::all_launchers::{CoordinatorContact, SharedContact};
use super::status_relay::StatusRelay;
use crate::cluster::{ClusterEvent, LAUNCHER_LOST};
use crate::launch::records::SharedHistory;
use crate::launch::status::StatusService;
use crate::launch::watch::Watch;
use crate::model::finding::Finding;
use crate::model::history::{JobPhase, Timestamp};
use crate::model::outcome::signal_name;
use crate::report::Reporter;
use crate::supervise::Handle;
use crate::text::printable;

pub struct EventHandler {
    pub handle: Handle,
    pub watch: Watch,
    pub reporter: Reporter,
    pub contact: SharedContact,
    pub history: SharedHistory,
    pub status: Option<StatusService>,
    pub relay: Arc<StatusRelay>,
    pub has_own_log: bool,
    /// Gets the events that the main thread waits for.
    pub replies: Sender<ClusterEvent>,
    /// The number of the latest attempt that has started.
    pub attempt: u32,
    /// That number, unless this launcher is a spare. A question of `status` can arrive before the main
    /// thread knows of the attempt.
    pub assigned_attempt: Option<u32>,
}

impl EventHandler {
    /// Does not block.
    pub fn handle(&mut self, event: ClusterEvent) {
        match event {
            ClusterEvent::Notice(finding) => {
                let has_started = self.history.update(|history| history.phase != JobPhase::Starting);
                self.reporter.warn(if has_started { with_time(finding) } else { finding });
            }
            ClusterEvent::Stop => {
                self.history.update(|history| history.phase = JobPhase::Stopping);
                self.handle.stop(self.attempt);
            }
            ClusterEvent::Signal(number) => {
                Signal::try_from(number).into_iter().for_each(|signal| self.handle.signal(signal))
            }
            ClusterEvent::SignalledElsewhere(node, number) if self.has_own_log => {
                let (node, signal) = (printable(&node), signal_name(number));
                self.reporter.info(&format!(
                    "gpulaunch: the launcher on {node} got {signal}, so the job is being stopped\n"
                ));
            }
            ClusterEvent::SignalledElsewhere(..) => {}
            ClusterEvent::TakeSnapshots(reason) => self.watch.collect(reason),
            ClusterEvent::Snapshots(reason, snapshots) => self.watch.analyse(reason, snapshots),
            ClusterEvent::EvidenceTaken => self.handle.stacks_done(),
            ClusterEvent::TakeStatus { serial, query } => {
                if let Some(service) = &self.status {
                    self.relay.answer((serial, query), self.assigned_attempt, service);
                }
            }
            ClusterEvent::Statuses { serial, statuses } => self.relay.deliver(serial, statuses),
            ClusterEvent::Spares(hosts) => self.history.update(|history| history.spares = hosts),
            ClusterEvent::CoordinatorUnreachable { prints } => {
                self.contact.set(CoordinatorContact::Unreachable { prints })
            }
            ClusterEvent::CoordinatorReturned => self.contact.set(CoordinatorContact::Reachable),
            reply => self.pass_on(reply),
        }
    }

    fn pass_on(&mut self, reply: ClusterEvent) {
        match &reply {
            ClusterEvent::Start(_, summary) => {
                self.attempt = summary.attempt.number;
                self.assigned_attempt = (!summary.is_spare).then_some(self.attempt);
                self.contact.set(CoordinatorContact::Reachable);
            }
            ClusterEvent::Panicked(_) => self.handle.stop(self.attempt),
            _ => {}
        }
        let _ = self.replies.send(reply);
        self.handle.wake();
    }
}

fn with_time(finding: Finding) -> Finding {
    Finding { message: format!("{} ({})", finding.message, Timestamp::now()), ..finding }
}

/// Adds the time to a finding about a lost launcher.
pub fn with_time_of_loss(finding: Finding) -> Finding {
    if finding.code == LAUNCHER_LOST.name { with_time(finding) } else { finding }
}
