//! Finds the incidents in the bytes of a log, in one pass and in bounded memory.
//!
//! One search for many phrases runs over the bytes, and only the lines near a match are parsed.

mod chain;
mod deepspeed;
mod error_parser;
mod forms;
mod incident_list;
pub(super) mod interleaved;
mod job_signs;
mod joining;
mod line_kind;
mod lines;
mod logged_ranks;
mod mention;
mod moving_bar;
pub(super) mod prefix;
mod repeats;
mod shell;
mod summary;
mod traceback;
mod watchdog;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use self::error_parser::{ErrorParser, ScannedLine};
use self::incident_list::IncidentList;
use self::job_signs::JobSigns;
pub use self::joining::Joining;
use self::line_kind::LineKind;
pub use self::logged_ranks::LoggedRanks;
use self::repeats::RepeatFilter;
use self::summary::{ROOT_CAUSE, Summary};
pub use self::watchdog::{WatchdogReport, Watchdogs, WatchedCall};
use super::clues::Clues;
use super::exit_message::{self, ExitMessage};
use super::incident::{Fatality, Incident, RaisedIn};
use super::signatures;
use super::writer::WriterId;

/// How many lines are parsed after a match. If none of them matches, the errors that are not confirmed
/// expire.
const LINES_AFTER_MATCH: u32 = 2000;
/// How many lines are parsed after a repeated error that was found near another match. It is enough to reach
/// the end of that error.
const LINES_AFTER_REPEAT: u32 = 100;
const MOST_WRITERS: usize = 1024;
pub const LAST_LINES: usize = 8;

/// When a forked child fails with a CUDA error, the guard prints this text, a source location and a comma.
const FIRST_CUDA: &str = "gpulaunch: CUDA was first initialised at ";

/// A line with one of these is from a launcher, or from a rank that noticed another rank's end.
const NOT_FINAL_OUTPUT: &[&str] = &[
    "torch/distributed/",
    "torch.distributed.",
    "launch.py",
    "ProcessGroupNCCL.cpp",
    "Last error:",
    "] Terminating process ",
    "Primary job  terminated",
    "Per user-direction",
];

/// A job does not need the threads whose frames or errors contain one of these.
const BACKGROUND_WORK: &[&str] = &[
    "/wandb/",
    "/tqdm/",
    "/tensorboard",
    "safetensors_conversion",
    "interpreter shutdown",
    "BrokenPipeError",
];

static OF_INTEREST: LazyLock<AhoCorasick> = LazyLock::new(|| phrases(AhoCorasickKind::ContiguousNFA));
/// Searches gigabytes faster, but takes too long to build when it would delay the exit of a failed job.
static OF_INTEREST_IN_BULK: LazyLock<AhoCorasick> = LazyLock::new(|| phrases(AhoCorasickKind::DFA));

fn phrases(kind: AhoCorasickKind) -> AhoCorasick {
    let structure = error_parser::openings().chain(job_signs::openings()).chain([ROOT_CAUSE, FIRST_CUDA]);
    let phrases = signatures::openings().chain(exit_message::openings()).chain(structure);
    let mut builder = AhoCorasick::builder();
    builder.ascii_case_insensitive(true).kind(Some(kind)).build(phrases).expect("the table is small")
}

/// Everything that a log shows about failures.
#[derive(Debug, Default)]
pub struct Scan {
    /// In the order of the log.
    pub incidents: Vec<Incident>,
    /// What launchers have printed about each rank.
    pub ranks: BTreeMap<u32, ExitMessage>,
    /// Where a process that later forked first initialised CUDA.
    pub first_cuda: Option<String>,
    /// The log shows a job making progress after the last failure.
    pub has_continued: bool,
    /// Its last sign of progress is a line that says that the job has finished.
    pub has_finished: bool,
    pub clues: Clues,
    pub logged_ranks: LoggedRanks,
    pub watchdogs: Watchdogs,
    /// Set if the ranks were still joining each other at the end of the log.
    pub joining: Option<Joining>,
}

impl Scan {
    pub fn of_log(input: impl Read) -> io::Result<Self> {
        let mut scanner = Scanner::default();
        lines::feed(input, &mut scanner)?;
        Ok(scanner.finish())
    }

    /// Adds the scan of another log of the same job.
    pub fn append(&mut self, other: Self) {
        self.has_continued |= other.has_continued;
        self.first_cuda = self.first_cuda.take().or(other.first_cuda);
        self.ranks.extend(other.ranks);
        self.incidents.extend(other.incidents);
        incident_list::limit(&mut self.incidents);
        self.clues.append(other.clues);
        self.logged_ranks.append(other.logged_ranks);
        self.watchdogs.append(other.watchdogs);
        self.joining = self.joining.take().into_iter().chain(other.joining).reduce(Joining::merged);
    }

    /// The errors that can have ended a process.
    pub fn errors(&self) -> impl Iterator<Item = &Incident> + Clone {
        self.incidents.iter().filter(|error| error.exit.is_none() && error.fatality < Fatality::Harmless)
    }

    pub fn exits(&self) -> impl Iterator<Item = &ExitMessage> {
        self.incidents.iter().filter_map(|incident| incident.exit.as_ref())
    }

    /// Scans what one process wrote. Incidents count their lines from 1.
    pub fn of_process<'a>(lines: impl Iterator<Item = &'a str> + Clone) -> Self {
        if !lines.clone().any(|line| OF_INTEREST.is_match(&*prefix::without_escapes(line))) {
            return Self::default();
        }
        let mut scanner = Scanner { is_one_process: true, ..Scanner::default() };
        for (number, line) in (1..).zip(lines) {
            for piece in line.split(['\r', '\n']) {
                scanner.read(number, piece);
            }
        }
        scanner.finish()
    }
}

/// A line as a terminal would show it.
pub fn as_shown(line: &str) -> String {
    let last = line.rsplit('\r').find(|piece| !piece.trim().is_empty()).unwrap_or_default();
    prefix::without_escapes(last).trim_end().to_owned()
}

#[derive(Default)]
struct Scanner {
    is_one_process: bool,
    parsers: BTreeMap<WriterId, ErrorParser>,
    incidents: IncidentList,
    last_lines: VecDeque<String>,
    /// How many more lines are parsed, even if they contain no match.
    lines_to_parse: u32,
    repeats: RepeatFilter,
    summary: Summary,
    /// faulthandler is printing the stack of a crash, innermost frame first.
    is_in_crash: bool,
    /// The current line is part of gpulaunch's own report, which does not count as activity of the job.
    is_in_report: bool,
    first_cuda: Option<String>,
    clues: Clues,
    job: JobSigns,
}

impl lines::LineConsumer for Scanner {
    fn first_of_interest(&mut self, text: &[u8]) -> Option<usize> {
        let mut start = 0;
        while self.lines_to_parse == 0 {
            start += OF_INTEREST_IN_BULK.find(&text[start..])?.start();
            match self.repeats.repeated(&text[start..]) {
                Some(length) => start += length,
                None => break,
            }
        }
        Some(start)
    }

    fn near_end(&mut self) {
        self.repeats.end();
    }

    fn line(&mut self, number: u64, line: &[u8]) {
        self.read(number, &String::from_utf8_lossy(line));
    }
}

impl Scanner {
    fn read(&mut self, number: u64, line: &str) {
        if line.is_empty() {
            return self.update_lines_to_parse(false);
        }
        self.repeats.count(line);
        let whole = prefix::without_escapes(line);
        let (writer, text) = prefix::strip(&whole);
        let phrase = if self.is_one_process { &OF_INTEREST } else { &OF_INTEREST_IN_BULK }.find(text);
        self.is_in_report = text.starts_with("gpulaunch: ") || (self.is_in_report && text.starts_with(' '));
        let line = ScannedLine { number, writer, text, is_of_interest: phrase.is_some() };
        if line.is_of_interest && !self.is_in_report {
            self.clues.record(number, text);
        }
        if !self.is_one_process && !self.is_in_report {
            self.job.read(line, &whole, || self.incidents.failure_start());
        }
        if let Some((_, place)) = line.split_at_phrase(FIRST_CUDA) {
            self.first_cuda = place.rsplit_once(", before").map(|(place, _)| place.to_owned());
        } else if !self.read_crash(text) {
            self.summary.is_at_root_cause |= line.split_at_phrase(ROOT_CAUSE).is_some();
            self.parse_line(line);
        }
        let is_new =
            phrase.is_some_and(|phrase| self.repeats.repeated(&text.as_bytes()[phrase.start()..]).is_none());
        self.update_lines_to_parse(is_new);
    }

    fn parse_line(&mut self, line: ScannedLine<'_>) {
        let mut parser = self.parsers.remove(&line.writer).unwrap_or_default();
        let mut found = Vec::new();
        let kind = parser.read(line, &mut found);
        let exit_message =
            line.is_of_interest.then(|| parser.exit_message_in(line.text, &mut found)).flatten();
        // Progress or an exit comes after every error that is still being parsed, so those errors are
        // recorded first.
        if exit_message.is_some() || kind.is_some_and(LineKind::shows_progress) {
            let is_concerned = |writer: &WriterId| exit_message.is_some() || writer.may_be(line.writer);
            for (_, other) in self.parsers.iter_mut().filter(|(writer, _)| is_concerned(writer)) {
                other.pause(&mut found);
            }
        }
        self.record(found);
        match (exit_message, kind) {
            (Some(exit_message), _) => self.read_exit_message(line, exit_message),
            (None, Some(kind)) if !self.is_in_report => self.record_ordinary_line(line, kind),
            (None, _) => {}
        }
        if self.parsers.len() >= MOST_WRITERS {
            self.close_parsers();
        }
        if !parser.is_blank() {
            self.parsers.insert(line.writer, parser);
        }
    }

    fn record(&mut self, mut found: Vec<Incident>) {
        found.sort_by_key(|incident| incident.line);
        for incident in found.into_iter().filter(|incident| !self.job.is_clean_up(incident)) {
            self.incidents.add(incident, self.is_one_process);
        }
    }

    fn record_ordinary_line(&mut self, line: ScannedLine<'_>, kind: LineKind) {
        self.incidents.record_ordinary_line(line, kind);
        if !self.is_one_process {
            self.job.record_ordinary_line(line, kind, self.incidents.is_waiting());
        }
        if !matches!(kind, LineKind::Noise | LineKind::Scheduler)
            && line.text.contains(char::is_alphanumeric)
            && !NOT_FINAL_OUTPUT.iter().any(|name| line.text.contains(name))
        {
            if self.last_lines.len() == LAST_LINES {
                self.last_lines.pop_front();
            }
            self.last_lines.push_back(line.text.to_owned());
        }
    }

    fn read_exit_message(&mut self, line: ScannedLine<'_>, exit_message: ExitMessage) {
        let exit_message =
            if exit_message.is_row { self.summary.read(exit_message) } else { Some(exit_message) };
        let Some(mut exit_message) = exit_message.filter(|exit_message| exit_message.status.is_some()) else {
            return;
        };
        self.summary.complete(&mut exit_message);
        self.job.complete_exit(&mut exit_message);
        // torchrun reports the first failure twice: at once, and with its rank and host at the end.
        let is_same = |exit: &&mut ExitMessage| {
            exit_message.is_row
                && exit.rank.is_none()
                && (exit.local_rank, exit.status) == (exit_message.local_rank, exit_message.status)
        };
        if let Some(first) = self.incidents.exits().find(is_same) {
            return first.complete(exit_message);
        }
        self.is_in_crash = line.text.starts_with("Fatal Python error");
        let last_lines = self.last_lines.iter().cloned().collect();
        let mut exit = Incident::of_exit(line.number, exit_message, last_lines);
        if self.is_in_crash {
            exit.writer = line.writer;
        }
        self.record(vec![exit]);
    }

    /// Whether the line is part of faulthandler's stacks.
    fn read_crash(&mut self, text: &str) -> bool {
        let is_part = ["Current thread", "Thread 0x", "Stack (most", "  File ", "  <no Python"];
        self.is_in_crash &= text.is_empty() || is_part.iter().any(|start| text.starts_with(start));
        if let Some(crash) = self.incidents.last_open().filter(|_| self.is_in_crash) {
            if text.starts_with("Current thread") {
                crash.frame = None;
            }
            crash.frame =
                crash.frame.take().or_else(|| traceback::frame_in(text).filter(traceback::is_user_code));
        }
        self.is_in_crash
    }

    fn update_lines_to_parse(&mut self, is_new: bool) {
        if is_new {
            self.lines_to_parse = LINES_AFTER_MATCH;
        } else if self.lines_to_parse == 0 {
            self.lines_to_parse = LINES_AFTER_REPEAT;
        } else if self.lines_to_parse == 1 {
            self.close_parsers();
            self.incidents.expire_unconfirmed();
            self.summary.is_at_root_cause = false;
            self.job.joining = None;
        }
        self.lines_to_parse = self.lines_to_parse.saturating_sub(1);
        let is_busy =
            self.incidents.is_waiting() || self.summary.is_at_root_cause || self.job.joining.is_some();
        if !is_busy && self.parsers.values().all(ErrorParser::is_idle) {
            self.lines_to_parse = 0;
        }
    }

    fn close_parsers(&mut self) {
        let mut found = Vec::new();
        for mut parser in std::mem::take(&mut self.parsers).into_values() {
            parser.close(&mut found);
        }
        self.record(found);
    }

    fn finish(mut self) -> Scan {
        self.close_parsers();
        if !self.is_one_process {
            self.incidents.forget_errors_before_steps(self.job.finished_at.is_some());
        }
        let (mut incidents, has_continued) = self.incidents.into_incidents();
        for incident in &mut incidents {
            incident.has_one_writer |= self.is_one_process;
            // Only a whole log shows that the job made no more progress without the thread.
            if !self.is_one_process && ends_needed_thread(incident) {
                incident.fatality = incident.fatality.min(Fatality::Logged);
            }
        }
        let JobSigns { logged_ranks, mut watchdogs, joining, finished_at, .. } = self.job;
        watchdogs.forget_before(incidents.first().map_or(0, |first| first.line));
        Scan {
            incidents,
            has_continued,
            has_finished: finished_at.is_some(),
            ranks: self.summary.ranks,
            first_cuda: self.first_cuda,
            clues: self.clues,
            logged_ranks,
            watchdogs,
            joining,
        }
    }
}

fn ends_needed_thread(incident: &Incident) -> bool {
    let is_background = |words| incident.stack.contains(words) || incident.headline().contains(words);
    incident.raised_in == RaisedIn::Thread
        && !incident.is_pipe_error()
        && !BACKGROUND_WORK.iter().any(is_background)
}
