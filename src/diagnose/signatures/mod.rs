//! The failures that we know by their text, and what to tell people about each.
//!
//! `docs/troubleshooting.md` is made from these tables.

mod gpu;
mod host;
mod peers;
mod script;
mod setup;

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use crate::facts::gpu::Xid;
use crate::model::finding::Fault;

pub use self::gpu::{CUDA_IN_FORK, DEVICE_ASSERT, GARBAGE_IN_FORK, GPU_FAULT};
pub use self::host::{HOST_OOM, KILLED, LOADER_WORKER_DIED, SHARED_MEMORY};
pub use self::peers::{HANG, LEFT_EARLY, STORE_GONE, WORKER_FAILED};

/// Where one text matches several signatures, the lower role wins, then the earlier entry.
pub const CHAPTERS: &[(&str, &[&Signature])] = &[
    ("On the GPU", gpu::SIGNATURES),
    ("Driver, devices and installation", setup::SIGNATURES),
    ("Host memory, limits and signals", host::SIGNATURES),
    ("Between ranks", peers::SIGNATURES),
    ("In the script", script::SIGNATURES),
];

/// Joins the parts of a pattern that all have to be there, in any order.
const AND: &str = " & ";
const XID: &str = "Xid ";

/// How much an error says about why the job failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Cause,
    /// This rank's own failure, but a cause that was printed near it says more.
    Symptom,
    /// It gave up waiting for another rank.
    Timeout,
    /// The scheduler ended the job, and said why.
    Evicted,
    /// Another rank went away.
    PeerLost,
    /// It was told to stop.
    Stopped,
    /// The last words of a rank that then stood still. Harmless where anything follows.
    Stall,
    /// A launcher's own exception, which only says that a worker failed.
    Launcher,
}

impl Role {
    /// Whether the rank that printed it is the one that went wrong.
    pub fn is_own(self) -> bool {
        self <= Self::Symptom
    }
}

#[derive(Debug)]
pub struct Signature {
    pub code: &'static str,
    /// The text that people search for.
    pub heading: &'static str,
    /// Any of these. Case and white space do not count, so wrapped lines match too.
    pub patterns: &'static [&'static str],
    /// Deaths by these signals mean it too.
    pub signals: &'static [i32],
    pub role: Role,
    /// The codes that explain it better where they are in the same log. A symptom that names none
    /// yields to every cause.
    pub yields_to: &'static [&'static str],
    /// It counts even in a line that calls itself a warning.
    pub in_warnings: bool,
    /// Who has to change, where the text alone says so.
    pub fault: Option<Fault>,
    pub gpu: Gpu,
    pub cause: &'static str,
    pub hint: &'static str,
}

/// What an error has to do with the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gpu {
    Unrelated,
    /// A sick GPU can be behind it.
    Suspect,
    /// As `Suspect`, and CUDA reports it at some later call than the one that caused it.
    Asynchronous,
}

/// The defaults of a table entry.
const CAUSE: Signature = Signature {
    code: "",
    heading: "",
    patterns: &[],
    signals: &[],
    role: Role::Cause,
    yields_to: &[],
    in_warnings: false,
    fault: None,
    gpu: Gpu::Unrelated,
    cause: "",
    hint: "",
};

impl PartialEq for Signature {
    fn eq(&self, other: &Self) -> bool {
        self.code == other.code
    }
}

impl Signature {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        CHAPTERS.iter().flat_map(|(_, signatures)| signatures.iter().copied())
    }

    pub fn named(code: &str) -> Option<&'static Self> {
        Self::all().find(|signature| signature.code == code)
    }

    pub fn of_signal(signal: i32) -> Option<&'static Self> {
        Self::all().find(|signature| signature.signals.contains(&signal))
    }

    /// The signature that says most about `text`.
    pub fn of_text(text: &str) -> Option<&'static Self> {
        Self::of_lines(text).map(|(signature, _)| signature)
    }

    /// As [`Self::of_text`], with the line that best shows the match.
    pub fn of_lines(text: &str) -> Option<(&'static Self, Option<&str>)> {
        if let Some(line) = text.lines().find(|line| is_hardware_xid(line)) {
            return Some((&GPU_FAULT, Some(line)));
        }
        let pattern = MATCHER.best(text)?;
        let shows = |line: &&str| MATCHER.parts_in(line).contains(&pattern.parts.start);
        Some((pattern.signature, text.lines().find(shows)))
    }

    pub fn is_explained_by(&self, other: &Self) -> bool {
        match (self.role, self.yields_to) {
            (Role::Symptom, []) => other.role == Role::Cause,
            (_, codes) => codes.contains(&other.code),
        }
    }
}

/// The first part of each pattern: a line with none of these matches nothing.
pub fn openings() -> impl Iterator<Item = &'static str> {
    Signature::all()
        .flat_map(|signature| signature.patterns)
        .filter_map(|pattern| pattern.split(AND).next())
        .chain([XID])
}

/// "NVRM: Xid (PCI:0000:3b:00): 79, ..." in the kernel's log, or just "Xid 79".
fn is_hardware_xid(line: &str) -> bool {
    let Some((_, rest)) = line.split_once(XID) else { return false };
    let rest = rest.split_once("): ").filter(|_| rest.starts_with('(')).map_or(rest, |(_, rest)| rest);
    let number = rest.split(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse().ok());
    number.is_some_and(|number| Xid { number, pci_address: String::new() }.hardware_fault().is_some())
}

static MATCHER: LazyLock<Matcher> = LazyLock::new(Matcher::new);

struct Matcher {
    parts: AhoCorasick,
    /// Best first.
    patterns: Vec<Pattern>,
}

struct Pattern {
    signature: &'static Signature,
    /// Indices into the matcher's parts.
    parts: std::ops::Range<usize>,
}

impl Matcher {
    fn new() -> Self {
        let mut signatures: Vec<_> = Signature::all().collect();
        signatures.sort_by_key(|signature| signature.role);
        let (mut parts, mut patterns) = (Vec::new(), Vec::new());
        for signature in signatures {
            for pattern in signature.patterns {
                let first = parts.len();
                parts.extend(pattern.split(AND).map(squeezed));
                patterns.push(Pattern { signature, parts: first..parts.len() });
            }
        }
        Self { parts: AhoCorasick::new(parts).expect("the table is small"), patterns }
    }

    fn parts_in(&self, text: &str) -> Vec<usize> {
        self.parts.find_overlapping_iter(&squeezed(text)).map(|found| found.pattern().as_usize()).collect()
    }

    fn best(&self, text: &str) -> Option<&Pattern> {
        let found = self.parts_in(text);
        let opened = found
            .iter()
            .filter_map(|part| self.patterns.binary_search_by_key(part, |pattern| pattern.parts.start).ok());
        let whole =
            opened.filter(|&index| self.patterns[index].parts.clone().all(|part| found.contains(&part)));
        whole.min().map(|index| &self.patterns[index])
    }
}

fn squeezed(text: &str) -> Vec<u8> {
    text.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(|byte| byte.to_ascii_lowercase()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_reaches_its_own_signature() {
        for signature in Signature::all() {
            for pattern in signature.patterns {
                let found = Signature::of_text(&pattern.replace(AND, " ... "));
                assert_eq!(found.map(|found| found.code), Some(signature.code), "{pattern}");
            }
        }
    }

    #[test]
    fn codes_are_unique_and_references_exist() {
        for signature in Signature::all() {
            assert_eq!(Signature::all().filter(|other| *other == signature).count(), 1, "{}", signature.code);
            for code in signature.yields_to {
                assert!(Signature::named(code).is_some(), "{code}");
            }
        }
    }

    #[test]
    fn a_pattern_matches_across_a_wrapped_line() {
        let (signature, line) = Signature::of_lines("CUDA error: invalid dev\nice ordinal").unwrap();
        assert_eq!((signature.code, line), ("invalid-device", None));
    }
}
