//! The dumps come from jobs of three ranks: NCCL with torch 2.11, and gloo with torch 2.16.

use super::*;

/// Rank 1 used every kind of collective, subgroups and coalesced calls. It then destroyed all groups and
/// created two again. With timing on, it waits for rank 2.
const NCCL_LONG: &str = include_str!("recorded/nccl-long.json");
/// Ranks 0 (NCCL) and 1 (gloo) of a ring, in a second `batch_isend_irecv` that rank 2 does not call.
const NCCL_BATCH: &str = include_str!("recorded/nccl-batch.json");
const GLOO_BATCH: &str = include_str!("recorded/gloo-batch.json");
/// Rank 0 fails in DDP, because rank 2 has exited.
const GLOO_ERROR: &str = include_str!("recorded/gloo-error.json");

fn records(recorded: &str, change: impl FnOnce(&mut RecorderDump, &mut EntryFrames)) -> Vec<GroupRecord> {
    let (mut dump, mut frames) = serde_json::from_str(recorded).unwrap();
    change(&mut dump, &mut frames);
    group_records(&dump, &frames, Duration::ZERO)
}

fn entries(dump: &mut RecorderDump) -> &mut Vec<RecorderEntry> {
    &mut dump.buffers.values_mut().next().unwrap().entries
}

/// The long job, before it destroyed its groups, when it had this many entries.
fn first_generation(count: usize) -> Vec<GroupRecord> {
    records(NCCL_LONG, |dump, _| {
        entries(dump).truncate(count);
        dump.generation = 1;
        let groups = [("0", vec![0, 1, 2]), ("1", vec![0, 1]), ("2", vec![1, 2])].map(|(name, ranks)| {
            let size = ranks.len() as u32;
            (name.to_owned(), KnownGroup { created_ns: 0, size, is_destroyed: false, members: Some(ranks) })
        });
        dump.groups = groups.into();
    })
}

fn calls(groups: &[GroupRecord], name: &str) -> Vec<String> {
    let describe = |call: &Call| {
        let partner = call.partner.map(|rank| format!(" with {rank}")).unwrap_or_default();
        format!("{} #{}{partner} {:?}", call.operation, call.sequence, call.progress)
    };
    groups.iter().filter(|group| group.name == name).flat_map(|group| &group.calls).map(describe).collect()
}

fn last_call(groups: &[GroupRecord]) -> &Call {
    groups[0].calls.last().unwrap()
}

#[test]
fn a_call_that_blocks_before_its_launch_is_not_completed() {
    let groups = records(NCCL_LONG, |dump, _| {
        let last = entries(dump).iter_mut().rfind(|entry| entry.collective_seq_id == 4).unwrap();
        (last.state, last.retired) = ("completed".to_owned(), false);
    });
    assert_eq!(calls(&groups, "nccl:0.2").last().unwrap(), "all_reduce #4 Enqueued");
}

#[test]
fn a_group_that_was_created_again_has_a_new_name_and_only_its_own_calls() {
    let groups = records(NCCL_LONG, |_, _| {});
    assert_eq!(groups.iter().map(|group| &group.name).collect::<Vec<_>>(), ["nccl:0.2", "nccl:1.2"]);
    assert_eq!(
        calls(&groups, "nccl:0.2"),
        [
            "all_reduce #1 Completed",
            "all_reduce #2 Completed",
            "all_reduce #3 Started",
            "all_reduce #4 Enqueued"
        ]
    );
    let call = last_call(&groups);
    assert_eq!(call.inputs, [TensorShape { size: vec![8], dtype: "Float".into() }]);
    assert_eq!(call.age, Duration::from_secs(2));
    assert_eq!(records(NCCL_LONG, |dump, _| entries(dump).truncate(34)), []);
}

#[test]
fn partners_are_global_ranks() {
    assert_eq!(
        calls(&first_generation(19), "nccl:2"),
        ["all_reduce #1 Completed", "send #1 with 2 Completed", "recv #2 with 2 Completed"]
    );
    let any_source = records(GLOO_BATCH, |dump, _| entries(dump)[5].profiling_name = "gloo:recv 1<-?".into());
    assert_eq!(last_call(&any_source).partner, None);
}

#[test]
fn the_parts_of_a_batch_have_the_progress_of_the_whole_batch() {
    assert_eq!(
        calls(&records(NCCL_BATCH, |_, _| {}), "nccl:0"),
        [
            "all_reduce #1 Completed",
            "send #1 with 1 Completed",
            "recv #1 with 2 Completed",
            "send #2 with 1 Enqueued",
            "recv #2 with 2 Enqueued"
        ]
    );
}

#[test]
fn a_coalesced_collective_is_one_call_with_the_tensors_of_its_parts() {
    let groups = first_generation(28);
    assert_eq!(
        calls(&groups, "nccl:0"),
        ["all_reduce #14 Completed", "allreduce_coalesced #15 Completed", "coalesced #16 Completed"]
    );
    assert_eq!(last_call(&groups).inputs.iter().map(|shape| shape.size[0]).collect::<Vec<_>>(), [4, 5]);
}

#[test]
fn a_recorder_that_has_wrapped_round_inside_a_batch_shows_no_false_call() {
    let groups = records(NCCL_BATCH, |dump, _| drop(entries(dump).drain(..3)));
    assert_eq!(calls(&groups, "nccl:0"), ["send #2 with 1 Enqueued", "recv #2 with 2 Enqueued"]);
}

#[test]
fn on_gloo_an_unfinished_send_counts_only_while_the_script_waits() {
    let unfinished = |is_in_wait| {
        let groups = records(GLOO_BATCH, |dump, _| dump.is_in_wait = is_in_wait);
        calls(&groups, "gloo:0").iter().filter(|call| call.ends_with("Enqueued")).count()
    };
    assert_eq!((unfinished(true), unfinished(false)), (2, 0));
}

#[test]
fn a_destroyed_group_keeps_its_members_and_has_no_unfinished_call() {
    let destroy = |dump: &mut RecorderDump, _: &mut EntryFrames| {
        dump.groups.values_mut().for_each(|group| (group.is_destroyed, group.members) = (true, None));
    };
    // Here `pg_config` has no ranks for the default group.
    let groups = records(NCCL_LONG, destroy);
    assert_eq!(
        groups.iter().map(|group| group.members.clone()).collect::<Vec<_>>(),
        vec![runs(&[0, 1, 2]); 2]
    );
    assert!(groups.iter().flat_map(|group| &group.calls).all(is_completed));
    let groups = records(GLOO_BATCH, destroy);
    assert_eq!(calls(&groups, "gloo:1"), ["send #1 with 2 Completed"]);
}

#[test]
fn the_call_that_failed_is_marked_and_gets_the_line_of_the_error() {
    let groups = records(GLOO_ERROR, |_, frames| frames.0.clear());
    assert_eq!(calls(&groups, "gloo:0").last().unwrap(), "broadcast #6 Failed");
    assert_eq!(last_call(&groups).frame.as_ref().unwrap().line, 21);
    assert_eq!(last_call(&records(GLOO_ERROR, |dump, _| dump.error = None)).progress, CallProgress::Enqueued);
}

#[test]
fn a_retired_gloo_call_has_failed_only_if_the_error_came_from_its_line() {
    let progress = |error_line| {
        let groups = records(GLOO_ERROR, |dump, _| {
            // As older releases record all of gloo's calls.
            entries(dump)
                .iter_mut()
                .for_each(|entry| (entry.state, entry.retired) = ("scheduled".into(), true));
            dump.error.as_mut().unwrap().frame.as_mut().unwrap().line = error_line;
        });
        groups[0].calls.iter().rev().take(2).map(|call| call.progress).collect::<Vec<_>>()
    };
    assert_eq!(progress(21), [CallProgress::Failed, CallProgress::Completed]);
    assert_eq!(progress(99), [CallProgress::Completed; 2]);
}

#[test]
fn a_call_that_was_refused_is_not_outstanding_once_a_later_collective_has_completed() {
    let groups = records(GLOO_ERROR, |dump, _| {
        dump.error = None;
        entries(dump).truncate(5);
        (entries(dump)[3].state, entries(dump)[3].retired) = ("scheduled".into(), false);
    });
    assert!(groups[0].calls.iter().all(is_completed));
}

#[test]
fn a_record_is_small_however_many_calls_and_tensors_there_are() {
    let groups = records(NCCL_LONG, |dump, _| {
        let mut entry = entries(dump).last().unwrap().clone();
        (entry.output_sizes, entry.output_dtypes) = (vec![vec![8]; 512], vec!["Float".into(); 512]);
        entries(dump)
            .extend((5..=2000).map(|number| RecorderEntry { collective_seq_id: number, ..entry.clone() }));
    });
    assert_eq!(groups[0].calls.iter().map(|call| call.sequence).collect::<Vec<_>>(), [1, 2, 3, 4, 5, 2000]);
    for groups in [groups, first_generation(34), records(GLOO_BATCH, |_, _| {})] {
        assert!(serde_json::to_string(&groups).unwrap().len() < 4096);
    }
}

#[test]
fn members_keep_their_order() {
    assert_eq!(runs(&[4, 5, 6, 0, 1, 3]), [4..7, 0..2, 3..4]);
}
