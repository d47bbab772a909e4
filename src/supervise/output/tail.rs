//! The end of a rank's stream, for the failure report.

use std::collections::VecDeque;
use std::time::SystemTime;

use super::route::StdStream;
use crate::diagnose;
use crate::model::outcome::TailLine;

/// Room for a long traceback and the C++ frames that follow it.
const CAPACITY: usize = 128 * 1024;
const MAX_LINES: usize = 1000;
const MAX_LINE_BYTES: usize = 4096;

/// The bytes become lines only at the end, so that relaying stays cheap.
pub struct Tail {
    pub side: StdStream,
    bytes: VecDeque<u8>,
    written: u64,
    /// For each chunk that ended a line, and for the latest chunk: the total bytes written, and the time.
    marks: VecDeque<(u64, SystemTime)>,
    latest_ended_a_line: bool,
}

impl Tail {
    pub fn new(side: StdStream) -> Self {
        Self { side, bytes: VecDeque::new(), written: 0, marks: VecDeque::new(), latest_ended_a_line: false }
    }

    pub fn push(&mut self, chunk: &[u8], now: SystemTime) {
        let kept = &chunk[chunk.len().saturating_sub(CAPACITY)..];
        self.bytes.reserve_exact(CAPACITY - self.bytes.len());
        self.bytes.drain(..(self.bytes.len() + kept.len()).saturating_sub(CAPACITY));
        self.bytes.extend(kept);
        self.written += chunk.len() as u64;

        if !self.latest_ended_a_line {
            self.marks.pop_back();
        } else if self.marks.len() > MAX_LINES {
            self.marks.pop_front();
        }
        self.marks.push_back((self.written, now));
        self.latest_ended_a_line = memchr::memchr(b'\n', chunk).is_some();
    }

    /// Each line has the time of its last byte.
    pub fn into_lines(mut self) -> Vec<TailLine> {
        let mut end = self.written;
        let newest_first = self.bytes.make_contiguous().split_inclusive(|&byte| byte == b'\n').rev();
        let timed = |line: &[u8]| {
            let &(_, at) = self.marks.get(self.marks.partition_point(|&(written, _)| written < end))?;
            end -= line.len() as u64;
            Some(TailLine { at, text: last_drawn(line) })
        };
        let mut lines: Vec<_> = newest_first.take(MAX_LINES).filter_map(timed).collect();
        lines.reverse();
        lines
    }
}

/// Adds the lines of stdout if the rank's error is there, as after `2>&1`. The result is what the rank would
/// have left if both streams shared a pipe. Returns whether they were added.
pub fn add_stdout_with_error(tail: &mut Vec<TailLine>, stdout: Vec<TailLine>) -> bool {
    let has_error = diagnose::is_error_on_stdout(&stdout, tail);
    if has_error {
        tail.splice(..0, stdout);
        tail.sort_by_key(|line| line.at);
        tail.drain(..tail.len().saturating_sub(MAX_LINES));
    }
    has_error
}

/// The last version of a line that was redrawn with carriage returns.
fn last_drawn(line: &[u8]) -> String {
    let mut drawings = line.rsplit(|&byte| byte == b'\r' || byte == b'\n');
    let last = drawings.find(|drawing| !drawing.is_empty()).unwrap_or_default();
    String::from_utf8_lossy(&last[..last.len().min(MAX_LINE_BYTES)]).into_owned()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    /// Each line with the index of the chunk that gave it its time.
    fn lines_of<C: AsRef<[u8]>>(chunks: impl IntoIterator<Item = C>) -> Vec<(u64, String)> {
        let mut tail = Tail::new(StdStream::Stderr);
        for (second, chunk) in (0..).zip(chunks) {
            tail.push(chunk.as_ref(), UNIX_EPOCH + Duration::from_secs(second));
            assert!(tail.bytes.capacity() <= CAPACITY && tail.marks.len() <= MAX_LINES + 1);
        }
        let second = |line: &TailLine| line.at.duration_since(UNIX_EPOCH).unwrap().as_secs();
        tail.into_lines().into_iter().map(|line| (second(&line), line.text)).collect()
    }

    #[test]
    fn lines_are_put_together_as_a_terminal_would_show_them() {
        let chunks: [&[u8]; 5] = [b"a\nb", b"c", b"d\r\n\n", b"\r1%\r2%\n", b"\xffend"];
        let expected = [(0, "a"), (2, "bcd"), (2, ""), (3, "2%"), (4, "\u{fffd}end")];
        assert_eq!(lines_of(chunks), expected.map(|(at, text)| (at, text.to_owned())));
    }

    #[test]
    fn the_newest_lines_are_kept_even_if_written_byte_by_byte() {
        let text: String = (0..5000).map(|number| format!("{number:59}\n")).collect();
        let lines = lines_of(text.as_bytes().chunks(1));
        assert_eq!((lines.len(), lines[MAX_LINES - 1].1.trim()), (MAX_LINES, "4999"));
        assert_eq!((lines[0].0, lines[0].1.trim()), (4001 * 60 - 1, "4000"));
    }

    #[test]
    fn an_endless_line_is_cut() {
        let lines = lines_of(std::iter::repeat_n([b'x'; 65536], 20));
        assert_eq!(lines, [(19, "x".repeat(MAX_LINE_BYTES))]);
    }
}
