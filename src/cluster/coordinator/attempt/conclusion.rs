//! How an attempt ended, and the conclusion that each launcher gets.

use std::collections::HashSet;

use super::{AfterAttempt, CoordinatedAttempt};
use crate::cluster::coordinator::config::CoordinatorConfig;
use crate::cluster::coordinator::outbox::Outbox;
use crate::cluster::coordinator::participant::Participant;
use crate::cluster::coordinator::start::RankAssignment;
use crate::cluster::findings;
use crate::cluster::protocol::message::ToClient;
use crate::model::attempt::{Conclusion, Decision};
use crate::model::finding::{Finding, Severity};
use crate::model::outcome::{Ending, Outcome, RankEnd};
use crate::text::{listed, numbered};

impl CoordinatedAttempt {
    pub(super) fn errors(&self) -> Vec<Finding> {
        findings::lost(&self.lost_causes).into_iter().chain(self.launcher_error.clone()).collect()
    }

    pub(super) fn ending(&self) -> Ending {
        let has_finished = |end: &RankEnd| end.status.is_success() && end.stopped.is_none();
        match self.cause {
            // The workers had finished before they could be stopped.
            Some((Ending::Resized, _)) if !self.lacks_launcher() && self.ranks.iter().all(has_finished) => {
                Ending::Finished
            }
            cause => cause.map_or(Ending::Finished, |(ending, _)| ending),
        }
    }

    pub(super) fn lacks_launcher(&self) -> bool {
        self.participants
            .iter()
            .any(|one| one.is_silent() || (one.has_left && !one.is_spare && !one.is_leaving))
    }

    /// Names the ranks that are absent from the outcome, unless an error already names their launcher.
    fn results_missing(&self) -> Option<Finding> {
        let lost: HashSet<_> = self.lost_causes.iter().map(|lost| &lost.name).collect();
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

    pub(super) fn conclude(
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
            .filter(|participant| participant.can_report_failure());
        let reporter = failed_launcher.map_or(config.own_id, |participant| participant.assignment.id);
        let missing = self.results_missing();
        for Participant { assignment: RankAssignment { id, .. }, has_ended, .. } in self.present() {
            let reports = *id == reporter;
            let ranks = if reports || *id == config.own_id { self.ranks.clone() } else { Vec::new() };
            let outcome = Outcome { ending, ranks };
            let conclusion = Conclusion {
                outcome,
                decision: decision.clone(),
                errors: self.errors().into_iter().chain(missing.clone().filter(|_| *has_ended)).collect(),
                prints_failure: reports,
                notifies: reports,
                lost_hosts: self.lost_causes.iter().map(|lost| lost.host.clone()).collect(),
                job_continues: false,
            };
            outbox.send(*id, ToClient::Conclusion(conclusion));
        }
        if decision.restart { AfterAttempt::Restart(self.lost.clone()) } else { AfterAttempt::JobOver }
    }
}
