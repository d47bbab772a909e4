//! The settings of torch's allocator, which torch reads only at its first CUDA call.

use super::{error_if, on_gpus_only, typed, uses_torch};
use crate::checks::Case;
use crate::model::finding::{Finding, codes};
use crate::text::{join, nearest, printable};

codes! {
    /// torch cannot parse `PYTORCH_CUDA_ALLOC_CONF` or `PYTORCH_ALLOC_CONF`, and fails or aborts at its
    /// first CUDA call. The form is `key:value,key:value`, with colons, and with `True` and `False`
    /// capitalised: `expandable_segments:True,max_split_size_mb:512`.
    /// A key that is unlike any known one draws only a warning, as a newer torch may have it.
    INVALID = "invalid-allocator-settings", Environment, Job;
}

/// In the order in which torch looks for them. It reads only the first that is set.
const VARIABLES: [&str; 2] = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
/// The newest torch whose keys are all below.
const KEYS_UP_TO: (u32, u32) = (2, 16);

#[derive(Clone, Copy)]
enum Takes {
    Switch,
    Megabytes,
    /// A size no smaller than a large segment.
    SplitSize,
    PowerOfTwo,
    /// From 0 to 1, both ends included or neither.
    Fraction {
        inclusive: bool,
    },
    Backend,
    Anything,
}

const KEYS: &[(&str, Takes)] = &[
    ("backend", Takes::Backend),
    ("expandable_segments", Takes::Switch),
    ("expandable_segments_reserve", Takes::Anything),
    ("expandable_segments_reserve_by_class", Takes::Anything),
    ("garbage_collection_threshold", Takes::Fraction { inclusive: false }),
    ("graph_capture_record_stream_reuse", Takes::Switch),
    ("large_segment_size_mb", Takes::Megabytes),
    ("max_non_split_rounding_mb", Takes::SplitSize),
    ("max_split_size_mb", Takes::SplitSize),
    ("per_process_memory_fraction", Takes::Fraction { inclusive: true }),
    ("pinned_free_catch_all", Takes::Switch),
    ("pinned_max_cached_size_mb", Takes::Megabytes),
    ("pinned_max_round_threshold_mb", Takes::Megabytes),
    ("pinned_num_register_threads", Takes::PowerOfTwo),
    ("pinned_reserve_segment_size_mb", Takes::Megabytes),
    ("pinned_use_background_threads", Takes::Switch),
    ("pinned_use_cuda_host_register", Takes::Switch),
    ("pinned_use_hip_host_register", Takes::Switch),
    ("release_lock_on_cudamalloc", Takes::Switch),
    ("release_lock_on_hipmalloc", Takes::Switch),
    ("roundup_power2_divisions", Takes::PowerOfTwo),
    ("throw_on_cudamalloc_oom", Takes::Switch),
];

#[derive(Debug, PartialEq, Eq)]
enum Flaw {
    Invalid(String),
    StrangeKey(String),
}

pub fn settings(case: Case<'_>) -> Vec<Finding> {
    let set = VARIABLES.iter().find_map(|name| Some((name, case.request.environment.sourced(name)?)));
    let Some((name, settings)) = set else { return Vec::new() };
    let Some(flaw) = flaw(&settings.value) else { return Vec::new() };
    let torch = case.facts.python().and_then(|python| python.torch.as_ref());
    let would_read_it = uses_torch(case) || torch.is_some() || case.facts.program.is_none();
    let (problem, is_certain) = match flaw {
        Flaw::Invalid(problem) => (problem, true),
        Flaw::StrangeKey(key) => (
            format!("`{key}` is not a known key"),
            torch.and_then(|torch| torch.release()).is_some_and(|release| release <= KEYS_UP_TO),
        ),
    };
    let hint = match mended(&settings.value) {
        Some(mended) => format!("`export {name}={}`", typed(mended)),
        None => format!("correct or drop that setting, or `unset {name}`"),
    };
    let message = format!("torch rejects {name}={}: {}", typed(&settings.value), printable(&problem));
    vec![
        INVALID
            .at(on_gpus_only(case, error_if(would_read_it && is_certain)), message, hint)
            .about(&settings.source),
    ]
}

/// The settings as torch cuts them up: blanks vanish, and a list in brackets is one value.
fn split(text: &str) -> Vec<String> {
    let text: String = text.split_ascii_whitespace().collect();
    let mut in_list = false;
    let ends_setting = |c| {
        in_list = c == '[' || (in_list && c != ']');
        c == ',' && !in_list
    };
    text.split_terminator(ends_setting).map(str::to_owned).collect()
}

fn flaw(text: &str) -> Option<Flaw> {
    let settings = split(text);
    let segment =
        settings.iter().find_map(|setting| leading_number(setting.strip_prefix("large_segment_size_mb:")?));
    settings.iter().find_map(|setting| {
        let pair =
            setting.split_once(':').filter(|(_, value)| value.starts_with('[') || !value.contains(':'));
        let Some((key, value)) = pair else {
            return Some(Flaw::Invalid("it must have the form `key:value,key:value`".into()));
        };
        let Some((_, takes)) = KEYS.iter().find(|(known, _)| *known == key) else {
            return Some(match similar_key(key) {
                Some(known) => Flaw::Invalid(format!("the key is `{known}`, not `{key}`")),
                None => Flaw::StrangeKey(key.to_owned()),
            });
        };
        let wanted = takes.refusal(value, segment.unwrap_or(20.0))?;
        Some(Flaw::Invalid(format!("`{key}` takes {wanted}")))
    })
}

impl Takes {
    /// What it wants, if this value is not that.
    fn refusal(self, value: &str, segment_megabytes: f64) -> Option<String> {
        let number_where = |holds: &dyn Fn(f64) -> bool| leading_number(value).is_some_and(holds);
        let (is_fine, wanted) = match self {
            Self::Switch => (matches!(value, "True" | "False"), "`True` or `False`".into()),
            Self::Backend => {
                (matches!(value, "native" | "cudaMallocAsync"), "`native` or `cudaMallocAsync`".into())
            }
            Self::Megabytes => (number_where(&|_| true), "a number of MiB".into()),
            // A negative size wraps round to a huge one.
            Self::SplitSize => (
                number_where(&|size| !(0.0..segment_megabytes).contains(&size)),
                format!("{segment_megabytes} or more"),
            ),
            Self::PowerOfTwo => (
                value.starts_with('[') || number_where(&|n| (n as u64).is_power_of_two()),
                "a power of two".into(),
            ),
            Self::Fraction { inclusive: true } => {
                (number_where(&|n| (0.0..=1.0).contains(&n)), "a number from 0 to 1".into())
            }
            Self::Fraction { inclusive: false } => {
                (number_where(&|n| n > 0.0 && n < 1.0), "a number above 0 and below 1".into())
            }
            Self::Anything => return None,
        };
        (!is_fine).then_some(wanted)
    }
}

/// C++ reads a number as far as it goes, so `128MB` is 128.
fn leading_number(text: &str) -> Option<f64> {
    (1..=text.len().min(32)).rev().find_map(|end| text.get(..end)?.parse().ok())
}

fn similar_key(typed: &str) -> Option<&'static str> {
    let typed = typed.to_ascii_lowercase();
    nearest(&typed, KEYS.iter().map(|(key, _)| *key)).filter(|key| strsim::osa_distance(&typed, key) <= 3)
}

/// The text with the usual slips undone, where that makes it valid.
fn mended(text: &str) -> Option<String> {
    let text = text.replace('=', ":").replace(';', ",").replace(['"', '\''], "");
    let mend = |setting: &String| {
        let (key, value) = setting.split_once(':').unwrap_or((setting, "True"));
        let key = similar_key(key).unwrap_or(key);
        let is_switch = KEYS.iter().any(|(known, takes)| *known == key && matches!(takes, Takes::Switch));
        match &*value.to_ascii_lowercase() {
            "true" | "1" if is_switch => format!("{key}:True"),
            "false" | "0" if is_switch => format!("{key}:False"),
            _ => format!("{key}:{value}"),
        }
    };
    let mended = join(split(&text).iter().filter(|setting| !setting.is_empty()).map(mend), ",");
    flaw(&mended).is_none().then_some(mended)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_usual_slips_are_mended() {
        for (typed, expected) in [
            ("expandable_segments:true", Some("expandable_segments:True")),
            ("expandable_segment=1", Some("expandable_segments:True")),
            ("\"max_split_size_mb:64;backend:native\"", Some("max_split_size_mb:64,backend:native")),
            ("max_split_size:128", Some("max_split_size_mb:128")),
            ("max_split_size_mb:8", None),
        ] {
            assert!(matches!(flaw(typed), Some(Flaw::Invalid(_))), "{typed}");
            assert_eq!(mended(typed).as_deref(), expected);
        }
    }

    #[test]
    fn a_key_unlike_any_other_may_be_a_new_one() {
        assert_eq!(flaw("backend:native,defragment:True"), Some(Flaw::StrangeKey("defragment".into())));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_suggestion_is_always_valid(text in "(max_split_size_mb|expandable_segments|true|[0-9:,=\\[\\] é]){0,8}") {
            prop_assert_eq!(mended(&text).and_then(|mended| flaw(&mended)), None);
        }
    }
}
