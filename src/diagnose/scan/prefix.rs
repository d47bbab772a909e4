//! Removes the prefixes and escape codes that terminals, launchers and loggers add to a line.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

use crate::diagnose::pattern::{number, pattern};
use crate::diagnose::writer::WriterId;

static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
    // Colour codes, also in the forms that syslog, `less`, `repr` and a copy from a terminal leave; titles and links; other control
    // characters; a byte order mark.
    pattern(
        r"(?:\x1b|#033|\^\[|\\x1b|␛)\[[0-9;?]*[A-Za-z]|\u{fffd}?\[(?:[0-2];)?(?:3[0-9]|[0-2])m|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b\(B|\x00|\u{feff}",
    )
});

static RANK: LazyLock<Regex> = LazyLock::new(|| pattern(r"\[[rR]ank ?[0-9]+\]: ?"));

static LABEL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^(?: {0,4}[0-9]{1,5}:(?: |$)|\[[a-z_]*[0-9]+\]:|\[[0-9]+\] |\[(?:[0-9]+,)?[0-9]+\]<std(?:out|err)>:)",
    )
});

static STAMP: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x)^(?:
            \[? (?: [0-9]{4}[-/][0-9]{2}[-/][0-9]{2}[T_\ ] | [A-Z][a-z]{2}\ +[0-9]+\  )?
                [0-9]{2}:[0-9]{2}:[0-9]{2} (?:[.,][0-9]+)? (?:Z|[+-][0-9]{2}:?[0-9]{2})? \]? :? (?:\ \|)?
                (?:\ std(?:out|err)\ [FP])?              # as Kubernetes stores it
          | \[\ *[0-9]+\.[0-9]+\]                        # seconds since the start
          | \[pod/[^\]]*\]
        )(?:[\ \t]|$)",
    )
});

/// Ray and vLLM: "(Worker pid=77, ip=10.0.0.1)" or "(Worker rank=1 pid=77)".
static PROCESS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^\((?:[\w.]*(?:\(\w*\))? ?)(?:rank=(?<rank>[0-9]+) )?pid=(?<pid>[0-9]+)[^)]*\)(?:[ \t]|$)")
});

/// Ray adds this to a line that it shows once for several workers.
const RAY_REPEATS: &str = " [repeated ";

/// tqdm's "[00:01<00:02, 3.1it/s, loss=0.5]".
static BAR_END: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\[[0-9:]+<[0-9:?]+, +[0-9.?]+ ?[A-Za-z]+/[A-Za-z]+(?:, [^\[\]]*)?\]"));

pub fn without_escapes(line: &str) -> Cow<'_, str> {
    ESCAPE.replace_all(line, "")
}

/// The writer of a line, and what it wrote.
pub fn strip(mut line: &str) -> (WriterId, &str) {
    let mut writer = WriterId::default();
    // torch's prefix can be anywhere in the line, after another prefix or an unfinished progress bar.
    let torch = RANK.find(line);
    loop {
        if let Some(stamp) = STAMP.find(line) {
            line = &line[stamp.end()..];
        } else if let Some(label) = LABEL.find(line).filter(|label| !RANK.is_match(label.as_str())) {
            // torchrun's `--tee` writes "[default3]:".
            let has_role = label.as_str().ends_with("]:") && label.as_str().contains(char::is_alphabetic);
            let number = if has_role { &mut writer.local_rank } else { &mut writer.task };
            *number = number.or(last_number(label.as_str()));
            line = &line[label.end()..];
        } else if let Some(process) = line.starts_with('(').then(|| PROCESS.captures(line)).flatten() {
            (writer.pid, writer.rank) = (number(&process, "pid"), number(&process, "rank").or(writer.rank));
            line = &line[process.get_match().end()..];
            line = line.rsplit_once(RAY_REPEATS).map_or(line, |(once, _)| once);
        } else if let Some(rank) = torch.and_then(|_| RANK.find(line)) {
            writer.rank = last_number(rank.as_str());
            line = &line[rank.end()..];
        } else if let Some(rest) = after_bar(line) {
            line = rest;
        } else {
            return (writer, line);
        }
    }
}

/// A progress bar ends without a newline, so the next output of any process is on the same line.
fn after_bar(line: &str) -> Option<&str> {
    let rest = &line[BAR_END.find(line)?.end()..];
    (!rest.trim().is_empty()).then_some(rest)
}

fn last_number(text: &str) -> Option<u32> {
    text.rsplit(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
}

/// Removes an unknown prefix, given the prefix of an earlier line as an example. The numbers in them may
/// differ.
pub fn strip_like<'a>(line: &'a str, example: &str) -> &'a str {
    let is_digit = |c: char| c.is_ascii_digit();
    let (mut rest, mut example) = (line, example);
    while let Some(wanted) = example.chars().next() {
        if is_digit(wanted) && rest.starts_with(is_digit) {
            (rest, example) = (rest.trim_start_matches(is_digit), example.trim_start_matches(is_digit));
        } else if let Some(after) = rest.strip_prefix(wanted) {
            (rest, example) = (after, &example[wanted.len_utf8()..]);
        } else {
            return if rest.is_empty() && example.trim().is_empty() { rest } else { line };
        }
    }
    rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_name_the_writer() {
        for (line, rank, task, local_rank) in [
            ("  text", None, None, None),
            ("[rank3]:   text", Some(3), None, None),
            ("[default1]:[rank9]:   text", Some(9), None, Some(1)),
            (" 12:   text", None, Some(12), None),
            ("2: [default1]:  text", None, Some(2), Some(1)),
            ("[1,5]<stderr>:  text", None, Some(5), None),
            ("2026-01-02T03:04:05.678Z stderr F   text", None, None, None),
            ("[2026-01-02 03:04:05,678] 2: [rank4]:   text", Some(4), Some(2), None),
            ("node7: [rank2]:   text", Some(2), None, None),
            (" 40%|##  | 4/10 [00:01<00:02][rank1]:   text", Some(1), None, None),
            ("3:  40%|##  | 4/10 [00:01<00:02,  3.10it/s, loss=2]  text", None, Some(3), None),
        ] {
            assert_eq!(strip(line), (WriterId { rank, task, local_rank, pid: None }, "  text"), "{line}");
        }
    }

    #[test]
    fn the_prefixes_of_ray_and_vllm_name_a_process() {
        for (line, rank) in [
            ("(Worker pid=77, ip=10.0.0.1)   text [repeated 3x across cluster]", None),
            ("(Worker rank=1 pid=77)   text", Some(1)),
            ("(pid=77) [rank2]:   text", Some(2)),
        ] {
            assert_eq!(
                strip(line),
                (WriterId { rank, pid: Some(77), ..WriterId::default() }, "  text"),
                "{line}"
            );
        }
    }

    #[test]
    fn an_unknown_prefix_is_removed_if_only_its_numbers_differ() {
        assert_eq!(strip_like("job-12  |   File", "job-3  | "), "  File");
        assert_eq!(strip_like("job-12  |", "job-3  | "), "");
        assert_eq!(strip_like("ValueError: x", "job-3  | "), "ValueError: x");
    }
}
