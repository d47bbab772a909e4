//! The form that failure reports and hang reports share: a right-aligned label in front of each section.

use anstyle::{AnsiColor, Style};

use crate::text::printable;

/// The width of the labels in a hang report, which is enough for "rank 8191".
pub const HANG_LABEL: usize = 9;
/// Text from a log is never wrapped, so that it can be searched for, but it is cut after this many characters.
const QUOTE: usize = 300;

pub const BOLD: Style = Style::new().bold();
pub const RED: Style = AnsiColor::Red.on_default().bold();
pub const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
pub const CYAN: Style = AnsiColor::Cyan.on_default().bold();

/// A label, its style and its lines.
pub type Section<'a> = (&'a str, Style, Vec<String>);

/// Each row ends with a newline. The labels are right-aligned in `width` columns.
pub fn rows(sections: &[Section<'_>], width: usize) -> impl Iterator<Item = String> {
    sections.iter().flat_map(move |(label, style, lines)| {
        lines.iter().enumerate().map(move |(index, line)| match index {
            0 => format!("{style}{label:>width$}:{style:#} {line}\n"),
            _ => format!("{:width$}  {line}\n", ""),
        })
    })
}

pub fn quote(text: &str) -> String {
    let text = text.replace('\t', " ");
    match text.char_indices().nth(QUOTE) {
        Some((cut, _)) => format!("{} ...", printable(&text[..cut])),
        None => printable(&text),
    }
}
