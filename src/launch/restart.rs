//! What follows an attempt: the diagnosis, the exit code, and the restart policy.

use crate::diagnose::{self, JobContext};
use crate::model::attempt::{AttemptResults, Decision};
use crate::model::failure::Failure;
use crate::model::finding;
use crate::model::outcome::Ending;

/// Decides for the whole job, after the attempt with this number, counted from 0.
pub fn decide(attempt: u32, results: &AttemptResults, context: &JobContext<'_>) -> Decision {
    let (exit_code, failure) = match finding::refusal(&results.errors) {
        // A launcher is the cause, and the workers' errors only follow from that.
        Some(exit_code) => (exit_code, None),
        None => (diagnose::exit_code(&results.outcome), diagnose::job(&results.outcome, context)),
    };
    Decision { exit_code, restart: should_restart(attempt, results, failure.as_ref()), failure }
}

/// The restart policy. `failure` is the diagnosis of the workers. There is none if a launcher caused the
/// end, and a restart would not fix that.
pub fn should_restart(attempt: u32, results: &AttemptResults, failure: Option<&Failure>) -> bool {
    let workers_failed =
        failure.is_some() && matches!(results.outcome.ending, Ending::RankFailed | Ending::Hung);
    workers_failed && attempt < results.max_restarts && !results.is_stopping && !results.lacks_launcher
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::model::exit;
    use crate::model::finding::{Code, Fault, Finding};
    use crate::model::outcome::{Outcome, RankEnd, Status};

    /// One rank ended with this status, and two restarts are allowed.
    fn results(ending: Ending, status: Status) -> AttemptResults {
        let ended = SystemTime::UNIX_EPOCH;
        let rank = RankEnd {
            rank: 0,
            local_rank: 0,
            host: "a".to_owned(),
            gpu: None,
            pid: 1,
            status,
            ended,
            stopped: matches!(status, Status::Signal(libc::SIGTERM)).then_some(ended),
            tail: Vec::new(),
            last_stdout: None,
            error_file: None,
        };
        let outcome = Outcome { ending, ranks: vec![rank] };
        AttemptResults {
            outcome,
            errors: Vec::new(),
            max_restarts: 2,
            is_stopping: false,
            lacks_launcher: false,
        }
    }

    #[test]
    fn only_a_failure_of_the_workers_restarts_the_job() {
        let stopped = Status::Signal(libc::SIGTERM);
        let failed = results(Ending::RankFailed, Status::Code(3));
        let launcher_error = Finding { fault: Fault::Node, ..Code::all()[0].error("", "") };
        let table = [
            ("a rank failed", 0, failed.clone(), 3, true),
            ("the last restart", 1, failed.clone(), 3, true),
            ("no restart is left", 2, failed.clone(), 3, false),
            ("a rank was killed", 0, results(Ending::RankFailed, Status::Signal(libc::SIGKILL)), 137, true),
            ("the job hung", 0, results(Ending::Hung, stopped), 124, true),
            ("the job finished", 0, results(Ending::Finished, Status::Code(0)), 0, false),
            ("a signal ended it", 0, results(Ending::Signalled(libc::SIGTERM), stopped), 143, false),
            ("a signal came later", 0, AttemptResults { is_stopping: true, ..failed.clone() }, 3, false),
            ("a launcher is missing", 0, AttemptResults { lacks_launcher: true, ..failed.clone() }, 3, false),
            (
                "a launcher failed",
                0,
                AttemptResults { errors: vec![launcher_error], ..failed },
                exit::NODE_FAULT,
                false,
            ),
        ];
        for (case, attempt, results, exit_code, restart) in table {
            let decision = decide(attempt, &results, &JobContext::default());
            assert_eq!((decision.exit_code, decision.restart), (exit_code, restart), "{case}");
        }
    }
}
