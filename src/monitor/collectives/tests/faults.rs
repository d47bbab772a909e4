use super::*;
use crate::model::collective::Collective;
use crate::model::collective::CollectiveProblem::{Cycle, Exited, Mismatch, Missing, Stalled};
use crate::model::snapshot::GpuCondition;
use crate::model::stacks::Thread;

const WAITS: &str = "item; all_reduce#11 done; all_reduce#12; all_reduce#13";

#[test]
#[rustfmt::skip]
fn planted_faults_get_their_verdict() {
    let started = "item; all_reduce#11 done; all_reduce#12 started; all_reduce#13";
    let at_13 = "item; all_reduce#12 done; all_reduce#13";
    let failed = "exited; all_reduce#11 done; all_reduce#12 failed";
    assert_cases(&[
        ("sleeps", &[WAITS, WAITS, "asleep; all_reduce#11 done"], (Missing, &[2], false)),
        ("is stopped", &[WAITS, WAITS, "stopped"], (Missing, &[2], false)),
        ("calls barrier", &[WAITS, WAITS, "barrier; all_reduce#11 done; all_reduce_barrier#12"], (Mismatch, &[2], true)),
        ("extra broadcast", &[at_13, at_13, "item; all_reduce#12 done; broadcast#13; all_reduce#14"], (Mismatch, &[2], true)),
        ("extra broadcast that completed", &[at_13, at_13, "item; broadcast#13 done; all_reduce#14"], (Mismatch, &[2], true)),
        ("skips backward", &[failed, WAITS, "item; all_reduce#11 done; all_reduce#12 in=1"], (Mismatch, &[2], true)),
        ("another size in a later call", &[WAITS, WAITS, "item; all_reduce#12; all_reduce#13 in=1"], (Mismatch, &[2], true)),
        ("another dtype", &[WAITS, "item; all_reduce#12 dtype=Half", WAITS], (Mismatch, &[1], true)),
        ("endless kernel", &[WAITS, WAITS, WAITS], (Stalled, &[], false)),
        ("endless kernel with timing", &[started, started, WAITS], (Stalled, &[2], false)),
        ("exits", &[WAITS, WAITS, "exited"], (Exited, &[2], true)),
        ("exits, and another rank is slow", &[WAITS, "busy; all_reduce#11 done", "exited"], (Exited, &[2], true)),
        ("exits before a broadcast", &["item; broadcast#2", "exited; all_reduce#1 done"], (Exited, &[1], true)),
        ("exits before a receive", &["send; send#1 with=1", "exited"], (Exited, &[1], true)),
        ("timeout", &[failed, failed, "asleep; all_reduce#11 done"], (Missing, &[2], false)),
        ("all failed", &[failed, failed, "exited; all_reduce#12 failed in=1"], (Mismatch, &[2], false)),
        ("gathers another size", &["item; _all_gather_base#1 out=16", "item; _all_gather_base#1 in=4"], (Mismatch, &[], true)),
        ("sends another size", &["send; send#1 with=1", "recv; recv#1 with=0 in=4"], (Mismatch, &[], true)),
    ]);
}

#[test]
#[rustfmt::skip]
fn no_rank_is_named_without_enough_evidence() {
    let barrier = "barrier; barrier#12";
    assert_cases(&[
        ("two ranks", &[WAITS, barrier], (Mismatch, &[], true)),
        ("a tie", &[WAITS, barrier, WAITS, barrier], (Mismatch, &[], true)),
        ("no majority of the members", &[WAITS, WAITS, barrier, "gil", "gil"], (Mismatch, &[], false)),
        ("two without records", &[WAITS, "gil", "unguarded"], (Missing, &[1, 2], false)),
        ("one without records, one behind", &[WAITS, "unguarded", "busy; all_reduce#11 done"], (Missing, &[2], false)),
        ("a receive from any rank", &["recv; recv#1", "busy", "busy"], (Missing, &[], false)),
        ("two independent waits", &["item; a01:barrier#1", "busy", "item; b23:barrier#1", "busy"], (Missing, &[1, 3], false)),
    ]);
}

#[test]
#[rustfmt::skip]
fn waits_are_followed_through_subgroups() {
    let (one, two) = ("item; b13:all_reduce#1", "item; c23:all_reduce#1");
    assert_cases(&[
        ("asleep", &["item; a01:all_reduce#1", one, two, "asleep"], (Missing, &[3], false)),
        ("stopped", &["item; all_reduce#1", one, two, "stopped"], (Missing, &[3], false)),
        ("exited", &["item; a01:all_reduce#1", one, two, "exited"], (Exited, &[3], true)),
        ("the CPU runs ahead", &["item; a01:all_reduce#1", "item; b12:all_reduce#1; a01:all_reduce#1", "asleep"], (Missing, &[2], false)),
        ("a rank that timed out", &["item; a01:all_reduce#1", "exited; b12:all_reduce#1 failed", "asleep"], (Missing, &[2], false)),
        ("a pipeline", &["recv; recv#1 with=1", "recv; recv#1 with=2", "busy"], (Missing, &[2], false)),
        ("a mismatch", &["barrier; barrier#1", "item; a12:broadcast#1", "item; a12:all_reduce#1"], (Mismatch, &[], true)),
    ]);
}

#[test]
#[rustfmt::skip]
fn cycles_of_blocked_ranks_are_permanent() {
    assert_cases(&[
        ("gloo", &["all_reduce; a:all_reduce#1", "all_reduce; b:all_reduce#1"], (Cycle, &[0, 1], true)),
        ("synchronize", &["synchronize; a:all_reduce#1", "synchronize; b:all_reduce#1"], (Cycle, &[0, 1], true)),
        ("opposite orders", &["item; a:all_reduce#1; b:all_reduce#1", "item; b:all_reduce#1; a:all_reduce#1"], (Cycle, &[0, 1], true)),
        ("three groups", &["barrier; a01:barrier#1", "barrier; b12:barrier#1", "barrier; c02:barrier#1"], (Cycle, &[0, 1, 2], true)),
        ("both receive", &["recv; recv#1 with=1", "recv; recv#1 with=0", "barrier; barrier#1"], (Cycle, &[0, 1], true)),
        ("both send", &["synchronize; send#1 with=1; recv#2 with=1", "synchronize; send#1 with=0; recv#2 with=0"], (Cycle, &[0, 1], true)),
        ("a receive and a barrier", &["recv; recv#1 with=1", "barrier; barrier#1"], (Cycle, &[0, 1], true)),
        ("after a timeout", &["exited; a:all_reduce#1 failed", "exited; b:all_reduce#1 failed"], (Cycle, &[0, 1], false)),
    ]);
}

#[test]
fn source_lines_show_that_ranks_in_item_are_blocked() {
    let cases = [
        ["item; a:all_reduce#1", "item; b:all_reduce#1"],
        ["item; send#1 with=1; recv#2 with=1", "item; send#1 with=0; recv#2 with=0"],
        ["barrier; a:all_reduce#1; all_reduce_barrier#1", "barrier; all_reduce_barrier#1"],
    ];
    for ranks in cases {
        assert_verdict(ranks[0], analyse_without_source(&job(&ranks)), (Cycle, &[0, 1], false));
        assert_verdict(ranks[0], analyse(&job(&ranks), &source), (Cycle, &[0, 1], true));
    }
}

#[test]
fn another_thread_could_still_end_a_cycle() {
    let mut ranks = job(&["barrier; a:barrier#1", "barrier; b:barrier#1"]);
    let RankState::Stacks(stacks) = &mut ranks[0].state else { panic!() };
    stacks.threads.push(Thread { name: "saver".into(), frames: frames("save.py:3:write") });
    assert_verdict("thread", analyse_without_source(&ranks), (Cycle, &[0, 1], false));
}

#[test]
fn the_rank_that_received_an_error_is_not_blamed() {
    let at_13 = "item; all_reduce#12 done; all_reduce#13";
    let cases: [(&[&str], Expected<'_>); 3] = [
        (
            &["exited; all_reduce#12 done", at_13, "item; all_reduce#12 done in=1; all_reduce#13"],
            (Mismatch, &[2], false),
        ),
        (&["exited", WAITS, "stopped"], (Missing, &[2], false)),
        (&["exited", WAITS, WAITS], (Exited, &[], false)),
    ];
    for (ranks, expected) in cases {
        let mut snapshots = job(ranks);
        snapshots[0].error = Some("NCCL error".into());
        assert_verdict(ranks[2], analyse_without_source(&snapshots), expected);
    }
}

#[test]
fn a_faulty_gpu_explains_a_stalled_call() {
    let mut ranks = job(&[WAITS, WAITS, WAITS]);
    ranks[0].gpu_health = Some(GpuCondition::Healthy);
    ranks[1].gpu_health = Some(GpuCondition::Faulty("has fallen off the bus (Xid 79)".into()));
    assert_verdict("faulty", analyse_without_source(&ranks), (Stalled, &[1], false));
}

#[test]
fn the_collective_has_global_ranks_and_the_public_name() {
    let waits = "item; a134:_all_gather_base#1";
    let analysis = analyse_without_source(&job(&["busy", waits, "busy", "asleep", waits])).unwrap();
    let expected = Collective {
        problem: Missing,
        operation: "all_gather_into_tensor".into(),
        sequence: 1,
        group: vec![1, 3, 4],
        waiting: vec![1, 4],
        suspects: vec![3],
    };
    assert_eq!((analysis.collective(), analysis.culprit()), (expected, Some(3)));
}

#[test]
fn two_readings_agree_only_on_the_same_problem_in_the_same_call() {
    let is_same = |first: &[&str], second: &[&str]| {
        analyse_without_source(&without_frames(job(first)))
            .unwrap()
            .is_same_as(&analyse_without_source(&job(second)).unwrap())
    };
    let first = ["item; all_reduce#1", "busy"];
    assert!(is_same(&first, &["item; all_reduce#1 age=400", "asleep"]));
    assert!(!is_same(&first, &["item; all_reduce#2", "busy; all_reduce#1 done"]));
    assert!(!is_same(&first, &["item; a:all_reduce#1", "busy"]));
    assert!(!is_same(&first, &["item; all_reduce#1", "exited"]));
    let cycle = ["item; a:all_reduce#1; b:all_reduce#1", "item; b:all_reduce#1; a:all_reduce#1"];
    assert!(is_same(&cycle, &cycle));
    assert!(!is_same(&cycle, &[cycle[0], &cycle[1].replace("item", "busy")]));
}

#[test]
fn records_that_make_no_sense_cause_no_panic() {
    let mut ranks =
        job(&["item; all_reduce#0 in=9223372036854775807x9; send#1 with=77", "busy; recv#0 with=1"]);
    ranks[0].groups.as_mut().unwrap()[0].members = vec![5..u32::MAX, 0..0];
    assert!(!analyse_without_source(&ranks).unwrap().is_permanent());
}
