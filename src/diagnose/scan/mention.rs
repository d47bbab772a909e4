//! Judges the errors that are a single line, with no traceback.

use std::sync::LazyLock;

use regex::Regex;

use super::error_parser::ScannedLine;
use super::line_kind::LineKind;
use super::traceback;
use crate::diagnose::incident::Fatality;
use crate::diagnose::pattern::pattern;
use crate::diagnose::signatures::{ErrorRole, Signature};

/// Programs also print "KeyboardInterrupt" when they explain how to stop them.
static HOW_TO_STOP: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?i-u)\b(?:press|hit|use|send|to (?:stop|exit|quit|cancel))\b"));

/// How fatal an unknown exception is whose traceback was cut off.
pub fn lone_exception(line: ScannedLine<'_>, kind: LineKind) -> Option<Fatality> {
    let fatality = if line.writer.rank.is_some() { Fatality::Logged } else { Fatality::Mentioned };
    // protobuf prints this one at import, and goes on.
    let is_survived = || kind == LineKind::Recovery || line.text.contains("'GetPrototype'");
    (traceback::is_lone_exception(line.text) && !is_survived()).then_some(fatality)
}

/// How fatal a known phrase is in a line that is not part of a traceback.
pub fn mention(line: ScannedLine<'_>, kind: LineKind) -> Option<Fatality> {
    // A line that starts like this is source code or part of gpulaunch's own report.
    let is_quoted = ["   ", "  cause: ", "  fault: "].iter().any(|start| line.text.starts_with(start));
    let is_exception = || traceback::is_exception(line.text.trim());
    let is_quoted = is_quoted && kind != LineKind::Scheduler;
    if !line.is_of_interest
        || matches!(kind, LineKind::Noise | LineKind::Recovery)
        || (is_quoted && !is_exception())
    {
        return None;
    }
    let signature = Signature::of_text(line.text)?;
    if line.text.contains("KeyboardInterrupt") && HOW_TO_STOP.is_match(line.text) {
        return None;
    }
    match kind {
        LineKind::Scheduler => Some(Fatality::Certain),
        _ if signature.role == ErrorRole::Stall => Some(Fatality::Mentioned),
        LineKind::WarningOrInfo => signature.in_warnings.then_some(Fatality::Likely),
        LineKind::ErrorRecord => Some(Fatality::Logged),
        _ if ["error", "Error"].iter().any(|word| line.text.contains(word)) => Some(Fatality::Logged),
        _ => Some(Fatality::Mentioned),
    }
}
