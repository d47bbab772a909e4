//! The table of a job's ranks. If they are too many for a screen, a row is a group of ranks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anstyle::Style;

use super::screen::{cut, length};
use super::unusual;
use super::view::JobView;
use crate::model::snapshot::RankSnapshot;
use crate::model::stacks::{RankState, Threads};
use crate::model::status::RankStatus;
use crate::report::layout::{BOLD, YELLOW, quote};
use crate::report::stacks::place;
use crate::text::{count, join, printable, ranges};

const GAP: &str = "  ";
/// Columns are left out until the last column has this much room.
const LOCATION_WIDTH: usize = 24;
const LONGEST_PATH: usize = 40;
const LONGEST_CELL: usize = 24;
/// The rows of a grouped table, at most.
const MAX_GROUPS: usize = 14;
const UNKNOWN: &str = "-";
const GIB: f64 = (1 << 30) as f64;

type Member<'a> = (&'a RankSnapshot, Option<&'a RankStatus>);

struct TableRow<'a> {
    members: Vec<Member<'a>>,
    location: String,
    /// Present for unusual ranks.
    remark: Option<String>,
}

struct Column {
    heading: &'static str,
    /// On a narrow screen, the column with the lowest number is left out first.
    importance: u8,
    cell: fn(&[Member<'_>]) -> Option<String>,
}

const COLUMNS: [Column; 10] = [
    Column { heading: "RANK", importance: u8::MAX, cell: rank_cell },
    Column { heading: "HOST", importance: 7, cell: host_cell },
    Column { heading: "PID", importance: 2, cell: |ranks| same(ranks, |rank| rank.pid) },
    Column { heading: "GPU", importance: 3, cell: |ranks| same(ranks, gpu_name) },
    Column {
        heading: "UTIL",
        importance: 8,
        cell: |ranks| span(ranks, |rank| rank.current_gpu()?.utilisation_percent, plain, "%"),
    },
    Column {
        heading: "GPU MEM",
        importance: 4,
        cell: |ranks| span(ranks, |rank| rank.current_gpu()?.used_bytes, gibibytes, "G"),
    },
    Column {
        heading: "TEMP",
        importance: 1,
        cell: |ranks| span(ranks, |rank| rank.current_gpu()?.celsius, plain, "C"),
    },
    Column {
        heading: "RAM",
        importance: 0,
        cell: |ranks| span(ranks, |rank| rank.host_memory, gibibytes, "G"),
    },
    Column {
        heading: "COLLECTIVES",
        importance: 6,
        cell: |ranks| span(ranks, |rank| rank.collectives, plain, ""),
    },
    Column {
        heading: "OUTPUT",
        importance: 5,
        cell: |ranks| span(ranks, |rank| rank.since_output, age, " ago"),
    },
];

/// `width` is that of the screen, if there is one.
pub fn text(view: &JobView<'_>, max_rows: usize, width: Option<usize>) -> String {
    let rows = rows(view, max_rows);
    if rows.is_empty() {
        return String::new();
    }
    let mut columns: Vec<_> =
        COLUMNS.iter().filter_map(|column| Some((column.importance, cells(column, &rows)?))).collect();
    let used = |columns: &[(u8, Vec<String>)]| {
        columns.iter().map(|(_, cells)| length(&cells[0]) + GAP.len()).sum::<usize>()
    };
    while columns.len() > 1 && width.is_some_and(|width| used(&columns) + LOCATION_WIDTH > width) {
        let least = columns.iter().map(|(importance, _)| *importance).min();
        columns.retain(|(importance, _)| Some(*importance) != least);
    }
    let room = width.map_or(usize::MAX, |width| width.saturating_sub(used(&columns)));
    let start = |index: usize| join(columns.iter().map(|(_, cells)| &cells[index]), GAP);

    let mut text = format!("{BOLD}{}{GAP}LINE{BOLD:#}\n", start(0));
    for (index, TableRow { location, remark, .. }) in rows.iter().enumerate() {
        let style = if remark.is_some() { YELLOW } else { Style::new() };
        let remark = remark.as_ref().filter(|remark| !remark.is_empty());
        let end = match remark.map(|remark| format!("  <- {remark}")) {
            None => cut(location, room),
            Some(mark) if room >= LOCATION_WIDTH + length(&mark) => {
                cut(location, room - length(&mark)) + &mark
            }
            Some(_) => format!("{}{style:#}\n{style}  ^ {}", cut(location, room), join(remark, "")),
        };
        text += &format!("{style}{}{GAP}{end}{style:#}\n", start(index + 1));
    }
    text
}

/// The heading and then each row's cell, all of one length. `None` if no row has a value.
fn cells(column: &Column, rows: &[TableRow<'_>]) -> Option<Vec<String>> {
    let values: Vec<_> = rows.iter().map(|row| (column.cell)(&row.members)).collect();
    values.iter().flatten().next()?;
    let values =
        values.iter().map(|value| cut(&printable(value.as_deref().unwrap_or(UNKNOWN)), LONGEST_CELL));
    let texts: Vec<_> = [column.heading.to_owned()].into_iter().chain(values).collect();
    let width = texts.iter().map(|text| length(text)).max()?;
    Some(texts.iter().map(|text| format!("{text}{}", " ".repeat(width - length(text)))).collect())
}

fn rows<'a>(view: &'a JobView<'_>, max_rows: usize) -> Vec<TableRow<'a>> {
    let mut remarks = unusual::remarks(view);
    let row = |member: Member<'a>| TableRow {
        members: vec![member],
        location: location(view, member.0),
        remark: remarks.remove(&member.0.rank),
    };
    let rows: Vec<_> = view.ranks().map(row).collect();
    if rows.len() <= max_rows {
        return rows;
    }
    let max_rows = max_rows.min(MAX_GROUPS);
    let (mut unusual, usual): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row.remark.is_some());
    let for_unusual = if usual.is_empty() { max_rows } else { max_rows * 2 / 3 };
    if unusual.len() > for_unusual {
        // A rare remark matters more than a remark that many ranks share, so it keeps its own row.
        let mut frequencies = BTreeMap::<_, usize>::new();
        unusual.iter().for_each(|row| *frequencies.entry(row.remark.clone()).or_default() += 1);
        unusual = grouped(unusual);
        unusual.sort_by_key(|row| (frequencies.get(&row.remark), row.members.len()));
        unusual = limited(unusual, for_unusual);
    }
    let mut rows = limited(grouped(usual), max_rows.saturating_sub(unusual.len()));
    rows.extend(unusual);
    rows
}

/// Joins the rows that have the same location and remark. The largest group is first.
fn grouped(rows: Vec<TableRow<'_>>) -> Vec<TableRow<'_>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for TableRow { members, location, remark } in rows {
        groups.entry((location, remark)).or_default().extend(members);
    }
    let mut rows: Vec<_> = groups
        .into_iter()
        .map(|((location, remark), members)| TableRow { members, location, remark })
        .collect();
    rows.sort_by_key(|row| (Reverse(row.members.len()), row.members[0].0.rank));
    rows
}

/// Joins the last rows into one, if there are too many.
fn limited(mut rows: Vec<TableRow<'_>>, max_rows: usize) -> Vec<TableRow<'_>> {
    if rows.len() > max_rows.max(1) {
        let rest = rows.split_off(max_rows.saturating_sub(1));
        let locations: BTreeSet<_> = rest.iter().map(|row| &row.location).collect();
        let remarks: BTreeSet<_> = rest.iter().flat_map(|row| &row.remark).collect();
        rows.push(TableRow {
            location: match locations.len() {
                1 => rest[0].location.clone(),
                several => format!("({several} different lines or states)"),
            },
            remark: rest[0]
                .remark
                .as_ref()
                .map(|_| join(remarks.iter().filter(|remark| !remark.is_empty()), "; ")),
            members: rest.iter().flat_map(|row| row.members.clone()).collect(),
        });
    }
    rows
}

fn location(view: &JobView<'_>, snapshot: &RankSnapshot) -> String {
    let state = match (&snapshot.state, view.snapshot.user_frame(snapshot)) {
        (_, Some(frame)) => {
            let name = Path::new(&frame.file).file_name().filter(|_| length(&frame.file) > LONGEST_PATH);
            let file = name.map_or(frame.file.clone(), |name| format!(".../{}", name.display()));
            let code = frame.source.map(|source| format!(": {source}"));
            let function = frame.function.map(|function| format!(" in {function}"));
            return quote(&format!(
                "{file}:{}{}",
                frame.line.unwrap_or(0),
                code.or(function).unwrap_or_default()
            ));
        }
        (RankState::Stacks(Threads { main: frames, .. }), _) => match frames.first() {
            Some(frame) => return quote(&format!("{} in {}", place(frame), frame.function)),
            None => "outside Python code",
        },
        (RankState::NoAnswer, _) => "no answer: native code holds the GIL",
        (RankState::Stopped, _) => "stopped by a signal or a debugger",
        (RankState::InKernel, _) => "no answer: waits for a disk, NFS or the driver",
        (RankState::Disconnected, _) => "no answer: exiting, or has called `exec`",
        (RankState::Exited, _) => "exited",
        (RankState::Unguarded, _) => "unknown: no guard",
        (RankState::NodeUnreachable, _) => "its launcher does not answer",
    };
    format!("({state})")
}

fn rank_cell(members: &[Member<'_>]) -> Option<String> {
    let list = ranges(members.iter().map(|(snapshot, _)| snapshot.rank));
    Some(if list.len() > LONGEST_CELL / 2 { count(members.len(), "rank") } else { list })
}

fn host_cell(members: &[Member<'_>]) -> Option<String> {
    let hosts = distinct(members, |rank| Some(rank.snapshot.host.clone()));
    if hosts.len() > 1 { Some(count(hosts.len(), "host")) } else { hosts.into_iter().next() }
}

/// The index that `nvidia-smi` shows, or else the entry of `CUDA_VISIBLE_DEVICES`, which can be a long UUID.
fn gpu_name(rank: &RankStatus) -> Option<String> {
    let entry = || Some(rank.snapshot.gpu.as_ref()?.chars().take("GPU-12345678".len()).collect());
    rank.gpu.as_ref().map(|reading| reading.index.to_string()).or_else(entry)
}

fn distinct<T: Ord>(members: &[Member<'_>], value: impl Fn(&RankStatus) -> Option<T>) -> BTreeSet<T> {
    members.iter().filter_map(|(_, answer)| value((*answer)?)).collect()
}

/// The value, if all ranks have the same.
fn same<T: Ord + ToString>(
    members: &[Member<'_>],
    value: impl Fn(&RankStatus) -> Option<T>,
) -> Option<String> {
    let values = distinct(members, value);
    values.first().filter(|_| values.len() == 1).map(T::to_string)
}

/// "97%", or "61-97%".
fn span<T: Ord + Copy>(
    members: &[Member<'_>],
    value: impl Fn(&RankStatus) -> Option<T>,
    text: fn(T) -> String,
    unit: &str,
) -> Option<String> {
    let values = distinct(members, value);
    let (least, most) = (text(*values.first()?), text(*values.last()?));
    Some(if least == most { format!("{least}{unit}") } else { format!("{least}-{most}{unit}") })
}

fn plain(number: impl ToString) -> String {
    number.to_string()
}

fn gibibytes(bytes: u64) -> String {
    let gibibytes = bytes as f64 / GIB;
    if gibibytes < 1.0 { format!("{gibibytes:.2}") } else { format!("{gibibytes:.1}") }
}

/// In one unit, rounded down.
fn age(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    }
}
