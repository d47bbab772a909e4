//! Which rank is reported as the cause in a job that gpulaunch ran. Times are seconds since the job's start.

use std::time::{Duration, SystemTime};

use libc::{SIGKILL, SIGSEGV, SIGTERM};

use super::{cause, report};
use crate::diagnose::{JobContext, exit_code, job};
use crate::model::failure::Failure;
use crate::model::outcome::Status::{Code, Signal};
use crate::model::outcome::{Ending, GuardRecord, Outcome, RankEnd, ScriptState, Status, TailLine};

const CONNECTION_LOST: &str = "RuntimeError: Connection closed by peer [127.0.0.1]:4022";
const OOM: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.";

fn at(second: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(second)
}

/// A rank that ends with `status` at the time `ended`.
pub fn rank(rank: u32, status: Status, ended: u64) -> RankEnd {
    RankEnd {
        rank,
        local_rank: rank,
        host: "node1".into(),
        gpu: Some(rank.to_string()),
        pid: 100,
        status,
        ended: at(ended),
        stopped: None,
        tail: Vec::new(),
        last_stdout: None,
        error_file: None,
        guard: GuardRecord::default(),
    }
}

fn stopped(number: u32, second: u64) -> RankEnd {
    rank(number, Signal(SIGTERM), second).told_to_stop(second)
}

impl RankEnd {
    pub(super) fn printing(mut self, second: u64, text: &str) -> Self {
        self.tail.extend(text.lines().map(|line| TailLine { at: at(second), text: line.into() }));
        self
    }

    pub(super) fn raising(self, second: u64, error: &str) -> Self {
        self.with_traceback(second, "<module>", error)
    }

    fn with_traceback(self, second: u64, entry: &str, error: &str) -> Self {
        let frame = format!("  File \"train.py\", line 9, in {entry}\n    step()");
        self.printing(second, &format!("Traceback (most recent call last):\n{frame}\n{error}"))
    }

    fn with_script(self, state: ScriptState) -> Self {
        Self { guard: GuardRecord { script: Some(state), ..self.guard }, ..self }
    }

    fn ended_by(self, class: &str) -> Self {
        self.with_script(ScriptState::Raised(vec![class.to_owned()]))
    }

    fn with_own_workers(self) -> Self {
        Self { guard: GuardRecord { has_own_workers: true, ..self.guard }, ..self }
    }

    fn told_to_stop(self, second: u64) -> Self {
        Self { stopped: Some(at(second)), ..self }
    }
}

fn diagnose(ending: Ending, ranks: Vec<RankEnd>) -> (Option<Failure>, u8) {
    let outcome = Outcome { ending, ranks };
    let rerun = "gpulaunch --launch-blocking --nproc-per-node 2 train.py --name 'my run'";
    (job(&outcome, &JobContext { rerun, launch_blocking: false, hang: None }), exit_code(&outcome))
}

pub fn failed(ranks: Vec<RankEnd>) -> Failure {
    diagnose(Ending::RankFailed, ranks).0.unwrap()
}

/// Asserts that rank 1 is reported with the cause `expected`, and that the job exits with `code`.
#[track_caller]
fn assert_blames_rank_1(ranks: [RankEnd; 2], expected: &str, code: u8) {
    let (failure, exit) = diagnose(Ending::RankFailed, ranks.into());
    let failure = failure.unwrap();
    assert_eq!((failure.rank, cause(&failure), exit), (Some(1), expected, code), "{}", report(&failure));
}

#[test]
fn the_rank_that_failed_first_may_exit_last() {
    let waiting = || rank(0, Code(1), 12).raising(11, CONNECTION_LOST);
    assert_blames_rank_1([waiting(), rank(1, Code(3), 15).told_to_stop(12).raising(10, OOM)], "cuda-oom", 3);
    assert_blames_rank_1([waiting(), stopped(1, 12).raising(10, OOM)], "cuda-oom", 1);
    assert_blames_rank_1(
        [waiting(), stopped(1, 12).raising(10, OOM).printing(10, "closing files")],
        "cuda-oom",
        1,
    );
    assert_blames_rank_1([waiting(), rank(1, Code(1), 14).told_to_stop(12).raising(13, OOM)], "cuda-oom", 1);
    assert_blames_rank_1([waiting(), rank(1, Signal(SIGSEGV), 13).told_to_stop(12)], "native-crash", 139);
    assert_blames_rank_1([waiting(), rank(1, Code(7), 13).told_to_stop(12)], "unknown", 7);
}

#[test]
fn the_first_fatal_traceback_is_the_cause() {
    let later = rank(0, Code(1), 12).raising(11, "KeyError: 'x'");
    assert_blames_rank_1([later, stopped(1, 12).raising(10, OOM)], "cuda-oom", 1);
    assert_blames_rank_1([rank(0, Code(2), 12), stopped(1, 12).raising(10, OOM)], "cuda-oom", 1);
}

#[test]
fn a_timeout_is_a_consequence_even_ten_minutes_later() {
    let waiting = rank(0, Signal(libc::SIGABRT), 611)
        .printing(610, "  what():  Watchdog caught collective operation timeout");
    assert_blames_rank_1([waiting, stopped(1, 611).raising(10, OOM)], "cuda-oom", 1);
}

#[test]
fn an_exception_that_a_rank_survived_is_not_the_cause() {
    let survivors = [
        stopped(0, 21).raising(10, OOM).printing(11, "skipping the batch"),
        stopped(0, 21).raising(10, OOM).printing(12, "the cache is warm"),
        stopped(0, 21).with_traceback(19, "train", OOM),
        RankEnd { last_stdout: Some(at(15)), ..stopped(0, 21).raising(10, OOM) },
        stopped(0, 21).printing(10, "ERROR:root:the step failed").raising(10, OOM),
    ];
    for survivor in survivors {
        assert_blames_rank_1([survivor, rank(1, Code(5), 21)], "unknown", 5);
    }
}

#[test]
fn an_exception_that_the_guard_knows_as_caught_is_not_the_cause() {
    let caught = "ValueError: bad sample";
    let survivors = [
        stopped(0, 12).raising(10, caught).with_script(ScriptState::Running),
        rank(0, Code(1), 12).raising(10, caught).raising(12, CONNECTION_LOST).ended_by("RuntimeError"),
    ];
    for survivor in survivors {
        assert_blames_rank_1([survivor, rank(1, Code(1), 12).raising(11, OOM)], "cuda-oom", 1);
    }
}

#[test]
fn a_caught_exception_is_the_cause_if_the_other_ranks_only_waited() {
    let cleaning_up = || stopped(1, 600).raising(10, OOM).with_script(ScriptState::Running);
    let waiting = rank(0, Code(1), 600).raising(600, CONNECTION_LOST).ended_by("RuntimeError");
    assert_blames_rank_1([waiting, cleaning_up()], "cuda-oom", 1);
    assert_eq!(cause(&diagnose(Ending::Hung, vec![stopped(0, 600), cleaning_up()]).0.unwrap()), "cuda-oom");
}

#[test]
fn an_exception_that_the_guard_knows_as_uncaught_is_the_cause_whatever_follows() {
    let exiting =
        stopped(1, 21).raising(10, OOM).with_traceback(15, "upload", "torch.OutOfMemoryError: again");
    let exiting = RankEnd { last_stdout: Some(at(15)), ..exiting }.ended_by("OutOfMemoryError");
    let failure = failed(vec![rank(0, Code(1), 21).raising(20, "KeyError: 'x'"), exiting]);
    assert_eq!((failure.rank, failure.error.as_deref()), (Some(1), Some(OOM)));
}

#[test]
fn a_scripts_own_workers_explain_only_their_symptoms() {
    let port = "RuntimeError: Address already in use";
    let failing = |error| rank(1, Code(1), 12).raising(11, error);
    let parent = || stopped(0, 12).with_own_workers();
    assert_blames_rank_1([stopped(0, 12), failing(port)], "port-in-use", 1);
    assert_blames_rank_1([parent(), failing(port)], "own-workers", 1);
    assert_blames_rank_1(
        [parent(), failing(port).raising(12, "RuntimeError: a child failed")],
        "own-workers",
        1,
    );
    assert_blames_rank_1([parent(), failing(OOM)], "cuda-oom", 1);

    let spawned = || {
        failing("torch.multiprocessing.spawn.ProcessRaisedException: ")
            .printing(11, "-- Process 0 terminated with the following error:")
            .with_traceback(11, "work", port)
    };
    assert_blames_rank_1([stopped(0, 12), spawned()], "own-workers", 1);
    assert_eq!(cause(&failed(vec![spawned()])), "port-in-use");
}

#[test]
fn a_port_that_no_rank_could_open_belongs_to_another_process() {
    let failing =
        |number| rank(number, Code(1), 12).raising(11, "OSError: [Errno 98] Address already in use");
    let blames_ranks = |ranks| failed(ranks).cause.unwrap().message.contains("every rank");
    assert!(blames_ranks(vec![stopped(0, 12), failing(1)]));
    assert!(!blames_ranks(vec![failing(0), failing(1)]));
    assert!(!blames_ranks(vec![failing(0)]));
}

#[test]
fn an_exception_that_was_logged_hours_ago_does_not_explain_a_timeout() {
    let waiting = rank(1, Code(1), 9000)
        .raising(9000, "RuntimeError: Timed out waiting 600000ms for recv operation to complete");
    assert_blames_rank_1(
        [stopped(0, 9000).with_traceback(10, "train", OOM), waiting],
        "collective-timeout",
        1,
    );
}

#[test]
fn a_rank_that_someone_else_stopped_is_blamed() {
    assert_blames_rank_1(
        [rank(0, Code(1), 12).raising(11, CONNECTION_LOST), rank(1, Signal(SIGTERM), 12)],
        "stopped",
        143,
    );
}

#[test]
fn a_rank_is_not_blamed_for_what_it_survived_itself() {
    assert_blames_rank_1([stopped(0, 21), rank(1, Signal(SIGKILL), 21).raising(10, OOM)], "killed", 137);
    assert_blames_rank_1([stopped(0, 900), rank(1, Code(3), 900).raising(10, OOM)], "unknown", 3);
    let refusing = rank(1, Code(1), 21).raising(10, OOM).printing(20, "no shards");
    assert_blames_rank_1([stopped(0, 21), RankEnd { last_stdout: Some(at(15)), ..refusing }], "unknown", 1);
    let twice = rank(1, Code(1), 21).raising(10, OOM).raising(20, "OSError: Disk quota exceeded");
    assert_blames_rank_1([stopped(0, 21), twice], "disk-full", 1);
    let caught = rank(1, Code(1), 21).with_traceback(20, "main", OOM);
    assert_blames_rank_1([stopped(0, 21), caught], "cuda-oom", 1);
}

#[test]
fn an_error_caused_by_the_launchers_sigterm_is_not_blamed() {
    let handler = rank(0, Code(1), 13).told_to_stop(12).raising(13, "RuntimeError: told to stop");
    assert_blames_rank_1([handler, rank(1, Code(4), 12)], "unknown", 4);
    let on_request = rank(0, Code(143), 13).told_to_stop(12);
    assert_blames_rank_1([on_request, rank(1, Code(1), 12).raising(11, CONNECTION_LOST)], "peer-lost", 1);
}

#[test]
fn a_rank_that_finished_early_is_named() {
    let store = rank(1, Code(1), 12).raising(11, "torch.distributed.DistNetworkError: Broken pipe");
    assert_blames_rank_1([rank(0, Code(0), 10), store], "store-gone", 1);
    assert_blames_rank_1(
        [rank(0, Code(0), 10), rank(1, Code(1), 12).raising(11, CONNECTION_LOST)],
        "left-early",
        1,
    );
}

#[test]
fn an_error_file_is_used_if_stderr_was_lost() {
    let stack = format!("Traceback (most recent call last):\n  File \"train.py\", line 4, in main\n{OOM}\n");
    let record = serde_json::json!({"message": {"message": OOM, "extraInfo": {"py_callstack": stack}}});
    let failure = failed(vec![RankEnd { error_file: Some(record.to_string()), ..rank(0, Code(1), 9) }]);
    assert_eq!((cause(&failure), failure.frame.clone().unwrap().line), ("cuda-oom", Some(4)));
    let broken = failed(vec![RankEnd { error_file: Some("{\"mess".into()), ..rank(0, Code(1), 9) }]);
    assert_eq!(cause(&broken), "unknown");
}

#[test]
fn a_job_that_was_told_to_stop_has_failed_only_if_a_rank_has() {
    let stop = |ranks| diagnose(Ending::Signalled(SIGTERM), ranks);
    assert_eq!(stop(vec![stopped(0, 9).raising(9, "KeyboardInterrupt")]), (None, 143));
    assert_eq!(stop(vec![stopped(0, 9).raising(1, OOM)]), (None, 143));
    assert_eq!(
        stop(vec![stopped(0, 9).printing(8, "Using /cache as PyTorch extensions root...")]),
        (None, 143)
    );
    assert_eq!(stop(vec![rank(0, Code(0), 9).told_to_stop(8)]), (None, 143));
    assert_eq!(stop(vec![rank(0, Code(99), 9).told_to_stop(8)]), (None, 99));
    let (failure, code) =
        stop(vec![rank(0, Code(1), 9).told_to_stop(8).raising(9, "OSError: Disk quota exceeded")]);
    assert_eq!((cause(&failure.unwrap()), code), ("disk-full", 1));
    assert_eq!(diagnose(Ending::Finished, vec![rank(0, Code(0), 9).raising(1, OOM)]), (None, 0));
}

#[test]
fn a_hang_is_reported_with_what_explains_it() {
    let (failure, code) = diagnose(Ending::Hung, vec![stopped(0, 400)]);
    assert_eq!((cause(&failure.unwrap()), code), ("hang", 124));
    let locked = stopped(0, 400).printing(9, "Using /cache as PyTorch extensions root...");
    assert_eq!(cause(&diagnose(Ending::Hung, vec![locked]).0.unwrap()), "extension-lock");
}

#[test]
fn the_report_of_a_device_assert() {
    let assertion = "/pytorch/Loss.cu:245: kernel: block: [0,0,0], thread: [2,0,0] Assertion `t >= 0 && t < n_classes` failed.";
    let failing = rank(1, Code(1), 11)
        .printing(9, assertion)
        .raising(10, "RuntimeError: CUDA error: device-side assert triggered");
    let waiting = rank(0, Code(1), 11).raising(11, CONNECTION_LOST);
    insta::assert_snapshot!(report(&failed(vec![waiting, failing, stopped(2, 11), stopped(3, 11)])), @r"
    gpulaunch: rank 1 on node1 (GPU 1) failed first and exited with code 1
      error: RuntimeError: CUDA error: device-side assert triggered
         at: train.py:9, in <module>
               step()
       seen: Loss.cu:245: Assertion `t >= 0 && t < n_classes` failed
      cause: a class label is out of range: the loss takes 0 to the number of classes minus 1 [device-assert]
       note: line 9 is probably not the cause: CUDA reports a kernel's error at a later call
       hint: compare `labels.min()` and `labels.max()` with the size of the last layer; mark padding with the
             loss's `ignore_index` (-100)
      rerun: gpulaunch --launch-blocking --nproc-per-node 2 train.py --name 'my run'
     others: rank 0 failed as a consequence; ranks 2-3 were stopped
    ");
}

#[test]
fn the_report_of_an_unknown_failure() {
    let failing = rank(0, Code(3), 11).printing(9, "\x1b[32mreading\x1b[0m\n10%\r90%\nno \x07shards");
    insta::assert_snapshot!(report(&failed(vec![failing])), @r"
    gpulaunch: rank 0 on node1 (GPU 0) exited with code 3
     output: reading
             90%
             no \u{7}shards
    ");
}

#[test]
fn a_watchdog_that_fails_while_it_handles_an_error_is_not_the_cause() {
    let abort = "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  [PG ID 0 Rank 0] \
                 Process group watchdog thread terminated with exception: std::future_error: Future already retrieved";
    // A killed rank's sockets close before the driver lets its process end.
    let ranks = vec![rank(0, Signal(libc::SIGABRT), 12).printing(10, abort), rank(1, Signal(SIGKILL), 11)];
    let (failure, code) = diagnose(Ending::RankFailed, ranks);
    assert_eq!((failure.unwrap().rank, code), (Some(1), 137));
}
