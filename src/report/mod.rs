//! Findings and outcomes as text and data. All that we print is printed here.

pub mod failure;
pub mod file;
pub mod findings;
pub mod github;
pub mod json;
mod junit;
pub mod manual;
pub mod nodes;
pub mod notices;
mod overview;
pub mod plan;
pub mod stacks;

use std::io::{self, Write};

use anstream::{AutoStream, ColorChoice};

use crate::checks::Case;
use crate::model::failure::Failure;
use crate::model::finding::Finding;
use crate::model::node::NodeInfo;
use crate::plan::Worker;
use crate::request::{Format, Mode};
use crate::text::{join, printable};

/// What pre-flight came to.
#[derive(Clone, Copy, Default)]
pub struct Record<'a> {
    pub exit_code: u8,
    pub findings: &'a [Finding],
    /// Absent where the config could not be read, so that nothing else was looked at.
    pub case: Option<Case<'a>>,
    /// Empty for a job that is refused.
    pub workers: &'a [Worker],
    /// What `--smoke` proved.
    pub smoke: Option<&'a str>,
    /// Who came to the roll call, where this launcher held it.
    pub nodes: &'a [NodeInfo],
}

/// The answer of `check` or `--dry-run`.
pub fn answer(record: Record<'_>, mode: Mode, format: Format) -> String {
    match (format, mode) {
        (Format::Text, Mode::Check) => overview::text(record),
        (Format::Text, _) => plan::dry_run(record),
        (Format::Json, _) => json::preflight(record),
        (Format::Junit, _) => junit::document(record),
        (Format::Github, _) => github::annotations(record),
    }
}

/// What `gpulaunch diagnose` found in each log.
pub fn diagnosis(logs: &[(String, Option<Failure>)]) -> String {
    let one = |(log, failure): &(String, Option<Failure>)| {
        let heading = if logs.len() > 1 { format!("{}:\n", printable(log)) } else { String::new() };
        heading + &failure.as_ref().map_or("no failure found in this log\n".to_owned(), failure::text)
    };
    join(logs.iter().map(one), "\n")
}

/// A reader that has gone away is not our failure, so neither of these reports one.
pub fn to_stdout(text: &str) {
    let _ = io::stdout().write_all(styled(text, AutoStream::choice(&io::stdout())).as_bytes());
    let _ = io::stdout().flush();
}

pub fn to_stderr(text: &str) {
    let _ = io::stderr().write_all(for_stderr(text).as_bytes());
}

/// With its colours only if stderr wants them, for text that the supervisor will write.
pub fn for_stderr(text: &str) -> String {
    styled(text, AutoStream::choice(&io::stderr()))
}

pub fn without_colour(text: &str) -> String {
    styled(text, ColorChoice::Never)
}

fn styled(text: &str, choice: ColorChoice) -> String {
    match choice {
        ColorChoice::Never => anstream::adapter::strip_str(text).to_string(),
        _ => text.to_owned(),
    }
}
