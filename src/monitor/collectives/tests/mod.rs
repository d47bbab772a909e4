//! Builds the snapshots of jobs from short descriptions.

mod faults;
mod healthy;
mod simulation;

use std::time::Duration;

use super::{Analysis, analyse};
use crate::model::collective::CollectiveProblem;
use crate::model::snapshot::{Call, CallProgress, CpuUse, GroupRecord, RankSnapshot, TensorShape};
use crate::model::stacks::{RankState, StackFrame};
use crate::monitor::stacks::tests::{at, frames};

/// The lines of train.py, from line 1.
const SCRIPT: [&str; 10] = [
    "dist.all_reduce(loss)",
    "dist.barrier()",
    "dist.broadcast(seed, src=0)",
    "dist.send(x, other)",
    "dist.recv(x, other)",
    "work = dist.all_reduce(loss, async_op=True)",
    "print(loss.item())",
    "torch.cuda.synchronize()",
    "evaluate(model)",
    "requests.append(dist.isend(x, other))",
];

pub fn source(frame: &StackFrame) -> Option<String> {
    SCRIPT.get(frame.line as usize - 1).map(|line| format!("    {line}"))
}

fn frame_of(text: &str) -> String {
    let line = SCRIPT.iter().position(|line| line.contains(text)).unwrap_or(0) + 1;
    format!("train.py:{line}:step")
}

/// Reads `OPERATION#SEQUENCE`, then any of: `done`, `started`, `failed`, `async`, `with=RANK`, `in=2x3`,
/// `out=6`, `dtype=Half`, `age=SECONDS`.
fn call(text: &str, age: u64) -> Call {
    let mut words = text.split_whitespace();
    let (operation, sequence) = words.next().unwrap().split_once('#').unwrap();
    let tensor = |size: &str| {
        vec![TensorShape {
            size: size.split('x').map(|n| n.parse().unwrap()).collect(),
            dtype: "Float".into(),
        }]
    };
    let frame = |text: &str| frames(&frame_of(text)).pop();
    let mut call = Call {
        operation: operation.into(),
        sequence: sequence.parse().unwrap(),
        partner: None,
        inputs: tensor("8"),
        outputs: tensor("8"),
        progress: CallProgress::Enqueued,
        age: Duration::from_secs(age),
        frame: frame(operation.trim_start_matches("all_reduce_")),
    };
    for word in words {
        match word.split_once('=').unwrap_or((word, "")) {
            ("done", _) => call.progress = CallProgress::Completed,
            ("started", _) => call.progress = CallProgress::Started,
            ("failed", _) => call.progress = CallProgress::Failed,
            ("async", _) => call.frame = frame(if call.partner.is_some() { "isend" } else { "async_op" }),
            ("with", rank) => call.partner = Some(rank.parse().unwrap()),
            ("in", size) => call.inputs = tensor(size),
            ("out", size) => call.outputs = tensor(size),
            ("dtype", dtype) => call.inputs[0].dtype = dtype.into(),
            ("age", seconds) => call.age = Duration::from_secs(seconds.parse().unwrap()),
            _ => panic!("{word}"),
        }
    }
    call
}

/// A rank whose main thread is at `place`, without calls.
fn rank_at(rank: u32, place: &str) -> RankSnapshot {
    let (busy, asleep) = (Some(CpuUse::Busy), Some(CpuUse::Asleep));
    let inside = |file, function, line| at(&format!("/v/torch/{file}:1:{function} {}", frame_of(line)));
    let (state, cpu) = match place {
        "busy" => (at(&frame_of("evaluate")), busy),
        "asleep" => (at(&frame_of("evaluate")), asleep),
        "item" => (at(&frame_of("item")), busy),
        "synchronize" => (inside("cuda/__init__.py", place, place), busy),
        "exited" => (RankState::Exited, None),
        "stopped" => (RankState::Stopped, None),
        "gil" => (RankState::NoAnswer, busy),
        "disk" => (RankState::InKernel, None),
        "unreachable" => (RankState::NodeUnreachable, None),
        "unguarded" => (RankState::Unguarded, None),
        function => (inside("distributed/distributed_c10d.py", function, function), asleep),
    };
    let groups = matches!(state, RankState::Stacks(_)).then(Vec::new);
    let gpu = Some((rank % 8).to_string());
    RankSnapshot { cpu, groups, gpu, ..RankSnapshot::new(rank, format!("node{}", rank / 8), state) }
}

fn record(snapshot: &mut RankSnapshot, name: &str, members: &[u32], call: Call) {
    let groups = snapshot.groups.get_or_insert_default();
    if groups.iter().all(|group| group.name != name) {
        let runs = members.chunk_by(|low, high| low + 1 == *high);
        let members = runs.map(|run| run[0]..run[run.len() - 1] + 1).collect();
        groups.push(GroupRecord { name: name.into(), members, calls: Vec::new() });
    }
    groups.iter_mut().find(|group| group.name == name).unwrap().calls.push(call);
}

/// Each rank is `PLACE; CALL; CALL`, oldest call first, and its last call is five minutes old. A call is in
/// the group of all ranks, or starts with a group such as `a01:`, whose members are the digits.
pub fn job(ranks: &[&str]) -> Vec<RankSnapshot> {
    let all: Vec<_> = (0..ranks.len() as u32).collect();
    let rank = |(&rank, text): (&u32, &&str)| {
        let parts: Vec<_> = text.split("; ").collect();
        let mut snapshot = rank_at(rank, parts[0]);
        for (index, part) in parts.iter().enumerate().skip(1) {
            let (name, text) = part.split_once(':').unwrap_or(("all", part));
            let digits: Vec<_> = name.chars().filter_map(|c| c.to_digit(10)).collect();
            let age = 299 + (parts.len() - index) as u64;
            record(&mut snapshot, name, if digits.is_empty() { &all } else { &digits }, call(text, age));
        }
        snapshot
    };
    all.iter().zip(ranks).map(rank).collect()
}

/// A world group, tensor-parallel groups of 8 and data-parallel groups of 1,024. One rank is asleep.
pub fn large_job(sleeper: u32) -> Vec<RankSnapshot> {
    let all: Vec<_> = (0..8192).collect();
    let data_groups: Vec<Vec<_>> = (0..8).map(|first| (first..8192).step_by(8).collect()).collect();
    let rank = |&rank: &u32| {
        let mut snapshot = rank_at(rank, if rank == sleeper { "asleep" } else { "item" });
        let groups = [
            (format!("tensor{}", rank / 8), &all[rank as usize / 8 * 8..][..8]),
            (format!("data{}", rank % 8), &data_groups[rank as usize % 8][..]),
            ("all".to_owned(), &all[..]),
        ];
        for sequence in 1..=7 {
            for (index, (name, members)) in groups.iter().enumerate() {
                let is_done = sequence < 7 || index == 0 && rank / 8 != sleeper / 8;
                let text = format!("all_reduce#{sequence} {}", if is_done { "done" } else { "" });
                if sequence < 7 || rank != sleeper {
                    record(&mut snapshot, name, members, call(&text, 321 - 3 * sequence - index as u64));
                }
            }
        }
        snapshot
    };
    all.iter().map(rank).collect()
}

fn without_frames(mut ranks: Vec<RankSnapshot>) -> Vec<RankSnapshot> {
    let groups = ranks.iter_mut().flat_map(|snapshot| snapshot.groups.iter_mut().flatten());
    groups.flat_map(|group| &mut group.calls).for_each(|call| call.frame = None);
    ranks
}

/// The problem, the suspects, and whether it is permanent.
type Expected<'a> = (CollectiveProblem, &'a [u32], bool);

#[track_caller]
fn assert_verdict(name: &str, analysis: Option<Analysis>, expected: Expected<'_>) {
    let analysis = analysis.unwrap_or_else(|| panic!("{name}: no rank waits"));
    let found = (analysis.collective().problem, &analysis.suspects[..], analysis.is_permanent());
    assert_eq!(found, expected, "{name}");
}

/// Each case must have its verdict with and without frames and source lines.
#[track_caller]
fn assert_cases(cases: &[(&str, &[&str], Expected<'_>)]) {
    for &(name, ranks, expected) in cases {
        assert_verdict(name, analyse(&job(ranks), &source), expected);
        assert_verdict(name, analyse_without_source(&without_frames(job(ranks))), expected);
    }
}

#[test]
#[ignore = "a benchmark"]
fn benchmark_8192_ranks() {
    use std::io::Write;
    let ranks = large_job(5003);
    let start = std::time::Instant::now();
    let analysis = analyse_without_source(&ranks).unwrap();
    let seconds = start.elapsed().as_secs_f64();
    assert_eq!(analysis.culprit(), Some(5003));
    writeln!(std::io::stdout(), "\nseconds: {seconds:.3}").unwrap();
}

pub fn analyse_without_source(ranks: &[RankSnapshot]) -> Option<Analysis> {
    analyse(ranks, &|_| None)
}
