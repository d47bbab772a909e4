//! The coordinator's state for one attempt, from the start to the conclusion.

mod conclusion;
mod losses;

use std::collections::HashMap;
use std::time::Duration;

use super::config::{CoordinatorConfig, LauncherId};
use super::launchers::JoinedLauncher;
use super::outbox::Outbox;
use super::participant::Participant;
use super::roster::{Roster, Standing};
use super::signals::SignalReports;
use super::snapshots::{SnapshotCollector, SnapshotSource};
use super::start::{RankAssignment, StartedLaunchers};
use crate::cluster::findings::LostLauncher;
use crate::cluster::protocol::message::{FirstFailure, Start, StopCause, ToClient, ToCoordinator};
use crate::model::attempt::{AttemptResults, Decision};
use crate::model::finding::Finding;
use crate::model::health::GpuEvent;
use crate::model::outcome::{Ending, Outcome, RankEnd};
use crate::monitor::progress::StallDetector;

pub enum AfterAttempt {
    /// With the launchers that had workers and are lost.
    Restart(Vec<LostLauncher>),
    JobOver,
}

#[derive(Debug)]
pub struct CoordinatedAttempt {
    pub store_takes_port: bool,
    spare_start: Start,
    started: Duration,
    participants: Vec<Participant>,
    indices: HashMap<LauncherId, usize>,
    /// How many launchers are reachable and still have workers.
    awaited: usize,
    /// What ended the attempt, and when.
    cause: Option<(Ending, Duration)>,
    is_stopping: bool,
    max_restarts: u32,
    lost: Vec<LostLauncher>,
    /// Those of them whose loss ended the attempt.
    lost_causes: Vec<LostLauncher>,
    /// The new launchers for which the workers are stopped, and when.
    planned_growth: Vec<(LauncherId, Duration)>,
    /// A launcher's workers have exited.
    has_results: bool,
    launcher_error: Option<Finding>,
    ranks: Vec<RankEnd>,
    gpu_events: Vec<GpuEvent>,
    signal_reports: SignalReports,
    detector: StallDetector,
    /// Since the detector last looked at the launchers.
    is_progress_changed: bool,
    snapshots: SnapshotCollector,
    is_deciding: bool,
    decision: Option<Box<Decision>>,
}

impl CoordinatedAttempt {
    pub fn new(
        StartedLaunchers { members, store_takes_port, spare_start }: StartedLaunchers,
        own_id: LauncherId,
        now: Duration,
    ) -> Self {
        let participant = |(assignment, standing, _): (RankAssignment, Standing, _)| {
            let is_spare = standing != Standing::Working;
            let has_ended = is_spare && assignment.id != own_id;
            Participant::new(assignment, is_spare, has_ended)
        };
        let participants: Vec<_> = members.into_iter().map(participant).collect();
        Self {
            store_takes_port,
            spare_start,
            started: now,
            indices: participants.iter().enumerate().map(|(index, one)| (one.assignment.id, index)).collect(),
            awaited: participants.iter().filter(|participant| participant.is_awaited()).count(),
            participants,
            cause: None,
            is_stopping: false,
            max_restarts: u32::MAX,
            lost: Vec::new(),
            lost_causes: Vec::new(),
            planned_growth: Vec::new(),
            has_results: false,
            launcher_error: None,
            ranks: Vec::new(),
            gpu_events: Vec::new(),
            signal_reports: SignalReports::default(),
            detector: StallDetector::default(),
            is_progress_changed: false,
            snapshots: SnapshotCollector::default(),
            is_deciding: false,
            decision: None,
        }
    }

    pub fn is_ending(&self) -> bool {
        self.cause.is_some()
    }

    /// Some workers have finished, and nothing has failed.
    pub fn is_finishing(&self) -> bool {
        self.has_results && !self.is_ending()
    }

    pub fn has_workers(&self, id: &LauncherId) -> bool {
        self.indices
            .get(id)
            .map(|index| &self.participants[*index])
            .is_some_and(|one| !one.has_ended && !one.is_spare)
    }

    pub fn add_spare(
        &mut self,
        launcher: &JoinedLauncher,
        now: Duration,
        config: &CoordinatorConfig,
        outbox: &mut Outbox,
    ) {
        let mut start = self.spare_start.clone();
        start.summary.running_for = now.saturating_sub(self.started);
        (start.summary.findings, start.summary.prints) =
            (launcher.node.placed_findings().collect(), config.prints(&launcher.id));
        outbox.send(launcher.id, ToClient::Start(start.into()));
        // A node that keeps joining and leaving must not make this list grow.
        let unused =
            self.participants.iter().position(|participant| participant.is_spare && participant.is_lost);
        let index = unused.unwrap_or(self.participants.len());
        let participant = Participant::new(RankAssignment::for_spare(launcher), true, true);
        self.participants.splice(index..index + usize::from(unused.is_some()), [participant]);
        self.indices.retain(|_, other| *other != index);
        self.indices.insert(launcher.id, index);
    }

    pub fn plan_growth(&mut self, id: LauncherId, time: Duration) {
        self.planned_growth.push((id, time));
    }

    /// A launcher that was lost and has joined again has two entries, of which the later one counts.
    fn present(&self) -> impl Iterator<Item = &Participant> {
        let is_current =
            |(index, one): &(usize, &Participant)| self.indices.get(&one.assignment.id) == Some(index);
        self.participants.iter().enumerate().filter(is_current).map(|(_, participant)| participant)
    }

    fn ids(&self) -> impl Iterator<Item = &LauncherId> {
        self.present().map(|participant| &participant.assignment.id)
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
            ToCoordinator::Idleness(idleness) => self.participants[index].idleness = idleness,
            ToCoordinator::WantSnapshots(reason) => {
                self.snapshots.request(if reason.is_from_user() { id } else { config.own_id }, reason)
            }
            ToCoordinator::Snapshots(snapshots) => {
                self.snapshots.receive(&self.participants[index].assignment, snapshots)
            }
            ToCoordinator::EvidenceTaken => outbox.send_to(self.ids(), &ToClient::EvidenceTaken),
            ToCoordinator::Ended(mut results) if !self.participants[index].has_ended => {
                self.launcher_error = self.launcher_error.take().or(results.errors.into_iter().next());
                self.max_restarts = self.max_restarts.min(results.max_restarts);
                self.gpu_events.extend(results.gpu_events);
                if self.participants[index].is_leaving {
                    // Its signal does not end the job.
                    results.outcome.ending = Ending::Elsewhere;
                } else {
                    self.is_stopping |= results.is_stopping;
                }
                self.end(index, results.outcome, now, outbox);
                if id == config.own_id && !self.participants[index].is_spare {
                    outbox.send_to(self.ids(), &ToClient::CoordinatorEnded);
                }
            }
            ToCoordinator::Decided(decision) if self.is_deciding && id == config.own_id => {
                self.decision = Some(decision)
            }
            _ => {}
        }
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
            // The signal was for the whole job, and reached those launchers first.
            if self.is_eviction() && !self.is_deciding {
                (self.cause, self.lost_causes) = (None, Vec::new());
            }
            self.cause = self
                .cause
                .filter(|(ending, _)| *ending != Ending::Resized)
                .or(Some((Ending::Signalled(number), now)));
        }
        if self.signal_reports.add(sender.id, number, now) {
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
        self.has_results |= !self.participants[index].is_spare;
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
        roster: &Roster,
        config: &CoordinatorConfig,
        outbox: &mut Outbox,
    ) -> Option<AfterAttempt> {
        self.watch(now, config, outbox);
        // Stopping the workers while a node is unreachable could cost a restart, or the job.
        let has_new_node = self.planned_growth.iter().any(|(_, time)| now >= *time);
        if has_new_node && !self.has_results && roster.silent.is_empty() {
            self.fail(Ending::Resized, None, now, outbox);
        }
        if self.awaited == 0
            && !self.waits_for_silent_launchers(config)
            && !std::mem::replace(&mut self.is_deciding, true)
        {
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
                gpu_events: std::mem::take(&mut self.gpu_events),
                max_restarts: self.max_restarts,
                is_stopping: self.is_stopping,
                lacks_launcher: self.lacks_launcher(),
            };
            outbox.send(config.own_id, ToClient::Decide(results));
        }
        self.decision.take().map(|decision| self.conclude(decision, config, outbox))
    }
}
