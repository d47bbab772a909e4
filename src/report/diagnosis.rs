//! The text of `gpulaunch diagnose`: the failure of each job, and its history if it has one.

use super::layout::{BOLD, HANG_LABEL, rows};
use super::{failure, history};
use crate::model::logged_job::{Diagnosis, FailureBasis, JobEnding, LoggedAttempt, LoggedJob};
use crate::text::{count, join, listed, printable};

const ONLY_WORKERS: &str = "these files hold only the workers' output: if a rank was killed or hung, diagnose the launcher's output\n";

pub fn text(diagnoses: &[Diagnosis]) -> String {
    let one = |diagnosis: &Diagnosis| {
        let has_heading = diagnoses.len() > 1 || diagnosis.logs.len() > 1;
        let heading = has_heading.then(|| format!("{}:\n", printable(&listed(&diagnosis.logs))));
        heading.unwrap_or_default() + &report(diagnosis) + &jobs(&diagnosis.jobs)
    };
    join(diagnoses.iter().map(one), "\n")
}

fn report(diagnosis: &Diagnosis) -> String {
    let Some(LoggedAttempt { failure: Some(failure), failure_log, .. }) = diagnosis.failed_attempt() else {
        let has_history = diagnosis.jobs.iter().any(|job| !job.earlier.is_empty());
        let limit = if diagnosis.lacks_launcher_output { ONLY_WORKERS } else { "" };
        return if has_history { String::new() } else { format!("no failure found in this log\n{limit}") };
    };
    let file = failure_log.iter().filter(|file| diagnosis.logs != std::slice::from_ref(*file));
    let width = if failure.collective_report.is_empty() { failure::LABEL } else { HANG_LABEL };
    failure::text(failure)
        + &String::from_iter(rows(&[("log", BOLD, file.map(|file| printable(file)).collect())], width))
}

fn jobs(jobs: &[LoggedJob]) -> String {
    let one = |(index, job): (usize, &LoggedJob)| {
        let name = if jobs.len() > 1 {
            format!("job {} of {}", index + 1, jobs.len())
        } else {
            "the job".to_owned()
        };
        let is_listed = jobs.len() > 1 || job.last.number > 0;
        // The failure report, or its absence, says all there is about one attempt that failed or has no end.
        let needs_no_line = match job.ending {
            JobEnding::Failed => true,
            JobEnding::Unknown => job.last.failure.is_none(),
            _ => false,
        };
        match (is_listed, needs_no_line) {
            (true, _) => format!("{BOLD}{name} {}{BOLD:#}\n{}", ending(job), attempts(job)),
            (false, false) => format!("{BOLD}{name} {}{BOLD:#}\n", ending(job)),
            (false, true) => String::new(),
        }
    };
    jobs.iter().enumerate().map(one).collect()
}

/// Continues "the job".
fn ending(job: &LoggedJob) -> String {
    let last = &job.last;
    let at = last.ended_at.map(|time| format!(" at {time}")).unwrap_or_default();
    let code = job.exit_code.map(|code| format!(" with exit code {code}")).unwrap_or_default();
    let attempts = count(u64::from(last.number) + 1, "attempt");
    let after = if last.number > 0 { format!(", after {attempts}") } else { String::new() };
    match job.ending {
        JobEnding::Finished => format!("finished{at}{after}"),
        JobEnding::Failed => format!("failed{code}{at}{after}"),
        JobEnding::Refused => "was refused, and no worker started".to_owned(),
        JobEnding::Stopped => {
            format!("was stopped by {}{at}{after}", last.stop_signal.as_deref().unwrap_or("a signal"))
        }
        JobEnding::Hung => "was left running, and the log shows no progress after that".to_owned(),
        JobEnding::Unknown if last.failure.is_some() => {
            "was waiting to restart when the log ended".to_owned()
        }
        JobEnding::Unknown => "has no end in the log: it finished, was killed or is still running".to_owned(),
    }
}

fn attempts(job: &LoggedJob) -> String {
    let all = Vec::from_iter(job.earlier.iter().chain([&job.last]));
    let unlisted = all.len().saturating_sub(history::LISTED_ATTEMPTS);
    let earlier =
        (unlisted > 0).then(|| format!("({}: see `--format json`)", count(unlisted, "earlier attempt")));
    let one = |attempt: &&LoggedAttempt| {
        let failure = attempt.failure.as_ref().map(history::failure_line);
        // A stall is the reason why somebody stopped the job.
        let result = match attempt.basis {
            FailureBasis::Stall | FailureBasis::Hang => failure,
            _ => attempt.summary.clone().or(failure),
        };
        let result = result.unwrap_or_else(|| "no failure found".to_owned());
        let started = attempt.started_at.map(|time| format!(", from {time}")).unwrap_or_default();
        let ended = attempt.ended_at.map(|time| format!(", until {time}")).unwrap_or_default();
        match job.ending {
            JobEnding::Refused => result,
            _ => format!("attempt {}{started}{ended}: {result}", attempt.number),
        }
    };
    earlier
        .into_iter()
        .chain(all[unlisted..].iter().map(one))
        .map(|line| format!("  {}\n", printable(&line)))
        .collect()
}
