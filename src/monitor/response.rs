//! What to do when the ranks of a job have been examined.

use super::collectives::Analysis;
use super::progress::STALL;
use super::stacks::Stacks;
use crate::model::collective::CollectiveProblem;
use crate::model::snapshot::SnapshotReason;

/// Two readings that agree confirm a problem. The first has no frames, so it can take one more.
const MOST_CONFIRMATIONS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Response {
    Nothing,
    /// Read the ranks again, with frames.
    Confirm,
    /// Print the hang. The job goes on.
    Report,
    EndAsHung,
}

/// Remembers the earlier readings of one attempt.
#[derive(Debug, Default)]
pub struct HangPolicy {
    /// `--on-hang kill`
    kills: bool,
    /// The previous reading of a problem that may be permanent, and how many readings have followed the first.
    unconfirmed: Option<(Analysis, u32)>,
    reported: Option<(Option<Analysis>, Stacks)>,
}

impl HangPolicy {
    pub fn new(kills: bool) -> Self {
        Self { kills, ..Self::default() }
    }

    /// For the reasons that come from a lack of progress.
    pub fn respond(
        &mut self,
        reason: SnapshotReason,
        analysis: Option<&Analysis>,
        stacks: &Stacks,
    ) -> Response {
        let is_hung = match (reason, analysis, self.unconfirmed.take()) {
            (SnapshotReason::Silence | SnapshotReason::CollectiveTimeout, ..) => true,
            (SnapshotReason::Stall, Some(found), _)
                if may_be_permanent(found) && !self.was_reported(analysis, stacks) =>
            {
                self.unconfirmed = Some((found.clone(), 1));
                return Response::Confirm;
            }
            (SnapshotReason::Confirm, Some(found), Some((previous, readings))) if found.is_permanent() => {
                if !found.is_same_as(&previous) && readings < MOST_CONFIRMATIONS {
                    self.unconfirmed = Some((found.clone(), readings + 1));
                    return Response::Confirm;
                }
                found.is_same_as(&previous)
            }
            _ => false,
        };
        if is_hung && self.kills {
            Response::EndAsHung
        } else if is_hung && !self.was_reported(analysis, stacks) {
            self.reported = Some((analysis.cloned(), stacks.clone()));
            Response::Report
        } else {
            Response::Nothing
        }
    }

    fn was_reported(&self, analysis: Option<&Analysis>, stacks: &Stacks) -> bool {
        match (&self.reported, analysis) {
            (Some((Some(reported), _)), Some(analysis)) => reported.is_same_as(analysis),
            (Some((None, reported)), None) => reported.has_same_location(stacks),
            _ => false,
        }
    }
}

fn may_be_permanent(analysis: &Analysis) -> bool {
    !matches!(analysis.collective().problem, CollectiveProblem::Missing | CollectiveProblem::Stalled)
}

/// In a healthy job some rank is always in a collective, and that says nothing.
pub fn is_worth_showing(analysis: &Analysis) -> bool {
    analysis.call.age >= STALL
}
