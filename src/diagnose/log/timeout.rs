//! Rewrites the diagnosis of a saved log in which ranks waited: for a collective, or for each other at the start.

use std::collections::BTreeSet;

use super::awaited::{Awaited, Timeouts};
use super::numbering::Numbering;
use crate::diagnose::incident::Incident;
use crate::diagnose::scan::{Joining, Scan, WatchdogReport, WatchedCall};
use crate::diagnose::signatures::{
    COLLECTIVE_MISMATCH, COLLECTIVE_TIMEOUT, ErrorRole, NCCL_ERROR, STUCK_JOINING,
};
use crate::model::collective::CollectiveProblem;
use crate::model::failure::Failure;
use crate::text::{self, numbered};

/// A rank that prints one of these is stuck itself, and may not be waiting for another.
const STUCK: &[&str] = &["watchdog got stuck", "Heartbeat monitor"];

const MISSING_HINT: &str = "look for saving, logging or evaluation that only that rank does, and for ranks with \
                            different numbers of batches; if the work is only slow, raise the `timeout` of \
                            `init_process_group`";
const STALLED_HINT: &str = "if the job has more ranks, read their logs; otherwise `gpulaunch check --smoke` tests the \
                            GPUs and the network, and on one node `NCCL_P2P_DISABLE=1` may help";
const OUT_OF_STEP: &str = "the ranks timed out in different collectives, so they did not make the same calls";
const STILL_WORKING: &str = "a rank was still working, as its progress bar shows, and the ranks that waited for it \
                             timed out";
const STILL_WORKING_HINT: &str = "do that work before the job or on all ranks, or raise the `timeout` of \
                                  `init_process_group` (`ddp_timeout` in Trainer)";

impl Failure {
    /// Replaces the rank that printed `first_error` by the rank that it waited for, or by none.
    pub(super) fn blame_awaited_rank(
        &mut self,
        first_error: &Incident,
        scan: &Scan,
        numbering: &Numbering<'_>,
        timeouts: &Timeouts<'_>,
    ) {
        let is_timeout = self.is(&COLLECTIVE_TIMEOUT);
        let is_relevant = |found: &Awaited<'_>| {
            let may_be_mismatch = self.is(&COLLECTIVE_MISMATCH) || self.is(&NCCL_ERROR);
            is_timeout || (may_be_mismatch && found.problem == CollectiveProblem::Mismatch)
        };
        let found = timeouts.awaited().filter(is_relevant);
        let text = first_error.text.to_lowercase();
        let has_waited = first_error.role() == ErrorRole::Timeout
            && (is_timeout || text.contains("timeout") || text.contains("timed out"));
        if found.is_none() && !has_waited {
            return;
        }
        let named = rank_in_message(first_error).filter(|_| is_timeout);
        let rank = named.or_else(|| found.as_ref()?.rank());
        let mut waited = BTreeSet::from_iter(self.others.same_error.drain(..).chain(self.rank));
        waited.extend(self.others.consequence.drain(..));
        if let Some(found) = found.filter(|found| found.rank() == rank) {
            waited.extend(&found.waiting);
            self.describe(&found, timeouts, first_error);
            self.collective = found.collective();
        }
        self.others.other_error.retain(|other| Some(*other) != rank && !waited.contains(other));
        self.others.consequence = waited.into_iter().filter(|other| Some(*other) != rank).collect();
        (self.rank, self.host) = (rank, rank.and_then(|rank| numbering.host_of(rank)));
        if self.frame.is_none() {
            let own = numbering.rank_of(first_error).and_then(|rank| timeouts.reports.get(&rank));
            self.frame = own.and_then(|report| report.frame.clone());
        }
        if let Some(bar) = scan.watchdogs.moving_bar().filter(|_| self.is(&COLLECTIVE_TIMEOUT)) {
            self.evidence = Some(bar.to_owned());
            self.explain(STILL_WORKING, STILL_WORKING_HINT);
        }
    }

    fn describe(&mut self, found: &Awaited<'_>, timeouts: &Timeouts<'_>, error: &Incident) {
        let ranks = |ranks: &[u32]| numbered("rank", ranks.iter().copied());
        let (waiting, suspects) = (ranks(&found.waiting), ranks(&found.suspects));
        let call = found.call.map_or_else(|| "a collective".to_owned(), name_of);
        let (message, hint) = match found.problem {
            CollectiveProblem::Mismatch => {
                self.set_cause(&COLLECTIVE_MISMATCH);
                return self.notes.push(different_calls(found, timeouts));
            }
            CollectiveProblem::Stalled => (
                format!("every rank in this log ({waiting}) called {call}, and it did not complete"),
                STALLED_HINT,
            ),
            _ if found.is_certain => {
                (format!("{waiting} waited in {call}, which {suspects} never called"), MISSING_HINT)
            }
            _ if found.suspects.iter().all(|&rank| timeouts.has_timed_out(rank)) => {
                self.notes.push(different_calls(found, timeouts));
                (OUT_OF_STEP.to_owned(), COLLECTIVE_MISMATCH.hint)
            }
            _ => {
                let note = format!(
                    "{waiting} timed out in {call}; this log does not show that {suspects} called it"
                );
                return self.notes.push(note);
            }
        };
        let has_special_case = COLLECTIVE_TIMEOUT.special_case(&error.text, &error.stack, None).is_some();
        if self.is(&COLLECTIVE_TIMEOUT) && !has_special_case {
            self.explain(&message, hint);
        } else {
            self.notes.push(message);
        }
    }

    /// The log ends, or the job was stopped, while the ranks were joining.
    pub(super) fn blame_joining(&mut self, joining: &Joining) {
        self.set_cause(&STUCK_JOINING);
        (self.rank, self.evidence) = (None, Some(joining.text.clone()));
        self.last_lines.clear();
        self.note_joined(joining);
    }

    pub(super) fn note_joined(&mut self, joining: &Joining) {
        self.notes.extend(joining.counts().map(|(started, size)| match size.checked_sub(started) {
            Some(0) => format!("all {size} processes started, so they probably cannot reach each other"),
            Some(_) => format!("the log shows only {started} of {size} processes starting to join"),
            None => format!("{started} processes joined a world of size {size}, so some have the same rank"),
        }));
    }
}

pub(super) fn timeouts<'a>(scan: &'a Scan, numbering: &Numbering<'_>) -> Timeouts<'a> {
    let has_waited = |error: &&Incident| {
        error.is(&COLLECTIVE_TIMEOUT) && !STUCK.iter().any(|words| error.text.contains(words))
    };
    // A rank that comes late to the call that timed out also finds the connection closed, but in that same call.
    let with_frame = || scan.errors().filter(|error| error.frame.is_some());
    let calls = Vec::from_iter(with_frame().filter(has_waited).map(|error| (&error.frame, &error.stack)));
    let has_waited_elsewhere = |error: &&Incident| {
        error.role() == ErrorRole::ConnectionLost
            && !calls.is_empty()
            && !calls.contains(&(&error.frame, &error.stack))
    };
    let ranks_of = |error| numbering.ranks_of(error);
    Timeouts {
        reports: scan.watchdogs.reports(),
        timed_out: scan.errors().filter(has_waited).flat_map(ranks_of).collect(),
        waited_elsewhere: with_frame().filter(has_waited_elsewhere).flat_map(ranks_of).collect(),
        logged_ranks: &scan.logged_ranks,
        highest_rank: scan
            .errors()
            .filter_map(|error| error.writer.rank)
            .chain(scan.ranks.keys().copied())
            .max(),
        has_merged_lines: scan.watchdogs.has_merged_lines,
    }
}

/// The rank that the error itself names as missing.
fn rank_in_message(error: &Incident) -> Option<u32> {
    let last_number = |text: &str| text.rsplit([' ', '[']).next()?.parse::<u32>().ok();
    if let Some((before, _)) = error.text.split_once(" failed to pass monitoredBarrier") {
        let (_, list) = before.rsplit_once("Rank")?;
        return last_number(list).filter(|_| !list.contains(','));
    }
    // These numbers count inside the group, so they are global only if the rank's own number is.
    let (before, _) =
        error.text.split_once("] is setting up NCCL communicator and retrieving ncclUniqueId from [0]")?;
    error.writer.rank.is_none_or(|rank| last_number(before) == Some(rank)).then_some(0)
}

/// "all_reduce 12".
fn name_of(call: &WatchedCall) -> String {
    call.sequence.map_or_else(|| call.operation.clone(), |number| format!("{} {number}", call.operation))
}

/// "rank 2 called all_reduce 12 with 8 elements; ranks 0-1 called broadcast 12 with 1 element".
fn different_calls(found: &Awaited<'_>, timeouts: &Timeouts<'_>) -> String {
    const MOST_CALLS: usize = 3;
    let mut calls: Vec<(String, Vec<u32>)> = Vec::new();
    for &rank in found.suspects.iter().chain(&found.waiting) {
        let Some(WatchdogReport { call: Some(call), frame, .. }) = timeouts.reports.get(&rank) else {
            continue;
        };
        let place = frame.as_ref().and_then(|frame| Some(format!(" at {}:{}", frame.file, frame.line?)));
        let size = call.elements.map(|elements| format!(" with {}", text::count(elements, "element")));
        let call = name_of(call) + &size.unwrap_or_default() + &place.unwrap_or_default();
        match calls.iter_mut().find(|(known, _)| *known == call) {
            Some((_, ranks)) => ranks.push(rank),
            None => calls.push((call, vec![rank])),
        }
    }
    let calls = calls.into_iter().take(MOST_CALLS);
    text::join(calls.map(|(call, ranks)| format!("{} called {call}", numbered("rank", ranks))), "; ")
}
