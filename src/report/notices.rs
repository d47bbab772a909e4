//! What the supervisor has to say while a job runs.

use nix::sys::signal::Signal;

use super::findings;
use crate::supervise::Notice;
use crate::text::{numbered, printable};

/// The first failure is not among these: the report on it follows when the other ranks have ended.
pub fn text(notice: &Notice, quiet: bool) -> Option<String> {
    let line = match notice {
        Notice::Warning(finding) => return Some(findings::in_launch([finding], quiet)),
        Notice::Killing { ranks, after } => {
            let ranks = numbered("rank", ranks.iter().copied());
            match after {
                Some(time) => format!(
                    "killing {ranks}, still running after {}; `--shutdown-timeout` allows longer",
                    humantime::format_duration(*time)
                ),
                None => format!("killing {ranks}"),
            }
        }
        _ if quiet => return None,
        Notice::LogsAt(directory) => format!("logs are in {}", printable(&directory.to_string_lossy())),
        Notice::Signalled(Signal::SIGINT) => {
            "got SIGINT, so the workers are told to stop; a second Ctrl-C kills them".to_owned()
        }
        Notice::Signalled(signal) => format!("got {signal}, so the workers are told to stop"),
        Notice::Forwarded(signal) => format!("passed {signal} on to the workers"),
        _ => return None,
    };
    Some(format!("gpulaunch: {line}\n"))
}
