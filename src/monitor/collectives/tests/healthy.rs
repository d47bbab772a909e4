use super::*;
use crate::model::collective::CollectiveProblem::{Cycle, Exited, Mismatch, Missing, Stalled};

const SLOW: Expected<'_> = (Stalled, &[], false);

#[test]
#[rustfmt::skip]
fn no_rank_waits() {
    let jobs: [&[&str]; 5] = [
        &[],
        &["busy", "unguarded"],
        &["busy; broadcast#1 done", "exited; all_reduce#1 done"],
        &["busy; send#1 with=1; recv#1 with=1; coalesced#1 done", "busy"],
        &["busy; a:all_reduce#7 failed; b:all_reduce#1 done", "busy; b:all_reduce#1 done"],
    ];
    for ranks in jobs {
        assert!(analyse_without_source(&job(ranks)).is_none(), "{ranks:?}");
    }
}

#[test]
#[rustfmt::skip]
fn calls_that_may_differ_are_no_mismatch() {
    assert_cases(&[
        ("uneven all_to_all", &["item; all_to_all_single#1 in=3", "item; all_to_all_v_single#1 out=5"], SLOW),
        ("uneven all_gather", &["item; all_gather#1 in=3", "item; all_gather#1 in=5"], SLOW),
        ("uneven reduce_scatter", &["item; reduce_scatter#1 out=3", "item; reduce_scatter#1 out=5"], SLOW),
        ("list and tensor", &["item; all_gather#1 in=4 out=2x4", "item; _all_gather_base#1 in=4"], SLOW),
        ("scatter", &["item; scatter#1 in=16", "item; scatter#1 in=0"], SLOW),
        ("gather", &["item; gather#1 out=16", "item; gather#1 out=0"], SLOW),
        ("barrier", &["barrier; all_reduce_barrier#1 in=1", "barrier; barrier#1 in=0"], SLOW),
        ("sparse", &["item; sparse_all_reduce#1 in=3", "item; sparse_all_reduce#1 in=5"], SLOW),
        ("coalesced", &["item; _broadcast_oop#1 in=3; coalesced#1", "item; coalesced#1 in=5"], SLOW),
        ("another shape", &["item; all_reduce#1 in=2x4", "item; all_reduce#1 in=8"], SLOW),
        ("join", &["item; all_reduce#1 in=1 async", "item; all_reduce#1 in=1"], SLOW),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_job_that_can_continue_is_not_permanent() {
    let waits = "barrier; all_reduce#8 done; barrier#9";
    let batch = |other| format!("synchronize; send#1 with={other}; recv#1 with={other}; coalesced#1");
    assert_cases(&[
        ("a checkpoint", &["busy; all_reduce#8 done", waits, waits], (Missing, &[0], false)),
        ("a checkpoint in disk wait", &["disk", waits, waits], (Missing, &[0], false)),
        ("old differences", &["busy; broadcast#8 done", waits, waits], (Missing, &[0], false)),
        ("a member can still call", &["busy", "item; all_reduce#1 in=1", "barrier; all_reduce_barrier#1"], (Mismatch, &[], false)),
        ("join, while a rank trains", &["item; all_reduce#2 in=1", "busy; all_reduce#1 done"], (Missing, &[1], false)),
        ("a pipeline", &["busy", "recv; recv#1 with=0", "recv; recv#1 with=1"], (Missing, &[0], false)),
        ("a batch", &[&batch(1), &batch(0)], SLOW),
        ("a buffered message", &["synchronize; recv#1 with=1", "synchronize; send#1 with=0 done; recv#2 with=0"], (Cycle, &[0, 1], false)),
        ("irecv, then asleep", &["asleep; recv#1 with=1 async", "recv; recv#1 with=0"], (Missing, &[0], false)),
        ("irecv, then busy", &["busy; recv#1 with=1 async", "recv; recv#1 with=0"], (Cycle, &[0, 1], false)),
        ("asynchronous, then asleep", &["asleep; a:all_reduce#1 async", "all_reduce; b:all_reduce#1"], (Missing, &[0], false)),
        ("asynchronous, then busy", &["busy; a:all_reduce#1 async", "busy; b:all_reduce#1 async"], (Cycle, &[0, 1], false)),
        ("asynchronous, then in item", &["item; a:all_reduce#1 async", "all_reduce; b:all_reduce#1"], (Cycle, &[0, 1], false)),
        ("blocked for a third rank", &["recv; a01:all_reduce#1 async; recv#1 with=2", "barrier; b01:barrier#1", "busy"], (Missing, &[2], false)),
        ("a group made again", &["all_reduce; barrier#9 done; all_reduce#1", "busy; broadcast#1 done; barrier#9 done"], (Missing, &[1], false)),
        ("an aborted group", &["busy; a:all_reduce#7; b:barrier#1 done", "exited"], (Exited, &[1], false)),
        ("no record after wrapping", &[waits, "busy; a1:all_reduce#5000 done"], (Missing, &[1], false)),
        ("no record in a cycle", &["barrier; a:barrier#9", "barrier; b:barrier#9"], (Cycle, &[0, 1], false)),
        ("a window past the call", &["item; broadcast#9", "busy; broadcast#40 done"], SLOW),
        ("a root that exited", &["exited", "item; broadcast#1"], (Exited, &[0], false)),
        ("a root that exited with records", &["exited; broadcast#1 done", "item; broadcast#1"], SLOW),
        ("a root that exited, and a slow rank", &["exited", "item; broadcast#1", "busy"], (Missing, &[2], false)),
        ("a sender that exited", &["exited", "recv; recv#1 with=0"], (Exited, &[0], false)),
        ("a sender that exited with records", &["exited; send#1 with=1 done", "recv; recv#1 with=0"], (Exited, &[0], false)),
        ("read a moment apart", &[waits, "item; barrier#9 done; all_reduce#10 age=0"], SLOW),
        ("messages read a moment apart", &["recv; recv#1 with=1", "recv; send#1 with=0 done; recv#2 with=0 age=0"], (Cycle, &[0, 1], false)),
    ]);
}

#[test]
fn asynchronous_calls_in_opposite_orders_are_not_permanent() {
    let messages = job(&[
        "busy; send#1 with=1 async; recv#2 with=1 async",
        "busy; send#1 with=0 async; recv#2 with=0 async",
    ]);
    assert!(!analyse_without_source(&messages).unwrap().is_permanent());
    let (first, second) = ("a:all_reduce#1 async", "b:all_reduce#1 async");
    let ranks = job(&[&format!("item; {first}; {second}"), &format!("item; {second}; {first}")]);
    assert_verdict("source", analyse(&ranks, &source), SLOW);
    // With timing, rank 1 is seen to be behind a kernel.
    let ranks = job(&[&format!("item; {first} started; {second}"), &format!("item; {second}; {first}")]);
    assert_verdict("timing", analyse_without_source(&ranks), (Stalled, &[1], false));
}
