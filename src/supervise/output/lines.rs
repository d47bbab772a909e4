//! Prevents the lines of different ranks from being mixed. This module has no side effects.

use std::time::{Duration, Instant};

use memchr::{memchr, memchr_iter, memrchr};

/// No more than this of an unfinished line is held back.
const MAX_HELD_BYTES: usize = 64 * 1024;
/// An unfinished line is shown after this pause, which is longer than scheduling delays on a busy machine.
const PAUSE: Duration = Duration::from_millis(500);
/// On a terminal it may be a prompt that someone is waiting for.
const TERMINAL_PAUSE: Duration = Duration::from_millis(100);
/// A row of dots may grow without ever pausing. It is shown once no other stream has written for this long.
const SOLE_WRITER_DELAY: Duration = Duration::from_secs(2);
/// A progress bar does not end in a newline. On a terminal it is held only until one update is complete.
const TERMINAL_REDRAW: Duration = Duration::from_millis(20);

/// What has happened on a console since a stream last wrote to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConsoleState {
    /// The console ends with the start of this stream's line, so the rest need not be held back.
    LineIsOpen,
    /// No other stream has written since it last did.
    SoleWriter,
    OtherStreamWrote,
}

/// The unfinished line of one stream, held back so that no other stream's output lands inside it.
pub struct LineBuffer {
    on_terminal: bool,
    line: Option<HeldLine>,
}

struct HeldLine {
    bytes: Vec<u8>,
    sole_writer_since: Instant,
    show_at: Instant,
    /// Further output of a progress bar does not delay `show_at`.
    is_bar: bool,
}

impl LineBuffer {
    pub fn new(on_terminal: bool) -> Self {
        Self { on_terminal, line: None }
    }

    /// Returns what may be shown now: the held line with its continuation from `chunk`, and the
    /// part of `chunk` that follows that line.
    pub fn push<'a>(&mut self, chunk: &'a [u8], state: ConsoleState, now: Instant) -> (Vec<u8>, &'a [u8]) {
        if let (Some(line), ConsoleState::OtherStreamWrote) = (&mut self.line, state) {
            line.sole_writer_since = now;
        }
        let (length, sole_writer_since) =
            self.line.as_ref().map_or((0, now), |line| (line.bytes.len(), line.sole_writer_since));
        let shows_unfinished = state == ConsoleState::LineIsOpen
            || length + chunk.len() >= MAX_HELD_BYTES
            || now >= sole_writer_since + SOLE_WRITER_DELAY;
        let (mut ready, rest) = chunk.split_at(match memrchr(b'\n', chunk) {
            Some(newline) => newline + 1,
            None if shows_unfinished => chunk.len(),
            None => 0,
        });
        let mut released = Vec::new();
        if let Some(end) = split(ready).next().filter(|_| length > 0) {
            released = self.take();
            released.extend_from_slice(end);
            ready = &ready[end.len()..];
        }
        if !rest.is_empty() {
            self.hold(rest, now);
        }
        (released, ready)
    }

    fn hold(&mut self, piece: &[u8], now: Instant) {
        let empty = HeldLine { bytes: Vec::new(), sole_writer_since: now, show_at: now, is_bar: false };
        let line = self.line.get_or_insert(empty);
        line.bytes.extend_from_slice(piece);
        if !line.is_bar {
            line.is_bar = is_redrawn(piece);
            line.show_at = now
                + match (self.on_terminal, line.is_bar) {
                    (true, true) => TERMINAL_REDRAW,
                    (true, false) => TERMINAL_PAUSE,
                    (false, _) => PAUSE,
                };
        }
    }

    /// When the line is shown if no more output arrives.
    pub fn show_at(&self) -> Option<Instant> {
        self.line.as_ref().map(|line| line.show_at)
    }

    pub fn take(&mut self) -> Vec<u8> {
        self.line.take().map(|line| line.bytes).unwrap_or_default()
    }
}

/// One stream of one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId {
    pub attempt: u32,
    pub stream: usize,
}

/// Whether a console is in the middle of a line, and which stream wrote that line.
pub struct Cursor {
    on_terminal: bool,
    open: Option<OpenLine>,
    /// The stream that wrote last, whether that has been shown or not.
    last_writer: Option<StreamId>,
}

#[derive(Clone, Copy)]
struct OpenLine {
    stream_id: StreamId,
    is_bar: bool,
}

impl Cursor {
    pub fn new(on_terminal: bool) -> Self {
        Self { on_terminal, open: None, last_writer: None }
    }

    /// Records that `stream_id` has written.
    pub fn record_write(&mut self, stream_id: StreamId) -> ConsoleState {
        match self.last_writer.replace(stream_id) {
            _ if self.is_in_line_of(stream_id) => ConsoleState::LineIsOpen,
            Some(last) if last == stream_id => ConsoleState::SoleWriter,
            _ => ConsoleState::OtherStreamWrote,
        }
    }

    fn is_in_line_of(&self, stream_id: StreamId) -> bool {
        self.open.is_some_and(|line| line.stream_id == stream_id)
    }

    /// The bytes that move the cursor to the start of a line.
    pub fn end_line(&mut self) -> &'static [u8] {
        if self.open.take().is_some() { b"\n" } else { b"" }
    }

    /// Adds `piece` to `out`: on a new line if another stream's line is open, and with `prefix` on each line.
    pub fn place(&mut self, stream_id: StreamId, prefix: &[u8], piece: &[u8], out: &mut Vec<u8>) {
        let continues = self.is_in_line_of(stream_id);
        // The bars of several ranks draw over each other, as they do without gpulaunch, and do not scroll.
        let draws_over =
            self.on_terminal && piece.starts_with(b"\r") && self.open.is_some_and(|line| line.is_bar);
        if !continues && !draws_over {
            out.extend_from_slice(self.end_line());
        }

        let last_line = &piece[memrchr(b'\n', piece).map_or(0, |newline| newline + 1)..];
        let was_bar = last_line.len() == piece.len() && self.open.is_some_and(|line| line.is_bar);
        self.open =
            (!last_line.is_empty()).then(|| OpenLine { stream_id, is_bar: was_bar || is_redrawn(last_line) });

        if prefix.is_empty() {
            return out.extend_from_slice(piece);
        }
        for (index, line) in split(piece).enumerate() {
            if index > 0 || !continues {
                out.extend_from_slice(prefix);
            }
            out.extend_from_slice(line);
        }
    }
}

/// Each line with its newline, and the unfinished one if there is one.
pub fn split(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (mut newlines, mut start) = (memchr_iter(b'\n', bytes), 0);
    std::iter::from_fn(move || {
        let line = &bytes[start..newlines.next().map_or(bytes.len(), |newline| newline + 1)];
        start += line.len();
        (!line.is_empty()).then_some(line)
    })
}

fn is_redrawn(line: &[u8]) -> bool {
    memchr(b'\r', line).is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::ConsoleState::{LineIsOpen, OtherStreamWrote, SoleWriter};
    use super::*;

    /// What a console holds after these pieces, each with the number of its stream.
    fn placed(on_terminal: bool, prefix: &str, pieces: &[(usize, &str)]) -> String {
        let (mut cursor, mut out) = (Cursor::new(on_terminal), Vec::new());
        for &(stream, piece) in pieces {
            cursor.place(StreamId { attempt: 0, stream }, prefix.as_bytes(), piece.as_bytes(), &mut out);
        }
        String::from_utf8(out).unwrap()
    }

    fn shown(held: &mut LineBuffer, chunk: &[u8], state: ConsoleState, now: Instant) -> Vec<u8> {
        let (released, following) = held.push(chunk, state, now);
        [&released, following].concat()
    }

    #[test]
    fn only_another_stream_ends_an_open_line() {
        assert_eq!(placed(false, "", &[(0, "a"), (0, "b\n"), (1, "c")]), "ab\nc");
        assert_eq!(placed(false, "", &[(0, "a"), (1, "c\n"), (0, "b\n")]), "a\nc\nb\n");
        assert_eq!(placed(false, ">", &[(0, "a"), (0, "b\n\nc"), (1, "d\n")]), ">ab\n>\n>c\n>d\n");
    }

    #[test]
    fn bars_draw_over_bars_and_only_on_a_terminal() {
        let bars = [(0, "\r1%"), (0, "|"), (1, "\r2%"), (0, "loss\n")];
        assert_eq!(placed(true, "", &bars), "\r1%|\r2%\nloss\n");
        assert_eq!(placed(false, "", &bars), "\r1%|\n\r2%\nloss\n");
        assert_eq!(placed(true, "", &[(0, "(Pdb) "), (1, "\r2%")]), "(Pdb) \n\r2%");
    }

    #[test]
    fn an_unfinished_line_is_shown_after_a_pause_and_a_bar_without_one() {
        for (on_terminal, pause, redraw) in [(false, PAUSE, PAUSE), (true, TERMINAL_PAUSE, TERMINAL_REDRAW)] {
            let (start, mut held) = (Instant::now(), LineBuffer::new(on_terminal));
            let later = start + Duration::from_millis(10);
            assert_eq!(shown(&mut held, b"a\nb", SoleWriter, start), b"a\n");
            assert_eq!(held.show_at(), Some(start + pause));
            assert_eq!(shown(&mut held, b".", SoleWriter, later), b"");
            assert_eq!(held.show_at(), Some(later + pause));
            assert_eq!(shown(&mut held, b"\nc\n\r1%", SoleWriter, start), b"b.\nc\n");
            assert_eq!(shown(&mut held, b"|", SoleWriter, later), b"");
            assert_eq!(held.show_at(), Some(start + redraw));
            assert_eq!((held.take(), held.show_at()), (b"\r1%|".to_vec(), None));
            assert_eq!(shown(&mut held, b"\r2%", LineIsOpen, later), b"\r2%");
        }
    }

    #[test]
    fn a_line_that_never_pauses_is_shown_only_while_no_other_stream_writes() {
        let (start, mut held) = (Instant::now(), LineBuffer::new(false));
        for (halves, state) in
            (0..).zip([SoleWriter, SoleWriter, OtherStreamWrote, OtherStreamWrote, SoleWriter])
        {
            assert_eq!(shown(&mut held, b".", state, start + SOLE_WRITER_DELAY / 2 * halves), b"");
        }
        assert_eq!(shown(&mut held, b".", SoleWriter, start + SOLE_WRITER_DELAY / 2 * 5), b"......");
    }

    #[test]
    fn a_long_line_is_not_held_whole() {
        let mut held = LineBuffer::new(false);
        assert_eq!(shown(&mut held, &[b'x'; MAX_HELD_BYTES - 1], OtherStreamWrote, Instant::now()), b"");
        assert_eq!(shown(&mut held, b"x", OtherStreamWrote, Instant::now()).len(), MAX_HELD_BYTES);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn lines_come_out_whole_and_in_order_however_they_are_cut(
            writes in prop::collection::vec((0..3_usize, prop::collection::vec(prop_oneof![Just(b'\n'), any::<u8>()], 1..9)), 0..60),
        ) {
            let mut cursor = Cursor::new(false);
            let mut streams = [0, 1, 2].map(|_| (LineBuffer::new(false), Vec::new()));
            let (mut console, now) = (Vec::new(), Instant::now());
            for (stream, chunk) in writes.into_iter().chain((0..3).map(|stream| (stream, b"\n".to_vec()))) {
                let (held, written) = &mut streams[stream];
                written.extend_from_slice(&chunk);
                let stream_id = StreamId { attempt: 0, stream };
                let ready = shown(held, &chunk, cursor.record_write(stream_id), now);
                cursor.place(stream_id, &[stream as u8], &ready, &mut console);
            }
            for (stream, (_, written)) in streams.iter().enumerate() {
                let own: Vec<_> = split(&console).filter_map(|line| line.strip_prefix(&[stream as u8])).collect();
                prop_assert_eq!(&own.concat(), written);
            }
        }
    }
}
