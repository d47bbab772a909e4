//! Each log here is made by the code that prints it in a job, so a change of wording fails a test. The launch
//! line needs a whole node, and is tested in tests/lifecycle/test_diagnose.py.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::cluster::{LAUNCHER_LOST, NODE_BLAMED};
use crate::diagnose::signatures::{GPU_FAULT, HANG, Signature};
use crate::diagnose::{LogOrigin, SavedLog};
use crate::model::collective::CollectiveProblem;
use crate::model::failure::{Failure, Others, UserFrame};
use crate::model::finding::{Code, Fault, Finding, Severity};
use crate::model::history::tests::{at, record};
use crate::model::history::{AttemptRecord, JobHistory};
use crate::model::logged_job::{Diagnosis, JobEnding};
use crate::model::outcome::{Ending, Status};
use crate::model::snapshot::SnapshotReason;
use crate::monitor::collectives::tests::job;
use crate::report::hang::{HangOccasion, JobSnapshot};
use crate::report::{self, Reporter, without_colour};
use crate::supervise::Notice;

const LAUNCH: &str = "gpulaunch: 2 workers on CPUs\n";
const TRACEBACK: &str =
    "Traceback (most recent call last):\n  File \"t.py\", line 1, in <module>\nOSError: caught\n";
const CANCELLED: &str =
    "slurmstepd: error: *** JOB 1 ON a CANCELLED AT 2026-03-01T10:00:00 DUE TO TIME LIMIT ***\n";
const WAITS: &str = "item; all_reduce#2100 done; all_reduce#2101";

fn read_once(text: &str) -> Diagnosis {
    SavedLog::read("log", text.as_bytes(), LogOrigin::default()).unwrap().diagnosis
}

/// The result must be the same with and without colour, and behind any prefix.
fn read(parts: &[&str]) -> Diagnosis {
    let text = parts.concat();
    let shown = |diagnosis: Diagnosis| report::diagnosis::text(&[diagnosis]);
    let plain = read_once(&without_colour(&text));
    for prefix in ["", " 3: ", "2026-03-01T10:00:00.123Z stderr F ", "[Mar  1 10:00:00] 0: ", "trainer-1  | "]
    {
        let prefixed: String = text.lines().map(|line| format!("{prefix}{line}\r\n")).collect();
        let found = read_once(&prefixed);
        if found.failed_attempt().is_none_or(|attempt| attempt.basis != Default::default()) {
            assert_eq!(shown(found), shown(plain.clone()), "{prefixed}");
        }
    }
    plain
}

fn verdict(parts: &[&str]) -> Failure {
    Failure { log_line: None, ..read(parts).failure().unwrap().clone() }
}

fn endings(parts: &[&str]) -> Vec<(JobEnding, Option<String>)> {
    let code =
        |failure: &Failure| failure.cause.as_ref().map_or("unknown".into(), |cause| cause.code.clone());
    read(parts).jobs.iter().map(|job| (job.ending, job.last.failure.as_ref().map(code))).collect()
}

fn ended(ending: JobEnding, code: &str) -> (JobEnding, Option<String>) {
    (ending, (!code.is_empty()).then(|| code.to_owned()))
}

fn failure() -> Failure {
    let (file, function, source) = ("a b.py".into(), Some("step".into()), Some("x = y[z]".into()));
    Failure {
        rank: Some(1),
        host: Some("node-1".into()),
        gpu: Some("GPU-ab".into()),
        status: Some(Status::Code(3)),
        time: Some(at(100_000)),
        error: Some("KeyError: 1\nhint: a second line".into()),
        frame: Some(UserFrame { file, line: Some(9), function, source }),
        evidence: Some("NCCL WARN x".into()),
        notes: vec!["a `long  note` ".repeat(9) + "ends", "a short note".into()],
        rerun: Some("gpulaunch --launch-blocking t.py".into()),
        others: Others {
            same_error: vec![2],
            other_error: vec![3],
            consequence: vec![4, 5, 7],
            stopped: vec![0, 8],
        },
        ..Failure::default()
    }
}

fn finding(finding: Finding) -> String {
    report::findings::in_launch([&finding], false)
}

fn signalled() -> String {
    let (reporter, text) = (Reporter::default(), Arc::new(Mutex::new(String::new())));
    let sink = Arc::clone(&text);
    let _redirection = reporter.redirect(move |piece| sink.lock().unwrap().push_str(piece));
    report::notices::print(&Notice::Signalled(Signal::SIGTERM), &reporter);
    text.lock().unwrap().clone()
}

/// The first attempt has failed, and the second ends like this.
fn history(ending: Option<Ending>, second_failure: Option<Failure>) -> JobHistory {
    let first =
        AttemptRecord { ending: Some(Ending::RankFailed), failure: Some(failure()), ..record(0, 90_000) };
    let second = AttemptRecord { ending, failure: second_failure, ..record(1, 100_005) };
    JobHistory { attempts: vec![first, second], restarts: 1, ..JobHistory::new(at(90_000)) }
}

fn restart(history: &JobHistory) -> String {
    format!("gpulaunch: {}\n", report::history::restart(history, 3).unwrap())
}

#[test]
fn a_failure_report_gives_back_its_failure() {
    let killed = Failure {
        status: Some(Status::Signal(9)),
        last_lines: vec!["a".into(), "b".into()],
        ..Failure::default()
    };
    let unnamed = Failure { rank: Some(0), status: Some(Status::Signal(40)), ..Failure::default() };
    let reason = Some("the job, not the node: NVML finds the GPU healthy".into());
    let with_fault = Failure { fault: Some(Fault::Job), fault_reason: reason, ..failure() };
    let with_cause = Signature::all().map(|signature| {
        let mut failure = Failure { notes: Vec::new(), ..failure() };
        failure.set_cause(signature);
        failure
    });
    for failure in [failure(), killed, unnamed, with_fault].into_iter().chain(with_cause) {
        assert_eq!(verdict(&[LAUNCH, TRACEBACK, &report::failure::text(&failure)]), failure);
    }
}

#[test]
fn the_health_of_the_gpu_completes_or_corrects_a_report() {
    let healthy = Failure { fault_reason: Some("unknown: no NVML".into()), ..failure() };
    let mut faulty = Failure { fault_reason: Some("the node: Xid 79".into()), ..failure() };
    faulty.set_cause(&GPU_FAULT);
    for after in [healthy, faulty] {
        let (first, second) =
            (report::failure::before_gpu_health(&failure()), report::failure::gpu_health(&failure(), &after));
        let log = [LAUNCH, &first, "srun: a notice\nanother node's output\n", &second];
        assert_eq!((verdict(&log), read(&log).jobs.len()), (after, 1));
    }
}

#[test]
fn the_line_of_another_node_names_the_same_failure() {
    let (short, whole) = (report::nodes::failed_elsewhere(&failure()), report::failure::text(&failure()));
    let Failure { rank, host, status, time, error, .. } = verdict(&[LAUNCH, TRACEBACK, &short]);
    let expected = failure();
    assert_eq!((rank, host, status, time), (expected.rank, expected.host, expected.status, expected.time));
    assert_eq!(error.unwrap(), "KeyError: 1");
    assert_eq!([verdict(&[&short, &whole]), verdict(&[&whole, &short])], [failure(), failure()]);
}

#[test]
fn the_line_of_another_node_gives_the_code_of_a_hang() {
    let snapshot = JobSnapshot::new(job(&[WAITS, "asleep; all_reduce#2100 done"]), 2);
    let whole = verdict(&[LAUNCH, &snapshot.analysis_text(HangOccasion::EndedAsHung)]);
    let short = verdict(&[LAUNCH, &report::nodes::failed_elsewhere(&whole)]);
    assert_eq!((short.rank, short.cause.unwrap().code.as_str()), (Some(1), HANG.code));
}

#[test]
fn a_hang_report_is_repeated_with_its_rank() {
    let jobs: [&[&str]; 9] = [
        &[WAITS, "asleep; all_reduce#2100 done", "asleep; all_reduce#2100 done"],
        &[WAITS, WAITS, "item; broadcast#2101"],
        &[WAITS, "item; broadcast#2101"],
        &[WAITS, WAITS, "asleep; all_reduce#2100 done", WAITS],
        &[WAITS, "exited; all_reduce#2100 done"],
        &[WAITS, WAITS, "item; all_reduce#2101 in=2x3"],
        &[WAITS, "item; all_reduce#2101 in=2x3"],
        &[WAITS, WAITS],
        &["recv; recv#1 with=1", "barrier; all_reduce_barrier#1", "barrier; all_reduce_barrier#1"],
    ];
    for ranks in jobs {
        let snapshot = JobSnapshot::new(job(ranks), ranks.len() as u32);
        for (occasion, ending) in [
            (HangOccasion::Continues, JobEnding::Hung),
            (HangOccasion::EndedAsHung, JobEnding::Failed),
            (HangOccasion::CommunicationFailed, JobEnding::Failed),
        ] {
            let stacks =
                snapshot.stacks_text(SnapshotReason::CollectiveTimeout, None, ending == JobEnding::Failed);
            let log = [LAUNCH, &stacks, &snapshot.analysis_text(occasion)];
            let (found, expected) = (verdict(&log), snapshot.evidence(occasion).collective.unwrap());
            assert_eq!(found.collective_report, expected.lines);
            let is_cycle = expected.collective.problem == CollectiveProblem::Cycle;
            assert_eq!(found.collective, Some(expected.collective).filter(|_| !is_cycle), "{}", log[2]);
            assert_eq!((found.rank, found.host, found.gpu), (expected.rank, expected.host, expected.gpu));
            assert_eq!((found.cause.unwrap().hint, read(&log).jobs[0].ending), (expected.hint, ending));
        }
    }
}

#[test]
fn the_code_of_a_failed_collective_is_that_of_the_live_job() {
    let snapshot = JobSnapshot::new(job(&[WAITS, "exited; all_reduce#2100 done"]), 2);
    let report = snapshot.analysis_text(HangOccasion::CommunicationFailed);
    for (error, code) in [
        ("Connection closed by peer", "left-early"),
        ("Timed out waiting 3000ms for recv operation to complete", "collective-timeout"),
    ] {
        let traceback = TRACEBACK.replace("OSError: caught", &format!("RuntimeError: {error}"));
        assert_eq!(endings(&[LAUNCH, &traceback, &report]), [ended(JobEnding::Failed, code)]);
    }
}

#[test]
fn a_stall_is_a_hang_only_if_no_output_follows() {
    let snapshot = JobSnapshot::new(job(&["asleep", "asleep"]), 2);
    let stacks = |reason| snapshot.stacks_text(reason, Some(Duration::from_secs(300)), false);
    for reason in [SnapshotReason::Silence, SnapshotReason::CollectiveTimeout, SnapshotReason::Confirm] {
        let stall = &stacks(reason);
        assert_eq!(endings(&[LAUNCH, stall]), [ended(JobEnding::Hung, HANG.code)]);
        assert_eq!(
            endings(&[LAUNCH, stall, CANCELLED, &signalled(), "bye\n"]),
            [ended(JobEnding::Stopped, HANG.code)]
        );
        assert_eq!(endings(&[LAUNCH, stall, "  2%|  | 2/100\n"]), [ended(JobEnding::Unknown, "")]);
    }
    assert_eq!(endings(&[LAUNCH, &stacks(SnapshotReason::Requested)]), [ended(JobEnding::Unknown, "")]);
}

#[test]
fn a_refusal_gives_its_first_error() {
    for code in Code::all() {
        let log = [finding(code.error("it is wrong", "type this")), finding(NODE_BLAMED.error("also", ""))];
        let found = verdict(&[&log[0], &log[1]]);
        let cause = found.cause.unwrap();
        assert_eq!([cause.code, cause.message, cause.hint], [code.name, "it is wrong", "type this"]);
        assert_eq!(found.notes.len(), 1);
    }
    let refusal = finding(NODE_BLAMED.error("x", ""));
    assert_eq!(
        endings(&[&refusal, LAUNCH]),
        [ended(JobEnding::Refused, NODE_BLAMED.name), ended(JobEnding::Unknown, "")]
    );
    assert_eq!(endings(&[&finding(NODE_BLAMED.warning("x", "")), LAUNCH]), [ended(JobEnding::Unknown, "")]);
}

#[test]
fn a_refused_restart_leaves_the_failure_as_the_verdict() {
    let refusal = finding(Code::named("driver-stub").unwrap().error("it is a stub", ""));
    let found = verdict(&[LAUNCH, &report::failure::text(&failure()), &refusal]);
    assert!(found.rank == Some(1) && found.notes.last().unwrap().ends_with("it is a stub [driver-stub]"));
}

#[test]
fn only_the_scheduler_explains_a_stop() {
    let interrupted = TRACEBACK.replace("OSError: caught", "KeyboardInterrupt");
    assert_eq!(endings(&[LAUNCH, &signalled(), &interrupted]), [ended(JobEnding::Stopped, "")]);
    assert!(verdict(&[LAUNCH, CANCELLED, &signalled(), &interrupted]).error.unwrap().contains("TIME LIMIT"));
}

#[test]
fn a_lost_node_ends_its_attempt() {
    let lost = LAUNCHER_LOST.error("the launcher on b died", "check it");
    assert_eq!(
        endings(&[LAUNCH, TRACEBACK, &finding(lost.clone())]),
        [ended(JobEnding::Failed, LAUNCHER_LOST.name)]
    );
    let warning = finding(Finding { severity: Severity::Warning, ..lost });
    let found = read(&[LAUNCH, &warning, &restart(&history(None, None))]);
    assert_eq!(
        (found.jobs[0].earlier[0].failure.as_ref().unwrap().fault, found.failure()),
        (Some(Fault::Node), None)
    );
}

#[test]
fn a_job_that_restarted_and_finished_has_not_failed() {
    let history = history(Some(Ending::Finished), None);
    let summary = report::history::summary(&history, 0, at(200_000));
    let whole =
        [LAUNCH, TRACEBACK, &report::failure::text(&failure()), &restart(&history), TRACEBACK, &summary];
    for log in [&whole[..], &whole[3..], &whole[5..]] {
        let expected = [
            format!("the job finished at {}, after 2 attempts", at(200_000)),
            format!("attempt 0, from {}", at(90_000)),
            "rank 1 on node-1 (GPU GPU-ab) failed first and exited with code 3: KeyError: 1\n".to_owned(),
            format!("attempt 1, from {}, until {}: finished", at(100_005), at(200_000)),
        ];
        let text = report::diagnosis::text(&[read(log)]);
        assert!(expected.iter().all(|part| text.contains(part)) && text.lines().count() == 3, "{text}");
        assert_eq!(endings(log), [ended(JobEnding::Finished, "")]);
    }
}

#[test]
fn the_summary_alone_shows_how_the_job_ended() {
    let hang = Failure { cause: Some((&HANG).into()), ..Failure::default() };
    let summary =
        |ending, failure, code| report::history::summary(&history(Some(ending), failure), code, at(0));
    assert_eq!(endings(&[&summary(Ending::Hung, Some(hang), 124)]), [ended(JobEnding::Failed, HANG.code)]);
    assert_eq!(endings(&[&summary(Ending::Signalled(15), None, 143)]), [ended(JobEnding::Stopped, "")]);
    assert_eq!(verdict(&[&summary(Ending::RankFailed, Some(failure()), 3)]).rank, Some(1));
}

#[test]
fn only_a_signal_stops_a_job() {
    let shown = |ending, failure| {
        let summary = report::history::summary(&history(Some(ending), failure), 1, at(0));
        report::diagnosis::text(&[read(&[&summary])])
    };
    assert!(shown(Ending::Signalled(15), None).contains("the job was stopped by SIGTERM"));
    let error = Failure { error: Some("RuntimeError: the server stopped it".into()), ..failure() };
    assert!(shown(Ending::RankFailed, Some(error)).contains("the job failed with exit code 1"));
}

#[test]
fn a_log_that_ends_in_an_attempt_is_judged_by_that_attempt() {
    let start = [LAUNCH, &report::failure::text(&failure()), &restart(&history(None, None))].concat();
    assert_eq!(endings(&[&start, "step 1\n"]), [ended(JobEnding::Unknown, "")]);
    assert_eq!(endings(&[&start, TRACEBACK, &signalled()]), [ended(JobEnding::Stopped, "")]);
    let found = read(&[&start, TRACEBACK]).failure().unwrap().clone();
    assert_eq!(found.error.unwrap(), "OSError: caught");
    assert!(found.log_line > Some(start.lines().count() as u64));
}

#[test]
fn growing_is_an_attempt_without_a_failure() {
    let mut history = JobHistory { restarts: 0, ..history(None, None) };
    history.attempts[0].ending = Some(Ending::Resized);
    let found = read(&[LAUNCH, TRACEBACK, &restart(&history), LAUNCH]);
    assert_eq!(
        Vec::from_iter(found.jobs[0].attempts().map(|one| (one.number, one.failure.is_some()))),
        [(0, false), (1, false)]
    );
    assert_eq!(found.jobs.len(), 1);
}

#[test]
fn two_jobs_in_one_log_stay_apart() {
    let (report, failed, unknown) = (
        &report::failure::text(&failure()),
        ended(JobEnding::Failed, "unknown"),
        ended(JobEnding::Unknown, ""),
    );
    assert_eq!(endings(&[LAUNCH, report, LAUNCH]), [failed.clone(), unknown.clone()]);
    assert_eq!(endings(&[TRACEBACK, LAUNCH, TRACEBACK, LAUNCH, report]), [unknown, failed.clone()]);
    assert_eq!(endings(&[report, report]), [failed.clone(), failed]);
}

#[test]
fn the_lines_of_version_0_1_have_no_times() {
    let log = "\
gpulaunch: 2 workers on GPUs 0-1 (NVIDIA H100)
gpulaunch: rank 1 on a (GPU 1) failed first and was killed by SIGKILL
  cause: something sent SIGKILL [killed]
  fault: the node, not the job
   hint: look
gpulaunch: restart 1 of 3
gpulaunch: rank 2 on b exited with code 1 (the report is in that node's output): KeyError: 1
gpulaunch: restart 2 of 3
gpulaunch: no rank has written for 5m; the job goes on
  rank 0 is at t.py:3  <- the odd one out
gpulaunch: got SIGTERM, so the workers are told to stop
";
    let text = without_colour(&report::diagnosis::text(&[read(&[log])]));
    let history = "\
the job was stopped by SIGTERM, after 3 attempts
  attempt 0: rank 1 on a (GPU 1) was killed by SIGKILL: something sent SIGKILL [killed]
  attempt 1: rank 2 on b exited with code 1: KeyError: 1
  attempt 2: no rank has written for 5m [hang]
";
    assert!(text.ends_with(history), "{text}");
}

#[test]
fn an_endless_crash_loop_keeps_only_its_latest_attempts() {
    let attempt =
        |number| format!("gpulaunch: rank 0 exited with code 1\ngpulaunch: restart {number} of 999\n");
    let found = read_once(&(1..=300).map(attempt).collect::<String>());
    assert_eq!((found.jobs[0].earlier.len(), found.jobs[0].last.number), (super::MOST_KEPT, 300));
}

#[test]
fn long_lists_of_ranks_shorten_the_history_but_keep_the_ending_of_each_job() {
    let failure = "gpulaunch: rank 0 exited with code 1\n others: ranks 1-65536 were stopped\n";
    let restarts = (1..=40).map(|number| format!("gpulaunch: restart {number} of 99\n{failure}"));
    let job = format!("gpulaunch: 2 workers on CPUs\n{failure}{}", String::from_iter(restarts));
    let found = read_once(&job.repeat(3));
    let kept = found.jobs.iter().map(|job| (job.earlier.len(), job.last.number, job.ending));
    let failed = JobEnding::Failed;
    assert_eq!(Vec::from_iter(kept), [(0, 40, failed), (0, 40, failed), (32, 40, failed)]);
    assert_eq!(found.failure().unwrap().others.stopped.len(), 65_536);

    let found = read_once(&format!("gpulaunch: 2 workers on CPUs\n{failure}").repeat(40));
    assert_eq!(found.jobs.len(), 33);
}
