//! What torch's NCCL watchdog prints about each rank's collectives after a timeout or an error, and how long gloo
//! waited.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::error_parser::ScannedLine;
use super::forms::LineForms;
use super::moving_bar::MovingBar;
use super::traceback;
use crate::diagnose::pattern::{number, pattern};
use crate::model::failure::UserFrame;

const MOST_RANKS: usize = 16384;
const LONGEST_NAME: usize = 64;
const DEFAULT_GROUP: &str = "0";
/// The start of torch's prefix. The lines of several ranks can share one line of the log.
const RANK_PREFIX: &str = "[rank";

pub static FORMS: LineForms = LineForms::new(&[
    (
        "WorkNCCL(",
        r"(?x)\[Rank\ (?<rank>[0-9]+)\]\ (?: Watchdog\ caught\ collective\ operation\ timeout: | Collective )\ WorkNCCL\(
          (?:SeqNum=(?<sequence>[0-9]+),\ )? OpType=(?<operation>\w+) (?:,\ NumelIn=(?<elements>[0-9]+),)?
          (?:.*?Timeout\(ms\)=(?<timeout>[0-9]+))?",
    ),
    (
        "ast enqueued ",
        r"(?x)\[PG\ (?:ID\ [0-9]+\ PG\ GUID\ )?(?<group>\w+)[^\]]*Rank\ (?<rank>[0-9]+)\]
          (?<failed>.*(?:detected\ by\ watchdog|Timeout\ at\ NCCL))?
          .*ast\ enqueued\ (?:NCCL\ )?work:\ (?<enqueued>[0-9]+),\ last\ completed\ (?:NCCL\ )?work:\ (?<completed>-?[0-9]+)",
    ),
]);

pub static GLOO_TIMEOUT: LineForms =
    LineForms::new(&[("Timed out waiting ", r"Timed out waiting (?<timeout>[0-9]+)ms")]);

/// The flight recorder's stack of the failed call follows the watchdog's line, innermost frame first.
static STACK_FRAME: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^#[0-9]+ (?<function>\S+) from (?<file>.+):(?<line>[0-9]+)$"));
const STACK_HEADER: &str = "Stack trace of the failed collective:";

/// torch's names for operations, where they differ from the functions' names in more than their case.
const OPERATIONS: &[(&str, &str)] = &[
    ("ALLREDUCE", "all_reduce"),
    ("ALLGATHER", "all_gather"),
    ("_ALLGATHER_BASE", "all_gather_into_tensor"),
    ("_REDUCE_SCATTER_BASE", "reduce_scatter_tensor"),
    ("ALLTOALL", "all_to_all"),
    ("ALLTOALL_BASE", "all_to_all_single"),
];

/// The first collective that failed on a rank.
#[derive(Clone, Debug)]
pub struct WatchedCall {
    pub rank_in_group: u32,
    pub operation: String,
    /// Old versions of torch print neither of these.
    pub sequence: Option<u64>,
    pub elements: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct WorkCounts {
    pub enqueued: u64,
    completed: Option<u64>,
}

impl WorkCounts {
    pub fn is_outstanding(&self, sequence: u64) -> bool {
        self.completed < Some(sequence) && sequence <= self.enqueued
    }
}

#[derive(Clone, Debug, Default)]
pub struct WatchdogReport {
    pub call: Option<WatchedCall>,
    /// The name of the group in which a collective failed.
    pub group: Option<String>,
    pub default_group: Option<WorkCounts>,
    /// Where the user's code made `call`.
    pub frame: Option<UserFrame>,
}

impl WatchdogReport {
    pub fn has_failed(&self) -> bool {
        self.call.is_some() || self.group.is_some()
    }

    fn of(found: &Captures<'_>) -> Self {
        let name =
            |name| found.name(name).map(|part| part.as_str()).filter(|name| name.len() <= LONGEST_NAME);
        let call = name("operation").zip(number(found, "rank")).map(|(operation, rank_in_group)| {
            let known = OPERATIONS.iter().find(|(printed, _)| *printed == operation);
            WatchedCall {
                rank_in_group,
                operation: known.map_or_else(|| operation.to_lowercase(), |(_, name)| (*name).to_owned()),
                sequence: number(found, "sequence"),
                elements: number(found, "elements"),
            }
        });
        let enqueued = number(found, "enqueued").filter(|_| name("group") == Some(DEFAULT_GROUP));
        Self {
            call,
            group: found.name("failed").and(name("group")).map(str::to_owned),
            default_group: enqueued
                .map(|enqueued| WorkCounts { enqueued, completed: number(found, "completed") }),
            frame: None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Watchdogs {
    by_global_rank: BTreeMap<u32, WatchdogReport>,
    /// From lines without torch's prefix, which give only the rank inside the group.
    by_rank_in_group: BTreeMap<u32, WatchdogReport>,
    /// Ray has printed the lines of several ranks as one.
    pub has_merged_lines: bool,
    pub(super) bar: MovingBar,
    last_line: u64,
    /// The rank whose stack is being printed.
    stack_of: Option<u32>,
}

impl Watchdogs {
    /// Takes every parsed line, without its prefixes and with them.
    pub(super) fn read_any_line(&mut self, line: ScannedLine<'_>, whole: &str) {
        self.bar.read(whole);
        let frame = self.stack_of.and_then(|_| STACK_FRAME.captures(line.text));
        let Some((rank, found)) = self.stack_of.zip(frame) else {
            self.stack_of = line.writer.rank.filter(|_| line.text.trim_end().ends_with(STACK_HEADER));
            return;
        };
        if let Some(report) = self.by_global_rank.get_mut(&rank).filter(|report| report.frame.is_none()) {
            report.frame = Some(traceback::frame_of(&found)).filter(traceback::is_user_code);
        }
    }

    /// Takes a line with its prefixes. `failure_start` is the line on which the current failure began.
    pub(super) fn read(&mut self, number_of_line: u64, line: &str, failure_start: impl Fn() -> Option<u64>) {
        for piece in line.split(RANK_PREFIX) {
            let Some(found) = FORMS.matches(piece).chain(GLOO_TIMEOUT.matches(piece)).next() else {
                continue;
            };
            self.forget_before(failure_start().unwrap_or(number_of_line));
            self.last_line = number_of_line;
            self.has_merged_lines |= piece.contains("x across cluster]");
            if let Some(millis) = number::<u64>(&found, "timeout") {
                self.bar.time_out(millis / 1000);
            }
            let report = WatchdogReport::of(&found);
            match (piece.split_once("]:").and_then(|(rank, _)| rank.parse().ok()), number(&found, "rank")) {
                (Some(rank), Some(_)) => add(&mut self.by_global_rank, rank, report),
                (None, Some(rank)) => add(&mut self.by_rank_in_group, rank, report),
                (_, None) => {}
            }
        }
    }

    /// Drops the reports if they are all about a failure before `line`.
    pub(super) fn forget_before(&mut self, line: u64) {
        if self.last_line < line {
            self.bar.forget_timeout();
            *self = Self { bar: std::mem::take(&mut self.bar), ..Self::default() };
        }
    }

    /// `rank` wrote the whole log.
    pub fn assign_to(&mut self, rank: u32) {
        for report in std::mem::take(&mut self.by_rank_in_group).into_values() {
            add(&mut self.by_global_rank, rank, report);
        }
    }

    pub(super) fn append(&mut self, other: Self) {
        self.has_merged_lines |= other.has_merged_lines;
        if self.bar.found().is_none() {
            self.bar = other.bar;
        }
        for (rank, report) in other.by_global_rank {
            add(&mut self.by_global_rank, rank, report);
        }
        for (rank, report) in other.by_rank_in_group {
            add(&mut self.by_rank_in_group, rank, report);
        }
    }

    /// By rank. Without any prefix, as in old versions of torch, the group is taken to be the whole job.
    pub fn reports(&self) -> &BTreeMap<u32, WatchdogReport> {
        if self.by_global_rank.is_empty() { &self.by_rank_in_group } else { &self.by_global_rank }
    }

    pub fn moving_bar(&self) -> Option<&str> {
        self.bar.found()
    }
}

fn add(reports: &mut BTreeMap<u32, WatchdogReport>, rank: u32, later: WatchdogReport) {
    if reports.len() < MOST_RANKS {
        let report = reports.entry(rank).or_default();
        report.call = report.call.take().or(later.call);
        report.group = report.group.take().or(later.group);
        report.default_group = report.default_group.take().or(later.default_group);
        report.frame = report.frame.take().or(later.frame);
    }
}
