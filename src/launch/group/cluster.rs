//! A group of several launchers. It connects this launcher's supervisor to the coordinator.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use nix::sys::signal::Signal;

use super::all_launchers::{AllLaunchers, SharedContact};
use super::events::{EventHandler, with_time_of_loss};
use super::interface::{Group, ReportingDuties};
use super::status_relay::StatusRelay;
use super::this_launcher::ThisLauncher;
use crate::checks::machine::port_taken;
use crate::cluster::{ClusterClient, ClusterEvent, JointExit, RESULTS_MISSING, ToCoordinator};
use crate::facts::host;
use crate::launch::preflight::Preflight;
use crate::launch::records::{JobRecords, SharedHistory};
use crate::launch::runner::Runner;
use crate::launch::status::StatusService;
use crate::model::attempt::{AttemptResults, Conclusion, Decision};
use crate::model::exit;
use crate::model::finding::{self, Finding, Severity};
use crate::model::history::JobPhase;
use crate::model::node::NodeInfo;
use crate::model::rendezvous::RendezvousSummary;
use crate::model::source::Sourced;
use crate::placer::RendezvousPlan;
use crate::plan::Placement;
use crate::report::Reporter;
use crate::request::{Mode, OnHang};
use crate::sys::signals;

pub struct ClusterGroup {
    /// Dropped before the runner: the other launchers must not wait for the reader of our output.
    client: ClusterClient,
    runner: Runner,
    /// The events that the main thread waits for. The client's thread handles the others.
    replies: Receiver<ClusterEvent>,
    port: Sourced<u16>,
    duties: ReportingDuties,
    reporter: Reporter,
    history: SharedHistory,
    is_check: bool,
}

impl ClusterGroup {
    pub fn open(
        preflight: &Preflight<'_>,
        rendezvous: &RendezvousPlan,
        records: &JobRecords<'_>,
        status: Option<&StatusService>,
    ) -> Result<Self, Finding> {
        let JobRecords { request, reporter, .. } = *records;
        let (sender, replies) = mpsc::channel();
        let merges_output = rendezvous.placer.merges_output;
        let relay = Arc::new(StatusRelay::default());
        let (runner, client) = Runner::start(preflight, reporter, |handle, watch| {
            let (contact, own_watch) =
                (SharedContact::default(), ThisLauncher::new(handle.clone(), watch.clone()));
            let mut events = EventHandler {
                handle,
                watch,
                reporter: reporter.clone(),
                contact: contact.clone(),
                history: records.history.clone(),
                status: status.cloned(),
                relay: Arc::clone(&relay),
                has_own_log: !merges_output,
                replies: sender,
                attempt: 0,
                assigned_attempt: None,
            };
            let client = ClusterClient::open(rendezvous, request, move |event| events.handle(event))?;
            let kills = request.supervision.on_hang == OnHang::Kill;
            Ok((Arc::new(AllLaunchers::new(client.sender().clone(), contact, own_watch, kills)), client))
        })?;
        relay.coordinator.get_or_init(|| client.sender().clone());
        if rendezvous.recovery.gives_up_nodes(0) {
            let coordinator = client.sender().clone();
            let report = move |idleness| coordinator.send(ToCoordinator::Idleness(idleness));
            runner.watch.measure_idleness(rendezvous.recovery.node_timeout, report);
        }
        status.iter().for_each(|status| status.connect(relay.clone()));
        let duties = ReportingDuties {
            node_label: Some(preflight.facts.node_name().to_owned()),
            has_own_log: !merges_output,
            // With merged output only one launcher prints the end of the job.
            handles_bad_nodes: merges_output || rendezvous.is_coordinator == Some(true),
            estimated_placement: None,
        };
        Ok(Self {
            client,
            runner,
            replies,
            port: rendezvous.port.clone(),
            duties,
            reporter: reporter.clone(),
            history: records.history.clone(),
            is_check: preflight.request.mode == Mode::Check,
        })
    }

    /// A check cannot pass without the results of all nodes. A launch applies `--allow` to that warning.
    fn apply_policy(&self, finding: Finding) -> Vec<Finding> {
        match finding.code == RESULTS_MISSING.name {
            true if self.is_check => vec![Finding { severity: Severity::Error, ..finding }],
            true => self.reporter.apply_allow([finding]),
            false => vec![finding],
        }
    }

    fn wait_for_conclusion(
        &mut self,
        mut own: AttemptResults,
        decide: &dyn Fn(&AttemptResults) -> Decision,
    ) -> Conclusion {
        self.client.sender().send(ToCoordinator::Ended(own.clone()));
        loop {
            match self.wait_for_reply() {
                ClusterEvent::Decide(results) => {
                    self.client.sender().send(ToCoordinator::Decided(decide(&results).into()))
                }
                ClusterEvent::Conclusion(mut conclusion) => {
                    if conclusion.outcome.ranks.is_empty() {
                        conclusion.outcome.ranks = own.outcome.ranks;
                    }
                    conclusion.errors = conclusion
                        .errors
                        .into_iter()
                        .flat_map(|finding| self.apply_policy(finding))
                        .collect();
                    return conclusion;
                }
                ClusterEvent::Panicked(error) => {
                    own.errors.push(error);
                    let decision = decide(&own);
                    return Conclusion::without_others(own, decision);
                }
                _ => {}
            }
        }
    }

    /// No workers run here meanwhile, but the other launchers must still learn of our signals.
    fn wait_for_reply(&mut self) -> ClusterEvent {
        loop {
            if let Ok(event) = self.replies.try_recv() {
                return event;
            }
            let was_interrupted = self.runner.supervisor.stop_signal() == Some(Signal::SIGINT);
            for signal in self.runner.supervisor.idle().unwrap_or_default() {
                let stops = signals::ends(signal);
                if stops && self.duties.has_own_log && self.history.get().phase == JobPhase::Restarting {
                    self.reporter.info(&format!("gpulaunch: got {signal} while waiting to restart\n"));
                }
                let signal =
                    if was_interrupted && signal == Signal::SIGINT { Signal::SIGKILL } else { signal };
                self.client.sender().send(ToCoordinator::Signal { number: signal as i32, stops });
            }
        }
    }
}

fn with_times(summary: RendezvousSummary) -> RendezvousSummary {
    RendezvousSummary { findings: summary.findings.into_iter().map(with_time_of_loss).collect(), ..summary }
}

impl Group for ClusterGroup {
    fn duties(&self) -> ReportingDuties {
        self.duties.clone()
    }

    fn join(&mut self, node: NodeInfo) -> (RendezvousSummary, Result<Placement, u8>) {
        let mut findings = node.findings.clone();
        self.client.join(node, self.history.get().attempts);
        match self.wait_for_reply() {
            ClusterEvent::Start(place, summary) => (with_times(summary), Ok(place)),
            ClusterEvent::Refused(refusal) => (with_times(refusal.summary), Err(refusal.exit_code)),
            other => {
                findings.push(match other {
                    ClusterEvent::Panicked(error) => error,
                    _ => port_taken(&self.port, host::port_owner(self.port.value).as_ref()),
                });
                let exit_code = finding::refusal(&findings).unwrap_or(exit::JOB_FAULT);
                (
                    RendezvousSummary {
                        findings,
                        prints: true,
                        notifies: true,
                        ..RendezvousSummary::default()
                    },
                    Err(exit_code),
                )
            }
        }
    }

    fn conclude(&mut self, own: AttemptResults, decide: &dyn Fn(&AttemptResults) -> Decision) -> Conclusion {
        let conclusion = self.wait_for_conclusion(own, decide);
        signals::defer_between_listeners(false);
        conclusion
    }

    fn runner(&mut self, _: &Preflight<'_>) -> Result<&mut Runner, Finding> {
        Ok(&mut self.runner)
    }

    fn started_runner(&self) -> Option<&Runner> {
        Some(&self.runner)
    }

    fn joint_exit(&self) -> JointExit {
        self.client.joint_exit()
    }
}
