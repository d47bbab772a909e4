//! DeepSpeed's JSON file, which every worker opens and other launchers do not check.

use std::path::{Path, PathBuf};

use super::file;
use crate::model::source::{Source, Sourced};
use crate::request::{Request, Target};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnusableFile {
    pub path: Sourced<PathBuf>,
    /// The path came from the script's arguments, so its meaning is not certain.
    pub is_argument: bool,
    /// The parser's error. `None` if the file is missing.
    pub syntax_error: Option<String>,
}

pub fn find_unusable(request: &Request) -> Option<UnusableFile> {
    let path = request.deepspeed_file.clone().or_else(|| argument(request.target.as_ref()?))?;
    // Workers also accept `none`, and the settings themselves as JSON or in base64.
    let text = path.value.to_string_lossy();
    let is_inline = text.starts_with('{') || (text.starts_with("ey") && !text.contains('.'));
    if text == "none" || is_inline {
        return None;
    }
    let syntax_error = if path.value.exists() { Some(syntax_error(&path.value)?) } else { None };
    Some(UnusableFile { path, is_argument: request.deepspeed_file.is_none(), syntax_error })
}

/// transformers takes the file as `--deepspeed FILE`, and DeepSpeed as `--deepspeed_config FILE`.
fn argument(target: &Target) -> Option<Sourced<PathBuf>> {
    let words: Vec<_> =
        target.arguments.iter().flat_map(|word| word.to_str().unwrap_or("").splitn(2, '=')).collect();
    words.iter().zip(words.iter().skip(1)).rev().find_map(|(&flag, &value)| {
        let names_it = matches!(flag, "--deepspeed" | "--deepspeed_config") && value.ends_with(".json");
        names_it.then(|| Source::flag(flag).with_value(value.into()))
    })
}

fn syntax_error(path: &Path) -> Option<String> {
    // Python's parser also accepts these two words.
    let text = file::read_text(path)?.replace("Infinity", "1.000000").replace("NaN", "1.0");
    serde_json::from_str::<serde::de::IgnoredAny>(&text).err().map(|error| error.to_string())
}
