//! Parses the errors in the lines of one writer: tracebacks with chained exceptions, C++ aborts and known
//! phrases.

use super::chain::ChainLink;
use super::forms::LineForms;
use super::line_kind::LineKind;
use super::mention::{lone_exception, mention};
use super::traceback::{self, FRAME_OPENING, HEADER, Part, Style, Traceback};
use super::{interleaved, prefix, shell};
use crate::diagnose::assertion;
use crate::diagnose::exit_message::ExitMessage;
use crate::diagnose::incident::{Fatality, Incident};
use crate::diagnose::pattern::number;
use crate::diagnose::signatures::ErrorRole;
use crate::diagnose::writer::WriterId;

const LONGEST_MESSAGE: usize = 4096;
const MOST_MESSAGE_LINES: usize = 12;
/// The lines below an exception that was only printed are more likely to show that the job went on.
const MOST_LINES_OF_MENTION: usize = 3;
const LONGEST_CHAIN: u64 = 1000;

const ABORT: &str = "what():";

/// torch's distributed checkpoint raises one rank's exception on every rank, and quotes its traceback. This follows
/// the header of that traceback.
const CHECKPOINT_RANK: &str = " (RANK ";

/// Ray prints this in place of the header of a worker's traceback, often inside the driver's exception.
static RAY_HEADER: LineForms = LineForms::new(&[("() (pid=", r"ray::.*\(\) \(pid=(?<pid>[0-9]+)")]);

/// Any exception is found near another match and at the end of a log. These are found anywhere.
const COMMON_EXCEPTIONS: &[&str] = &[
    "AssertionError: ",
    "AttributeError: ",
    "ImportError: ",
    "IndexError: ",
    "KeyError: ",
    "NotFoundError: ",
    "OSError: ",
    "RuntimeError: ",
    "TypeError: ",
    "ValueError: ",
    "ray.exceptions.",
];

/// Phrases in the line before a traceback that show how fatal it is.
const ANNOUNCEMENTS: &[(&str, Fatality)] = &[
    ("Exception ignored", Fatality::Harmless),
    ("Exception in thread", Fatality::Harmless),
    ("Error in atexit", Fatality::Harmless),
    ("Error in sitecustomize", Fatality::Harmless),
    ("Error processing line ", Fatality::Harmless),
    ("--- Logging error ---", Fatality::Harmless),
    ("exception was never retrieved", Fatality::Harmless),
    ("Could not load bitsandbytes native library", Fatality::Harmless),
    ("bitsandbytes library load error", Fatality::Harmless),
    ("Error executing job with overrides", Fatality::Certain),
    ("terminated with the following error", Fatality::Certain),
    (" Error Snippet]", Fatality::Certain),
];

/// The phrases that an error can start with, apart from those of signatures.
pub fn openings() -> impl Iterator<Item = &'static str> {
    // Only the word "Traceback", because rich prints the rest of the header in another colour.
    let structure = ["Traceback", FRAME_OPENING, ABORT].into_iter().chain(RAY_HEADER.phrases());
    structure.chain(COMMON_EXCEPTIONS.iter().copied()).chain(shell::FORMS.phrases())
}

/// One line, without its known prefixes.
#[derive(Clone, Copy)]
pub struct ScannedLine<'a> {
    pub number: u64,
    pub writer: WriterId,
    pub text: &'a str,
    /// It contains the first phrase of a signature or of an exit message.
    pub is_of_interest: bool,
}

impl<'a> ScannedLine<'a> {
    /// Splits the line at one of the searched phrases. A line without any match is not searched again.
    pub fn split_at_phrase(&self, phrase: &str) -> Option<(&'a str, &'a str)> {
        if self.is_of_interest { self.text.split_once(phrase) } else { None }
    }
}

#[derive(Debug, Default)]
pub struct ErrorParser {
    reading: Option<OpenTraceback>,
    /// The last error, while its message may continue or another exception may be chained to it.
    error: Option<Incident>,
    /// Another exception is about to be chained to `error`.
    link: Option<ChainLink>,
    /// The exceptions that led to the one that is being read.
    earlier: Option<(Incident, ChainLink)>,
    /// An unknown prefix that the lines of the current traceback have.
    prefix: String,
    announced: Announced,
    /// The worker that a launcher has named as the owner of the next traceback.
    quoted: Option<WriterId>,
}

/// What the text directly before a traceback shows about it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Announced {
    #[default]
    No,
    As(Fatality),
    /// A logged error, as `logger.exception` prints it.
    AsError,
    /// A phrase such as "retrying", or a warning's log prefix on the traceback's own lines.
    AsHandled,
}

#[derive(Debug, Default)]
struct OpenTraceback {
    traceback: Traceback,
    line: u64,
    announced: Announced,
    /// How many exceptions are still expected. The tracebacks of ranks without a prefix can be interleaved.
    headers: u32,
    /// The Ray worker that raised it.
    pid: Option<u32>,
    checkpoint_rank: Option<u32>,
}

impl ErrorParser {
    pub fn is_idle(&self) -> bool {
        self.reading.is_none() && self.error.is_none() && self.earlier.is_none()
    }

    /// Whether the parser has no state, so that it can be dropped.
    pub fn is_blank(&self) -> bool {
        self.is_idle() && self.announced == Announced::No && self.quoted.is_none()
    }

    /// Adds the errors that `line` completes to `found`. Returns the line's kind if it is not part of an
    /// error.
    pub fn read(&mut self, line: ScannedLine<'_>, found: &mut Vec<Incident>) -> Option<LineKind> {
        if let Some((before, _)) = line.split_at_phrase(HEADER) {
            self.start(line, before, found);
            return None;
        }
        if let Some(header) = line.is_of_interest.then(|| RAY_HEADER.matches(line.text).next()).flatten() {
            self.enter_ray_worker(line, number(&header, "pid"), found);
            return None;
        }
        let line = ScannedLine { text: prefix::strip_like(line.text, &self.prefix), ..line };
        if line.text.trim().is_empty() {
            return None;
        }
        if line.is_of_interest && line.text.contains(assertion::OPENING) {
            self.read_assertion(line, found);
            return None;
        }
        // A log that was cut, or a syntax error, has frames and no header.
        if self.reading.is_none() && line.text.trim_start().starts_with(FRAME_OPENING) {
            // An indented line above it is the source of another frame, and not a part of the last error.
            if let Some(error) = &mut self.error
                && let Some(end) = error.text.rfind('\n').filter(|end| error.text[end + 1..].starts_with(' '))
            {
                error.text.truncate(end);
            }
            self.close(found);
            self.reading = Some(OpenTraceback { line: line.number, ..OpenTraceback::default() });
        }
        if self.read_traceback(line, found) { None } else { self.read_other(line, found) }
    }

    pub fn close(&mut self, found: &mut Vec<Incident>) {
        found.extend(self.take_error().or_else(|| Some(self.earlier.take()?.0)));
        self.link = None;
    }

    /// Adds the current error to `found`, unless another exception is about to be chained to it.
    pub fn pause(&mut self, found: &mut Vec<Incident>) {
        if self.reading.is_none() && self.link.is_none() {
            self.close(found);
        }
    }

    /// The exit message in the line that was just read.
    pub fn exit_message_in(&mut self, line: &str, found: &mut Vec<Incident>) -> Option<ExitMessage> {
        let exit_message = ExitMessage::read(line)?;
        // Launchers report some exits as exceptions. The script's own `subprocess.run` raises the same
        // exception.
        let is_from_script =
            |error: &Incident| error.frame.is_some() && error.text.contains("CalledProcessError");
        if self.error.as_ref().is_some_and(is_from_script) {
            return None;
        }
        self.error.take_if(|error| error.text == line.trim());
        self.pause(found);
        if exit_message.status.is_none() {
            let local_rank = exit_message.local_rank.filter(|_| exit_message.rank.is_none());
            let worker = WriterId { rank: exit_message.rank, local_rank, ..WriterId::default() };
            self.quoted = (worker != WriterId::default()).then_some(worker);
        }
        Some(exit_message)
    }

    /// Starts a traceback, given what comes before its header on the line.
    fn start(&mut self, line: ScannedLine<'_>, before: &str, found: &mut Vec<Incident>) {
        // torchrun's summary names a rank whether or not it has a traceback to quote.
        let is_from_spawn = self.announced == Announced::As(Fatality::Certain);
        self.quoted.take_if(|_| !is_from_spawn && !before.ends_with("traceback : "));
        let is_from_loader_worker = before.ends_with("Original ");
        let is_quoted = is_from_loader_worker || self.quoted.is_some();
        if let Some(reading) = self.reading.as_mut().filter(|reading| reading.can_be_joined() && !is_quoted) {
            reading.headers += 1;
            return;
        }
        let announced = match (std::mem::take(&mut self.announced), LineKind::of(before)) {
            _ if self.quoted.is_some() => Announced::As(Fatality::Certain),
            (Announced::No, LineKind::WarningOrInfo) => Announced::AsHandled,
            (Announced::No, kind) => Announced::by(kind),
            (announced, _) => announced,
        };
        let traceback = Traceback::after(before);
        if !is_quoted {
            self.prefix = traceback.prefix_in(before);
        }
        let mut reading =
            OpenTraceback { traceback, line: line.number, announced, headers: 1, ..OpenTraceback::default() };
        // A checkpoint that is saved while another exception is handled must not replace that exception.
        reading.checkpoint_rank = checkpoint_rank(line.text).filter(|_| self.earlier.is_none());
        let is_inner = is_from_loader_worker || reading.checkpoint_rank.is_some();
        let is_wrapper = |outer: &mut Incident| {
            is_inner || outer.headline().contains("ExceptionGroup") || announces_traceback(outer)
        };
        if let Some(outer) = self.error.take_if(|outer| self.link.is_none() && is_wrapper(outer)) {
            // A DataLoader, Ray or a task group raises an exception again. The inner traceback is the useful one.
            (reading.announced, reading.line) = (Announced::As(outer.fatality), outer.line);
            reading.traceback.frame = outer.frame;
        } else if let Some(link) = self.link.take() {
            self.earlier = self.take_error().map(|earlier| (earlier, link));
            if self.earlier.as_ref().is_some_and(|(earlier, _)| earlier.fatality == Fatality::Harmless) {
                // The whole chain then belongs to a thread or a destructor, unless it starts at the program's
                // entry point.
                reading.announced = Announced::AsHandled;
            }
        } else {
            self.close(found);
        }
        self.reading = Some(reading);
    }

    /// The worker's frames continue the driver's traceback, if there is one.
    fn enter_ray_worker(&mut self, line: ScannedLine<'_>, pid: Option<u32>, found: &mut Vec<Incident>) {
        if self.reading.as_ref().is_none_or(|reading| reading.traceback.is_abandoned()) {
            let prefix = self.prefix.clone();
            self.start(line, "", found);
            if let Some(((earlier, _), reading)) = self.earlier.as_ref().zip(self.reading.as_mut()) {
                (reading.announced, self.prefix) = (Announced::As(earlier.fatality), prefix);
            }
        }
        if let Some(reading) = &mut self.reading {
            reading.pid = pid;
            reading.traceback.style = Style::Plain;
        }
    }

    /// Whether the line is part of the current traceback.
    fn read_traceback(&mut self, line: ScannedLine<'_>, found: &mut Vec<Incident>) -> bool {
        self.reading.take_if(|reading| reading.traceback.is_abandoned());
        let Some(reading) = &mut self.reading else { return false };
        let separated = interleaved::exception(line.text);
        let (text, copies) =
            separated.as_ref().map_or((line.text, 1), |(text, copies)| (text.as_str(), *copies));
        let is_exception = match reading.traceback.read(text) {
            Part::Stack => {
                found.extend(stall_in(line));
                return line.split_at_phrase(ABORT).is_none();
            }
            Part::Exception => true,
            Part::LikeException => reading.headers > 0 && is_unusual_exception(text.trim()),
            Part::OtherOutput => false,
        };
        if is_exception {
            let quoted = self.quoted.take().unwrap_or_default();
            let writer = WriterId {
                rank: quoted.rank.or(line.writer.rank),
                task: line.writer.task,
                local_rank: quoted.local_rank.or(line.writer.local_rank),
                pid: reading.pid.or(line.writer.pid),
            };
            found.extend(self.error.take().map(Incident::recognised));
            self.error = Some(Incident {
                line: reading.line,
                writer,
                raised_in: reading.traceback.raised_in,
                frame: reading.traceback.frame.clone(),
                stack: reading.traceback.stack(),
                checkpoint_rank: reading.checkpoint_rank,
                in_notebook: reading.traceback.is_of_notebook(),
                ..incident(line, reading.fatality(line.writer), text.trim())
            });
            reading.headers = reading.headers.saturating_sub(copies);
            self.reading.take_if(|reading| reading.headers == 0);
        }
        is_exception
    }

    /// A kernel prints its assertion once for each thread. Only the first is kept, with its wrapped lines.
    fn read_assertion(&mut self, line: ScannedLine<'_>, found: &mut Vec<Incident>) {
        if !self.error.as_ref().is_some_and(|error| error.headline().contains(assertion::OPENING)) {
            self.close(found);
            let fatality =
                if line.text.contains("Assertion") { Fatality::Logged } else { Fatality::Harmless };
            self.error = Some(incident(line, fatality, line.text.trim()));
        }
    }

    fn read_other(&mut self, line: ScannedLine<'_>, found: &mut Vec<Incident>) -> Option<LineKind> {
        let text = line.text.trim();
        let kind = LineKind::of(line.text);
        self.link = ChainLink::of(text).or(self.link);
        if self.link.is_some() && kind == LineKind::Plain {
            return None;
        }
        if let Some(error) = line.is_of_interest.then(|| shell::error_in(line.text)).flatten() {
            self.pause(found);
            let ScannedLine { number, writer, .. } = line;
            found.push(Incident { line: number, error_line: number, text_line: number, writer, ..error });
            return None;
        }
        let is_handled = matches!(self.announced, Announced::AsHandled | Announced::As(Fatality::Harmless))
            || self.error.as_ref().is_some_and(|error| error.fatality == Fatality::Harmless);
        let announcement = ANNOUNCEMENTS.iter().find(|(words, _)| text.contains(words));
        self.announced = announcement.map_or(Announced::by(kind), |(_, fatality)| Announced::As(*fatality));
        let abort = line.split_at_phrase(ABORT).map(|(_, message)| message.trim());
        let is_new = abort.is_some() || announcement.is_some() || text.starts_with("terminate called");
        let continues = |error: &&mut Incident| {
            // An indented list below "Error(s) in loading state_dict:" can contain any text.
            let is_item = line.text.starts_with(['\t', ' '])
                && kind != LineKind::ProgressBar
                && error.headline().ends_with(':');
            (kind == LineKind::Plain || is_item)
                && !is_new
                && (error.text.ends_with(':')
                    || !(traceback::is_exception(text) || traceback::is_lone_exception(text)))
        };
        if let Some(error) = self.error.as_mut().filter(continues) {
            let most_lines = if error.fatality == Fatality::Mentioned {
                MOST_LINES_OF_MENTION
            } else {
                MOST_MESSAGE_LINES
            };
            if error.text.len() < LONGEST_MESSAGE && error.text.lines().count() < most_lines {
                error.text.extend([if line.text.starts_with(['\t', ' ']) { "\n " } else { "\n" }, text]);
                return None;
            }
            // A chained exception can follow a message of any length.
            if error.frame.is_some() && line.number < error.line + LONGEST_CHAIN {
                return Some(kind);
            }
        }
        // Another rank's line in the middle of a chain does not end it.
        if self.reading.is_none() || self.error.is_some() {
            self.close(found);
        }
        let lone_exception = || lone_exception(line, kind).filter(|_| !is_handled);
        match (abort, mention(line, kind).or_else(lone_exception)) {
            (Some(message), _) => {
                self.error = Some(incident(line, Fatality::Certain, &format!("{ABORT} {message}")))
            }
            (None, Some(fatality)) if traceback::is_exception(text) => {
                let separated = interleaved::exception(text);
                self.error =
                    Some(incident(line, fatality, separated.as_ref().map_or(text, |(text, _)| text)));
            }
            (None, Some(fatality)) => found.push(incident(line, fatality, text).recognised()),
            (None, None) => return Some(kind),
        }
        None
    }

    fn take_error(&mut self) -> Option<Incident> {
        let mut error = self.error.take()?.recognised();
        if let Some((earlier, link)) = self.earlier.take() {
            error.follow(earlier, link);
        }
        Some(error)
    }
}

impl Announced {
    fn by(kind: LineKind) -> Self {
        match kind {
            LineKind::ErrorRecord => Self::AsError,
            LineKind::Recovery => Self::AsHandled,
            _ => Self::No,
        }
    }
}

impl OpenTraceback {
    fn can_be_joined(&self) -> bool {
        self.headers > 0 && self.traceback.style == Style::Plain && !self.traceback.is_abandoned()
    }

    fn fatality(&self, writer: WriterId) -> Fatality {
        let from_entry = self.traceback.from_entry.unwrap_or(true) || self.traceback.style == Style::Notebook;
        match (self.announced, from_entry) {
            (Announced::As(fatality), _) => fatality,
            (Announced::AsHandled, false) => Fatality::Harmless,
            (_, false) => Fatality::Logged,
            // torch puts the rank on a traceback from `sys.excepthook`.
            (_, true) if writer.rank.is_some() => Fatality::Certain,
            (Announced::No, true) => Fatality::Likely,
            (Announced::AsError | Announced::AsHandled, true) => Fatality::Logged,
        }
    }
}

fn checkpoint_rank(header: &str) -> Option<u32> {
    header.rsplit_once(CHECKPOINT_RANK)?.1.trim_end().strip_suffix(')')?.parse().ok()
}

/// Whether the next traceback is the rest of an unknown exception's message, as in "RuntimeError: the worker failed:".
fn announces_traceback(error: &Incident) -> bool {
    !error.stack.is_empty()
        && !error.text.contains('\n')
        && error.message().ends_with(':')
        && error.clone().recognised().signature.is_none()
}

/// Whether the text is an exception with an unusual class name. "Epoch: 3" has the same form, so a line that
/// looks like progress counts only if its name is in CamelCase, as in "NanLoss: at step 3".
fn is_unusual_exception(text: &str) -> bool {
    let (name, message) = text.split_once(": ").unwrap_or((text, ""));
    let is_class = name.matches(char::is_uppercase).count() > 1 && !message.starts_with(char::is_numeric);
    match LineKind::of(text) {
        LineKind::Plain => true,
        LineKind::TrainingStep | LineKind::Recovery | LineKind::Finished => is_class,
        _ => false,
    }
}

fn incident(line: ScannedLine<'_>, fatality: Fatality, text: &str) -> Incident {
    Incident {
        line: line.number,
        error_line: line.number,
        text_line: line.number,
        writer: line.writer,
        has_one_writer: line.writer.rank.is_some(),
        fatality,
        text: text.to_owned(),
        ..Incident::default()
    }
}

/// A frame can show where a job was stuck, which explains why it was stopped.
fn stall_in(line: ScannedLine<'_>) -> Option<Incident> {
    line.split_at_phrase(FRAME_OPENING)?;
    let frame = incident(line, Fatality::Harmless, line.text.trim());
    Some(frame.recognised()).filter(|frame| frame.role() == ErrorRole::Stall)
}
