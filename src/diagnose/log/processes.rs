//! Finds the process that a failure in a saved log began in, and what happened to the others.

use std::collections::BTreeSet;

use super::is_port_of_launcher;
use super::numbering::Numbering;
use crate::diagnose::incident::{Fatality, Incident, Priority, RaisedIn, RootCause};
use crate::diagnose::others::{copies_without_rank, kind_of, second_error};
use crate::diagnose::scan::Scan;
use crate::diagnose::signatures::{CHILD_DIED, COLLECTIVE_MISMATCH, ErrorRole, LEFT_EARLY};
use crate::model::failure::Failure;

impl Failure {
    /// Fills in the rank and the host of the root cause, and what happened to the other ranks. The job has at least
    /// `size` ranks.
    pub(super) fn name_processes(
        &mut self,
        root_cause: RootCause<'_>,
        scan: &Scan,
        numbering: &Numbering<'_>,
        size: u32,
    ) {
        let first_error = root_cause.incident;
        let waiters = Waiters::of(scan, numbering, size);
        let exit = likely_exit(root_cause, scan, &waiters);
        let is_unsure =
            |exit: &&Incident| numbering.rank_of(first_error).is_none() && has_rival(first_error, exit, scan);
        if let Some(rank) = exit.filter(is_unsure).and_then(|exit| numbering.rank_of(exit)) {
            self.notes
                .push(format!("rank {rank} exited first, but the log does not show which error it printed"));
        }
        let first_exit = exit.filter(|exit| !is_unsure(exit));
        // An exit belongs to a rank that did not wait. An error may not: its rank can go on and wait later.
        let is_exit = first_error.exit.is_some() && first_error.role().is_own();
        self.rank = (scan.logged_ranks.dead_rank.filter(|_| first_error.is(&CHILD_DIED)))
            .or_else(|| numbering.rank_of(first_error))
            .or_else(|| numbering.rank_of(first_exit?))
            .or_else(|| rank_of_copy(first_error, scan, numbering))
            .or_else(|| waiters.only_other_rank().filter(|_| waiters.knows_size && is_exit));
        if first_error.role() == ErrorRole::ConnectionLost {
            self.blame_lost_rank(&waiters, scan);
        }
        let is_same_process = |exit: &&Incident| {
            first_error.exit.is_some()
                || (first_error.writer.rank.is_none() && exit.writer.may_be(first_error.writer))
        };
        let host_of_exit = || first_exit.filter(is_same_process)?.exit.as_ref()?.host.clone();
        self.host = self
            .rank
            .and_then(|rank| numbering.host_of(rank))
            .or_else(host_of_exit)
            .or_else(|| failed_node(first_error));
        if self.rank.is_none() && first_error.role().is_own() && !is_port_of_launcher(first_error) {
            self.notes.extend(Numbering::note_on(first_error).or_else(|| Numbering::note_on(first_exit?)));
        }
        self.list_others(first_error, scan, numbering);
    }

    /// Replaces the rank that lost its connection, if only one rank can be the one at the other end.
    fn blame_lost_rank(&mut self, waiters: &Waiters<'_>, scan: &Scan) {
        let Some(rank) = waiters.only_other_rank().filter(|rank| !scan.ranks.contains_key(rank)) else {
            return;
        };
        // torchrun lists only the ranks of its own node. Those have consecutive numbers.
        let is_on_listed_node = scan.ranks.iter().any(|(&listed, exit)| {
            exit.local_rank
                .is_some_and(|local_rank| (listed.saturating_sub(local_rank)..listed).contains(&rank))
        });
        let lists_all_waiters = waiters.ranks.iter().all(|rank| scan.ranks.contains_key(rank));
        if is_on_listed_node && lists_all_waiters && !scan.logged_ranks.has_unlisted_workers() {
            self.set_cause(&LEFT_EARLY);
            self.rank = Some(rank);
            self.notes.push(format!(
                "torchrun lists every rank as failed except rank {rank}, so that one exited with 0; if the job has \
                 other nodes, read their logs too"
            ));
        } else if waiters.knows_size && !scan.logged_ranks.has_launcher {
            // It may only have been stopped, after a failure on a node whose logs are missing.
            self.rank = None;
            self.notes.push(format!(
                "only rank {rank} printed no error: it may have been killed or have left early"
            ));
        }
    }

    fn list_others(&mut self, first_error: &Incident, scan: &Scan, numbering: &Numbering<'_>) {
        let blamed = self.rank;
        if blamed.is_some() && first_error.writer.rank.is_none() {
            let without_rank = scan.errors().filter(|other| numbering.rank_of(other).is_none());
            self.notes.extend(copies_without_rank(without_rank, first_error));
        }
        let of_others = scan
            .errors()
            .flat_map(|other| {
                let copies = other.copied_by.iter().copied().map(Some);
                [numbering.rank_of(other)].into_iter().chain(copies).map(move |rank| (rank, other))
            })
            .filter(|(rank, _)| rank.is_none() || *rank != blamed);
        // What a rank printed before its fatal error says nothing about its end.
        let mut with_rank =
            Vec::from_iter(of_others.clone().filter_map(|(rank, other)| Some((rank?, other))));
        with_rank.sort_by_key(|(_, other)| other.fatality > Fatality::Likely && !other.stack.is_empty());
        let mut listed = BTreeSet::new();
        for (rank, other) in with_rank.into_iter().filter(|(rank, _)| listed.insert(*rank)) {
            self.others.add(rank, other, first_error);
        }
        if first_error.role() == ErrorRole::ConnectionLost && blamed != numbering.rank_of(first_error) {
            self.others.consequence.append(&mut self.others.same_error);
        }
        // Without a rank, only a traceback is certain to be a process's error, and not a line about the first one.
        let of_processes = of_others.filter(|(rank, other)| {
            let is_whole = other.frame.is_some() || other.is_from_interpreter();
            rank.is_some() || (is_whole && first_error.fatality <= Fatality::Likely)
        });
        self.notes.extend(second_error(of_processes, first_error));
    }
}

/// The ranks that timed out or lost a connection. The failure did not begin in them.
struct Waiters<'a> {
    numbering: &'a Numbering<'a>,
    ranks: BTreeSet<u32>,
    /// The first line of such an error whose rank is unknown.
    without_rank: Option<u64>,
    /// The job has at least this many ranks.
    size: u32,
    /// `size` comes from a launcher's lines or a stated world size, and not only from the highest rank seen.
    knows_size: bool,
}

impl<'a> Waiters<'a> {
    fn of(scan: &'a Scan, numbering: &'a Numbering<'a>, size: u32) -> Self {
        let waits = || scan.errors().filter(|error| error.is_from_waiting());
        // An abort repeats the watchdog's error without its prefix.
        let has_no_rank = |error: &&Incident| {
            numbering.rank_of(error).is_none() && rank_of_copy(error, scan, numbering).is_none()
        };
        Self {
            numbering,
            ranks: waits().flat_map(|error| numbering.ranks_of(error)).collect(),
            without_rank: waits().find(has_no_rank).map(|error| error.line),
            size,
            knows_size: scan.logged_ranks.least_size() == size,
        }
    }

    fn may_include(&self, exit: &Incident) -> bool {
        self.without_rank.is_some_and(|line| line < exit.line)
            || self.numbering.rank_of(exit).is_some_and(|rank| self.ranks.contains(&rank))
    }

    fn only_other_rank(&self) -> Option<u32> {
        let mut others = (0..self.size).filter(|rank| !self.ranks.contains(rank));
        others.next().filter(|_| others.next().is_none() && !self.ranks.is_empty())
    }
}

/// The exit of the process that printed the root cause. For an error without a rank prefix, that is most likely the
/// first process that the launcher reported as failed.
fn likely_exit<'a>(root_cause: RootCause<'a>, scan: &'a Scan, waiters: &Waiters<'_>) -> Option<&'a Incident> {
    let error = root_cause.incident;
    if error.exit.is_some() {
        return Some(error);
    }
    let is_first_to_fail =
        root_cause.priority <= Priority::PossiblyFatal || error.raised_in == RaisedIn::Shell;
    let exit = scan.incidents.iter().find(|other| other.exit.is_some())?;
    // The rank that notices a mismatch is often not the one that differs.
    (is_first_to_fail && !error.is(&COLLECTIVE_MISMATCH) && !waiters.may_include(exit)).then_some(exit)
}

/// The rank of another line about the same error or the same crash. wandb and an abort print an error again without
/// its prefix, and a launcher reports the crash that faulthandler has printed.
fn rank_of_copy(error: &Incident, scan: &Scan, numbering: &Numbering<'_>) -> Option<u32> {
    let is_copy = |other: &&Incident| match &error.exit {
        Some(exit) => exit.is_signal_notice && other.status() == exit.status && other.line > error.line,
        // An abort prints no traceback and no class.
        None if error.stack.is_empty() => {
            !error.message().is_empty() && other.headline().ends_with(error.message())
        }
        None => other.headline() == error.headline(),
    };
    scan.incidents.iter().filter(is_copy).find_map(|copy| numbering.rank_of(copy))
}

/// Whether a different exception without a rank, which looks as fatal as `error`, comes between it and `exit`.
fn has_rival(error: &Incident, exit: &Incident, scan: &Scan) -> bool {
    let looks_fatal = |other: &&Incident| {
        other.is_own_error() && other.fatality == Fatality::Likely && other.frame.is_some()
    };
    let mut rivals = scan.incidents.iter().filter(looks_fatal);
    looks_fatal(&error)
        && rivals.any(|other| {
            (other.log, other.writer) == (error.log, error.writer)
                && (error.line..exit.line).contains(&other.line)
                && kind_of(other) != kind_of(error)
        })
}

/// The node in SLURM's "Node failure on NAME".
fn failed_node(incident: &Incident) -> Option<String> {
    let (_, rest) = incident.headline().split_once("Node failure on ")?;
    rest.split_whitespace().next().map(str::to_owned)
}
