//! Diagnoses a saved log.

mod awaited;
mod numbering;
mod processes;
mod timeout;

use self::numbering::Numbering;
use super::incident::{Fatality, Incident, RaisedIn, root_cause};
use super::others::kind_of;
use super::quote::shortened;
use super::scan::Scan;
use super::signatures::{ErrorRole, OPTION_AS_COMMAND, SEVERAL_LAUNCHERS};
use crate::model::failure::Failure;

/// An error that was logged at most this many lines before a traceback may be its reason.
const SHORTLY_BEFORE: u64 = 20;
const MAY_BE_HEALTHY: &str = "the job may have survived this error: it was caught, and a worker says that the job finished. \
                              The launcher's output shows whether it failed";

/// `None` for a log that shows no failure.
pub fn failure(scan: &Scan) -> Option<Failure> {
    diagnose(scan).map(|(_, failure)| failure)
}

/// What is known about a log apart from its text.
#[derive(Clone, Debug, Default)]
pub struct LogOrigin {
    /// The global rank, if one worker wrote the whole log.
    pub rank: Option<u32>,
    pub host: Option<String>,
    /// It is the file of torch's `@record`, so its exception ended the worker.
    pub is_error_file: bool,
    /// It was last written long before the job's other files were.
    pub ended_early: bool,
}

/// The logs of one attempt of a job. Among equally good causes, that of the log which was added first is chosen.
#[derive(Debug, Default)]
pub struct JobLogs {
    scan: Scan,
    origins: Vec<LogOrigin>,
    /// The log that `scan.joining` quotes.
    joining_log: usize,
    /// A worker has printed that the job finished. A batch script prints that after a failure too.
    has_finished: bool,
}

impl JobLogs {
    pub fn add(&mut self, mut scan: Scan, origin: LogOrigin) {
        for incident in &mut scan.incidents {
            incident.log = self.origins.len();
            incident.writer.rank = incident.writer.rank.or(origin.rank);
            if origin.is_error_file {
                incident.fatality = Fatality::Certain;
            }
        }
        if let Some(rank) = origin.rank {
            self.has_finished |= scan.has_finished;
            scan.watchdogs.assign_to(rank);
            scan.logged_ranks.include(rank.saturating_add(1));
        }
        if scan.joining.is_some() && self.scan.joining.is_none() {
            self.joining_log = self.origins.len();
        }
        self.scan.append(scan);
        self.origins.push(origin);
    }

    /// The failure, and the index of the log that shows it.
    pub fn diagnose(&self) -> Option<(usize, Failure)> {
        let is_harmless = |error: &Incident| error.fatality == Fatality::Harmless;
        let may_be_survived =
            |error: &Incident| is_harmless(error) || (self.has_finished && error.is_possibly_caught());
        let errors = &self.scan.incidents;
        let may_be_healthy = !errors.is_empty() && errors.iter().all(may_be_survived);
        if may_be_healthy
            && errors.iter().all(|error| is_harmless(error) || self.origins[error.log].ended_early)
        {
            return None;
        }
        let (log, mut failure) = diagnose(&self.scan)?;
        let log = log.unwrap_or(self.joining_log);
        // After a timeout, the rank to blame is not the one whose log shows the error.
        let of_rank = self.origins.iter().find(|origin| origin.rank.is_some() && origin.rank == failure.rank);
        let of_error =
            self.origins.get(log).filter(|_| failure.others.consequence.is_empty() || !failure.is_timeout());
        failure.host = failure.host.or_else(|| of_rank.or(of_error)?.host.clone());
        failure.notes.extend(may_be_healthy.then(|| MAY_BE_HEALTHY.to_owned()));
        Some((log, failure))
    }
}

/// The failure, and the log of its incident if it has one.
fn diagnose(scan: &Scan) -> Option<(Option<usize>, Failure)> {
    let joining = scan.joining.as_ref().filter(|joining| joining.is_stuck());
    let Some(mut root_cause) = root_cause(&scan.incidents) else {
        let mut failure = Failure { log_line: Some(joining?.line), ..Failure::default() };
        failure.blame_joining(joining?);
        return Some((None, failure));
    };
    root_cause.incident = cleanest_copy(root_cause.incident, scan);
    root_cause.explanation = cleanest_copy(root_cause.explanation, scan);
    let first_error = root_cause.incident;
    let numbering = Numbering::of(scan);
    let mut failure = Failure::of(root_cause, scan, false);
    (failure.log_line, failure.status) = (Some(first_error.text_line), first_error.status());
    let timeouts = timeout::timeouts(scan, &numbering);
    failure.name_processes(root_cause, scan, &numbering, timeouts.size());
    failure.blame_awaited_rank(first_error, scan, &numbering, &timeouts);
    match (joining, root_cause.explanation.role()) {
        // Without a count, the later output may only have been lost in a buffer.
        (Some(joining), ErrorRole::EndedByScheduler | ErrorRole::Stopped) if joining.counts().is_some() => {
            failure.blame_joining(joining)
        }
        (Some(joining), ErrorRole::EndedByScheduler | ErrorRole::Stopped) => {
            failure
                .notes
                .push(format!("the job's output ends while its ranks join: {}", shortened(&joining.text)));
        }
        (Some(joining), ErrorRole::Timeout) => failure.note_joined(joining),
        _ => {}
    }
    failure.note_conflict_in_log(scan);
    if numbering.tasks_share_a_node && is_port_of_launcher(first_error) {
        failure.set_cause(&SEVERAL_LAUNCHERS);
    }
    failure.notes.extend(notes(first_error, scan));
    Some((Some(first_error.log), failure))
}

/// A copy of `error` without another rank's text in its message, or else `error`. Ranks that print the same error
/// without a prefix write into each other's lines.
fn cleanest_copy<'a>(error: &'a Incident, scan: &'a Scan) -> &'a Incident {
    if error.has_one_writer || error.stack.is_empty() {
        return error;
    }
    let is_cleaner = |copy: &&Incident| {
        let added = error.message().split_once(copy.message()).map(|(_, added)| added);
        (copy.log, copy.writer, copy.class()) == (error.log, error.writer, error.class())
            && !copy.stack.is_empty()
            && !copy.message().is_empty()
            && copy.fatality <= error.fatality
            && added.is_some_and(|added| added.starts_with(|c: char| !c.is_ascii_digit()))
    };
    scan.incidents.iter().find(is_cleaner).unwrap_or(error)
}

/// A different exception that was printed shortly before `error`. Libraries log an error and then try another way.
fn printed_before<'a>(error: &Incident, scan: &'a Scan) -> Option<&'a Incident> {
    scan.incidents.iter().rfind(|other| {
        other.log == error.log
            && (other.error_line + 1..=other.error_line + SHORTLY_BEFORE).contains(&error.line)
            && other.fatality == Fatality::Logged
            && !other.stack.is_empty()
            && other.writer.may_be(error.writer)
            && kind_of(other) != kind_of(error)
    })
}

fn notes(first_error: &Incident, scan: &Scan) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(earlier) = printed_before(first_error, scan).filter(|_| first_error.signature.is_none()) {
        notes.push(format!("another error was printed shortly before: {}", shortened(earlier.headline())));
    }
    if first_error.raised_in == RaisedIn::Thread {
        notes.push(
            "this exception ended a thread and not its process; the log shows no progress after it"
                .to_owned(),
        );
    }
    let is_from_shell =
        |other: &&Incident| other.raised_in == RaisedIn::Shell && first_error.raised_in != RaisedIn::Shell;
    if let Some(error) = scan.incidents.iter().find(is_from_shell) {
        let meaning = if error.is(&OPTION_AS_COMMAND) {
            "a backslash is missing in the job script, so options were lost"
        } else {
            "the job script had an error too"
        };
        notes.push(format!("{meaning}: {}", shortened(error.headline())));
    }
    if srun_waited(&scan.incidents) {
        let note =
            "srun let the other tasks keep waiting for the task that had failed: add `--kill-on-bad-exit`";
        notes.push(note.to_owned());
    }
    if scan.has_continued {
        notes.push("the log continues after this failure, and shows no later failure".to_owned());
    }
    notes
}

/// Whether torchrun itself, and not a worker, found its port in use.
fn is_port_of_launcher(error: &Incident) -> bool {
    error.signature.is_some_and(|signature| signature.code == "port-in-use")
        && error.frame.is_none()
        && error.stack.contains("/elastic/")
}

/// Whether srun reported a task's exit, and other ranks still waited until a timeout after that.
fn srun_waited(incidents: &[Incident]) -> bool {
    let is_from_srun = |incident: &Incident| incident.exit.as_ref().is_some_and(|exit| exit.task.is_some());
    let is_timeout = |incident: &Incident| incident.role() == ErrorRole::Timeout;
    let first = incidents.iter().position(|incident| is_from_srun(incident) || is_timeout(incident));
    first.is_some_and(|first| is_from_srun(&incidents[first]) && incidents[first..].iter().any(is_timeout))
}
