//! The inherited value of `CUDA_LAUNCH_BLOCKING`.

use super::Case;
use crate::model::finding::{Finding, codes};
use crate::plan::LAUNCH_BLOCKING;

codes! {
    /// The driver acts on `CUDA_LAUNCH_BLOCKING=1` alone. It passes over `true`, `yes`, `2` and a
    /// quoted `"1"` in silence, so CUDA errors would still name the wrong line. Set it to `1`, or pass
    /// `--launch-blocking`.
    LAUNCH_BLOCKING_IGNORED = "launch-blocking-ignored", Environment, Job;

    /// `CUDA_LAUNCH_BLOCKING=1` is inherited, so every kernel is waited for. That helps to find a CUDA
    /// error, but it slows training and can hang NCCL. Unset it once the error is found. Passing
    /// `--launch-blocking` says that it is meant.
    LAUNCH_BLOCKING_LEFT_ON = "launch-blocking-left-on", Environment, Job;
}

/// The driver passes over these too, which is what their author wanted.
const MEANT_AS_OFF: [&str; 5] = ["", "0", "false", "no", "off"];

pub fn inherited(Case { request, plan, .. }: Case<'_>) -> Option<Finding> {
    let inherited = request.environment.sourced(LAUNCH_BLOCKING)?;
    let value = inherited.value.trim_ascii();
    if !plan.on_gpus || request.launch_blocking.is_some() || MEANT_AS_OFF.contains(&&*value.to_lowercase()) {
        return None;
    }
    let finding = if plan.launch_blocking.value {
        LAUNCH_BLOCKING_LEFT_ON.warning(
            format!("{LAUNCH_BLOCKING}=1 is inherited, which slows training and can hang NCCL"),
            format!("`unset {LAUNCH_BLOCKING}`, or pass `--launch-blocking` if you are debugging"),
        )
    } else {
        LAUNCH_BLOCKING_IGNORED.warning(
            format!("{LAUNCH_BLOCKING}=`{value}` does nothing: the driver acts on `1` alone"),
            format!("use `{LAUNCH_BLOCKING}=1`, or pass `--launch-blocking`"),
        )
    };
    Some(finding.about(&inherited.source))
}
