//! Which ranks the table marks, because they differ from the others in a way that can matter.

use std::collections::BTreeMap;

use super::view::JobView;
use crate::model::stacks::RankState;
use crate::model::status::RankStatus;
use crate::monitor::job_state::JobProgress;

/// With fewer ranks, there is no usual value.
const FEWEST_TO_COMPARE: usize = 4;
const GIB: u64 = 1 << 30;

/// A value, a test of whether it is far from the median, and the remark if it is.
type Comparison = (fn(&RankStatus) -> Option<u64>, fn(u64, u64) -> bool, &'static str);

const COMPARISONS: [Comparison; 4] = [
    (|rank| Some(rank.current_gpu()?.celsius?.into()), |value, median| value >= median + 15, "hotter GPU"),
    (
        |rank| Some(rank.current_gpu()?.utilisation_percent?.into()),
        |value, median| value + 50 <= median,
        "less busy GPU",
    ),
    (
        |rank| rank.current_gpu()?.used_bytes,
        |value, median| value > median + median / 2 + GIB,
        "more GPU memory",
    ),
    (|rank| rank.host_memory, |value, median| value > 2 * median + GIB, "more host memory"),
];

/// The unusual ranks, each with its most important remark. The remark is empty if the rank's state is
/// the reason, because its row shows that.
pub fn remarks(view: &JobView<'_>) -> BTreeMap<u32, String> {
    let mut remarks = BTreeMap::new();
    let mut add = |rank: u32, remark: &str| {
        remarks.entry(rank).or_insert_with(|| remark.to_owned());
    };
    for event in view.gpu_events() {
        add(event.rank, "GPU warning");
    }
    for &rank in view.analysis().into_iter().flat_map(|analysis| &analysis.suspects) {
        add(rank, "suspect");
    }
    let answers: Vec<_> = view.ranks().filter_map(|(_, answer)| answer).collect();
    for answer in &answers {
        gpu_remark(answer).inspect(|remark| add(answer.snapshot.rank, remark));
    }
    // The ranks of a job that makes progress are at different lines all the time.
    if matches!(view.progress, JobProgress::Waiting | JobProgress::Hung) && view.analysis().is_none() {
        let outliers = view.snapshot.stacks.groups.iter().filter(|group| group.is_outlier);
        outliers.flat_map(|group| &group.ranks).for_each(|&rank| add(rank, "differs from the others"));
    }
    for (value_of, is_far, remark) in COMPARISONS {
        let mut values: Vec<_> =
            answers.iter().filter_map(|answer| Some((value_of(answer)?, answer.snapshot.rank))).collect();
        values.sort_unstable();
        let Some(&(median, _)) = values.get(values.len() / 2).filter(|_| values.len() >= FEWEST_TO_COMPARE)
        else {
            continue;
        };
        values.iter().filter(|(value, _)| is_far(*value, median)).for_each(|&(_, rank)| add(rank, remark));
    }
    for (snapshot, _) in view.ranks() {
        if !matches!(snapshot.state, RankState::Stacks(_) | RankState::Unguarded | RankState::Exited) {
            add(snapshot.rank, "");
        }
    }
    remarks
}

fn gpu_remark(rank: &RankStatus) -> Option<String> {
    rank.gpu.as_ref()?;
    let Some(reading) = rank.current_gpu() else {
        return Some("the GPU's driver does not answer".to_owned());
    };
    Some(format!("GPU throttled: {}", reading.harmful_throttling()?))
}
