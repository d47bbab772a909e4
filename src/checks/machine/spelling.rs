//! Finds variables whose names are misspellings of real variables.
//!
//! A list of real names is never complete, because plug-ins, images and scripts define their own. So a name
//! is not reported because it is unknown, but only if it is very similar to a commonly used name.

use super::common::on_gpus_only;
use crate::checks::case::Case;
use crate::model::finding::{Finding, Severity, codes};
use crate::model::source::Source;
use crate::text::printable;

codes! {
    /// A variable's name is very similar to a name that CUDA, NCCL, Gloo, OpenMP or torch reads. They all
    /// ignore unknown names silently, so the setting has no effect. Use the correct name. If your own code
    /// reads the variable, pass `--allow misspelt-variable`.
    MISSPELT = "misspelt-variable", Environment, Job;
}

/// Real names, several on each line.
const NAMES: &str = include_str!("variables.txt");
/// These names are similar to a real name, but have their own meaning.
const NOT_MISSPELT: &[&str] = &["NCCL_MIN_CHANNELS", "TORCH_DTRACE"];
const PREFIXES: &[&str] = &["CUDA", "CUBLAS", "NCCL", "GLOO", "OMP", "TORCH", "PYTORCH"];
/// Pairs of a word that people write by mistake and the correct word, when the spellings are not similar.
const CONFUSED_WORDS: &[(&str, &str)] = &[
    ("AVAILABLE", "VISIBLE"),
    ("BLOCKED", "BLOCKING"),
    ("COUNT", "CNT"),
    ("GPUS", "DEVICES"),
    ("HANDLE", "HANDLING"),
    ("IDX", "INDEX"),
    ("INTERFACE", "IFNAME"),
    ("PYTORCH", "TORCH"),
    ("SUBSYSTEM", "SUBSYS"),
    ("TORCH", "PYTORCH"),
    ("UDA", "CUDA"),
];

pub fn misspelt(case: Case<'_>) -> Vec<Finding> {
    let environment = &case.request.environment;
    let finding = |name: &str| {
        // A script may store the value under its own name and export both variables.
        let real = intended_name(name).filter(|real| environment.get_os(real) != environment.get_os(name))?;
        let is_for_gpus = real.contains("CU") || real.contains("NCCL");
        let severity = if is_for_gpus { on_gpus_only(case, Severity::Warning) } else { Severity::Warning };
        let message = format!(
            "the variable {} is set, which looks like a misspelling and has no effect",
            printable(name)
        );
        Some(MISSPELT.at(severity, message, format!("rename it to {real}")).about(&Source::variable(name)))
    };
    environment.names().filter_map(finding).collect()
}

fn real_names() -> impl Iterator<Item = &'static str> {
    NAMES.split_ascii_whitespace()
}

/// The real name of which `name` is a misspelling.
fn intended_name(name: &str) -> Option<&'static str> {
    let upper = name.to_ascii_uppercase().replace('-', "_");
    let words: Vec<_> = upper.split('_').collect();
    let is_related =
        PREFIXES.iter().any(|prefix| upper.starts_with(prefix) || is_misspelt_prefix(words[0], prefix));
    if !is_related || NOT_MISSPELT.contains(&name) || real_names().any(|real| real == name) {
        return None;
    }
    let same_letters =
        |real: &&str| real.bytes().filter(|c| *c != b'_').eq(upper.bytes().filter(|c| *c != b'_'));
    let is_near = |real: &&str| is_misspelling(&words, &real.split('_').collect::<Vec<_>>());
    real_names()
        .find(same_letters)
        .or_else(|| real_names().filter(is_near).min_by_key(|real| strsim::osa_distance(&upper, real)))
}

/// Either only the first word is misspelt, or the other words are misspelt or in another order
/// (`NCCL_DISABLE_P2P`).
fn is_misspelling(typed: &[&str], real: &[&str]) -> bool {
    let ([prefix, typed @ ..], [real_prefix, real @ ..]) = (typed, real) else { return false };
    if prefix != real_prefix {
        return typed == real && is_misspelt_prefix(prefix, real_prefix);
    }
    let matches_word = |typed: &str, real: &str| typed == real || is_misspelt_word(typed, real);
    typed.len() == real.len()
        && real.iter().all(|real| typed.iter().any(|typed| matches_word(typed, real)))
        && typed.iter().all(|typed| real.iter().any(|real| matches_word(typed, real)))
}

/// Other projects use the same names with a first word that has another first letter or is longer: `RCCL_`,
/// `KMP_`, `OMPI_`, `TORCHX_`. Those are not misspellings.
fn is_misspelt_prefix(typed: &str, real: &str) -> bool {
    CONFUSED_WORDS.contains(&(typed, real))
        || (typed.get(..1) == real.get(..1)
            && !typed.starts_with(real)
            && strsim::osa_distance(typed, real) == 1)
}

fn is_misspelt_word(typed: &str, real: &str) -> bool {
    let has_added_suffix = |long: &str, short: &str| {
        long.strip_prefix(short).is_some_and(|ending| ["S", "D", "ED", "IG", "ING"].contains(&ending))
    };
    let digits = |word: &str| word.matches(|c: char| c.is_ascii_digit()).collect::<String>();
    let max_edits = match typed.len().max(real.len()) {
        ..=3 => 0,
        4..=5 => 1,
        _ => 2,
    };
    let is_close = || is_reordered(typed, real) || strsim::osa_distance(typed, real) <= max_edits;
    // Each vendor has a library whose name ends in `CCL`, and torch has variables for each: `TORCH_HCCL_`.
    let is_a_real_word =
        || typed.ends_with("CCL") || real_names().any(|name| name.split('_').any(|word| word == typed));
    CONFUSED_WORDS.contains(&(typed, real))
        || has_added_suffix(typed, real)
        || has_added_suffix(real, typed)
        || (is_close() && digits(typed) == digits(real) && !is_a_real_word())
}

fn is_reordered(typed: &str, real: &str) -> bool {
    typed.len() == real.len() && real.chars().all(|c| typed.matches(c).count() == real.matches(c).count())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn misspellings_are_matched_to_the_real_name() {
        for (typed, real) in [
            ("CUDA_VISIBLE_DEIVCES", "CUDA_VISIBLE_DEVICES"),
            ("CUDA_VISIBLE_DEVICE", "CUDA_VISIBLE_DEVICES"),
            ("CUDA_VISABLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
            ("CUDA_VISIBLE_DIVICE", "CUDA_VISIBLE_DEVICES"),
            ("CUDA_DEVICES_VISIBLE", "CUDA_VISIBLE_DEVICES"),
            ("CUDAVISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
            ("CDUA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
            ("cuda_visible_devices", "CUDA_VISIBLE_DEVICES"),
            ("CUDA_VISABLE_DEVICE", "CUDA_VISIBLE_DEVICES"),
            ("CUDA_DEVICE_VISIBLE", "CUDA_VISIBLE_DEVICES"),
            ("CUDA_AVAILABLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
            ("CUDA_VISIBLE_GPUS", "CUDA_VISIBLE_DEVICES"),
            ("CUDA-VISIBLE-DEVICES", "CUDA_VISIBLE_DEVICES"),
            ("UDA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
            ("NCCL_DEGUB", "NCCL_DEBUG"),
            ("NCCL_IB_GID_IDX", "NCCL_IB_GID_INDEX"),
            ("OMP_THREAD_NUM", "OMP_NUM_THREADS"),
            ("CUDA_LAUNCH_BLOCK", "CUDA_LAUNCH_BLOCKING"),
            ("CUDA_LUANCH_BLOCKING", "CUDA_LAUNCH_BLOCKING"),
            ("CUDA_DEVICES_ORDER", "CUDA_DEVICE_ORDER"),
            ("NCCL_P2P_DISABLED", "NCCL_P2P_DISABLE"),
            ("NCCL_DISABLE_IB", "NCCL_IB_DISABLE"),
            ("NCCL_SOCKET_IF_NAME", "NCCL_SOCKET_IFNAME"),
            ("NCCL_SOCKET_IFACE", "NCCL_SOCKET_IFNAME"),
            ("NCCL_IB_HAC", "NCCL_IB_HCA"),
            ("NCLL_DEBUG", "NCCL_DEBUG"),
            ("OMP_NUM_THREAD", "OMP_NUM_THREADS"),
            ("OMP_NUM_TREADS", "OMP_NUM_THREADS"),
            ("TORCH_CUDA_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
            ("PYTORCH_CUDA_ALLOC_CONFIG", "PYTORCH_CUDA_ALLOC_CONF"),
            ("TORCH_DISTRIBUTE_DEBUG", "TORCH_DISTRIBUTED_DEBUG"),
        ] {
            assert_eq!(intended_name(typed), Some(real), "{typed}");
        }
    }

    #[test]
    fn the_names_of_images_clusters_and_other_projects_are_not_reported() {
        let names = "
            CUDA_VERSION CUDA_DRIVER_VERSION CUDA_HOME CUDA_PATH CUDA_ROOT CUDA_DIR CUDA_ARCH_LIST CUDA_DEVICE
            CUDA_DEVICES CUDA_VISIBLE_DEVICES_ORIG CUDA_VISIBLE_DEVICES2 _CUDA_VISIBLE_DEVICES CUDA_MODULE CUDAHOSTCXX
            CUDNN_VERSION CUBLAS_VERSION CUDA_INSTALL_PATH CUDA_CACHE_DIR NVIDIA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES
            NCCL_VERSION NCCL_HOME NCCL_ROOT NCCL_LIB_DIR NCCL_TIMEOUT NCCL_SOCKET_TIMEOUT NCCL_MIN_CHANNELS NCCL_NIC
            NCCL_AVOID_RECORD_STREAMS NCCL_WORK_FIFO_DEPTH NCCL_FASTRAK_IFNAME NCCL_IB_DEVICE NCCL_PORT NCCL_NET_IB
            NCCL_GPUDIRECTTCPX_SOCKET_IFNAME OFI_NCCL_PROTOCOL RCCL_DEBUG CCL_BLOCKING_WAIT TP_SOCKET_IFNAME
            OMPI_NUM_THREADS OMPI_MCA_pml KMP_NUM_THREADS MKL_NUM_THREADS TORCH_CUDNN_V8_API_ENABLED TORCH_HUB
            TORCH_DISTRIBUTED_TIMEOUT TORCH_VERSION TORCHX_LOGS PYTORCH_HOME PYTORCH_VERSION PYTORCH_TIMEOUT
            PYTORCH_BUILD_NUMBER PYTORCH_HIP_ALLOC_CONF PYTORCH_NPU_ALLOC_CONF TORCHINDUCTOR_DISABLE CONDA_PREFIX
            TORCH_HCCL_BLOCKING_WAIT TORCH_XCCL_BLOCKING_WAIT CUDA_DEVICE_MEMORY_LIMIT CUDA_DEVICE_COUNT OMP_NUM_TEAMS";
        for name in names.split_whitespace().chain(real_names()) {
            assert_eq!(intended_name(name), None, "{name}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_name_causes_a_panic(name in "(CUDA|NCCL|)\\PC{0,24}") {
            prop_assert_ne!(intended_name(&name), Some(name.as_str()));
        }
    }
}
