use std::time::Duration;

use super::*;
use crate::model::health::{GpuReading, ThrottleReason};
use crate::model::history::{self, AttemptRecord, RemovalReason, RemovedNode};
use crate::model::outcome::Ending;
use crate::model::snapshot::RankSnapshot;
use crate::model::stacks::RankState;
use crate::model::status::{
    FoundJobs, JobIdentity, JobStatus, NodeStatus, RankStatus, ShownState, StatusQuery,
};
use crate::monitor::stacks::tests::at;
use crate::report::without_colour;

const GIB: u64 = 1 << 30;

fn rank(rank: u32) -> RankStatus {
    let line = if rank % 4 == 3 { 91 } else { 88 };
    let mut snapshot =
        RankSnapshot::new(rank, format!("node{}", rank / 8), at(&format!("train.py:{line}:step")));
    snapshot.source_lines =
        Vec::from_iter(snapshot.user_frame().map(|frame| (frame.clone(), "loss.backward()".into())));
    let gpu = GpuReading {
        index: rank % 8,
        utilisation_percent: Some(97 + rank % 3),
        used_bytes: Some(61 * GIB),
        celsius: Some(60 + rank % 7),
        throttle_reasons: vec![ThrottleReason::PowerCap],
        ..GpuReading::default()
    };
    RankStatus {
        snapshot,
        pid: Some(5000 + rank.cast_signed() % 8),
        host_memory: Some(4 * GIB),
        collectives: Some(1200),
        since_output: (rank == 0).then_some(Duration::from_secs(3)),
        gpu: Some(gpu),
    }
}

fn job(world_size: u32, change: impl Fn(u32, &mut RankStatus)) -> JobStatus {
    let mut ranks: Vec<_> = (0..world_size).map(rank).collect();
    (0..).zip(&mut ranks).for_each(|(number, rank)| change(number, rank));
    let node =
        |ranks: &[RankStatus]| NodeStatus { world_size, ranks: ranks.to_vec(), ..NodeStatus::default() };
    let identity = JobIdentity {
        key: String::new(),
        run_id: Some("17".to_owned()),
        slurm_job: None,
        host: "node0".to_owned(),
        pid: 4990,
        started_at: history::tests::at(0),
        command: "train.py".to_owned(),
        is_dispatcher: false,
    };
    JobStatus {
        state: ShownState::Running,
        nodes: ranks.chunks(8).map(node).collect(),
        ..JobStatus::starting(identity)
    }
}

fn shown(job: JobStatus, screen: Option<Screen>) -> String {
    let options = TextOptions {
        query: StatusQuery::default(),
        screen,
        fits_height: screen.is_some(),
        now: history::tests::at(0),
    };
    without_colour(&text(&FoundJobs { jobs: vec![job], silent: Vec::new() }, options))
}

fn table(job: JobStatus, screen: Option<Screen>) -> String {
    shown(job, screen).split_once("\n\n").unwrap().1.to_owned()
}

fn with_problems() -> JobStatus {
    let mut job = job(512, |number, rank| match (number, &mut rank.gpu) {
        (41, _) => rank.snapshot.state = RankState::InKernel,
        (77, Some(gpu)) => (gpu.celsius, gpu.throttle_reasons) = (Some(91), vec![ThrottleReason::Thermal]),
        (200, Some(gpu)) => gpu.age_ms = 60_000,
        (300, _) => rank.host_memory = Some(90 * GIB),
        _ => {}
    });
    job.nodes.remove(50);
    job
}

#[test]
fn each_rank_of_a_small_job_has_a_row() {
    insta::assert_snapshot!(table(job(2, |_, _| {}), None), @r"
    RANK  HOST   PID   GPU  UTIL  GPU MEM  TEMP  RAM   COLLECTIVES  OUTPUT  LINE
    0     node0  5000  0    97%   61.0G    60C   4.0G  1200         3s ago  train.py:88: loss.backward()
    1     node0  5001  1    98%   61.0G    61C   4.0G  1200         -       train.py:88: loss.backward()
    ");
}

#[test]
fn a_gpu_at_its_temperature_limit_is_marked_only_if_it_loses_much_speed() {
    let is_marked = |sm_mhz| {
        let at_limit = job(1, |_, rank| {
            let gpu = rank.gpu.as_mut().unwrap();
            gpu.throttle_reasons = vec![ThrottleReason::SoftwareThermal];
            (gpu.sm_mhz, gpu.max_sm_mhz) = (Some(sm_mhz), Some(1980));
        });
        table(at_limit, None).contains("throttled")
    };
    assert_eq!([1800, 900].map(is_marked), [false, true]);
}

#[test]
fn the_unusual_ranks_of_a_large_job_come_last() {
    insta::assert_snapshot!(table(with_problems(), None), @r"
    RANK       HOST      PID   GPU  UTIL    GPU MEM  TEMP    RAM    COLLECTIVES  OUTPUT  LINE
    374 ranks  63 hosts  -     -    97-99%  61.0G    60-66C  4.0G   1200         3s ago  train.py:88: loss.backward()
    126 ranks  63 hosts  -     -    97-99%  61.0G    60-66C  4.0G   1200         -       train.py:91: loss.backward()
    77         node9     5005  5    99%     61.0G    91C     4.0G   1200         -       train.py:88: loss.backward()  <- GPU throttled: a thermal slowdown
    200        node25    5000  0    -       -        -       4.0G   1200         -       train.py:88: loss.backward()  <- the GPU's driver does not answer
    300        node37    5004  4    97%     61.0G    66C     90.0G  1200         -       train.py:88: loss.backward()  <- more host memory
    41         node5     5001  1    99%     61.0G    66C     4.0G   1200         -       (no answer: waits for a disk, NFS or the driver)
    400-407    -         -     -    -       -        -       -      -            -       (its launcher does not answer)
    ");
}

#[test]
fn a_narrow_screen_keeps_the_line_and_the_remark() {
    insta::assert_snapshot!(table(with_problems(), Some(Screen { columns: 60, rows: 24 })), @r"
    RANK       HOST      UTIL    LINE
    374 ranks  63 hosts  97-99%  train.py:88: loss.backward()
    126 ranks  63 hosts  97-99%  train.py:91: loss.backward()
    77         node9     99%     train.py:88: loss.backward()
      ^ GPU throttled: a thermal slowdown
    200        node25    -       train.py:88: loss.backward()
      ^ the GPU's driver does not answer
    300        node37    97%     train.py:88: loss.backward()
      ^ more host memory
    41         node5     99%     (no answer: waits for a disk...
    400-407    -         -       (its launcher does not answer)
    ");
}

#[test]
fn ranks_at_many_different_lines_fit_one_screen() {
    let scattered = job(1024, |number, rank| {
        rank.snapshot.state = at(&format!("model.py:{}:forward", number % 300));
        rank.host_memory = Some(if number % 10 == 0 { 90 * GIB } else { GIB });
        if number == 999 {
            rank.snapshot.state = RankState::Stopped;
        }
    });
    let text = shown(scattered, None);
    assert!(text.lines().count() < 24 && text.contains("different lines"), "{text}");
    assert!(text.lines().any(|line| line.starts_with("999 ") && line.contains("stopped")), "{text}");
}

#[test]
fn a_frame_fits_a_screen_of_any_size() {
    for (columns, rows) in [(1, 1), (3, 40), (20, 5), (40, 12), (80, 24), (300, 3)] {
        let screen = Screen { columns, rows };
        let frame = frame(&shown(with_problems(), Some(screen)), screen);
        let printed = frame.matches('\n').count();
        assert!(printed < rows.max(2), "{screen:?}: {frame}");
    }
}

#[test]
fn the_heading_has_the_earlier_attempts_the_spares_and_the_silent_hosts() {
    let record = |number| history::tests::record(number, 0);
    let ended =
        AttemptRecord { ended_at: Some(history::tests::at(9)), ending: Some(Ending::Resized), ..record(0) };
    let removed =
        RemovedNode { host: "b".into(), reason: RemovalReason::Lost, replaced_by: Some("a".into()) };
    let latest = AttemptRecord { removed_nodes: vec![removed.clone()], ..record(1) };
    let job = JobStatus { attempts: vec![ended, latest], spares: vec!["c\x1b".into()], ..job(2, |_, _| {}) };
    let text = shown(job, None);
    let expected = [
        "attempt: 1, with 2 ranks on 1 host, since",
        "attempt 0 ended at",
        &removed.to_string(),
        r"spares: c\u{1b}",
        "No answer came from a.",
    ];
    assert!(expected.iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn the_list_of_several_jobs_is_cut_to_the_screen() {
    let mut jobs = vec![job(2, |_, _| {}), job(16, |_, _| {})];
    jobs[1].identity.command += " --config configs/large.yaml";
    let (screen, now) = (Some(Screen { columns: 60, rows: 24 }), history::tests::at(75));
    let options = TextOptions { query: StatusQuery::default(), screen, fits_height: false, now };
    insta::assert_snapshot!(without_colour(&text(&FoundJobs { jobs, silent: Vec::new() }, options)), @r"
    PID   ID  HOST   STATE    UP      RANKS  COMMAND
    4990  17  node0  running  1m 15s  2      train.py
    4990  17  node0  running  1m 15s  16     train.py --confi...
    `gpulaunch status PID` shows one of these jobs.
    ");
}

#[test]
fn a_job_without_a_run_id_is_named_by_its_pid() {
    for (run_id, heading) in [(Some("17"), "job 17 (pid"), (Some("none"), "job (pid"), (None, "job (pid")] {
        let mut job = job(2, |_, _| {});
        job.identity.run_id = run_id.map(str::to_owned);
        assert!(shown(job, None).starts_with(heading), "{run_id:?}");
    }
}

#[test]
fn a_sample_does_not_use_the_old_reading_of_a_driver_that_hangs() {
    let job = job(2, |number, rank| rank.gpu.as_mut().unwrap().age_ms = u64::from(number) * 60_000);
    let view = view::JobView::new(&job, Some(Duration::from_secs(1)));
    assert_eq!(Vec::from_iter(view.sample_report().unwrap().gpus.into_keys()), [0]);
}

#[test]
fn a_job_that_is_starting_its_workers_names_the_late_host_and_shows_no_ranks() {
    let mut job = job(24, |number, rank| rank.pid = rank.pid.filter(|_| number / 8 != 1));
    for node in &mut job.nodes {
        (node.host, node.assigned_attempt) = (node.ranks[0].snapshot.host.clone(), Some(0));
    }
    let attempt = AttemptRecord { hosts: vec!["node1".to_owned()], ..history::tests::record(0, 0) };
    let text = shown(JobStatus { state: ShownState::Starting, attempts: vec![attempt], ..job }, None);
    assert!(text.ends_with("note: The workers on node1 have not started yet.\n"), "{text}");
}
