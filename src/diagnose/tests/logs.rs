//! Every log in tests/diagnose, unchanged and in the forms in which people save logs.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::path::Path;

use proptest::prelude::*;

use super::{cause, report};
use crate::diagnose::log;
use crate::diagnose::log::{JobLogs, LogOrigin};
use crate::diagnose::scan::Scan;
use crate::model::collective::Collective;
use crate::model::failure::Failure;

const REAL: &[(&str, &str)] = &[
    ("assert-label-async", "cause=device-assert | at=train.py:9 | says=not the cause | says=t < n_classes"),
    ("assert-label-blocking", "cause=device-assert | at=train.py:7 | says=launch blocking was on"),
    ("cuda-in-loader-worker", "cause=cuda-in-fork | at=train.py:17"),
    ("cuda-oom", "cause=cuda-oom | at=train.py:4 | says=4096.00 GiB"),
    ("gc-in-loader-worker", "cause=cuda-garbage-in-fork | says=gc.freeze"),
    ("gpu-occupied.torchrun", "cause=gpu-occupied | at=one.py:3"),
    ("gpu-occupied-in-nccl.torchrun", "cause=gpu-occupied | at=one.py:7"),
    ("invalid-ordinal", "cause=invalid-device | at=train.py:3"),
    ("mask-set-in-script", "cause=no-gpu | at=train.py:25"),
    ("nccl-no-interface", "cause=nccl-interface | rank=0 | says=no socket interface found"),
    ("nccl-no-memory.torchrun", "cause=cuda-oom | says=NCCL's own buffers | omits=gradient checkpointing"),
    ("nccl-rank-0-tokenizes.torchrun", "cause=collective-timeout | rank=0 | at=train.py:28 | says=48/1000"),
    ("nccl-rank-1-asserts.torchrun", "cause=device-assert | rank=1 | says=rank 2 failed as a consequence"),
    (
        "nccl-rank-1-broadcasts.torchrun",
        "cause=collective-timeout | rank=none | says=rank 1 called all_reduce 13",
    ),
    ("nccl-rank-2-exits.torchrun", "cause=left-early | rank=2 | says=ranks 0-1, 3 failed as a consequence"),
    (
        "nccl-rank-2-asleep.torchrun",
        "cause=collective-timeout | rank=2 | line=8 | collective=Missing all_reduce 12 [0, 1, 2] [0, 1] [2]",
    ),
    ("nccl-rank-2-killed.torchrun", "cause=killed | rank=2 | omits=ProcessGroupNCCL"),
    (
        "nccl-rank-2-skips-backward.torchrun",
        "cause=collective-mismatch | rank=2 | says=at train.py:17 | collective=Mismatch all_reduce 12 [0, 1, 2] [0, 1] [2]",
    ),
    (
        "nccl-rank-3-asleep-in-grid.torchrun",
        "cause=collective-timeout | rank=3 | collective=Missing all_reduce 2 [2, 3] [2] [3]",
    ),
    (
        "nccl-warning.torchrun",
        "cause=nccl-error | says=Failed to initialize any NET plugin | omits=the first `NCCL WARN`",
    ),
    ("port-in-use", "cause=port-in-use | at=train.py:33"),
    ("repeated-index.torchrun", "cause=invalid-device | says=names a GPU twice"),
    (
        "two-ranks-one-gpu.torchrun",
        "cause=duplicate-gpu | rank=0 | says=on node1 | says=rank 1 failed in the same",
    ),
];

struct LogCase {
    name: String,
    expected: String,
    text: String,
}

fn cases() -> Vec<LogCase> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/diagnose");
    let case = |name: &str, expected: &str, text: &str| LogCase {
        name: name.into(),
        expected: expected.into(),
        text: text.into(),
    };
    let read = |name: String| fs::read_to_string(folder.join(name)).unwrap();
    let mut cases: Vec<_> =
        REAL.iter().map(|(name, expected)| case(name, expected, &read(format!("real/{name}.log")))).collect();
    let files =
        BTreeSet::from_iter(fs::read_dir(folder.join("cases")).unwrap().map(|file| file.unwrap().path()));
    for file in files {
        for written in format!("\n{}", fs::read_to_string(file).unwrap().trim_end()).split("\n### ").skip(1) {
            let (head, text) = written.split_once('\n').unwrap();
            let (name, expected) = head.split_once(" | ").unwrap();
            cases.push(case(name, expected, &format!("{text}\n")));
        }
    }
    cases
}

/// Checks every case after `transform`, and lists all that fail.
fn check_all(transform: impl Fn(&str) -> Vec<u8>) {
    let mut wrong = Vec::new();
    for case in cases() {
        let found = log(transform(&case.text).as_slice()).unwrap();
        let report = found.as_ref().map(report).unwrap_or_default();
        let words = report.split_whitespace().collect::<Vec<_>>().join(" ");
        let holds = |expectation: &&str| match (expectation.split_once('=').unwrap(), &found) {
            (("cause", code), _) => found.as_ref().map_or("healthy", cause) == code,
            (("rank", rank), Some(failure)) => failure.rank == rank.parse().ok(),
            (("at", place), _) => report.contains(&format!(" at: {place}")),
            (("says", text), _) => words.contains(text),
            (("omits", text), Some(_)) => !words.contains(text),
            // Transformations move the lines, and a printed report has no collective. `the_fields_are_exact` checks these.
            (("line" | "collective", _), Some(_)) => true,
            _ => false,
        };
        for expectation in case.expected.split(" | ").filter(|expectation| !holds(expectation)) {
            wrong.push(format!("{}: {expectation}\n{report}", case.name));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn collective(failure: &Failure) -> String {
    let Some(Collective { problem, operation, sequence, group, waiting, suspects }) = &failure.collective
    else {
        return "none".to_owned();
    };
    format!("{problem:?} {operation} {sequence} {group:?} {waiting:?} {suspects:?}")
}

fn each_line(change: impl Fn(&str) -> String) -> impl Fn(&str) -> Vec<u8> {
    move |text| text.lines().flat_map(|line| (change(line) + "\n").into_bytes()).collect()
}

#[test]
fn as_written() {
    check_all(|text| text.into());
}

#[test]
fn the_fields_are_exact() {
    for case in cases() {
        let failure = || log(case.text.as_bytes()).unwrap().unwrap();
        for (field, expected) in
            case.expected.split(" | ").filter_map(|expectation| expectation.split_once('='))
        {
            match field {
                "line" => assert_eq!(failure().log_line, expected.parse().ok(), "{}", case.name),
                "collective" => assert_eq!(collective(&failure()), expected, "{}", case.name),
                _ => {}
            }
        }
    }
}

#[test]
fn with_crlf_and_no_last_newline() {
    check_all(|text| text.trim_end().replace('\n', "\r\n").into());
}

#[test]
fn in_colour() {
    check_all(each_line(|line| format!("\x1b[1;31m{}\x1b[0m", line.replace(": ", "\x1b[0m: \x1b[35m"))));
}

#[test]
fn with_time_stamps() {
    check_all(each_line(|line| format!("2026-03-01T10:00:00.123456Z {line}")));
}

#[test]
fn with_the_labels_of_srun() {
    check_all(each_line(|line| if line.starts_with("srun:") { line.into() } else { format!(" 0: {line}") }));
}

#[test]
fn with_its_first_line_behind_a_progress_bar() {
    for case in cases().iter().filter(|case| !case.text.starts_with(['{', ' '])) {
        let found = |text: &str| log(text.as_bytes()).unwrap().map(|failure| (failure.cause, failure.error));
        let bar = " 50%|#####     | 5/10 [00:01<00:01,  4.00s/it, loss=2]";
        assert_eq!(found(&format!("{bar}{}", case.text)), found(&case.text), "{}", case.name);
    }
}

#[test]
fn as_docker_stores_it() {
    check_all(each_line(|line| {
        serde_json::json!({"log": format!("{line}\n"), "stream": "stderr"}).to_string()
    }));
}

#[test]
fn in_utf_16() {
    check_all(|text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect());
}

#[test]
fn after_long_output_that_is_not_utf_8() {
    let before =
        [b"step 1 loss 0.5 \xff\xfe\xe9\n".repeat(1000), b"#".repeat(50_000), b"\n".to_vec()].concat();
    check_all(|text| [&before, text.as_bytes()].concat());
}

#[test]
fn with_gpulaunchs_own_report_below() {
    check_all(|text| {
        format!("{text}{}", log(text.as_bytes()).unwrap().as_ref().map(report).unwrap_or_default()).into()
    });
}

#[test]
fn wrapped_by_a_terminal() {
    for width in [60, 72, 80, 100, 120] {
        // The rest of a wrapped line has no rank prefix, so it is lost if the ranks' lines are interleaved.
        for case in cases().iter().take(REAL.len()).filter(|case| !case.name.starts_with("nccl-rank")) {
            let rows = case.text.lines().flat_map(|line| line.as_bytes().chunks(width));
            let failure = log(rows.collect::<Vec<_>>().join(&b'\n').as_slice()).unwrap().unwrap();
            let unwrapped = log(case.text.as_bytes()).unwrap().unwrap();
            let line = |failure: &Failure| failure.frame.as_ref().map(|frame| frame.line);
            assert_eq!(
                (&failure.cause, line(&failure)),
                (&unwrapped.cause, line(&unwrapped)),
                "{} at {width}",
                case.name
            );
        }
    }
}

#[test]
fn debug_output_between_a_traceback_and_the_exit_hides_nothing() {
    let debug = "n1:9:9 [0] NCCL INFO AllReduce: opCount 0\n".repeat(5000);
    for prefix in ["", "[rank0]: "] {
        let lines =
            ["Traceback (most recent call last):", "  File \"t.py\", line 1, in <module>", "KeyError: 1"];
        let traceback = lines.map(|line| format!("{prefix}{line}\n")).concat();
        let failure =
            log(format!("{traceback}{debug}failed (exitcode: 1) local_rank: 0").as_bytes()).unwrap();
        assert_eq!(failure.unwrap().error.as_deref(), Some("KeyError: 1"));
    }
}

#[test]
fn a_failure_between_many_repeated_lines_is_found() {
    let repeats = |lines| "killed 3\n".repeat(lines);
    let failure = "[rank2]: Traceback (most recent call last):\n[rank2]:   File \"t.py\", line 1, in <module>\n[rank2]: KeyError: 1\n";
    let text = [&repeats(105_000), failure, &repeats(3000), &"n1 NCCL INFO\n".repeat(90_000)].concat();
    assert_eq!(log(text.as_bytes()).unwrap().unwrap().log_line, Some(105_003));
}

#[test]
fn only_the_last_run_in_a_log_counts() {
    let failed = |error| {
        format!(
            "Traceback (most recent call last):\n  File \"t.py\", line 1, in <module>\n{error}\nfailed (exitcode: 1) local_rank: 0\n"
        )
    };
    let first = failed("RuntimeError: CUDA out of memory") + &"step 1 loss 0.5\n".repeat(50);
    assert!(report(&log(first.as_bytes()).unwrap().unwrap()).contains("the log continues"));
    let failure = log((first + &failed("OSError: Disk quota exceeded")).as_bytes()).unwrap().unwrap();
    assert_eq!((cause(&failure), failure.log_line), ("disk-full", Some(57)));
}

#[test]
fn many_consequences_do_not_hide_the_cause() {
    let failed =
        |rank, error| format!("[rank{rank}]: Traceback (most recent call last):\n[rank{rank}]: {error}\n");
    let repeats: String =
        (0..3000).map(|rank| failed(rank, "RuntimeError: Connection closed by peer")).collect();
    let failure = log((repeats + &failed(3000, "KeyError: 'x'")).as_bytes()).unwrap().unwrap();
    assert_eq!(failure.rank, Some(3000));
}

#[test]
fn the_silent_rank_is_found_among_the_logs_of_single_ranks() {
    let timeout = "[E ProcessGroupNCCL.cpp:5] [Rank RANK] Watchdog caught collective operation timeout: \
                   WorkNCCL(SeqNum=7, OpType=BROADCAST, Timeout(ms)=1000)";
    let mut logs = JobLogs::default();
    for rank in 0..3 {
        let text = if rank == 2 { String::new() } else { timeout.replace("RANK", &rank.to_string()) };
        let origin =
            LogOrigin { rank: Some(rank), host: Some(format!("node{rank}")), ..LogOrigin::default() };
        logs.add(Scan::of_log(text.as_bytes()).unwrap(), origin);
    }
    let (log, failure) = logs.diagnose().unwrap();
    assert_eq!((log, failure.rank, failure.host.as_deref()), (0, Some(2), Some("node2")));
}

#[test]
fn every_failing_rank_of_a_large_job_is_listed() {
    let traceback = |rank| {
        let lines =
            ["Traceback (most recent call last):", "  File \"t.py\", line 1, in <module>", "OSError: bad"];
        lines.map(|line| format!("[rank{rank}]: {line}\n")).concat()
    };
    let mut logs = JobLogs::default();
    (0..300)
        .for_each(|rank| logs.add(Scan::of_log(traceback(rank).as_bytes()).unwrap(), LogOrigin::default()));
    let merged = log(String::from_iter((0..300).map(traceback)).as_bytes()).unwrap().unwrap();
    for failure in [merged, logs.diagnose().unwrap().1] {
        assert_eq!(failure.others.same_error, Vec::from_iter(1..300));
    }
}

#[test]
fn an_error_of_the_reader_is_passed_on() {
    let folder = fs::File::open(env!("CARGO_MANIFEST_DIR")).unwrap();
    assert_eq!(log(b"step 1\n".chain(folder)).unwrap_err().kind(), io::ErrorKind::IsADirectory);
}

fn assert_fits_a_terminal(bytes: &[u8]) {
    if let Some(failure) = log(bytes).unwrap() {
        let report = report(&failure);
        assert!(report.lines().count() <= 20, "{report}");
        assert!(!report.contains(|c: char| c.is_control() && c != '\n'), "{report}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_bytes_give_a_short_printable_report(bytes in prop::collection::vec(any::<u8>(), 0..400)) {
        assert_fits_a_terminal(&bytes);
    }

    #[test]
    fn any_mix_of_broken_lines_gives_a_short_printable_report(
        picks in prop::collection::vec((any::<prop::sample::Index>(), 0..200_usize, any::<u8>()), 0..30)
    ) {
        static LINES: std::sync::LazyLock<Vec<String>> = std::sync::LazyLock::new(|| {
            cases().iter().flat_map(|case| case.text.lines()).map(|line| format!("{line}\n")).collect()
        });
        let mut bytes = Vec::new();
        for (index, place, stray) in picks {
            let mut line = index.get(&LINES).clone().into_bytes();
            if let Some(byte) = line.get_mut(place) {
                *byte = stray;
            }
            bytes.extend(line);
        }
        assert_fits_a_terminal(&bytes);
    }
}
