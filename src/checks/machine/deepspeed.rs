//! DeepSpeed's JSON file.

use super::common::{error_if, runs_here, uses_torch};
use crate::checks::case::Case;
use crate::model::finding::{Finding, codes};
use crate::text::shell_word;

codes! {
    /// The DeepSpeed file that the config or the command line names does not exist, or is not valid JSON.
    /// Workers open it only after all their imports, and their error message is hard to understand. A
    /// relative path starts at the working directory, not at the accelerate config. JSON does not allow
    /// comments, or a comma before a closing bracket.
    DEEPSPEED_FILE = "deepspeed-file-unusable", Config, Job;
}

pub fn file(case: Case<'_>) -> Vec<Finding> {
    let Some(unusable) = &case.facts.unusable_deepspeed_file else { return Vec::new() };
    let (path, source) = (&unusable.path.value, &unusable.path.source);
    // A wrapper may change the directory, or enter a container, before the arguments are read.
    let is_hidden = unusable.is_argument && case.facts.python().is_none();
    if is_hidden || (path.is_absolute() && !runs_here(case)) {
        return Vec::new();
    }
    let (problem, hint) = match &unusable.syntax_error {
        Some(error) => (format!("is not valid JSON: {error}"), "correct the file at that place"),
        None if path.is_relative() => {
            ("does not exist".into(), "give an absolute path, or a path relative to the working directory")
        }
        None => ("does not exist".into(), "correct the path, or copy the file to this machine"),
    };
    let severity = error_if(!unusable.is_argument && (uses_torch(case) || case.facts.program.is_none()));
    let message = format!("the DeepSpeed file `{}`, from {source}, {problem}", shell_word(path));
    vec![DEEPSPEED_FILE.at(severity, message, hint).about(source)]
}
