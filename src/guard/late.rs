//! The warning for a variable that the script changed after the driver had read it.

use serde::Deserialize;

use crate::model::finding::{Finding, codes};
use crate::text::{printable, shell_word};

codes! {
    /// While it ran, the script changed `CUDA_VISIBLE_DEVICES` after CUDA was initialised (which
    /// `torch.cuda.is_available()` does), or `CUDA_LAUNCH_BLOCKING` after the first use of a GPU.
    /// The driver reads each once, so the process keeps the old value. Set the variable before the
    /// launch, or at the top of the script. If the value is meant for programs that the script
    /// starts, pass `--allow set-too-late`.
    pub SET_TOO_LATE = "set-too-late", Environment, Job;
}

#[derive(Debug, Deserialize)]
pub struct LateChange {
    pub variable: String,
    value: String,
    /// `FILE:LINE`
    place: String,
    initialised_at: Option<String>,
}

impl LateChange {
    pub fn finding(&self) -> Finding {
        let setting = printable(&format!("{}={}", self.variable, shell_word(&self.value)));
        let reason = match (self.variable.as_str(), &self.initialised_at) {
            ("CUDA_LAUNCH_BLOCKING", _) => "this process has already used a GPU".to_owned(),
            (_, Some(place)) => format!("CUDA was initialised at {}", printable(place)),
            (_, None) => "CUDA is already initialised".to_owned(),
        };
        SET_TOO_LATE.warning(
            format!("{} sets {setting} too late to have an effect: {reason}", printable(&self.place)),
            format!("move that line above the script's imports, or launch with `{setting} gpulaunch ...`"),
        )
    }
}
