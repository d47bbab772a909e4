//! Keeps the scan fast if a log repeats the same warning or traceback millions of times.
//!
//! Parsing a line costs ten times as much as searching it. So after a fixed number of parsed lines, a match
//! whose text keeps repeating is skipped.

use memchr::memchr2;

const EXACT_LINES: u64 = 100_000;
/// How many times the same text is still parsed after [`EXACT_LINES`] lines.
const MOST_REPEATS: u8 = 16;
/// Texts are counted by their hash, so memory is bounded.
const SLOTS: usize = 1 << 12;
/// How many bytes of a line are compared, starting at the matched phrase.
const COMPARED_BYTES: usize = 200;

#[derive(Debug)]
pub struct RepeatFilter {
    exact_lines_left: u64,
    counts: Vec<u8>,
}

impl Default for RepeatFilter {
    fn default() -> Self {
        Self { exact_lines_left: EXACT_LINES, counts: vec![0; SLOTS] }
    }
}

impl RepeatFilter {
    /// A long line counts as several.
    pub fn count(&mut self, line: &str) {
        self.exact_lines_left =
            self.exact_lines_left.saturating_sub(line.len().div_ceil(COMPARED_BYTES) as u64);
    }

    /// Turns the filter off for the rest of the log.
    pub fn end(&mut self) {
        self.exact_lines_left = u64::MAX;
    }

    /// If the line at the start of `text` has repeated too often, returns how many bytes to skip. Digits are
    /// ignored in the comparison.
    pub fn repeated(&mut self, text: &[u8]) -> Option<usize> {
        if self.exact_lines_left > 0 {
            return None;
        }
        let text = &text[..text.len().min(COMPARED_BYTES)];
        let compared = &text[..memchr2(b'\n', b'\r', text).unwrap_or(text.len())];
        let letters = compared.iter().filter(|byte| !byte.is_ascii_digit());
        let hash = letters.fold(0_usize, |hash, byte| hash.wrapping_mul(31).wrapping_add(usize::from(*byte)));
        let counts = &mut self.counts[hash % SLOTS];
        *counts = counts.saturating_add(1);
        (*counts > MOST_REPEATS).then_some(compared.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repeats_in_the_middle_of_a_long_log_are_skipped() {
        let mut filter = RepeatFilter::default();
        let skipped = |filter: &mut RepeatFilter| {
            (0..100).filter_map(|step| filter.repeated(format!("killed {step}\nnext").as_bytes())).count()
        };
        assert_eq!(skipped(&mut filter), 0);
        (0..EXACT_LINES).for_each(|_| filter.count("a line"));
        assert_eq!(skipped(&mut filter), 100 - usize::from(MOST_REPEATS));
        assert_eq!(
            (filter.repeated(b"killed 7\nnext"), filter.repeated(b"killed by signal")),
            (Some(8), None)
        );
        filter.end();
        assert_eq!(skipped(&mut filter), 0);
    }
}
