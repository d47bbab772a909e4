//! Follows the job as a whole through a saved log: its ranks, its start, its collectives and its end.

use super::deepspeed::{self, KillTimes};
use super::error_parser::ScannedLine;
use super::joining::{self, Joining};
use super::line_kind::{self, LineKind};
use super::logged_ranks::{self, LoggedRanks};
use super::watchdog::{self, Watchdogs};
use crate::diagnose::exit_message::ExitMessage;
use crate::diagnose::incident::{Fatality, Incident, RaisedIn};

/// A finished job prints the errors of its clean-up within this many lines.
const CLEAN_UP_LINES: u64 = 100;

pub fn openings() -> impl Iterator<Item = &'static str> {
    [&logged_ranks::FORMS, &joining::FORMS, &watchdog::FORMS, &watchdog::GLOO_TIMEOUT, &deepspeed::FORMS]
        .into_iter()
        .flat_map(|forms| forms.phrases())
}

#[derive(Default)]
pub struct JobSigns {
    pub logged_ranks: LoggedRanks,
    pub watchdogs: Watchdogs,
    pub joining: Option<Joining>,
    kill_times: KillTimes,
    /// The local rank that DeepSpeed's current line is about.
    failed_local_rank: Option<u32>,
    is_line_about_joining: bool,
    /// The line that said that the job had finished, unless progress followed it.
    pub finished_at: Option<u64>,
}

impl JobSigns {
    /// `whole` is the line with its prefixes. `failure_start` is the line on which the current failure began.
    pub fn read(&mut self, line: ScannedLine<'_>, whole: &str, failure_start: impl Fn() -> Option<u64>) {
        self.watchdogs.read_any_line(line, whole);
        (self.failed_local_rank, self.is_line_about_joining) = (None, false);
        if line.is_of_interest {
            self.logged_ranks.read(line.writer, line.text);
            self.watchdogs.read(line.number, whole, failure_start);
            self.failed_local_rank = self.kill_times.read(whole);
            self.is_line_about_joining = Joining::read(&mut self.joining, line.number, line.text);
        }
    }

    /// After a failure, other output is that of the processes that end, and only progress counts.
    pub fn record_ordinary_line(&mut self, line: ScannedLine<'_>, kind: LineKind, has_failure: bool) {
        if line_kind::ends_job(line.text) {
            self.finished_at = Some(line.number);
        } else if matches!(kind, LineKind::TrainingStep | LineKind::ProgressBar) {
            self.finished_at = None;
        }
        if !self.is_line_about_joining && (!has_failure || kind.shows_progress()) {
            self.joining.take_if(|joining| joining.is_ended_by(kind));
        }
    }

    pub fn complete_exit(&mut self, exit: &mut ExitMessage) {
        exit.local_rank = exit.local_rank.or(self.failed_local_rank);
        self.watchdogs.bar.stop();
    }

    /// Whether it is one of the errors that a job can print while it cleans up after its success.
    pub fn is_clean_up(&self, incident: &Incident) -> bool {
        let is_minor = incident.raised_in == RaisedIn::Thread
            || incident.fatality == Fatality::Mentioned
            || (incident.fatality == Fatality::Logged
                && (incident.is_pipe_error() || incident.exit.is_some()));
        is_minor
            && self.finished_at.is_some_and(|line| (line..line + CLEAN_UP_LINES).contains(&incident.line))
    }
}
