//! Separates the copies of a line that several ranks printed at the same moment.
//!
//! Python writes an exception in pieces: the module, the class, a colon and the message. The pieces of several
//! processes mix, as in "KeyErrorKeyError: : 'a''a'".

use std::sync::LazyLock;

use regex::Regex;

use super::traceback::{FRAME_OPENING, is_exception};
use crate::diagnose::pattern::pattern;

const MOST_COPIES: usize = 16;
/// A shorter text can repeat by chance.
const SHORTEST_COPY: usize = 6;
/// Copies of a message can differ in their numbers, so only this many bytes at their starts are compared.
const COMPARED_BYTES: usize = 16;

static NAME: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?-u)^(?<module>[\w.]*\.)?(?<class>[A-Z]\w*?(?:Error|Exception|Interrupt))"));

/// If `line` holds several copies of an exception, returns one of them, and how many it holds.
pub fn exception(line: &str) -> Option<(String, u32)> {
    let Some(own) = without_other_traceback(line) else { return first_copy(line) };
    first_copy(&own).or(Some((own, 1)))
}

/// An exception without the pieces of a traceback that another process was still printing: a frame, or the markers
/// below a line of source, which Python writes one by one.
fn without_other_traceback(line: &str) -> Option<String> {
    let before_frame = line.split_once(&format!("  {FRAME_OPENING}")).map_or(line, |(before, _)| before);
    let text = before_frame.trim_start_matches([' ', '^', '~']);
    let (name, _) = text.split_once(':')?;
    let has_markers = before_frame.trim_start().starts_with(['^', '~']) || name.ends_with('^');
    let own = if has_markers { text.replace('^', "") } else { text.to_owned() };
    let is_mixed = has_markers || (before_frame.len() < line.len() && !line.starts_with(' '));
    (is_mixed && is_exception(own.trim_end())).then(|| own.trim_end().to_owned())
}

fn first_copy(line: &str) -> Option<(String, u32)> {
    let found = NAME.captures(line)?;
    let class = &found["class"];
    let module = found.name("module").map(|module| one_copy(module.as_str().trim_end_matches('.'), 1));
    let name = module.map_or_else(|| class.to_owned(), |module| format!("{module}.{class}"));
    let (mut message, mut names, mut colons) = (&line[found[0].len()..], 1, 0);
    loop {
        if let Some(rest) = message.strip_prefix(&name).or_else(|| message.strip_prefix(class)) {
            (message, names) = (rest, names + 1);
        } else if let Some(rest) = message.strip_prefix(": ").or((message == ":").then_some("")) {
            (message, colons) = (rest, colons + 1);
        } else {
            break;
        }
    }
    let is_mixed = names > 1 || colons > 1;
    if colons == 0 && !is_mixed {
        return None;
    }
    let start = message.get(..COMPARED_BYTES).unwrap_or(message);
    let glued = message.match_indices(&name).find(|(at, _)| {
        let rest = message[at + name.len()..].trim_start_matches([':', ' ']);
        !message[..*at].ends_with(' ')
            && (rest.is_empty() || rest.starts_with(start.get(..3).unwrap_or(start)))
    });
    let next_start = message.match_indices(start).nth(1).filter(|_| is_mixed && !start.is_empty());
    let end = glued.into_iter().chain(next_start).map(|(at, _)| at).min().unwrap_or(message.len());
    let copy = one_copy(&message[..end], if is_mixed { 1 } else { SHORTEST_COPY });
    let copies = names.max(colons) + u32::from(glued.is_some());
    (is_mixed || copy.len() < message.len())
        .then(|| (format!("{name}: {copy}").trim_end().to_owned(), copies))
}

/// A later line of an error, without the copy that another process wrote directly behind it: of that line, or of
/// the error's `headline`.
pub fn later_line<'a>(line: &'a str, headline: &str) -> &'a str {
    let message = headline.split_once(": ").map_or("", |(_, message)| message);
    let starts = [line, headline, message].into_iter().filter(|text| text.len() >= COMPARED_BYTES);
    let starts = starts.map(|text| &text[..text.floor_char_boundary(COMPARED_BYTES)]);
    let copies = starts.flat_map(|start| line.match_indices(start)).map(|(at, _)| &line[..at]);
    let can_end = |own: &&str| own.ends_with(|c: char| c.is_alphanumeric() || ".)".contains(c));
    copies.filter(can_end).min_by_key(|own| own.len()).unwrap_or(line)
}

/// One copy of a frame's line of source.
pub fn source(line: &str) -> &str {
    let line = line.split_once(&format!("  {FRAME_OPENING}")).map_or(line, |(own, _)| own).trim();
    match line.split_once("    ") {
        Some((first, rest)) if rest.trim_start().starts_with(first) => first,
        _ => one_copy(line, SHORTEST_COPY),
    }
}

fn one_copy(text: &str, shortest: usize) -> &str {
    let lengths = (2..=MOST_COPIES)
        .rev()
        .filter(|copies| text.len().is_multiple_of(*copies))
        .map(|copies| text.len() / copies);
    let mut starts = lengths.filter(|length| *length >= shortest).filter_map(|length| text.get(..length));
    starts.find(|start| text.trim_start_matches(start).is_empty()).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_copy_of_an_exception_is_kept() {
        for (line, expected) in [
            ("KeyErrorKeyError: : 'a''a'", "KeyError: 'a'"),
            ("KeyError: KeyError'a'", "KeyError: 'a'"),
            ("KeyError: 'a'KeyError", "KeyError: 'a'"),
            ("OSError: bad fileOSError: bad file", "OSError: bad file"),
            ("OSError: bad filebad filebad file", "OSError: bad file"),
            ("OSErrorOSError: : ", "OSError:"),
            ("^^ ^OSError^^: ^bad file^^", "OSError: bad file"),
            ("OSError^: bad file", "OSError: bad file"),
            ("OSError:   File \"a.py\", line 1, in f", "OSError:"),
            (
                "torchtorch..MyErrorMyError: : no memory left on GPU 0no memory left on GPU 1",
                "torch.MyError: no memory left on GPU 0",
            ),
        ] {
            assert_eq!(exception(line).map(|(copy, _)| copy).as_deref(), Some(expected), "{line}");
        }
    }

    #[test]
    fn an_exception_that_was_printed_once_is_left_alone() {
        for line in [
            "KeyError: 1111",
            "KeyError",
            "KeyError: Caught KeyError in a worker",
            "MyErrorCode: 3",
            "OSError: é",
            "TypeError: unsupported operand type(s) for ^: 'str' and 'int'",
        ] {
            assert_eq!(exception(line), None, "{line}");
        }
    }

    #[test]
    fn one_copy_of_a_later_line_is_kept() {
        let (headline, own) = ("SomeLongNameError: the call has failed", "no route to node 1");
        for copy in ["", "no route to node 2", "the call has failed", headline] {
            assert_eq!(later_line(&format!("{own}{copy}"), headline), own);
        }
        for once in ["so the call has failed", "xééééééééé"] {
            assert_eq!(later_line(once, headline), once);
        }
    }

    #[test]
    fn one_copy_of_a_source_line_is_kept() {
        for line in [
            "    main()",
            "        main()main()",
            "    main()    main()",
            "    main()  File \"a.py\", line 1",
        ] {
            assert_eq!(source(line), "main()", "{line}");
        }
        assert_eq!(source("x = 1    # one"), "x = 1    # one");
    }
}
