use super::HangOccasion::{CommunicationFailed, Continues, EndedAsHung};
use super::*;
use crate::monitor::collectives::tests::analyse_without_source;
use crate::monitor::collectives::tests::{job, large_job, source};

const WAITS: &str = "item; all_reduce#2100 done; all_reduce#2101";

fn plain(ranks: &[RankSnapshot], occasion: HangOccasion) -> String {
    anstream::adapter::strip_str(&text(&analyse_without_source(ranks).unwrap(), ranks, occasion, &source))
        .to_string()
}

#[test]
fn a_missing_rank() {
    let ranks = job(&[WAITS, WAITS, "asleep; all_reduce#2100 done", WAITS]);
    insta::assert_snapshot!(plain(&ranks, EndedAsHung), @r"
    gpulaunch: the job hung: rank 2 on node0 (GPU 2) never called all_reduce #2101
      waiting: ranks 0-1, 3, for 5m, at train.py:1: dist.all_reduce(loss)
       rank 2: finished #2100; now asleep at train.py:9 in step: evaluate(model)
         hint: Find out what the rank that the others wait for is doing.
               If that is slow work, raise `--hang-timeout` and the `timeout` of `init_process_group`.
    ");
}

#[test]
fn a_mismatch_with_an_error() {
    let mut ranks = job(&["exited; all_reduce#2101 failed", WAITS, "item; all_reduce#2101 in=2x3"]);
    ranks[0].error = Some("NCCL WARN Message truncated : received 32 bytes instead of 24\x1b[0m".into());
    insta::assert_snapshot!(plain(&ranks, CommunicationFailed), @r"
    gpulaunch: communication failed: rank 2 on node0 (GPU 2) called all_reduce #2101 with a different size than the others
      waiting: ranks 0-1, for 5m
        calls: ranks 0-1: all_reduce #2101 of Float[8], at train.py:1: dist.all_reduce(loss)
               rank 2: all_reduce #2101 of Float[2, 3], at train.py:1: dist.all_reduce(loss)
        error: rank 0 printed: NCCL WARN Message truncated : received 32 bytes instead of 24\u{1b}[0m
         note: `message truncated` means that the ranks used different sizes.
         hint: Every rank must call the same collectives in the same order, with equal sizes and dtypes.
               Look for a condition or a tensor size that depends on the rank or on its data.
    ");
}

#[test]
fn a_cycle_in_a_job_that_is_left_running() {
    let ranks =
        job(&["recv; recv#1 with=1", "barrier; all_reduce_barrier#1", "barrier; all_reduce_barrier#1"]);
    insta::assert_snapshot!(plain(&ranks, Continues), @r"
    gpulaunch: the job hangs: ranks 0-1 wait for each other
      waiting: ranks 0-2, for 5m
        cycle: rank 1 waits for rank 0 in barrier #1, at train.py:2: dist.barrier()
               rank 0 waits in recv from rank 1, at train.py:5: dist.recv(x, other)
         note: This cannot resolve. The job is left running; `--on-hang kill` would end such a job.
         hint: Use the process groups in the same order on every rank.
               Let one rank send while the other receives, or use `batch_isend_irecv`.
    ");
}

#[test]
fn a_chain_of_subgroups() {
    let ranks = job(&["item; a01:broadcast#1", "item; b12:all_reduce#1", "stopped", "recv; recv#1 with=0"]);
    insta::assert_snapshot!(plain(&ranks, Continues), @r"
    gpulaunch: the job is waiting: rank 2 on node0 (GPU 2) may not have called all_reduce #1
      waiting: rank 1, for 5m, at train.py:1: dist.all_reduce(loss)
       rank 2: is stopped by a signal or a debugger
        chain: rank 0 waits for rank 1 in broadcast #1, at train.py:3: dist.broadcast(seed, src=0)
               rank 3 waits in recv from rank 0, at train.py:5: dist.recv(x, other)
         note: This can still resolve, and the job continues.
         hint: Find out what the rank that the others wait for is doing.
               If that is slow work, raise `--hang-timeout` and the `timeout` of `init_process_group`.
    ");
}

#[test]
fn a_stalled_call() {
    let mut ranks = job(&[WAITS, WAITS]);
    ranks.iter_mut().for_each(|snapshot| snapshot.gpu_health = Some(GpuCondition::Healthy));
    insta::assert_snapshot!(plain(&ranks, EndedAsHung), @r"
    gpulaunch: the job hung: ranks 0-1 called all_reduce #2101, and it has not completed
      waiting: ranks 0-1, for 5m, at train.py:1: dist.all_reduce(loss)
         GPUs: no fault found for ranks 0-1
         note: The records do not show which rank is the cause.
         hint: The cause is a kernel that has not finished, a GPU or the network.
               With `TORCH_NCCL_ENABLE_TIMING=1`, this report names a rank whose GPU has not started the call.
               `NCCL_DEBUG=INFO` shows network errors, and `gpulaunch check --smoke` tests the GPUs.
    ");
}

#[test]
fn a_large_job_has_a_short_report() {
    insta::assert_snapshot!(plain(&large_job(5003), EndedAsHung), @r"
    gpulaunch: the job hung: rank 5003 on node625 (GPU 3) never called all_reduce #7
      waiting: ranks 0-5002, 5004-8191, for 4m 58s, at train.py:1: dist.all_reduce(loss)
    rank 5003: finished #6; now asleep at train.py:9 in step: evaluate(model)
         hint: Find out what the rank that the others wait for is doing.
               If that is slow work, raise `--hang-timeout` and the `timeout` of `init_process_group`.
    ");
}

#[test]
fn summaries() {
    let started = "item; all_reduce#2101 started";
    let jobs: [&[&str]; 10] = [
        &[WAITS, "exited"],
        &["item; broadcast#1", "exited"],
        &[WAITS, "unreachable", "unreachable"],
        &[WAITS, WAITS, "barrier; all_reduce_barrier#2101"],
        &[WAITS, "barrier; all_reduce_barrier#2101"],
        &[WAITS, "item; all_reduce#2101 dtype=Half"],
        &["recv; recv#1 with=1", "busy"],
        &["send; send#1 with=1", "recv; recv#1 with=0 in=4"],
        &[started, WAITS],
        &[WAITS, WAITS],
    ];
    let mut jobs = jobs.map(job);
    jobs[9][1].gpu_health = Some(GpuCondition::Faulty("has fallen off the bus (Xid 79)".into()));
    insta::assert_snapshot!(join(jobs.iter().map(|ranks| analyse_without_source(ranks).unwrap().summary(ranks)), "\n"), @r"
    rank 1 on node0 (GPU 1) exited, so all_reduce #2101 cannot complete
    rank 1 on node0 (GPU 1) exited, and broadcast #1 has not completed
    ranks 1-2 on node0 may not have called all_reduce #2101
    rank 2 on node0 (GPU 2) called barrier where the others called all_reduce #2101
    ranks 0-1 called different operations as collective #2101
    ranks 0-1 called all_reduce #2101 with different dtypes
    rank 1 on node0 (GPU 1) never called send to rank 0
    ranks 0-1 use different sizes in a send and its recv
    rank 1 on node0 (GPU 1) called all_reduce #2101, but its GPU has not started it
    all_reduce #2101 has not completed, and the GPU of rank 1 on node0 (GPU 1) has fallen off the bus (Xid 79)
    ");
}

#[test]
fn a_notice_does_not_claim_a_hang() {
    let jobs: [&[&str]; 4] = [
        &[WAITS, "busy; all_reduce#2100 done"],
        &[WAITS, "disk"],
        &[WAITS, WAITS],
        &["busy; a:all_reduce#1", "busy; b:all_reduce#1"],
    ];
    for ranks in jobs {
        let notice = plain(&job(ranks), Continues);
        assert!(notice.starts_with("gpulaunch: the job is waiting: "), "{notice}");
        assert!(
            ["never", "deadlock", "cannot", "hung"].iter().all(|word| !notice.contains(word)),
            "{notice}"
        );
    }
}

#[test]
fn many_different_calls_fit_in_twenty_lines() {
    let ranks: Vec<_> = (0..200).map(|rank| format!("item; all_reduce#1 in={rank}")).collect();
    let mut ranks = job(&ranks.iter().map(String::as_str).collect::<Vec<_>>());
    for snapshot in &mut ranks {
        snapshot.gpu_health = Some(GpuCondition::Faulty("is\nlost".into()));
        snapshot.error = Some("message truncated\n".repeat(100));
    }
    let report = plain(&ranks, Continues);
    assert!(report.lines().count() <= 20 && report.contains("and 197 other calls"), "{report}");
}
