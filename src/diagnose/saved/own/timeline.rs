//! Builds the jobs of a log, and their attempts, from gpulaunch's messages.

use super::limits::{MOST_KEPT, keep_attempt, keep_job};
use super::line::{Occasion, OwnLine};
use super::report::{self, Rows};
use crate::cluster::LAUNCHER_LOST;
use crate::diagnose::signatures::{ErrorRole, HANG, LEFT_EARLY};
use crate::model::failure::Failure;
use crate::model::finding::{Code, Fault, Topic};
use crate::model::history::Timestamp;
use crate::model::logged_job::{FailureBasis, JobEnding, LoggedAttempt, LoggedJob};
use crate::report::file::UNWRITABLE;
use crate::report::history::stopped_by;

/// Of the further errors of a job, and of the groups of ranks in a stall.
const MOST_NOTES: usize = 6;

pub struct Message {
    pub kind: OwnLine,
    /// The first line, after the mark.
    pub heading: String,
    pub rows: Vec<String>,
    pub line: u64,
}

#[derive(Default)]
pub struct Timeline {
    earlier: Vec<LoggedJob>,
    job: LoggedJob,
    state: JobProgress,
}

/// What is needed to tell whether the next message belongs to the same job.
#[derive(Default)]
struct JobProgress {
    has_started: bool,
    nodes: u32,
    /// How many more launch lines can come from the other nodes of this attempt.
    launches_left: u32,
    restarts: u32,
    /// The line on which gpulaunch summed up the job.
    summary_line: Option<u64>,
    /// The next report corrects the last.
    is_correcting: bool,
    /// Output follows the last report of a stall.
    has_resumed: bool,
}

impl Timeline {
    pub fn add(&mut self, message: Message) {
        let Message { kind, heading, rows, line } = message;
        if self.starts_job(&kind) {
            self.start_job();
        }
        let at_line = |failure| Failure { log_line: Some(line), ..failure };
        match kind {
            OwnLine::Launch { nodes } => {
                let left = if self.state.has_started { self.state.launches_left } else { nodes };
                (self.state.nodes, self.state.launches_left) = (nodes, left.saturating_sub(1));
            }
            OwnLine::Restart { restarts, time } => self.restart(restarts, time),
            OwnLine::Failure(headline) => {
                self.set_failure(FailureBasis::Report, at_line(report::failure(*headline, &Rows::new(&rows))))
            }
            OwnLine::Correction => self.state.is_correcting = true,
            OwnLine::FailedElsewhere(failure) => self.set_failure(FailureBasis::Summary, at_line(*failure)),
            OwnLine::Hang { occasion, sentence } => {
                self.add_hang(occasion, at_line(report::hang(occasion, &sentence, &heading, &rows)))
            }
            OwnLine::Stall { reason, time, ends_job } => {
                let groups = rows
                    .iter()
                    .filter_map(|row| row.strip_prefix("  ").filter(|row| row.starts_with("rank")));
                let notes = groups.take(MOST_NOTES).map(str::to_owned).collect();
                let basis = if ends_job { FailureBasis::Summary } else { FailureBasis::Stall };
                self.set_failure(
                    basis,
                    at_line(Failure { time, notes, ..report::of_code(HANG.code, &reason, None) }),
                );
            }
            OwnLine::Finding { is_error, code, message } => {
                let hint = rows.first().and_then(|row| row.trim_start().strip_prefix("hint: "));
                // A lost node is only a warning if the job restarts.
                if is_error || code == LAUNCHER_LOST.name {
                    self.add_error(at_line(report::of_code(&code, &message, hint)), is_error);
                }
                return;
            }
            OwnLine::Signalled(signal) => {
                if self.job.last.basis <= FailureBasis::Hang {
                    self.job.ending = JobEnding::Stopped;
                    self.job.last.summary = Some(stopped_by(&signal));
                    self.job.last.stop_signal = Some(signal);
                }
            }
            OwnLine::Summary { time, exit_code } => self.sum_up(time, exit_code, &rows, line),
        }
        self.state.has_started = true;
    }

    /// Whether the next line of output would show that a stall has ended.
    pub fn is_stalled(&self) -> bool {
        self.job.last.basis == FailureBasis::Stall && self.job.ending == JobEnding::Hung
    }

    /// A line that neither gpulaunch nor the scheduler wrote.
    pub fn add_output(&mut self) {
        if self.is_stalled() {
            self.state.has_resumed = true;
            self.job.ending = JobEnding::Unknown;
            (self.job.last.failure, self.job.last.basis) = (None, FailureBasis::Output);
        }
    }

    /// `found` is what the scan of the section that has just ended shows.
    pub fn end_section(&mut self, found: Option<Failure>) {
        let Some(found) = found else { return };
        let is_after_summary = self.state.summary_line.is_some_and(|line| found.log_line > Some(line));
        if self.job.ending == JobEnding::Finished && is_after_summary {
            self.start_job();
        }
        let LoggedJob { ending, last, .. } = &mut self.job;
        match (&mut last.failure, last.basis) {
            (_, FailureBasis::Output) if *ending == JobEnding::Finished => {}
            (_, FailureBasis::Output) if *ending == JobEnding::Stopped && !explains_stop(&found) => {}
            (failure, FailureBasis::Output) => *failure = Some(found),
            (Some(own), _) => complete(own, found),
            (None, _) => {}
        }
    }

    /// The number of nodes in the last launch line, or 0.
    pub fn nodes(&self) -> u32 {
        self.state.nodes
    }

    pub fn into_jobs(mut self) -> Vec<LoggedJob> {
        self.earlier.push(concluded(self.job));
        // `cat` puts the logs of a job's nodes one after another, and each has the job's failure.
        let failure =
            |job: &LoggedJob| job.last.failure.as_ref().and_then(|failure| failure.time.zip(failure.rank));
        self.earlier.dedup_by(|later, job| {
            let is_same = self.state.nodes > 1 && failure(job).is_some() && failure(job) == failure(later);
            if is_same {
                job.merge(std::mem::take(later));
            }
            is_same
        });
        self.earlier
    }

    fn starts_job(&self, kind: &OwnLine) -> bool {
        let is_summed_up = self.state.summary_line.is_some();
        let has_report = self.job.last.basis == FailureBasis::Report;
        let is_refused = self.job.ending == JobEnding::Refused;
        match kind {
            OwnLine::Launch { .. } => {
                let has_ended = self.job.ending != JobEnding::Unknown || self.job.last.failure.is_some();
                !self.state.has_started || self.state.launches_left == 0 || has_ended
            }
            OwnLine::Restart { restarts, .. } => {
                is_summed_up || restarts.is_some_and(|restarts| restarts < self.state.restarts)
            }
            // `--quiet` hides the launch line, but an attempt has only one report.
            OwnLine::Failure(_) | OwnLine::Hang { .. } => {
                is_summed_up || is_refused || (has_report && !self.state.is_correcting)
            }
            OwnLine::Finding { is_error: true, code, .. } if code != UNWRITABLE.name => {
                is_summed_up || (has_report && !Code::named(code).is_none_or(can_refuse_restart))
            }
            _ => false,
        }
    }

    fn start_job(&mut self) {
        let (mut job, state) = (std::mem::take(&mut self.job), std::mem::take(&mut self.state));
        // gpulaunch would have reported an error that ended its job. An error of another program before the
        // launch counts only if a launcher or a shell reported an exit.
        let was_survived = |found: &mut Failure| {
            if state.has_started { is_from_script(found) } else { found.status.is_none() }
        };
        if job.last.basis == FailureBasis::Output {
            job.last.failure.take_if(was_survived);
        }
        if state.has_started || job.last.failure.is_some() {
            keep_job(&mut self.earlier, concluded(job));
        }
    }

    fn restart(&mut self, restarts: Option<u32>, time: Option<Timestamp>) {
        // In a merged log, every node can print the same restart.
        let is_repeated = match restarts {
            Some(restarts) => restarts == self.state.restarts && self.job.last.basis < FailureBasis::Report,
            None => self.job.last.started_at == time,
        };
        if is_repeated {
            return;
        }
        let number = self.job.last.number.saturating_add(1).max(restarts.unwrap_or_default());
        let next = LoggedAttempt { number, started_at: time, ..LoggedAttempt::default() };
        let mut ended = std::mem::replace(&mut self.job.last, next);
        if restarts.is_none() {
            ended.summary = Some("the workers were stopped to add nodes".to_owned());
            (ended.failure, ended.stop_signal, ended.basis) = (None, None, FailureBasis::Summary);
        }
        if self.state.has_started || ended.failure.is_some() {
            keep_attempt(&mut self.job.earlier, ended);
        }
        self.job.ending = JobEnding::Unknown;
        self.state.restarts = restarts.unwrap_or(self.state.restarts);
        // A spare prints its launch line when it gets workers, after the line of the restart.
        self.state.launches_left = 1;
    }

    fn set_failure(&mut self, basis: FailureBasis, mut failure: Failure) {
        let last = &mut self.job.last;
        if basis < last.basis {
            return;
        }
        if last.basis != FailureBasis::Output {
            failure.time = failure.time.or(last.failure.as_ref().and_then(|earlier| earlier.time));
        }
        let has_ended = basis > FailureBasis::Hang;
        self.job.ending = if has_ended { JobEnding::Failed } else { JobEnding::Hung };
        (last.basis, last.ended_at) = (basis, failure.time.filter(|_| has_ended));
        (last.summary, last.stop_signal) = (None, None);
        last.failure = Some(failure);
        (self.state.is_correcting, self.state.has_resumed) = (false, false);
    }

    fn add_hang(&mut self, occasion: Occasion, failure: Failure) {
        let basis = match occasion {
            // Without a stall before it, this answers a request for the stacks of a job that may be healthy.
            Occasion::Waiting if self.job.last.basis != FailureBasis::Stall && !self.state.has_resumed => {
                return;
            }
            Occasion::Waiting => FailureBasis::Stall,
            Occasion::Hangs => FailureBasis::Hang,
            Occasion::Hung | Occasion::CommunicationFailed => FailureBasis::Report,
        };
        self.set_failure(basis, failure);
    }

    fn add_error(&mut self, error: Failure, ends_job: bool) {
        let Some(cause) = &error.cause else { return };
        let is_lost = cause.code == LAUNCHER_LOST.name;
        match &mut self.job.last.failure {
            // The end of a job also writes the report, and that does not change how the job ended.
            _ if self.state.has_started && cause.code == UNWRITABLE.name => {}
            Some(first) if self.job.last.basis >= FailureBasis::Summary && !(is_lost && is_hang(first)) => {
                let note = format!("another error follows: {} [{}]", cause.message, cause.code);
                if ends_job && first.notes.len() < MOST_NOTES && !first.notes.contains(&note) {
                    first.notes.push(note);
                }
            }
            _ => {
                self.set_failure(FailureBasis::Finding, error);
                self.state.has_started |= is_lost;
                match (self.state.has_started, ends_job) {
                    (false, _) => self.job.ending = JobEnding::Refused,
                    (true, false) => self.job.ending = JobEnding::Unknown,
                    (true, true) => {}
                }
            }
        }
    }

    fn sum_up(&mut self, time: Option<Timestamp>, exit_code: u8, rows: &[String], line: u64) {
        for mut listed in rows.iter().filter_map(|row| report::attempt(row)) {
            listed.basis = FailureBasis::Summary;
            listed.failure.iter_mut().for_each(|failure| failure.log_line = Some(line));
            self.job.add_attempt(listed);
        }
        let LoggedJob { ending, last, .. } = &mut self.job;
        *ending = match exit_code {
            0 => JobEnding::Finished,
            _ if last.stop_signal.is_some() => JobEnding::Stopped,
            _ => JobEnding::Failed,
        };
        if exit_code == 0 {
            (last.failure, last.basis) = (None, FailureBasis::Output);
        }
        last.ended_at = last.ended_at.or(time);
        (self.job.exit_code, self.state.summary_line) = (Some(exit_code), Some(line));
    }
}

impl LoggedJob {
    /// Adds what another line or another log shows about an attempt of this job.
    pub(in crate::diagnose) fn add_attempt(&mut self, mut other: LoggedAttempt) {
        if other.failure.is_none() {
            other.basis = FailureBasis::Output;
        }
        if other.number > self.last.number {
            let ended = std::mem::replace(&mut self.last, other);
            if ended.failure.is_some() || ended.started_at.is_some() {
                keep_attempt(&mut self.earlier, ended);
            }
            return;
        }
        let position = self.earlier.binary_search_by_key(&other.number, |attempt| attempt.number);
        let known = match position {
            _ if other.number == self.last.number => &mut self.last,
            Ok(index) => &mut self.earlier[index],
            Err(index) if self.earlier.len() < MOST_KEPT => return self.earlier.insert(index, other),
            Err(_) => return,
        };
        known.started_at = known.started_at.or(other.started_at);
        known.ended_at = known.ended_at.or(other.ended_at);
        if other.summary.is_some() {
            (known.summary, known.stop_signal) = (other.summary, other.stop_signal);
        }
        if other.basis > known.basis || known.failure.is_none() {
            (known.failure, known.failure_log, known.basis) = (other.failure, other.failure_log, other.basis);
        }
    }
}

fn concluded(mut job: LoggedJob) -> LoggedJob {
    if job.ending == JobEnding::Unknown
        && job.last.basis == FailureBasis::Output
        && job.last.failure.is_some()
    {
        job.ending = JobEnding::Failed;
    }
    job
}

/// Before a restart, the launchers check their GPUs and each other again.
fn can_refuse_restart(code: &Code) -> bool {
    code.fault == Fault::Node || matches!(code.topic, Topic::Driver | Topic::Gpus | Topic::Cluster)
}

/// Whether it says why a job was stopped. What the workers print when they are stopped does not.
pub fn explains_stop(failure: &Failure) -> bool {
    let role = failure.signature().map(|signature| signature.role);
    failure.frame.is_none() && matches!(role, Some(ErrorRole::EndedByScheduler | ErrorRole::Cause))
}

fn is_hang(failure: &Failure) -> bool {
    failure.is(&HANG) && failure.collective_report.is_empty()
}

/// Whether it is an exception in the user's code, as opposed to a message of the scheduler or a signal.
fn is_from_script(failure: &Failure) -> bool {
    failure.frame.is_some() && failure.signature().is_none_or(|signature| signature.role.is_own())
}

/// Adds what a report leaves out, if the scan has `found` the same failure.
fn complete(own: &mut Failure, found: Failure) {
    let first_line = |failure: &Failure| Some(failure.error.as_ref()?.lines().next()?.to_owned());
    if own.error.is_some() && first_line(own) == first_line(&found) {
        own.log_line = found.log_line;
    }
    // The report about a collective does not name the code of the error that ended the job.
    let Some(signature) = found.signature().filter(|signature| signature.is_communication_failure()) else {
        return;
    };
    let is_decided = own.is(&HANG) || (own.is(&LEFT_EARLY) && signature.role == ErrorRole::ConnectionLost);
    if let Some(cause) = own.cause.as_mut().filter(|_| !own.collective_report.is_empty() && !is_decided) {
        cause.code = signature.code.to_owned();
    }
}
