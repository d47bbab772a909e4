//! The coordinator's state for one attempt, from the start to the conclusion.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::config::{CoordinatorConfig, LauncherId};
use super::outbox::Outbox;
use super::snapshots::{SnapshotCollector, SnapshotSource};
use super::start::RankAssignment;
use crate::cluster::findings;
use crate::cluster::protocol::message::{FirstFailure, StopCause, ToClient, ToCoordinator};
use crate::cluster::transport::session::{ContactChange, RECONNECT_TIMEOUT};
use crate::model::attempt::{AttemptResults, Conclusion, Decision};
use crate::model::finding::{Finding, Severity};
use crate::model::outcome::{Ending, Outcome, RankEnd, Status};
use crate::model::progress::NodeProgress;
use crate::monitor::progress::StallDetector;
use crate::text::{listed, numbered};

/// A signal from a scheduler reaches all nodes within this time.
const SAME_SIGNAL_WITHIN: Duration = Duration::from_secs(5);
/// When a launcher dies, ranks on other nodes may fail this long before its death is detected.
const DEATH_DETECTED_WITHIN: Duration = RECONNECT_TIMEOUT.saturating_add(Duration::from_secs(1));

#[derive(Debug)]
struct Participant {
    assignment: RankAssignment,
    is_reachable: bool,
    progress: NodeProgress,
    has_ended: bool,
    /// It is exiting without the conclusion.
    has_left: bool,
}

impl Participant {
    fn is_awaited(&self) -> bool {
        self.is_reachable && !self.has_ended
    }

    fn will_get_conclusion(&self) -> bool {
        self.is_reachable && !self.has_left
    }

    fn failure(&self, rank: u32, status: Status) -> FirstFailure {
        FirstFailure { rank, host: self.assignment.host.clone(), status }
    }
}

/// Reports of one signal that arrive close together. Several launchers may report the same signal, which
/// must be relayed only once. A second report from the same launcher is a new signal.
#[derive(Debug, Default)]
struct SignalReports {
    ends: Duration,
    relayed: u32,
    seen: HashMap<LauncherId, u32>,
}

pub enum AfterAttempt {
    /// With the launchers in rank order, and their names.
    Restart(Vec<(LauncherId, String)>),
    JobOver,
}

#[derive(Debug, Default)]
pub struct CoordinatedAttempt {
    participants: Vec<Participant>,
    indices: HashMap<LauncherId, usize>,
    /// How many launchers are reachable and still have workers.
    awaited: usize,
    /// What ended the attempt, and when.
    cause: Option<(Ending, Duration)>,
    is_stopping: bool,
    max_restarts: u32,
    lost: Vec<String>,
    launcher_error: Option<Finding>,
    ranks: Vec<RankEnd>,
    signal_reports: BTreeMap<i32, SignalReports>,
    detector: StallDetector,
    /// Since the detector last looked at the launchers.
    is_progress_changed: bool,
    snapshots: SnapshotCollector,
    is_deciding: bool,
    decision: Option<Box<Decision>>,
}

impl CoordinatedAttempt {
    pub fn new(assignments: Vec<RankAssignment>) -> Self {
        let indices =
            assignments.iter().enumerate().map(|(index, assignment)| (assignment.id, index)).collect();
        let participant = |assignment| Participant {
            assignment,
            is_reachable: true,
            progress: NodeProgress::default(),
            has_ended: false,
            has_left: false,
        };
        let participants: Vec<_> = assignments.into_iter().map(participant).collect();
        Self { awaited: participants.len(), participants, indices, max_restarts: u32::MAX, ..Self::default() }
    }

    fn ids(&self) -> impl Iterator<Item = &LauncherId> {
        self.participants.iter().map(|participant| &participant.assignment.id)
    }

    /// Changes a participant and updates the count.
    fn update(&mut self, index: usize, change: impl FnOnce(&mut Participant)) {
        let participant = &mut self.participants[index];
        self.awaited -= usize::from(participant.is_awaited());
        change(participant);
        self.awaited += usize::from(participant.is_awaited());
        if !participant.is_awaited() {
            self.snapshots.stop_waiting_for(&participant.assignment.id);
        }
        self.is_progress_changed = true;
    }

    pub fn handle_message(
        &mut self,
        id: LauncherId,
        message: ToCoordinator,
        now: Duration,
        config: &CoordinatorConfig,
        outbox: &mut Outbox,
    ) {
        let Some(&index) = self.indices.get(&id) else { return };
        match message {
            ToCoordinator::Failing { rank, status } => {
                let failure = self.participants[index].failure(rank, status);
                self.fail(Ending::RankFailed, Some(failure), now, outbox)
            }
            ToCoordinator::Hung => self.fail(Ending::Hung, None, now, outbox),
            ToCoordinator::Leaving => self.participants[index].has_left = true,
            ToCoordinator::Signal { number, stops } => self.relay(index, number, stops, now, outbox),
            ToCoordinator::Progress(progress) => {
                self.update(index, |participant| participant.progress = progress)
            }
            ToCoordinator::WantSnapshots(reason) => {
                self.snapshots.request(if reason.is_from_user() { id } else { config.own_id }, reason)
            }
            ToCoordinator::Snapshots(snapshots) => {
                self.snapshots.receive(&self.participants[index].assignment, snapshots)
            }
            ToCoordinator::EvidenceTaken => outbox.send_to(self.ids(), &ToClient::EvidenceTaken),
            ToCoordinator::Ended(results) if !self.participants[index].has_ended => {
                self.launcher_error = self.launcher_error.take().or(results.errors.into_iter().next());
                self.max_restarts = self.max_restarts.min(results.max_restarts);
                self.is_stopping |= results.is_stopping;
                self.end(index, results.outcome, now, outbox);
                if id == config.own_id {
                    outbox.send_to(self.ids(), &ToClient::CoordinatorEnded);
                }
            }
            ToCoordinator::Decided(decision) if self.is_deciding && id == config.own_id => {
                self.decision = Some(decision)
            }
            ToCoordinator::Join { .. } | ToCoordinator::Ended { .. } | ToCoordinator::Decided(_) => {}
        }
    }

    pub fn handle_contact_change(
        &mut self,
        ids: &[LauncherId],
        change: ContactChange,
        now: Duration,
        config: &CoordinatorConfig,
        outbox: &mut Outbox,
    ) {
        let mut names = Vec::new();
        for id in ids {
            let Some(&index) = self.indices.get(id) else { continue };
            self.update(index, |participant| participant.is_reachable = change == ContactChange::Returned);
            let participant = &self.participants[index];
            names.extend((!participant.has_ended).then(|| participant.assignment.name.clone()));
        }
        let notice = match change {
            _ if names.is_empty() => return,
            ContactChange::Silent => findings::silent(&names),
            ContactChange::Returned => findings::reconnected(&names),
            ContactChange::Died => {
                let is_the_cause = self.cause.is_none_or(|(ending, since)| match ending {
                    Ending::RankFailed | Ending::Elsewhere => {
                        now.saturating_sub(since) <= DEATH_DETECTED_WITHIN
                    }
                    _ => false,
                });
                self.lost.extend(names.into_iter().filter(|_| is_the_cause));
                return self.fail(Ending::Elsewhere, None, now, outbox);
            }
        };
        let recipients = self
            .participants
            .iter()
            .filter(|participant| participant.is_reachable)
            .map(|participant| &participant.assignment.id);
        outbox.send_to(
            recipients.filter(|id| config.prints(id) && !ids.contains(id)),
            &ToClient::Notice(notice),
        );
    }

    /// After a signal that stops the job, no `Stop` is sent, because it could interrupt the saving of a
    /// checkpoint.
    fn fail(
        &mut self,
        ending: Ending,
        first_failure: Option<FirstFailure>,
        now: Duration,
        outbox: &mut Outbox,
    ) {
        if self.cause.is_none() {
            self.cause = Some((ending, now));
            outbox.send_to(
                self.ids(),
                &ToClient::Stop(StopCause { ending, first_failure, errors: self.errors() }),
            );
        }
    }

    fn relay(&mut self, index: usize, number: i32, stops: bool, now: Duration, outbox: &mut Outbox) {
        let sender = &self.participants[index].assignment;
        if stops {
            self.is_stopping = true;
            self.cause.get_or_insert((Ending::Signalled(number), now));
        }
        let reports = self.signal_reports.entry(number).or_default();
        if now >= reports.ends {
            *reports = SignalReports::default();
        }
        let seen = reports.seen.entry(sender.id).or_default();
        *seen = seen.saturating_add(1);
        if *seen > reports.relayed {
            (reports.relayed, reports.ends) = (*seen, now + SAME_SIGNAL_WITHIN);
            let signal = ToClient::Signal { from: sender.name.clone(), number, stops };
            outbox.send_to(self.ids().filter(|id| **id != sender.id), &signal);
        }
    }

    /// Asks for snapshots if the job makes no progress, and passes on those that have arrived.
    fn watch(&mut self, now: Duration, config: &CoordinatorConfig, outbox: &mut Outbox) {
        let running = self.participants.iter().filter(|participant| participant.is_awaited());
        if self.cause.is_some() {
            // Once the attempt is ending, only what the user asked for is still of use.
            self.snapshots.cancel(|reason| !reason.is_from_user());
        } else if std::mem::take(&mut self.is_progress_changed)
            && let Some(reason) = self.detector.update(running.map(|participant| participant.progress))
        {
            self.snapshots.request(config.own_id, reason);
        }
        self.snapshots.cancel(|reason| self.detector.is_outdated(reason));
        let sources =
            self.participants.iter().map(|Participant { assignment, is_reachable, has_ended, .. }| {
                SnapshotSource { assignment, is_reachable: *is_reachable, has_ended: *has_ended }
            });
        self.snapshots.advance(sources, now, outbox);
    }

    fn end(&mut self, index: usize, outcome: Outcome, now: Duration, outbox: &mut Outbox) {
        self.update(index, |participant| participant.has_ended = true);
        let assignment = &self.participants[index].assignment;
        let failed = outcome.ranks.iter().filter(|end| end.stopped.is_none() && !end.status.is_success());
        let failure = failed
            .min_by_key(|end| end.ended)
            .map(|end| self.participants[index].failure(end.rank, end.status));
        self.ranks.extend(outcome.ranks.into_iter().filter(|end| assignment.ranks.contains(&end.rank)));
        match (outcome.ending, &mut self.cause) {
            (Ending::Finished, _) => {}
            // That node was already stopping before it learned of the failure, so the failure is a
            // consequence.
            (first @ (Ending::Hung | Ending::Signalled(_)), Some((cause @ Ending::RankFailed, _))) => {
                *cause = first
            }
            (ending, _) => self.fail(ending, failure, now, outbox),
        }
    }

    pub fn advance(
        &mut self,
        now: Duration,
        config: &CoordinatorConfig,
        outbox: &mut Outbox,
    ) -> Option<AfterAttempt> {
        self.watch(now, config, outbox);
        if self.awaited == 0 && !std::mem::replace(&mut self.is_deciding, true) {
            self.ranks.sort_by_key(|end| end.rank);
            let with_output = |end: &mut RankEnd| {
                let (tail, error_file) = (std::mem::take(&mut end.tail), end.error_file.take());
                RankEnd { tail, error_file, ..end.clone() }
            };
            let outcome =
                Outcome { ending: self.ending(), ranks: self.ranks.iter_mut().map(with_output).collect() };
            let results = AttemptResults {
                outcome,
                errors: self.errors(),
                max_restarts: self.max_restarts,
                is_stopping: self.is_stopping,
                lacks_launcher: self.lacks_launcher(),
            };
            outbox.0.push((config.own_id, ToClient::Decide(results)));
        }
        self.decision.take().map(|decision| self.conclude(decision, config, outbox))
    }

    fn errors(&self) -> Vec<Finding> {
        let lost = (!self.lost.is_empty()).then(|| findings::lost(&self.lost));
        lost.into_iter().chain(self.launcher_error.clone()).collect()
    }

    fn ending(&self) -> Ending {
        self.cause.map_or(Ending::Finished, |(ending, _)| ending)
    }

    fn lacks_launcher(&self) -> bool {
        self.participants
            .iter()
            .any(|participant| !participant.will_get_conclusion() || !participant.has_ended)
    }

    /// Names the ranks that are absent from the outcome, unless an error already names their launcher.
    fn results_missing(&self) -> Option<Finding> {
        let lost: HashSet<_> = self.lost.iter().collect();
        let running = self.participants.iter().filter(|participant| !participant.has_ended);
        let missing: Vec<_> =
            running.map(|one| &one.assignment).filter(|one| !lost.contains(&one.name)).collect();
        (!missing.is_empty()).then(|| {
            let ranks = numbered("rank", missing.iter().flat_map(|assignment| assignment.ranks.clone()));
            let whose = format!("{ranks} on {}", listed(missing.iter().map(|assignment| &assignment.name)));
            findings::results_missing(
                Severity::Warning,
                &whose,
                "the coordinator lost contact with the launcher there",
            )
        })
    }

    fn conclude(
        &self,
        mut decision: Box<Decision>,
        config: &CoordinatorConfig,
        outbox: &mut Outbox,
    ) -> AfterAttempt {
        let ending = self.ending();
        // A signal can arrive, or a launcher can be lost, while the decision is being made.
        decision.restart &= !self.is_stopping && !self.lacks_launcher();
        let rank = decision.failure.as_ref().and_then(|failure| failure.rank);
        let has_failed_rank = |participant: &&Participant| {
            rank.is_some_and(|rank| participant.assignment.ranks.contains(&rank))
        };
        let failed_launcher = self
            .participants
            .iter()
            .find(has_failed_rank)
            .filter(|participant| participant.will_get_conclusion());
        let reporter = failed_launcher.map_or(config.own_id, |participant| participant.assignment.id);
        let missing = self.results_missing();
        for Participant { assignment: RankAssignment { id, .. }, has_ended, .. } in &self.participants {
            let reports = *id == reporter;
            let ranks = if reports || *id == config.own_id { self.ranks.clone() } else { Vec::new() };
            let outcome = Outcome { ending, ranks };
            let conclusion = Conclusion {
                outcome,
                decision: decision.clone(),
                errors: self.errors().into_iter().chain(missing.clone().filter(|_| *has_ended)).collect(),
                prints_failure: reports,
            };
            outbox.0.push((*id, ToClient::Conclusion(conclusion)));
        }
        if decision.restart {
            let previous = self
                .participants
                .iter()
                .map(|participant| (participant.assignment.id, participant.assignment.name.clone()));
            AfterAttempt::Restart(previous.collect())
        } else {
            AfterAttempt::JobOver
        }
    }
}
