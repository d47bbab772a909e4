use proptest::prelude::*;

use super::*;
use crate::cluster::{findings, trim};
use crate::model::outcome::TailLine;
use crate::model::stacks::{RankStack, RankState, StackReason};

const USR1: ToCoordinator = ToCoordinator::Signal { number: libc::SIGUSR1, stops: false };
const TERM: ToCoordinator = ToCoordinator::Signal { number: libc::SIGTERM, stops: true };

fn three() -> Job {
    Job::running(meeting(3, 3))
}

/// Exit code, restart, reports.
fn verdicts(job: &Job) -> Vec<Option<(u8, bool, bool)>> {
    job.each(|job, who| {
        job.verdict(who).map(|one| (one.decision.exit_code, one.decision.restart, one.prints_failure))
    })
}

fn fail(job: &mut Job, who: usize, code: u8, may_restart: [bool; 3]) {
    job.say(who, ToCoordinator::Failing { hung: false });
    job.end(who, Ending::RankFailed, code, may_restart[who]);
    job.wait(1);
    for other in (0..3).filter(|other| *other != who) {
        job.end(other, Ending::Elsewhere, 143, may_restart[other]);
    }
}

#[test]
fn a_failure_stops_all_and_is_reported_where_it_happened() {
    let mut job = three();
    fail(&mut job, 1, 7, [false; 3]);
    assert_eq!(job.stops(), [1, 1, 1]);
    assert_eq!(verdicts(&job), [Some((7, false, false)), Some((7, false, true)), Some((7, false, false))]);
    assert!(job.other_orders.contains(&Order::StopListening));
}

#[test]
fn a_clock_that_is_ahead_does_not_shift_the_blame() {
    let mut job = three();
    job.launchers[1].clock_ahead = Duration::from_secs(90);
    job.wait(4);
    fail(&mut job, 1, 7, [false; 3]);
    assert_eq!(job.verdict(0).unwrap().decision.exit_code, 7);
}

#[test]
fn a_restart_needs_everyone_and_keeps_the_order() {
    let mut job = three();
    fail(&mut job, 2, 7, [true; 3]);
    assert!(job.verdict(0).unwrap().decision.restart);
    let starts =
        |job: &Job| job.each(|job, who| job.count(who, |event| matches!(event, ClusterEvent::Start { .. })));
    job.muster(2, entry("n2", 2));
    job.muster(1, entry("renamed", 2));
    assert_eq!(starts(&job), [1, 1, 1]);
    job.muster(0, entry("n0", 2));
    assert_eq!((starts(&job), job.placement(1).first_rank), (vec![2, 2, 2], 2));
    fail(&mut job, 2, 7, [true, false, true]);
    assert_eq!((job.stops(), job.verdict(0).unwrap().decision.restart), (vec![2, 2, 2], false));
}

#[test]
fn a_death_between_attempts_refuses_the_restart() {
    for (dead, witness) in [(2, 1), (0, 1)] {
        let mut job = three();
        fail(&mut job, 1, 7, [true; 3]);
        job.kill(dead);
        (0..3).filter(|who| *who != dead).for_each(|who| job.muster(who, entry("again", 0)));
        job.wait(2);
        assert_eq!(job.heard(witness), [format!("launcher-lost: the launcher on n{dead} died")]);
    }
}

#[test]
fn a_signal_between_attempts_ends_the_job_for_all() {
    let mut job = three();
    fail(&mut job, 1, 7, [true; 3]);
    job.muster(1, entry("n1", 2));
    job.say(1, TERM);
    assert_eq!(job.each(|job, who| job.refusal(who).unwrap().exit_code), [143; 3]);
}

#[test]
fn a_death_stops_the_rest_in_two_seconds_and_one_of_them_reports() {
    for (dead, left) in [(1, [0, 2]), (0, [2, 1])] {
        let mut job = Job::running(under_srun(&["n0", "n1", "n2"]));
        job.wait(5);
        job.kill(dead);
        job.wait(1);
        for who in left {
            assert_eq!(job.stops()[who], 1);
            job.end(who, Ending::Elsewhere, 143, true);
        }
        for who in left {
            let verdict = job.verdict(who).unwrap();
            assert_eq!(verdict.errors, [findings::lost(&[format!("n{dead}")])]);
            assert!(!verdict.decision.restart);
        }
        assert_eq!(left.map(|who| job.verdict(who).unwrap().prints_failure), [true, false]);
    }
}

#[test]
fn a_death_is_the_cause_though_its_consequences_showed_first() {
    let mut job = Job::running(meeting(2, 2));
    job.kill(1);
    job.end(0, Ending::RankFailed, 1, true);
    job.wait(1);
    assert_eq!(job.verdict(0).unwrap().errors, [findings::lost(&["n1".to_owned()])]);
}

#[test]
fn a_hang_is_the_cause_though_its_consequences_showed_first() {
    let mut job = Job::running(meeting(2, 2));
    job.end(0, Ending::RankFailed, 1, false);
    job.end(1, Ending::Hung, 143, false);
    assert_eq!(job.verdict(0).unwrap().outcome.ending, Ending::Hung);
}

#[test]
fn a_reset_connection_is_mended_unnoticed() {
    let mut job = three();
    job.reset(1);
    job.say(2, USR1);
    job.wait(40);
    assert_eq!((job.stops(), job.each(Job::heard).concat()), (vec![0; 3], vec![]));
    assert_eq!(signals(&job), [1, 1, 0]);
}

#[test]
fn a_cut_link_only_warns_and_what_was_missed_arrives_later() {
    let mut job = three();
    job.launchers[1].is_linked = false;
    job.wait(21);
    let silent = |name| format!("node-silent: nothing heard from {name} for 20 s; the job goes on");
    assert_eq!(job.each(Job::heard), [[silent("n1")], [silent("n0")], [silent("n1")]]);
    job.reset(1);
    job.say(0, USR1);
    job.wait(900);
    job.launchers[1].is_linked = true;
    job.wait(1);
    assert_eq!((job.stops(), signals(&job)), (vec![0; 3], vec![0, 1, 1]));
    assert_eq!(job.heard(0)[1], "node-silent: in touch with n1 again");
    (0..3).for_each(|who| job.end(who, Ending::Finished, 0, true));
    assert_eq!(verdicts(&job)[1], Some((0, false, false)));
}

#[test]
fn a_job_ends_though_the_link_never_returns() {
    let mut job = three();
    job.launchers[1].is_linked = false;
    (0..3).for_each(|who| job.end(who, Ending::Finished, 0, true));
    job.wait(21);
    assert_eq!(
        job.each(|job, who| job.verdict(who).map(|one| one.outcome.ending)),
        [Some(Ending::Finished); 3]
    );
}

#[test]
fn a_node_that_has_finished_may_leave_even_if_it_hosts() {
    for early in [0, 1] {
        let mut job = three();
        job.end(early, Ending::Finished, 0, true);
        job.wait(301);
        assert_eq!(job.verdict(early).is_some(), early != 0);
        job.kill(early);
        job.wait(30);
        job.end(1 - early, Ending::Finished, 0, true);
        job.end(2, Ending::Finished, 0, true);
        assert_eq!((job.stops(), job.heard(2)), (vec![0; 3], vec![]));
        assert!(
            job.verdict(2).is_some_and(|one| one.outcome.ending == Ending::Finished && one.errors.is_empty())
        );
    }
}

fn signals(job: &Job) -> Vec<usize> {
    job.each(|job, who| job.count(who, |event| matches!(event, ClusterEvent::Signal { .. })))
}

#[test]
fn a_signal_is_relayed_once_for_each_sending_however_many_saw_it() {
    let mut job = three();
    (0..3).for_each(|who| job.say(who, USR1));
    assert_eq!(signals(&job), [0, 1, 1]);
    job.say(2, USR1);
    assert_eq!(signals(&job), [1, 2, 1]);
    job.wait(6);
    job.say(1, USR1);
    assert_eq!(signals(&job), [2, 2, 2]);
}

#[test]
fn after_a_stopping_signal_nobody_is_hurried_or_restarted() {
    let mut job = three();
    job.say(1, TERM);
    fail(&mut job, 2, 1, [true; 3]);
    assert_eq!(job.stops(), [0, 0, 0]);
    let verdict = job.verdict(0).unwrap();
    assert_eq!((verdict.outcome.ending, verdict.decision.restart), (Ending::Signalled(libc::SIGTERM), false));
}

#[test]
fn silence_is_the_whole_jobs_and_gives_one_report() {
    let mut job = three();
    let asked = |job: &Job| {
        job.each(|job, who| job.count(who, |event| matches!(event, ClusterEvent::CollectStacks(_))))
    };
    job.end(2, Ending::Finished, 0, true);
    job.say(1, ToCoordinator::Quiet(true));
    assert_eq!(asked(&job), [0, 0, 0]);
    job.say(0, ToCoordinator::Quiet(true));
    assert_eq!(asked(&job), [1, 1, 0]);
    job.say(
        0,
        ToCoordinator::Stacks([0, 1, 2].map(|rank| RankStack { rank, state: RankState::Stopped }).into()),
    );
    job.wait(100);
    let states = [RankState::Stopped, RankState::Unheard, RankState::Exited]
        .into_iter()
        .flat_map(|one| [one.clone(), one]);
    let stacks = (0..).zip(states).map(|(rank, state)| RankStack { rank, state }).collect();
    assert_eq!(job.launchers[0].events.last(), Some(&ClusterEvent::Stacks(StackReason::Silence, stacks)));
    assert_eq!(asked(&job), [1, 1, 0]);
}

#[test]
fn a_node_out_of_contact_may_be_the_one_that_writes() {
    let mut job = Job::running(meeting(2, 2));
    job.say(1, ToCoordinator::Quiet(true));
    job.launchers[1].is_linked = false;
    job.wait(21);
    job.say(0, ToCoordinator::Quiet(true));
    assert_eq!(job.count(0, |event| matches!(event, ClusterEvent::CollectStacks(_))), 0);
}

#[test]
fn too_much_output_is_cut_from_the_innocent_first() {
    let line = TailLine { at: SystemTime::UNIX_EPOCH, text: "x".repeat(100) };
    let end = |rank: u32| RankEnd {
        rank,
        local_rank: rank,
        host: String::new(),
        gpu: None,
        pid: 1,
        status: Status::Code(u8::from(rank == 5)),
        ended: line.at,
        stopped: None,
        tail: vec![line.clone(); 100],
        last_stdout: None,
        error_file: None,
    };
    let outcome = Outcome { ending: Ending::RankFailed, ranks: (0..8).map(end).collect() };
    let mut message = super::ended(outcome, false);
    trim::to_share(&mut message, 1024);
    assert!(wire::encode(&message).len() <= wire::DOWN_LIMIT / 1024);
    assert!(
        matches!(message, ToCoordinator::Ended(crate::model::attempt::AttemptResults { outcome, .. }) if outcome.ranks[5].tail.len() == 100)
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    /// Whatever happens on the way, every launcher whose workers are gone gets to leave.
    #[test]
    fn every_job_ends(steps in prop::collection::vec((0..3_usize, 0..8_u8), 0..16)) {
        let mut job = three();
        for (who, what) in steps {
            match what {
                0 => job.reset(who),
                1 if who > 0 => job.launchers[who].is_linked ^= true,
                2 => job.say(who, ToCoordinator::Failing { hung: false }),
                3 => job.say(who, TERM),
                4 => job.say(who, ToCoordinator::WantStacks(StackReason::Requested)),
                5 => job.end(who, Ending::Finished, 0, false),
                6 => job.wait(1),
                _ => job.wait(22),
            }
        }
        (0..3).for_each(|who| job.end(who, Ending::Finished, 0, false));
        job.wait(45);
        let verdicts = job.each(|job, who| job.count(who, |event| matches!(event, ClusterEvent::Conclusion(_))));
        prop_assert_eq!(verdicts, [1, 1, 1]);
        prop_assert!(job.stops().iter().all(|stops| *stops <= 1));
    }
}
