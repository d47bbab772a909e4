//! Fits text to a terminal.

use unicode_width::UnicodeWidthStr;

use crate::report::without_colour;
use crate::text::count;

const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";
const ELLIPSIS: &str = "...";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Screen {
    pub columns: usize,
    pub rows: usize,
}

impl Screen {
    /// How many rows the text takes, if its long lines wrap.
    pub(super) fn rows_for(self, text: &str) -> usize {
        without_colour(text).lines().map(|line| length(line).div_ceil(self.columns).max(1)).sum()
    }
}

/// Replaces the screen's content with as much of `text` as fits. It changes no mode of the terminal, so
/// nothing has to be restored after Ctrl-C.
pub fn frame(text: &str, screen: Screen) -> String {
    // The cursor stays on the last row.
    let mut free = screen.rows.saturating_sub(1);
    let is_complete = screen.rows_for(text) <= free;
    free = free.saturating_sub(usize::from(!is_complete));
    let mut frame = HOME.to_owned();
    let mut lines = text.split_inclusive('\n').peekable();
    while let Some(line) = lines.next_if(|line| screen.rows_for(line) <= free) {
        let rows = screen.rows_for(line);
        free -= rows;
        // Each row is cleared before it is written, because clearing after a full row erases its last column.
        frame += &format!(
            "{}{CLEAR_LINE}{}{line}",
            format!("{CLEAR_LINE}\n").repeat(rows - 1),
            "\x1b[A".repeat(rows - 1)
        );
    }
    frame += CLEAR_BELOW;
    if !is_complete {
        frame +=
            &cut(&format!("({} more; run without --watch)", count(lines.count(), "line")), screen.columns);
        frame += "\n";
    }
    frame
}

/// In columns. A Chinese or Japanese character takes two.
pub(super) fn length(text: &str) -> usize {
    text.width()
}

/// `text` has no colour.
pub(super) fn cut(text: &str, width: usize) -> String {
    if length(text) <= width {
        return text.to_owned();
    }
    let ellipsis = &ELLIPSIS[..width.min(ELLIPSIS.len())];
    let starts = text.char_indices().map(|(end, _)| &text[..end]);
    let start = starts.take_while(|start| length(start) + ellipsis.len() <= width).last();
    [start.unwrap_or_default(), ellipsis].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_take_two_columns() {
        assert_eq!(Screen { columns: 4, rows: 9 }.rows_for("学習中\n"), 2);
        assert_eq!(
            [cut("学習の途中", 8), cut("学習の途中", 10), cut("train.py", 2)],
            ["学習...", "学習の途中", ".."]
        );
    }
}
