//! Diagnoses saved logs: `decode` makes plain text of a file, `own` reads gpulaunch's lines in it, and the scan
//! reads the rest. [`JobFiles`] combines the files of one job.

mod decode;
mod own;

use std::io::{self, Read};

use self::decode::Decoding;
pub use self::decode::can_be_log;
pub use self::own::MOST_KEPT;
use self::own::{Sections, explains_stop};
use super::log::{self, JobLogs, LogOrigin};
use super::scan::Scan;
use crate::model::failure::Failure;
use crate::model::history::Timestamp;
use crate::model::logged_job::{Diagnosis, FailureBasis, JobEnding, LoggedAttempt, LoggedJob};

/// One log that has been read.
pub struct SavedLog {
    /// What this log shows by itself.
    pub diagnosis: Diagnosis,
    /// The number of nodes in gpulaunch's launch line, or 0 if there is no such line.
    pub nodes: u32,
    /// Only the start of the log could be decompressed.
    pub is_damaged: bool,
    /// The scan of its last attempt.
    scan: Scan,
    lines: LineNumbers,
    origin: LogOrigin,
}

/// Gives the number in the file of a line of a section.
struct LineNumbers {
    log: String,
    first_line: u64,
    decoding: Decoding,
}

impl SavedLog {
    pub fn read(name: &str, input: impl Read, origin: LogOrigin) -> io::Result<Self> {
        let decoding = Decoding::default();
        let mut sections = Sections::new(decoding.text(input)?);
        let mut first_line = 1;
        let scan = loop {
            let scan = Scan::of_log(&mut sections)?;
            sections.timeline.end_section(log::failure(&scan).map(|found| moved_to(first_line, found)));
            match sections.next_section() {
                Some(line) => first_line = line,
                None => break scan,
            }
        };
        let timeline = std::mem::take(&mut sections.timeline);
        drop(sections);
        let (nodes, is_damaged, mut jobs) = (timeline.nodes(), decoding.is_damaged(), timeline.into_jobs());
        let lines = LineNumbers { log: name.to_owned(), first_line, decoding };
        for job in &mut jobs {
            job.earlier.iter_mut().chain([&mut job.last]).for_each(|attempt| lines.locate(attempt));
        }
        let diagnosis = Diagnosis { logs: vec![name.to_owned()], jobs, ..Diagnosis::default() };
        Ok(Self { diagnosis, nodes, is_damaged, scan, lines, origin })
    }
}

fn moved_to(first_line: u64, failure: Failure) -> Failure {
    Failure { log_line: failure.log_line.map(|line| line + first_line - 1), ..failure }
}

impl LineNumbers {
    fn locate(&self, attempt: &mut LoggedAttempt) {
        if let Some(failure) = &mut attempt.failure {
            failure.log_line = failure.log_line.map(|line| self.decoding.line_in_file(line));
            attempt.failure_log = Some(self.log.clone());
        }
    }
}

/// The files of one job. Among equally good causes, that of the file which was added first is chosen.
#[derive(Default)]
pub struct JobFiles {
    scans: JobLogs,
    lines: Vec<LineNumbers>,
    /// What the files show, each by itself.
    merged: Diagnosis,
    /// There is a second file, or a rank that the text does not show.
    adds_knowledge: bool,
    /// Of the files without gpulaunch's lines.
    last_write: Option<Timestamp>,
}

impl JobFiles {
    /// `written` is when the file was last written.
    pub fn add(&mut self, log: SavedLog, written: Option<Timestamp>) {
        // The launcher's own file is also written when the job is stopped.
        if log.nodes == 0 && log.diagnosis.jobs.iter().all(|job| job.last.basis == FailureBasis::Output) {
            self.last_write = self.last_write.max(written);
        }
        self.adds_knowledge |= !self.lines.is_empty() || log.origin.rank.is_some();
        self.scans.add(log.scan, log.origin);
        self.lines.push(log.lines);
        self.merged.merge(log.diagnosis);
    }

    pub fn diagnose(mut self) -> Diagnosis {
        let Some(job) = self.merged.jobs.last_mut().filter(|_| self.adds_knowledge) else {
            return self.merged;
        };
        // The workers' stdout can be in another file than the report of a stall. Times in a log are whole seconds.
        let stalled_at = job.last.failure.as_ref().and_then(|failure| failure.time);
        let has_resumed =
            self.last_write.zip(stalled_at).is_some_and(|(last, at)| last.since(at).as_secs() > 1);
        let has_verdict = match job.last.basis {
            FailureBasis::Output => job.ending == JobEnding::Finished,
            FailureBasis::Stall => !has_resumed,
            _ => true,
        };
        if has_verdict {
            return self.merged;
        }
        let is_stopped = job.ending == JobEnding::Stopped;
        let found = self.scans.diagnose().filter(|(_, found)| !is_stopped || explains_stop(found));
        (job.last.failure, job.last.failure_log, job.last.basis) = (None, None, FailureBasis::Output);
        if !is_stopped {
            job.ending = if found.is_some() { JobEnding::Failed } else { JobEnding::Unknown };
        }
        if let Some((index, found)) = found {
            job.last.failure = Some(moved_to(self.lines[index].first_line, found));
            self.lines[index].locate(&mut job.last);
        }
        self.merged
    }
}

impl Diagnosis {
    /// Adds other logs of the same jobs. Their last jobs are the same job.
    pub fn merge(&mut self, mut other: Self) {
        self.logs.append(&mut other.logs);
        if other.jobs.len() > self.jobs.len() {
            std::mem::swap(&mut self.jobs, &mut other.jobs);
        }
        if let Some((job, other)) = self.jobs.last_mut().zip(other.jobs.pop()) {
            job.merge(other);
        }
    }
}

impl LoggedJob {
    /// Adds what another log shows about this job.
    fn merge(&mut self, mut other: Self) {
        let knowledge = |job: &LoggedJob| {
            (job.exit_code.is_some(), job.last.number, job.last.basis, job.last.summary.is_some())
        };
        if knowledge(&other) > knowledge(self) {
            std::mem::swap(self, &mut other);
        }
        // A file without gpulaunch's lines, such as the workers' stdout, does not show its attempts.
        if other.last.basis > FailureBasis::Output || !other.earlier.is_empty() {
            let is_open = |attempt: &LoggedAttempt| {
                self.ending != JobEnding::Finished || attempt.number != self.last.number
            };
            let attempts = Vec::from_iter(other.earlier.into_iter().chain([other.last]).filter(is_open));
            attempts.into_iter().for_each(|attempt| self.add_attempt(attempt));
        }
    }
}

/// The failure that one log shows.
#[cfg(any(test, fuzzing))]
pub fn log(input: impl Read) -> io::Result<Option<Failure>> {
    Ok(SavedLog::read("", input, LogOrigin::default())?.diagnosis.failure().cloned())
}
