//! Where each stream of each rank goes, by torchrun's rules. This module has no side effects.

use crate::plan::Worker;
use crate::request::{Logging, Streams};
use crate::text::template;

const DEFAULT_PREFIX: &str = "[${role_name}${local_rank}]:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StdStream {
    Stdout,
    Stderr,
}

impl StdStream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn duplicate_filters(self, logging: &Logging) -> &[String] {
        match self {
            Self::Stdout => &logging.duplicate_stdout_filters,
            Self::Stderr => &logging.duplicate_stderr_filters,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }

    fn is_in(self, streams: Streams) -> bool {
        match self {
            Self::Stdout => streams.stdout,
            Self::Stderr => streams.stderr,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputRoute {
    pub shown: bool,
    pub logged: bool,
}

impl OutputRoute {
    pub const PLAIN: Self = Self { shown: true, logged: false };
    /// Such a stream has a prefix, and the duplicate filters apply to it.
    pub const TEED: Self = Self { shown: true, logged: true };

    pub fn of(logging: &Logging, local_rank: u32, side: StdStream) -> Self {
        let teed = side.is_in(logging.tee.of(local_rank));
        let redirected = side.is_in(logging.redirects.of(local_rank));
        let filter = logging.local_ranks_filter.as_ref().filter(|ranks| !ranks.is_empty());
        let passes = filter.is_none_or(|ranks| ranks.contains(&local_rank));
        Self { shown: passes && (teed || !redirected), logged: teed || redirected }
    }
}

/// Whether some output is requested only in a file, so that it needs a directory even without `--log-dir`.
/// Output that `--local-ranks-filter` hides does not count, because the user did not ask to see it.
pub fn needs_files(logging: &Logging, workers: &[Worker]) -> bool {
    let needs_one = |local_rank, side: StdStream| {
        if side.is_in(logging.tee.of(local_rank)) {
            !side.duplicate_filters(logging).is_empty()
        } else {
            side.is_in(logging.redirects.of(local_rank))
        }
    };
    workers.iter().any(|worker| StdStream::BOTH.into_iter().any(|side| needs_one(worker.local_rank, side)))
}

/// Whether any stream goes to a log file, if the job has a directory for them.
pub fn logs_any_stream(logging: &Logging, workers: &[Worker]) -> bool {
    let is_logged = |worker: &Worker, side| OutputRoute::of(logging, worker.local_rank, side).logged;
    workers.iter().any(|worker| StdStream::BOTH.into_iter().any(|side| is_logged(worker, side)))
}

pub fn prefix(logging: &Logging, worker: &Worker, host: &str) -> Vec<u8> {
    let template = logging.prefix_template.as_deref().filter(|template| !template.is_empty());
    let (rank, local_rank) = (worker.rank.to_string(), worker.local_rank.to_string());
    let values =
        [("role_name", logging.role()), ("rank", &rank), ("local_rank", &local_rank), ("hostname", host)];
    template::fill(template.unwrap_or(DEFAULT_PREFIX).as_bytes(), &values)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::StreamChoice;

    #[test]
    fn tee_overrides_redirects_and_the_filter_affects_only_the_console() {
        let stdout = |chosen| StreamChoice {
            all_ranks: Streams { stdout: chosen, stderr: false },
            ..Default::default()
        };
        for (redirected, teed, filter, shown, logged) in [
            (false, false, None, true, false),
            (true, false, None, false, true),
            (false, true, None, true, true),
            (true, true, Some(0), true, true),
            (false, true, Some(1), false, true),
            (false, false, Some(1), false, false),
        ] {
            let local_ranks_filter = filter.map(|rank| [rank].into());
            let logging = Logging {
                redirects: stdout(redirected),
                tee: stdout(teed),
                local_ranks_filter,
                ..Logging::default()
            };
            assert_eq!(
                OutputRoute::of(&logging, 0, StdStream::Stdout),
                OutputRoute { shown, logged },
                "{logging:?}"
            );
            assert!(!OutputRoute::of(&logging, 0, StdStream::Stderr).logged);
            assert_eq!(needs_files(&logging, &[Worker::default()]), redirected && !teed);
        }
    }

    #[test]
    fn prefixes_are_filled_in_as_python_does() {
        let worker = Worker { rank: 9, local_rank: 1, ..Worker::default() };
        for (template, expected) in [
            ("", "[default1]:"),
            ("$hostname/${rank}x $rank", "node/9x 9"),
            ("$$rank $ranks ${other} ${rank $", "$rank $ranks ${other} ${rank $"),
        ] {
            let logging = Logging { prefix_template: Some(template.to_owned()), ..Logging::default() };
            assert_eq!(prefix(&logging, &worker, "node"), expected.as_bytes());
        }
    }
}
