//! Cuts the text of a log at the start of each attempt, and collects gpulaunch's messages on the way.

use std::io::{self, Read};

use memchr::{memchr_iter, memchr2, memmem, memrchr2};

use super::line::{MARK, OwnLine};
use super::report;
use super::timeline::{Message, Timeline};
use crate::diagnose::saved::decode::append;
use crate::diagnose::scan::prefix;
use crate::diagnose::writer::WriterId;

const BLOCK: usize = 256 * 1024;
/// No line of gpulaunch's is longer, with its prefixes.
const LONGEST_LINE: usize = 16 * 1024;
/// Of each message.
const MOST_ROWS: usize = 100;
/// Other processes can write between the rows of a message, but a message ends after this many such lines.
const MOST_OTHER_LINES: usize = 50;
/// How the lines of the stacks start. A progress bar can start with two spaces too.
const STALL_ROWS: &[&str] = &["  rank", "  (", "  hint: ", "      "];
/// Lines with these words come from the scheduler, and do not show that the job is running.
const SCHEDULER: &[&str] = &["slurmstepd", "srun: ", " CANCELLED AT "];

/// Reading it gives the text of one section. After [`Self::next_section`], it gives the next.
pub struct Sections<R> {
    input: R,
    has_more: bool,
    buffer: Vec<u8>,
    /// The bytes of `buffer` before `passed` have been read by the caller, and those before `examined` by us.
    passed: usize,
    examined: usize,
    /// The number of the line at `examined`.
    line: u64,
    /// The message that starts the next section, once the current section has ended.
    next: Option<OpenMessage>,
    open: Option<OpenMessage>,
    pub timeline: Timeline,
}

/// A message that may still get more rows.
struct OpenMessage {
    message: Message,
    /// What srun, a container runtime or a logger wrote before the first line.
    prefix: String,
    writer: WriterId,
    /// How many lines have come since the last row.
    other_lines: usize,
    /// The last line of this writer was a row.
    is_in_row: bool,
}

impl<R: Read> Sections<R> {
    pub fn new(input: R) -> Self {
        let (buffer, timeline) = Default::default();
        Self {
            input,
            has_more: true,
            buffer,
            passed: 0,
            examined: 0,
            line: 1,
            next: None,
            open: None,
            timeline,
        }
    }

    /// Returns the number of its first line, or `None` at the end of the log.
    pub fn next_section(&mut self) -> Option<u64> {
        self.timeline.add(self.next.take()?.message);
        Some(self.line)
    }

    /// Examines at least one more byte. Returns false at the end of the section.
    fn advance(&mut self) -> io::Result<bool> {
        while self.next.is_none() {
            let rest = &self.buffer[self.examined..];
            let whole_lines = match memrchr2(b'\n', b'\r', rest) {
                Some(end) => end + 1,
                None if !self.has_more || rest.len() > LONGEST_LINE => rest.len(),
                None => {
                    self.buffer.drain(..self.examined);
                    (self.passed, self.examined) = (0, 0);
                    self.has_more = append(&mut self.input, BLOCK, &mut self.buffer)?;
                    continue;
                }
            };
            if whole_lines == 0 {
                break;
            }
            self.examine(self.examined + whole_lines);
            return Ok(true);
        }
        self.close();
        Ok(false)
    }

    /// Examines the buffer up to `end`, or up to the end of a line that starts the next section.
    fn examine(&mut self, end: usize) {
        let mark = memmem::Finder::new(MARK);
        while self.examined < end && self.next.is_none() {
            let rest = &self.buffer[self.examined..end];
            let skipped = match self.open {
                Some(_) => 0,
                None if self.timeline.is_stalled() => 0,
                None => mark.find(rest).map_or(rest.len(), |found| {
                    memrchr2(b'\n', b'\r', &rest[..found]).map_or(0, |before| before + 1)
                }),
            };
            self.line += memchr_iter(b'\n', &rest[..skipped]).count() as u64;
            let rest = &rest[skipped..];
            let length = memchr2(b'\n', b'\r', rest).unwrap_or(rest.len());
            let is_counted = rest.get(length) == Some(&b'\n');
            self.examined = end.min(self.examined + skipped + length + 1);
            if length > 0 {
                // A progress bar that never ends its line can come before the message.
                let line = String::from_utf8_lossy(&rest[length.saturating_sub(LONGEST_LINE)..length]);
                let line = prefix::without_escapes(&line).trim_end().to_owned();
                self.read_line(&line);
            }
            self.line += u64::from(is_counted);
        }
    }

    fn read_line(&mut self, line: &str) {
        if self.open.as_mut().is_some_and(|open| open.add_row(line)) {
            return;
        }
        match line.split_once(MARK) {
            Some((before, heading)) => self.read_heading(before, heading.trim_start()),
            None if line.is_empty() || SCHEDULER.iter().any(|word| line.contains(word)) => {}
            None => match &mut self.open {
                Some(open) if open.other_lines < MOST_OTHER_LINES => open.other_lines += 1,
                _ => {
                    self.close();
                    self.timeline.add_output();
                }
            },
        }
    }

    fn read_heading(&mut self, before: &str, heading: &str) {
        self.close();
        let Some(kind) = OwnLine::read(heading) else { return };
        let slot = if kind.starts_attempt() { &mut self.next } else { &mut self.open };
        *slot = Some(OpenMessage {
            message: Message { kind, heading: heading.to_owned(), rows: Vec::new(), line: self.line },
            prefix: before.to_owned(),
            writer: prefix::strip(before).0,
            other_lines: 0,
            is_in_row: true,
        });
    }

    fn close(&mut self) {
        let Some(open) = self.open.take() else { return };
        self.timeline.add(open.message);
        if open.other_lines > 0 {
            self.timeline.add_output();
        }
    }
}

impl<R: Read> Read for Sections<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.passed == self.examined && !self.advance()? {
            return Ok(0);
        }
        let length = (&self.buffer[self.passed..self.examined]).read(buffer)?;
        self.passed += length;
        Ok(length)
    }
}

impl OpenMessage {
    /// Returns whether the line belongs to this message.
    fn add_row(&mut self, line: &str) -> bool {
        let Some(row) = self.without_prefix(line) else { return false };
        self.is_in_row = match self.message.kind {
            OwnLine::Failure(_) | OwnLine::Hang { .. } => {
                report::labelled(row).is_some() || (self.is_in_row && report::is_continuation(row))
            }
            OwnLine::Finding { .. } => row.starts_with("  hint: "),
            OwnLine::Summary { .. } => report::is_attempt(row),
            OwnLine::Stall { .. } => STALL_ROWS.iter().any(|start| row.starts_with(start)),
            _ => false,
        };
        if self.is_in_row {
            self.other_lines = 0;
            self.message.rows.extend((self.message.rows.len() < MOST_ROWS).then(|| row.to_owned()));
        }
        self.is_in_row
    }

    /// `None` if another process wrote the line.
    fn without_prefix<'a>(&self, line: &'a str) -> Option<&'a str> {
        if self.prefix.is_empty() {
            return Some(line);
        }
        let (writer, stripped) = prefix::strip(line);
        let like_first = prefix::strip_like(line, &self.prefix);
        let has_same_labels = (writer.task, writer.local_rank) == (self.writer.task, self.writer.local_rank);
        has_same_labels.then_some(if like_first == line { stripped } else { like_first })
    }
}
