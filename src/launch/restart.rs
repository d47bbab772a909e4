//! The restart policy.

use crate::model::attempt::AttemptResults;
use crate::model::failure::Failure;
use crate::model::outcome::Ending;

/// Whether the job starts again after the attempt with this number, counted from 0.
///
/// `failure` is the diagnosis of the workers. There is none if a launcher caused the end, and a restart
/// would not fix that.
pub fn is_due(attempt: u32, results: &AttemptResults, failure: Option<&Failure>) -> bool {
    let workers_failed =
        failure.is_some() && matches!(results.outcome.ending, Ending::RankFailed | Ending::Hung);
    workers_failed && attempt < results.max_restarts && !results.is_stopping && !results.lacks_launcher
}
