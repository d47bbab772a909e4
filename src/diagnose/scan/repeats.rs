//! Keeps a log fast that repeats the same warning or traceback millions of times.
//!
//! Parsing a line costs ten times as much as searching it. So once a log has had its share of parsed
//! lines, a phrase that keeps coming back in the same words is no longer a reason to parse.

use memchr::memchr2;

const EXACT_LINES: u64 = 100_000;
/// How often the same words count after that.
const MOST_REPEATS: u8 = 16;
/// Words are told apart by a hash, so memory is bounded.
const SLOTS: usize = 1 << 12;
/// How much of a line, from the phrase on, tells it from others.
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

    /// From now on, everything counts again.
    pub fn end(&mut self) {
        self.exact_lines_left = u64::MAX;
    }

    /// If the words that `text` starts with have come too often, how long they are. Numbers do not count.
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
    fn only_repeats_in_the_middle_of_a_long_log_are_passed_over() {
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
