//! Limits the history that is kept of one log.

use crate::model::failure::{Failure, Others};
use crate::model::logged_job::{LoggedAttempt, LoggedJob};

/// Only the latest jobs of a log are kept, and the latest attempts of each.
pub const MOST_KEPT: usize = 100;
/// For the earlier attempts of the last job, and again for all earlier jobs. A count is not enough, because a
/// short text such as "ranks 0-65535" becomes a long list.
const MOST_BYTES: usize = 8 << 20;

pub fn keep_attempt(attempts: &mut Vec<LoggedAttempt>, attempt: LoggedAttempt) {
    attempts.push(attempt);
    while attempts.len() > MOST_KEPT || bytes(attempts.iter()) > MOST_BYTES {
        attempts.remove(0);
    }
}

/// The restarts of the jobs are dropped first, so that their endings stay.
pub fn keep_job(jobs: &mut Vec<LoggedJob>, job: LoggedJob) {
    jobs.push(job);
    if jobs.len() > MOST_KEPT {
        jobs.remove(0);
    }
    while bytes(jobs.iter().flat_map(|job| job.earlier.iter().chain([&job.last]))) > MOST_BYTES {
        match jobs.iter_mut().find(|job| !job.earlier.is_empty()) {
            Some(job) => job.earlier.clear(),
            None => drop(jobs.remove(0)),
        }
    }
}

fn bytes<'a>(attempts: impl Iterator<Item = &'a LoggedAttempt>) -> usize {
    let one = |attempt: &LoggedAttempt| {
        let failure = attempt.failure.iter().map(|failure| text_bytes(failure) + rank_bytes(failure));
        failure.chain(attempt.summary.iter().map(String::len)).sum::<usize>()
    };
    attempts.map(one).sum()
}

fn text_bytes(failure: &Failure) -> usize {
    let Failure { host, gpu, error, evidence, fault_reason, rerun, .. } = failure;
    let single = [host, gpu, error, evidence, fault_reason, rerun].into_iter().flatten();
    let lines = [&failure.notes, &failure.last_lines, &failure.collective_report].into_iter().flatten();
    let cause = failure.cause.iter().flat_map(|cause| [&cause.message, &cause.hint]);
    let frame = failure.frame.iter().flat_map(|frame| frame.source.iter().chain([&frame.file]));
    single.chain(lines).chain(cause).chain(frame).map(String::len).sum()
}

fn rank_bytes(failure: &Failure) -> usize {
    let Others { same_error, other_error, consequence, stopped } = &failure.others;
    let collective = failure.collective.iter().flat_map(|call| [&call.group, &call.waiting, &call.suspects]);
    let lists = [same_error, other_error, consequence, stopped].into_iter().chain(collective);
    lists.map(|ranks| size_of_val(&ranks[..])).sum()
}
