//! Chooses the exception that matters in a chain of exceptions.

use crate::diagnose::incident::Incident;
use crate::diagnose::quote::shortened;
use crate::diagnose::signatures::{CHILD_DIED, ErrorRole};

/// Code often catches these to choose another way, and then the other way's error is the one that matters.
const EXPECTED: &[&str] = &[
    "AttributeError",
    "Empty",
    "FileNotFoundError",
    "ImportError",
    "IndexError",
    "KeyError",
    "ModuleNotFoundError",
    "PackageNotFoundError",
    "StopIteration",
    "TypeError",
];
const REPORTING_CALLS: &[&str] =
    &["print(", ".error(", ".exception(", ".warning(", ".info(", "stderr.write("];
/// An exception that passed through this many frames was probably not expected.
const DEEP: usize = 4;

/// How an exception is related to the one that was printed before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainLink {
    /// `raise ... from earlier`.
    RaisedFrom,
    /// It was raised in an `except` or `finally` block.
    DuringHandling,
}

impl ChainLink {
    /// The link that Python states in this line.
    pub fn of(line: &str) -> Option<Self> {
        if line.starts_with("During handling of the above exception") {
            Some(Self::DuringHandling)
        } else {
            line.starts_with("The above exception was the direct cause").then_some(Self::RaisedFrom)
        }
    }
}

impl Incident {
    /// Merges in `earlier`, the exception that was being handled when this exception was raised.
    pub fn follow(&mut self, earlier: Self, link: ChainLink) {
        self.line = earlier.line;
        // `mp.spawn` names the process only before the first traceback of a chain.
        self.writer.local_rank = self.writer.local_rank.or(earlier.writer.local_rank);
        let is_translation = link == ChainLink::RaisedFrom || self.was_raised_on_purpose();
        if self.says_less_than(&earlier) || (!is_translation && self.is_fault_in_handler_of(&earlier)) {
            *self = Self {
                error_line: self.error_line,
                fatality: self.fatality,
                writer: if earlier.writer.pid.is_some() { earlier.writer } else { self.writer },
                raised_in: self.raised_in,
                frame: earlier.frame.or(self.frame.take()),
                last_of_chain: Some(self.headline().to_owned()),
                ..earlier
            };
        } else if !self.has_distinct_signature() && (is_translation || earlier.has_distinct_signature()) {
            self.take_reason_from(earlier);
        }
    }

    /// Names the last exception of the chain, if an earlier one is shown.
    pub fn note_on_chain(&self) -> Option<String> {
        Some(format!("handling this error raised another: {}", shortened(self.last_of_chain.as_ref()?)))
    }

    fn says_less_than(&self, earlier: &Self) -> bool {
        let clean_up_failed =
            matches!(self.role(), ErrorRole::ConnectionLost | ErrorRole::Timeout) && earlier.frame.is_some();
        (earlier.has_distinct_signature() && earlier.role() < self.role())
            || (clean_up_failed && earlier.role().is_own())
            || (self.is(&CHILD_DIED) && earlier.role() != ErrorRole::Launcher)
    }

    fn is_fault_in_handler_of(&self, earlier: &Self) -> bool {
        if self.has_distinct_signature() || earlier.role() == ErrorRole::Launcher {
            return false;
        }
        let is_expected = EXPECTED.contains(&earlier.class()) && !earlier.has_distinct_signature();
        let is_deep = || earlier.stack.lines().filter(|line| !line.starts_with(' ')).count() >= DEEP;
        match self.class() {
            // The handler uses a variable that the failed code would have set.
            "NameError" | "UnboundLocalError" => true,
            "AttributeError" | "TypeError" | "KeyError" => !is_expected || is_deep() || self.was_reporting(),
            // Without a frame in the user's code, a library caught its own exception.
            _ => !is_expected && earlier.frame.is_some(),
        }
    }

    /// Whether the user's line was printing a message, and so was not trying another way.
    fn was_reporting(&self) -> bool {
        let source = self.frame.as_ref().and_then(|frame| frame.source.as_deref()).unwrap_or_default();
        REPORTING_CALLS.iter().any(|call| source.contains(call))
    }

    fn was_raised_on_purpose(&self) -> bool {
        self.stack.lines().next_back().is_some_and(|source| source.starts_with("  raise "))
    }

    /// Keeps this exception, and explains it with the earlier one.
    fn take_reason_from(&mut self, earlier: Self) {
        let is_a_download = earlier.frame.is_none() && earlier.class() == "ConnectionResetError";
        let is_better = self.signature.is_none() || earlier.has_distinct_signature();
        if earlier.role() == ErrorRole::Launcher || is_a_download || !is_better {
            return;
        }
        let headline = earlier.headline();
        let adds_something =
            headline.split_once(": ").is_some_and(|(_, message)| !self.text.contains(message));
        let headline = adds_something.then(|| headline.to_owned());
        (self.signature, self.evidence) = (earlier.signature, earlier.evidence.or(headline));
    }
}
