//! The incidents found in a log so far, except those that the job has survived.

use super::error_parser::ScannedLine;
use super::line_kind::{LineKind, STEP};
use super::logged_ranks::LoggedRanks;
use super::shell;
use crate::diagnose::exit_message::ExitMessage;
use crate::diagnose::incident::{Fatality, Incident};
use crate::diagnose::others::kind_of;
use crate::diagnose::signatures::{CHILD_DIED, COLLECTIVE_TIMEOUT, ErrorRole};
use crate::diagnose::writer::WriterId;
use crate::model::outcome::Status;

/// How many incidents of each role are kept. The limit is per role, so that many consequences cannot displace
/// a cause.
const MOST_OF_A_ROLE: usize = 256;
/// This much activity after a failure means a new attempt, or a new job in the same log.
const NEW_RUN: u32 = 20 * STEP;
/// The same after torchrun's line that a worker failed. If torchrun does not restart, it prints an exception at once.
const NEW_RUN_AFTER_TORCHRUN_FAILURE: u32 = 3 * STEP;
/// Often only rank 0 prints its steps. While it accumulates gradients, it makes some without the other ranks.
const STEPS_WITHOUT_OTHER_RANKS: usize = 20;
/// How many lines other ranks may print between a fatal traceback and the first sign of its exit.
const EXIT_DELAY: u64 = 200;

#[derive(Debug, Default)]
pub struct IncidentList {
    /// The incidents that an exit or a stop has confirmed.
    confirmed: Vec<Incident>,
    /// The incidents that the job may still survive, each with the activity that has followed it.
    open: Vec<(Incident, u32)>,
    /// The last traceback that looked fatal but was followed by output, which may have come from another
    /// rank. An exit up to the given line shows that the traceback was fatal.
    possibly_fatal: Option<(Incident, u64)>,
    activity_since_confirmed: u32,
    /// So many lines have followed the last match that a rank's own error now counts as a new failure.
    has_expired: bool,
    counts: [usize; ErrorRole::Launcher as usize + 1],
    /// torchrun has reported a failed worker, and has not yet printed its own exception.
    may_restart: bool,
    /// The lines of the latest steps of training, of any rank. The earliest is first.
    last_steps: [u64; STEPS_WITHOUT_OTHER_RANKS],
}

impl IncidentList {
    /// Whether ordinary lines can still change anything.
    pub fn is_waiting(&self) -> bool {
        !self.open.is_empty() || (!self.confirmed.is_empty() && !self.has_continued() && !self.has_expired)
    }

    /// Whether the log shows a job making progress after its last failure.
    fn has_continued(&self) -> bool {
        self.activity_since_confirmed
            >= if self.may_restart { NEW_RUN_AFTER_TORCHRUN_FAILURE } else { NEW_RUN }
    }

    /// The line on which the failure began that later incidents would be a part of.
    pub fn failure_start(&self) -> Option<u64> {
        let confirmed = self.confirmed.first().filter(|_| !self.has_continued() && !self.has_expired);
        confirmed.or(self.open.first().map(|(incident, _)| incident)).map(|incident| incident.line)
    }

    pub fn add(&mut self, incident: Incident, is_one_process: bool) {
        if incident.is_own_error() && incident.fatality <= Fatality::Likely {
            self.mark_earlier_as_caught(incident.writer, is_one_process);
        }
        let shows_an_end = incident.role() == ErrorRole::ConnectionLost
            || incident.is(&CHILD_DIED)
            || incident.status() == Some(Status::Code(1));
        if !is_one_process && shows_an_end {
            let recent = self.possibly_fatal.take().filter(|(_, until)| incident.line <= *until);
            if let Some((candidate, _)) = recent {
                self.add(Incident { fatality: Fatality::Logged, ..candidate }, is_one_process);
            }
        }
        // After a shell's "Terminated", each child of the stopped process prints some lines and an error.
        for (_, activity) in self
            .open
            .iter_mut()
            .filter(|(earlier, _)| earlier.exit.is_some() && earlier.fatality == Fatality::Logged)
        {
            *activity = 0;
        }
        // A shell also reports the exits of background jobs, which do not end the job.
        let is_from_launcher = incident.exit.as_ref().is_some_and(|exit| {
            exit.rank.or(exit.local_rank).or(exit.task).is_some()
                || matches!(exit.status, Some(Status::Code(_)))
        });
        let confirms = is_from_launcher
            || matches!(incident.role(), ErrorRole::EndedByScheduler | ErrorRole::Launcher)
            || (incident.role() == ErrorRole::Stopped && incident.fatality <= Fatality::Likely);
        let may_restart = incident.exit.as_ref().is_some_and(|exit| exit.may_lead_to_restart);
        // Other nodes can print their steps between torchrun's two messages.
        self.may_restart &= incident.role() != ErrorRole::Launcher;
        if self.has_room_for(&incident) {
            self.open.push((incident, 0));
        } else {
            let is_same_run = !self.has_continued();
            let open = self.open.iter_mut().map(|(kept, _)| kept);
            keep_rank(incident, self.confirmed.iter_mut().filter(|_| is_same_run).chain(open));
        }
        if confirms {
            self.confirm();
            self.may_restart = may_restart;
        }
    }

    /// Adds the line's activity to the open incidents, and removes those that the job has survived.
    pub fn record_ordinary_line(&mut self, line: ScannedLine<'_>, kind: LineKind) {
        if kind == LineKind::TrainingStep {
            self.last_steps.rotate_left(1);
            self.last_steps[STEPS_WITHOUT_OTHER_RANKS - 1] = line.number;
        }
        if kind.shows_progress() {
            self.activity_since_confirmed = self.activity_since_confirmed.saturating_add(kind.activity());
            self.possibly_fatal.take_if(|(incident, _)| incident.fatality == Fatality::Logged);
        }
        let survived = self.open.extract_if(.., |(incident, activity)| {
            let is_batch_script =
                kind == LineKind::Finished && *activity < STEP && incident.fatality <= Fatality::Likely;
            *activity += if is_batch_script { 0 } else { activity_shown(incident, line.writer, kind) };
            *activity >= activity_to_survive(incident)
        });
        for (incident, _) in survived {
            self.counts[incident.role() as usize] -= 1;
            let until = incident.line + EXIT_DELAY;
            // A worker logs its error, and then it and its parent print many lines while they shut down. One step
            // without a prefix can be another rank's last.
            let may_be_of_other_rank =
                kind == LineKind::TrainingStep && line.writer.rank.or(line.writer.local_rank).is_none();
            let is_first_logged = incident.fatality == Fatality::Logged
                && !incident.stack.is_empty()
                && (!kind.shows_progress() || may_be_of_other_rank)
                && self.possibly_fatal.as_ref().is_none_or(|(_, until)| *until < incident.line);
            let looked_fatal = kind != LineKind::Recovery && incident.fatality <= Fatality::Likely;
            if incident.is_own_error() && (looked_fatal || is_first_logged) {
                self.possibly_fatal = Some((incident, until));
            }
        }
    }

    /// Called after many lines without a match. An incident that was not certainly fatal then did not end the
    /// job.
    pub fn expire_unconfirmed(&mut self) {
        for (incident, _) in self.open.extract_if(.., |(incident, _)| incident.fatality != Fatality::Certain)
        {
            // None of those lines showed progress. They may be debug output of ranks that wait for the failed
            // rank.
            if incident.fatality == Fatality::Likely && incident.is_own_error() {
                self.possibly_fatal = Some((incident, u64::MAX));
            }
        }
        if !self.open.is_empty() {
            self.confirm();
        }
        self.has_expired = true;
        self.recount();
    }

    pub fn last_open(&mut self) -> Option<&mut Incident> {
        self.open.last_mut().map(|(incident, _)| incident)
    }

    pub fn exits(&mut self) -> impl Iterator<Item = &mut ExitMessage> {
        self.confirmed.iter_mut().filter_map(|incident| incident.exit.as_mut())
    }

    /// Called at the end of a whole log. If it shows no exit and no fatal error, the steps of any rank are enough to
    /// show that a logged error was survived.
    pub fn forget_errors_before_steps(&mut self, has_finished: bool) {
        let [earliest_step, .., last_step] = self.last_steps;
        let was_caught = |error: &Incident| {
            let has_gone_on = (has_finished && error.error_line < last_step)
                || (error.error_line < earliest_step && !error.has_distinct_signature());
            error.is_possibly_caught() && has_gone_on
        };
        let is_minor = |error: &Incident| error.fatality > Fatality::Logged;
        if self.confirmed.is_empty()
            && self.open.iter().all(|(error, _)| was_caught(error) || is_minor(error))
        {
            self.open.retain(|(error, _)| !was_caught(error));
        }
    }

    /// The incidents in the order of the log, and whether a job made progress after them.
    pub fn into_incidents(mut self) -> (Vec<Incident>, bool) {
        if self.open.iter().any(|(incident, _)| incident.fatality <= Fatality::Likely) {
            self.confirm();
        }
        let has_continued = self.has_continued() && !self.confirmed.is_empty();
        self.confirmed.extend(self.open.into_iter().map(|(incident, _)| incident));
        self.confirmed.sort_by_key(|incident| incident.line);
        (self.confirmed, has_continued)
    }

    fn confirm(&mut self) {
        let has_new_error =
            self.open.iter().any(|(new, _)| new.is_own_error() && new.fatality <= Fatality::Likely);
        let is_new_run = self.has_continued() || (self.has_expired && has_new_error);
        if is_new_run {
            self.confirmed.clear();
        }
        self.confirmed.extend(self.open.drain(..).map(|(incident, _)| incident));
        (self.activity_since_confirmed, self.has_expired, self.may_restart) = (0, false, false);
        if is_new_run {
            self.recount();
        }
    }

    /// A process ends only once, so an earlier traceback of the same process must have been caught.
    fn mark_earlier_as_caught(&mut self, writer: WriterId, is_one_process: bool) {
        for (earlier, activity) in &mut self.open {
            let is_same =
                is_one_process || (earlier.writer == writer && (writer.rank.is_some() || *activity >= STEP));
            if is_same && earlier.fatality == Fatality::Likely {
                earlier.fatality = Fatality::Logged;
            }
        }
    }

    fn has_room_for(&mut self, incident: &Incident) -> bool {
        // A kernel prints its assertion once for each thread.
        let repeats = |(last, _): &(Incident, u32)| {
            incident.frame.is_none()
                && incident.signature.is_some()
                && incident.exit == last.exit
                && (last.signature, last.writer, last.fatality)
                    == (incident.signature, incident.writer, incident.fatality)
        };
        if let Some((_, activity)) = self.open.last_mut().filter(|last| repeats(last)) {
            *activity = 0;
            return false;
        }
        if self.counts[incident.role() as usize] >= MOST_OF_A_ROLE
            && self.has_continued()
            && !self.confirmed.is_empty()
        {
            self.confirmed.clear();
            self.recount();
        }
        take_room(&mut self.counts[incident.role() as usize], incident)
    }

    fn recount(&mut self) {
        self.counts.fill(0);
        for incident in self.confirmed.iter().chain(self.open.iter().map(|(incident, _)| incident)) {
            self.counts[incident.role() as usize] += 1;
        }
    }
}

/// Keeps the first incidents of each role, and fewer of those that are unlikely to be fatal.
pub fn limit(incidents: &mut Vec<Incident>) {
    let mut counts = [0; ErrorRole::Launcher as usize + 1];
    let has_no_room = |incident: &mut Incident| !take_room(&mut counts[incident.role() as usize], incident);
    for incident in Vec::from_iter(incidents.extract_if(.., has_no_room)) {
        keep_rank(incident, incidents.iter_mut());
    }
}

/// Of a fatal error that is not kept, adds the rank to the last equal error that is.
fn keep_rank<'a>(incident: Incident, kept: impl DoubleEndedIterator<Item = &'a mut Incident>) {
    let is_fatal = |error: &Incident| error.fatality <= Fatality::Likely && error.exit.is_none();
    let rank = incident.writer.rank.filter(|rank| *rank < LoggedRanks::MOST_RANKS && is_fatal(&incident));
    let Some(rank) = rank else { return };
    let kind = kind_of(&incident);
    if let Some(same) = kept.rev().find(|other| is_fatal(other) && kind_of(other) == kind) {
        same.copied_by.extend(incident.copied_by.iter().chain([&rank]));
    }
}

fn take_room(count: &mut usize, incident: &Incident) -> bool {
    // Unlikely incidents get a lower limit, which leaves room for those that are likely to be fatal.
    let most = if incident.fatality <= Fatality::Likely { MOST_OF_A_ROLE } else { MOST_OF_A_ROLE / 8 };
    let has_room = *count < most;
    *count += usize::from(has_room);
    has_room
}

fn activity_shown(incident: &Incident, writer: WriterId, kind: LineKind) -> u32 {
    let is_same_rank = writer.rank.is_some() && writer == incident.writer;
    match (incident.fatality, kind.activity()) {
        _ if !incident.writer.may_be(writer) => 0,
        // Ray forwards the lines of its actors late. That one of them continues says nothing about the driver.
        (Fatality::Likely, _)
            if kind == LineKind::Recovery && writer.pid.is_some() && incident.writer.pid.is_none() =>
        {
            0
        }
        // The rank that the others wait for can still be at work.
        _ if kind == LineKind::ProgressBar && is_watchdog_timeout(incident) => 0,
        // Batch scripts and exit handlers print many kinds of lines after a crash.
        (Fatality::Certain | Fatality::Likely, _) if !kind.shows_progress() => 0,
        // torch adds the rank prefix only to the traceback. So the script added it to these lines, and the
        // same rank is still running.
        (Fatality::Certain, activity) if is_same_rank => 10 * activity,
        (_, activity) => activity,
    }
}

/// The watchdog ends its process, but only a minute after this line.
fn is_watchdog_timeout(incident: &Incident) -> bool {
    incident.fatality == Fatality::Logged && incident.stack.is_empty() && incident.is(&COLLECTIVE_TIMEOUT)
}

fn activity_to_survive(incident: &Incident) -> u32 {
    match incident.fatality {
        _ if is_watchdog_timeout(incident) => NEW_RUN,
        Fatality::Certain => NEW_RUN,
        Fatality::Likely => 2 * STEP,
        Fatality::Logged | Fatality::Harmless => STEP,
        Fatality::Mentioned if shell::is_in_set_up(incident) => 1,
        Fatality::Mentioned => 4,
    }
}
