//! Python's tracebacks, as the interpreter, rich and IPython print them.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::interleaved;
use crate::diagnose::incident::RaisedIn;
use crate::diagnose::pattern::pattern;
use crate::model::failure::UserFrame;

pub const HEADER: &str = "Traceback (most recent call last)";
pub const FRAME_OPENING: &str = "File \"";

/// After this many lines without a frame, the traceback is dropped: it was only a stack, or its end is
/// missing.
const MOST_LINES_AFTER_FRAME: u32 = 40;
const LONGEST_FRAME: usize = 1024;
const INNERMOST_FRAMES: usize = 12;
/// In the script that pip writes for a package's command, the call is on one of these lines.
const CALL_IN_COMMAND_SCRIPT: RangeInclusive<u32> = 6..=12;

/// A frame whose path contains one of these is not in the user's code.
const LIBRARIES: &[&str] = &[
    "site-packages/",
    "site-packages\\",
    "dist-packages/",
    "/lib/python",
    "/lib64/python",
    "\\lib\\",
    "python/ray/",
    "bin/torchrun",
    "bin/accelerate",
    "bin/deepspeed",
    // These are often installed from a checkout.
    "/src/accelerate/",
    "/src/transformers/",
    "/accelerate/commands/",
    "/deepspeed/launcher/",
    "/deepspeed/runtime/",
    "/deepspeed/utils/",
];

/// The top-level entries of the torch package. The folder name "torch" is not enough, because users give
/// their own folders that name too.
const IN_TORCH: &[&str] = &[
    "_",
    "amp/",
    "ao/",
    "autograd/",
    "cuda/",
    "distributed/",
    "distributions/",
    "functional.py",
    "fx/",
    "jit/",
    "multiprocessing/",
    "nn/",
    "optim/",
    "serialization.py",
    "storage.py",
    "tensor.py",
    "utils/",
];

/// The first function in the traceback of an uncaught exception. The traceback of a caught exception begins
/// at its `try`.
const ENTRIES: &[&str] = &["<module>", "_run_module_as_main"];

/// The interpreter puts a comma before "in", and faulthandler does not.
static FRAME: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"File "(?<file>[^"]+)", ?line ?(?<line>[0-9]+)(?:,? ?in ?(?<function>\S+))?"#)
});

/// Matched against text without spaces, because rich wraps the lines in its box at spaces.
static BOXED_FRAME: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(?<file>.+):(?<line>[0-9]+)in(?<function>[\w<>.]+)$"));

static NOTEBOOK_FRAME: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x)^(?:File\ |Cell\ |Input\ )?
          (?<file> In\ ?\[[0-9]*\] | <ipython-input-[^>]*> | \S+\.(?:py|pyx|ipynb) )
          (?: (?::|,\ line\ ) (?<line>[0-9]+) )? (?: ,?\ in\ (?<function>[\w<>.]+) )?",
    )
});

/// The line that rich or IPython points at.
static POINTED: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(?:❱|>|-+>) *(?<line>[0-9]+) (?<source>.*)"));

static EXCEPTION: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x-u)^(?:
            (?:[A-Za-z_]\w*\.)* (?:[A-Z_]\w*)? (?:Error|Exception|Interrupt|Exit|Iteration|Group)
          | (?:[A-Za-z_]\w*\.(?:<locals>\.)?)+ (?:[A-Z_]\w* | \w*error | timeout)
        )(?:\(\w+\))?(?::\ |:?$)",
    )
});

/// Without a traceback, only a usual class name with a message in words counts: "MeanError: 0.25" does not.
/// Python's own complaints about its command line have no traceback either.
static LONE_EXCEPTION: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x-u)^(?:\w+\.)* (?:[A-Z]\w+Error | (?:[A-Z]\w+)?Exception) :\ (?:[\x22'\[/] | [\x20-/:-~]* (?:[A-Za-z]{2}[\ :,.] | [a-z]{4}))
          | ^(?:\w+\.)* [A-Z]\w+Error :\ [45][0-9]{2}\ (?:Client|Server)\ Error
          | ^[\w/.-]*python[0-9.]*:\ (?:can't\ open\ file | No\ module\ named | Error\ while\ finding)",
    )
});

/// A user's exception class can have any name, so this pattern is used only directly below a frame.
static CLASS: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?-u)^[A-Z]\w*[a-z]\w*(?:: |$)"));

pub fn is_exception(line: &str) -> bool {
    EXCEPTION.is_match(line)
}

/// Whether the line is an exception, even with no traceback above it.
pub fn is_lone_exception(line: &str) -> bool {
    LONE_EXCEPTION.is_match(line)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Style {
    #[default]
    Plain,
    Boxed,
    Notebook,
}

/// The part of a traceback that a line is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Stack,
    Exception,
    /// It may be an exception of a class with an unusual name.
    LikeException,
    /// Unrelated output in the middle of the traceback.
    OtherOutput,
}

/// A traceback that is being read.
#[derive(Debug, Default)]
pub struct Traceback {
    pub style: Style,
    /// Whether the first frame is the program's entry point. Unknown before the first frame.
    pub from_entry: Option<bool>,
    pub raised_in: RaisedIn,
    /// The innermost frame in the user's own code.
    pub frame: Option<UserFrame>,
    /// The last frames of any code.
    innermost: VecDeque<UserFrame>,
    /// The next line of source belongs to the last frame.
    wants_source: bool,
    frame_indent: usize,
    /// The start of a frame whose line was wrapped.
    unfinished: String,
    lines_since_frame: u32,
}

impl Traceback {
    /// Starts at a header, given what comes before [`HEADER`] on its line.
    pub fn after(before: &str) -> Self {
        let style = match before.trim_end() {
            edge if edge.ends_with(['─', '\u{fffd}']) || edge.ends_with("--") => Style::Boxed,
            name if before.ends_with("  ") && CLASS.is_match(name.trim_start()) => Style::Notebook,
            _ => Style::Plain,
        };
        // Ray's raylet prints the errors of workers that could not start.
        let raised_in = if before.contains("(raylet") { RaisedIn::Child } else { RaisedIn::Main };
        Self { style, raised_in, ..Self::default() }
    }

    /// The prefix that the traceback's other lines will have, given the text before its header.
    pub fn prefix_in(&self, before: &str) -> String {
        match (self.style, before.strip_suffix("+ Exception Group ")) {
            (Style::Plain, Some(prefix)) => format!("{prefix}| "),
            (Style::Plain, None) => before.to_owned(),
            (Style::Boxed, _) => before.rsplit_once(['╭', '┌']).map_or("", |(prefix, _)| prefix).to_owned(),
            (Style::Notebook, _) => String::new(),
        }
    }

    pub fn is_of_notebook(&self) -> bool {
        let is_cell =
            |frame: &UserFrame| frame.file.contains("ipykernel") || frame.file.starts_with("<ipython");
        self.style == Style::Notebook || self.frame.as_ref().is_some_and(is_cell)
    }

    /// The text of [`Incident::stack`](crate::diagnose::incident::Incident::stack).
    pub fn stack(&self) -> String {
        let mut stack = String::new();
        for frame in &self.innermost {
            stack.extend([&frame.file, " in ", frame.function.as_deref().unwrap_or("?"), "\n"]);
            stack.extend(frame.source.iter().flat_map(|source| ["  ", source, "\n"]));
        }
        stack
    }

    pub fn is_abandoned(&self) -> bool {
        self.lines_since_frame > MOST_LINES_AFTER_FRAME
    }

    pub fn read(&mut self, line: &str) -> Part {
        let text = line.trim();
        let indent = line.len() - line.trim_start().len();
        self.lines_since_frame += 1;
        let is_stack = match self.style {
            Style::Plain => self.read_plain(line, indent),
            Style::Boxed => self.read_boxed(text),
            Style::Notebook => self.read_notebook(text),
        };
        let is_outdented = indent == 0 || indent < self.frame_indent;
        let is_class = || (self.lines_since_frame <= 3 || self.style != Style::Plain) && CLASS.is_match(text);
        if is_stack || !is_outdented {
            Part::Stack
        } else if is_exception(text) {
            Part::Exception
        } else if is_class() {
            Part::LikeException
        } else {
            Part::OtherOutput
        }
    }

    fn read_plain(&mut self, line: &str, indent: usize) -> bool {
        let mut whole = std::mem::take(&mut self.unfinished);
        let continues =
            !whole.is_empty() && indent <= 1 && !is_exception(line) && whole.len() < LONGEST_FRAME;
        if continues {
            whole.push_str(line);
        } else if line.trim_start_matches([' ', '\t', '>', '^', '~']).starts_with(FRAME_OPENING) {
            self.frame_indent = indent;
            line.clone_into(&mut whole);
        } else {
            if std::mem::take(&mut self.wants_source) && indent > self.frame_indent {
                self.set_source(line);
            }
            return false;
        }
        let frame = frame_in(&whole);
        // Only a syntax error's frame has no function.
        if frame.as_ref().is_none_or(|frame| frame.function.is_none()) {
            self.unfinished = whole;
        }
        if let Some(frame) = frame {
            self.enter(frame);
        }
        true
    }

    fn read_boxed(&mut self, text: &str) -> bool {
        let Some(inside) = text.strip_prefix(['│', '|']) else {
            return text.starts_with(['╰', '└', '+']);
        };
        let inside = inside.trim_end_matches(['│', '|']).trim();
        self.lines_since_frame = 0;
        let is_source = inside.starts_with(|c: char| c.is_ascii_digit()) && self.unfinished.is_empty();
        if self.read_pointed(inside)
            || is_source
            || inside.is_empty()
            || self.unfinished.len() > LONGEST_FRAME
        {
            self.unfinished.clear();
        } else {
            self.unfinished.extend(inside.split(' '));
            if let Some(frame) = BOXED_FRAME.captures(&self.unfinished).map(|found| frame_of(&found)) {
                self.unfinished.clear();
                self.enter(frame);
            }
        }
        true
    }

    fn read_notebook(&mut self, text: &str) -> bool {
        let frame = NOTEBOOK_FRAME.captures(text).map(|found| frame_of(&found));
        frame.map(|frame| self.enter(frame)).is_some()
            || self.read_pointed(text)
            || text.starts_with(|c: char| c.is_ascii_digit())
    }

    fn read_pointed(&mut self, text: &str) -> bool {
        let Some(found) = POINTED.captures(text) else { return false };
        if std::mem::take(&mut self.wants_source) {
            if let Some(frame) = self.innermost.back_mut() {
                frame.line = frame.line.or(found["line"].parse().ok());
            }
            self.set_source(found["source"].trim_start_matches(['│', ' ']));
        }
        true
    }

    fn enter(&mut self, frame: UserFrame) {
        self.lines_since_frame = 0;
        if self.from_entry.is_none() {
            self.raised_in = match frame.function.as_deref() {
                Some("_bootstrap_inner") => RaisedIn::Thread,
                Some("_bootstrap") if frame.file.ends_with("process.py") => RaisedIn::Child,
                _ => self.raised_in,
            };
        }
        self.from_entry
            .get_or_insert_with(|| frame.function.as_deref().is_none_or(|name| ENTRIES.contains(&name)));
        self.wants_source = true;
        if is_user_code(&frame) {
            self.frame = Some(frame.clone());
        }
        if self.innermost.len() == INNERMOST_FRAMES {
            self.innermost.pop_front();
        }
        self.innermost.push_back(frame);
    }

    fn set_source(&mut self, source: &str) {
        // Ray leaves the markers below a line of source that it has removed.
        let is_marker = source.chars().all(|c| matches!(c, ' ' | '^' | '~'));
        let Some(frame) = self.innermost.back_mut().filter(|_| !is_marker) else { return };
        frame.source = Some(interleaved::source(source).to_owned());
        if is_user_code(frame) {
            self.frame = Some(frame.clone());
        }
    }
}

pub fn frame_in(line: &str) -> Option<UserFrame> {
    FRAME.captures(line).map(|found| frame_of(&found))
}

/// From the groups `file`, `line` and `function`.
pub fn frame_of(found: &Captures<'_>) -> UserFrame {
    UserFrame {
        file: found["file"].to_owned(),
        line: found.name("line").and_then(|line| line.as_str().parse().ok()),
        function: found.name("function").map(|name| name.as_str().to_owned()),
        source: None,
    }
}

pub fn is_user_code(frame: &UserFrame) -> bool {
    let is_generated = frame.file.starts_with('<') && !frame.file.starts_with("<ipython");
    // The frames of Cython code have the paths that they had when their package was built.
    let is_compiled = [".pyx", ".pxi"].iter().any(|extension| frame.file.ends_with(extension));
    let is_in_torch = frame
        .file
        .rsplit_once("/torch/")
        .is_some_and(|(_, rest)| IN_TORCH.iter().any(|name| rest.starts_with(name)));
    let is_in_library = LIBRARIES.iter().any(|place| frame.file.contains(place));
    let is_command = frame.file.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['.', '/']))
        && frame.line.is_some_and(|line| CALL_IN_COMMAND_SCRIPT.contains(&line));
    !(is_generated || is_compiled || is_in_torch || is_in_library || is_command)
}
