//! Combines the diagnosis from the ranks' output with the analysis of their collectives.
//!
//! After a hang or a timeout, the output only shows ranks that waited. The analysis shows whom they waited for.

use super::signatures::{
    COLLECTIVE_MISMATCH, COLLECTIVE_TIMEOUT, ErrorRole, HANG, LEFT_EARLY, NCCL_ERROR, STORE_GONE,
};
use crate::model::collective::{Collective, CollectiveProblem};
use crate::model::evidence::{CollectiveEvidence, HangEvidence};
use crate::model::failure::{Cause, Failure, Others};
use crate::model::outcome::{Ending, Outcome, RankEnd};
use crate::monitor::errors;

impl Failure {
    pub(super) fn add_hang_evidence(&mut self, evidence: &HangEvidence, outcome: &Outcome) {
        self.stacks = Some(evidence.stacks.clone());
        if let Some(found) = evidence.collective.as_ref().filter(|found| self.is_explained_by(found, outcome))
        {
            self.blame(found, outcome);
        }
    }

    /// A rank's own error, such as an exception or an OOM kill, stays the cause: it is why that rank is missing.
    fn is_explained_by(&self, found: &CollectiveEvidence, outcome: &Outcome) -> bool {
        let Collective { problem, suspects, .. } = &found.collective;
        let has_finished =
            |rank: &u32| outcome.ranks.iter().any(|end| end.rank == *rank && end.status.is_success());
        if *problem == CollectiveProblem::Exited
            && (suspects.is_empty() || !suspects.iter().all(has_finished))
        {
            return false;
        }
        let has_waited = self.is(&HANG) || self.is(&COLLECTIVE_TIMEOUT);
        let is_communication_error =
            [&COLLECTIVE_MISMATCH, &NCCL_ERROR, &LEFT_EARLY, &STORE_GONE].iter().any(|known| self.is(known))
                || self.signature().is_some_and(|signature| signature.role == ErrorRole::ConnectionLost)
                || (self.cause.is_none()
                    && self.error.iter().any(|error| errors::classify(error.as_bytes()).is_some()));
        // Such an error can come at any moment, at which some healthy rank has not made its call yet.
        let is_never_healthy = matches!(problem, CollectiveProblem::Mismatch | CollectiveProblem::Exited);
        has_waited || (is_communication_error && (is_never_healthy || outcome.ending == Ending::Hung))
    }

    fn blame(&mut self, found: &CollectiveEvidence, outcome: &Outcome) {
        let has_failed = |end: &RankEnd| end.stopped.is_none() && !end.status.is_success();
        let mut others = Others::default();
        for end in outcome.ranks.iter().filter(|end| Some(end.rank) != found.rank) {
            if has_failed(end) || Some(end.rank) == self.rank {
                others.consequence.push(end.rank);
            } else if end.stopped.is_some() {
                others.stopped.push(end.rank);
            }
        }
        let own_end = outcome.ranks.iter().find(|end| Some(end.rank) == found.rank && end.stopped.is_none());
        let code = match (&self.cause, found.collective.problem) {
            _ if outcome.ending == Ending::Hung => HANG.code,
            (Some(cause), _) => &cause.code,
            (None, CollectiveProblem::Exited) => LEFT_EARLY.code,
            (None, _) => COLLECTIVE_MISMATCH.code,
        }
        .to_owned();
        *self = Self {
            rank: found.rank,
            host: found.host.clone(),
            gpu: found.gpu.clone(),
            status: own_end.map(|end| end.status),
            error: self.error.take(),
            frame: found.frame.clone(),
            cause: Some(Cause { code, message: found.summary.clone(), hint: found.hint.clone() }),
            others,
            collective: Some(found.collective.clone()),
            collective_report: found.lines.clone(),
            stacks: self.stacks.take(),
            ..Self::default()
        };
    }
}
