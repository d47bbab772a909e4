//! The failures that are recognised by their text, each with its cause and a hint.
//!
//! `docs/troubleshooting.md` is generated from these tables.

mod communication;
mod files;
mod gpu;
mod host;
mod launchers;
mod matching;
mod packages;
mod processes;
mod script;
mod setup;
mod signature;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use crate::facts::gpu::xid_fault;

pub use self::communication::{
    COLLECTIVE_MISMATCH, COLLECTIVE_TIMEOUT, FAILED_OR_TIMED_OUT, HANG, LEFT_EARLY, NCCL_ERROR,
    NCCL_INTERFACES, NCCL_WARNING, STORE_GONE, WORKER_FAILED,
};
pub use self::gpu::{CUDA_IN_FORK, CUDA_OOM, DEVICE_ASSERT, GARBAGE_IN_FORK, GPU_FAULT, GPU_OCCUPIED};
pub use self::host::{HOST_OOM, KILLED, LOADER_WORKER_DIED, SHARED_MEMORY};
pub use self::launchers::{DEBUGGER_PORT, OWN_WORKERS, OWN_WORKERS_FIX, SERVER_PORT};
use self::matching::{ErrorText, opening, without_spaces};
pub use self::processes::{
    CHILD_DIED, COMMAND_NOT_FOUND, JOB_SCRIPT, OPTION_AS_COMMAND, SEVERAL_LAUNCHERS, STUCK_JOINING,
    WINDOWS_LINE_ENDS,
};
pub use self::signature::{ErrorRole, GpuRelation, Signature, SpecialCase};

/// If a text matches several signatures, the one with the lower role is chosen, then the earlier entry.
pub const SECTIONS: &[(&str, &[&Signature])] = &[
    ("On the GPU", gpu::SIGNATURES),
    ("Driver, devices and installation", setup::SIGNATURES),
    ("Host memory, limits and signals", host::SIGNATURES),
    ("Scripts that conflict with the launcher", launchers::SIGNATURES),
    ("The job script and its processes", processes::SIGNATURES),
    ("Between ranks", communication::SIGNATURES),
    ("In the script", script::SIGNATURES),
    ("Packages and extensions", packages::SIGNATURES),
    ("Models, data and checkpoints", files::SIGNATURES),
];

const XID: &str = "Xid ";

impl Signature {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        SECTIONS.iter().flat_map(|(_, signatures)| signatures.iter().copied())
    }

    pub fn named(code: &str) -> Option<&'static Self> {
        Self::all().find(|signature| signature.code == code)
    }

    /// Whether a faulty network link can cause it.
    pub fn is_communication_failure(&self) -> bool {
        matches!(self.role, ErrorRole::Timeout | ErrorRole::ConnectionLost) || *self == NCCL_ERROR
    }

    pub fn of_signal(signal: i32) -> Option<&'static Self> {
        Self::all().find(|signature| signature.signals.contains(&signal))
    }

    /// The most specific signature that matches a line which is not known to be an exception.
    pub fn of_text(line: &str) -> Option<&'static Self> {
        let (signature, _) = MATCHER.best(line, "", |signature| !signature.only_in_exceptions)?;
        Some(signature)
    }

    /// The most specific signature that matches an error whose traceback ends with the frames in `stack`, and
    /// the line of the error that best shows the match.
    pub fn of_error<'a>(text: &'a str, stack: &str) -> Option<(&'static Self, Option<&'a str>)> {
        MATCHER.best(text, stack, |_| true)
    }

    /// `evidence` is the error with its clues. `signal` is the one that ended the process.
    pub fn special_case(&self, evidence: &str, stack: &str, signal: Option<i32>) -> Option<&SpecialCase> {
        let error = ErrorText::new(evidence, stack);
        self.special_cases.iter().find(|case| {
            signal.is_some_and(|signal| case.signals.contains(&signal))
                || case.patterns.iter().any(|pattern| error.matches(pattern))
        })
    }
}

/// The phrases to search a log for. A line that contains none of them is no clue, and matches a signature only as
/// part of an exception.
pub fn openings() -> impl Iterator<Item = &'static str> {
    let in_any_line = Signature::all().filter(|signature| !signature.only_in_exceptions);
    let patterns = in_any_line.flat_map(|signature| signature.patterns);
    patterns.map(|pattern| opening(pattern)).chain(clues()).chain([XID])
}

fn clues() -> impl Iterator<Item = &'static str> {
    Signature::all().flat_map(|signature| signature.clues).copied().chain([NCCL_INTERFACES])
}

/// The phrase that makes `line` a clue.
pub fn clue_in(line: &str) -> Option<&'static str> {
    static CLUES: LazyLock<Vec<&str>> = LazyLock::new(|| clues().collect());
    CLUES.iter().copied().find(|phrase| line.contains(phrase))
}

/// "NVRM: Xid (PCI:0000:3b:00): 79, ..." in the kernel's log, or just "Xid 79".
fn is_hardware_xid(line: &str) -> bool {
    let Some((_, rest)) = line.split_once(XID) else { return false };
    let rest = rest.split_once("): ").filter(|_| rest.starts_with('(')).map_or(rest, |(_, rest)| rest);
    let number = rest.split(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse().ok());
    number.is_some_and(|number| xid_fault(number, line).is_some())
}

static MATCHER: LazyLock<Matcher> = LazyLock::new(Matcher::new);

struct Matcher {
    /// The opening of each of `patterns`.
    openings: AhoCorasick,
    /// Best first.
    patterns: Vec<(&'static Signature, &'static str)>,
}

impl Matcher {
    fn new() -> Self {
        let mut patterns = Vec::from_iter(
            Signature::all()
                .flat_map(|signature| signature.patterns.iter().map(move |pattern| (signature, *pattern))),
        );
        patterns.sort_by_key(|(signature, _)| signature.role);
        let openings = patterns.iter().map(|(_, pattern)| without_spaces(opening(pattern)));
        Self { openings: AhoCorasick::new(openings).expect("the table is small"), patterns }
    }

    fn best<'a>(
        &self,
        text: &'a str,
        stack: &str,
        is_allowed: impl Fn(&Signature) -> bool,
    ) -> Option<(&'static Signature, Option<&'a str>)> {
        if let Some(line) = text.lines().find(|line| is_hardware_xid(line)) {
            return Some((&GPU_FAULT, Some(line)));
        }
        let error = ErrorText::new(text, stack);
        let opened = BTreeSet::from_iter(
            self.openings.find_overlapping_iter(&error.text).map(|found| found.pattern().as_usize()),
        );
        let mut candidates = opened.into_iter().map(|index| self.patterns[index]);
        let (signature, pattern) =
            candidates.find(|(signature, pattern)| is_allowed(signature) && error.matches(pattern))?;
        Some((signature, text.lines().find(|line| ErrorText::new(line, "").matches(opening(pattern)))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An error that matches the pattern, and its stack.
    fn example(pattern: &str) -> (String, &str) {
        let (text, stack) = pattern.split_once(matching::IN_STACK).unwrap_or((pattern, ""));
        (text.trim_start_matches(matching::SAME_CASE).replace(matching::AND, " ... "), stack)
    }

    #[test]
    fn no_pattern_is_hidden_by_an_earlier_one() {
        for signature in Signature::all() {
            for (text, stack) in signature.patterns.iter().map(|pattern| example(pattern)) {
                let found = Signature::of_error(&text, stack);
                assert_eq!(found.map(|(found, _)| found.code), Some(signature.code), "{text}");
            }
            for case in signature.special_cases {
                for (text, stack) in case.patterns.iter().map(|pattern| example(pattern)) {
                    let found = signature.special_case(&text, stack, None);
                    assert_eq!(found.map(|found| found.cause), Some(case.cause), "{text}");
                }
            }
        }
    }

    #[test]
    fn a_common_python_error_counts_only_in_an_exception() {
        let line = "No module named 'apex'";
        assert!(Signature::of_text(line).is_none());
        assert_eq!(Signature::of_error(line, "").map(|(found, _)| found.code), Some("missing-module"));
    }

    #[test]
    fn codes_are_unique_and_references_exist() {
        for signature in Signature::all() {
            assert_eq!(Signature::all().filter(|other| *other == signature).count(), 1, "{}", signature.code);
            for code in signature.explained_by {
                assert!(Signature::named(code).is_some(), "{code}");
            }
        }
    }

    #[test]
    fn a_pattern_matches_across_a_wrapped_line() {
        let (signature, line) = Signature::of_error("CUDA error: invalid dev\nice ordinal", "").unwrap();
        assert_eq!((signature.code, line), ("invalid-device", None));
    }
}
