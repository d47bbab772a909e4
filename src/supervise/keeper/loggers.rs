//! Finds the loggers among the processes that outlive the ranks, and decides whether they are still busy.
//!
//! A logger reads a pipe on its stdin, as in `exec > >(while read line; do ...; done | tee log)`. It may
//! still hold a rank's last lines, and ends by itself when its writers have ended.

use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Loggers that have not run for this long are idle.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);

/// One sample of a process that outlived the ranks.
#[derive(Clone, Debug, Default)]
pub struct Leftover {
    pub pid: i32,
    /// It reads a pipe on its stdin, or an ancestor does.
    pub is_logger: bool,
    /// The targets of its descriptors 0 and 1 in /proc, such as `pipe:[123]`.
    pub stdin: Option<PathBuf>,
    pub stdout: Option<PathBuf>,
    /// It is on a CPU, or waits for a CPU or a disk.
    pub is_running: bool,
    pub context_switches: u64,
}

pub struct LoggerWatch {
    /// Whether the job succeeded, so that its leftover processes are meant to continue.
    leftovers_continue: bool,
    previous: Option<Vec<Leftover>>,
    reported: Option<bool>,
    pub next_sample: Instant,
}

impl LoggerWatch {
    pub fn new(leftovers_continue: bool, now: Instant) -> Self {
        Self { leftovers_continue, previous: None, reported: None, next_sample: now }
    }

    /// Returns whether the loggers are busy, if that differs from the last answer.
    pub fn update(&mut self, sample: Vec<Leftover>, now: Instant) -> Option<bool> {
        let is_busy = self.is_busy(&sample);
        (self.previous, self.next_sample) = (Some(sample), now + SAMPLE_INTERVAL);
        (self.reported.replace(is_busy) != Some(is_busy)).then_some(is_busy)
    }

    /// Whether further samples are of use.
    pub fn is_needed(&self) -> bool {
        let has_loggers = self.previous.iter().flatten().any(|process| process.is_logger);
        has_loggers && (self.reported == Some(true) || !self.leftovers_continue)
    }

    fn is_busy(&self, sample: &[Leftover]) -> bool {
        let (loggers, others): (Vec<_>, Vec<_>) = sample.iter().partition(|process| process.is_logger);
        let Some(previous) = &self.previous else { return !loggers.is_empty() };
        let has_run = |process: &&Leftover| {
            let is_unchanged =
                |old: &Leftover| old.pid == process.pid && old.context_switches == process.context_switches;
            process.is_running || !previous.iter().any(is_unchanged)
        };
        // In `tar c . | upload &` the reader is busy with new data, and must not delay our exit.
        let writes_to_logger = |process: &Leftover| {
            process.stdout.is_some() && loggers.iter().any(|logger| logger.stdin == process.stdout)
        };
        let gets_new_data = others.into_iter().filter(has_run).any(writes_to_logger);
        loggers.iter().any(has_run) && !(self.leftovers_continue && gets_new_data)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logger(pid: i32, context_switches: u64) -> Leftover {
        Leftover {
            pid,
            is_logger: true,
            stdin: Some("pipe:[1]".into()),
            context_switches,
            ..Leftover::default()
        }
    }

    fn writer(stdout: &str, context_switches: u64) -> Leftover {
        Leftover { pid: 9, stdout: Some(stdout.into()), context_switches, ..Leftover::default() }
    }

    #[test]
    fn loggers_are_busy_while_they_run_unless_a_continuing_process_writes_to_them() {
        let running = Leftover { is_running: true, ..logger(1, 0) };
        for (name, second, after_success, after_failure) in [
            ("idle", vec![logger(1, 0)], false, false),
            ("ended", vec![writer("pipe:[1]", 5)], false, false),
            ("has run", vec![logger(1, 5)], true, true),
            ("runs", vec![running], true, true),
            ("has a new child", vec![logger(1, 0), logger(2, 0)], true, true),
            ("an idle writer", vec![logger(1, 5), writer("pipe:[1]", 0)], true, true),
            ("a busy writer", vec![logger(1, 5), writer("pipe:[1]", 5)], false, true),
            ("an unrelated writer", vec![logger(1, 5), writer("pipe:[2]", 5)], true, true),
        ] {
            for (leftovers_continue, is_busy) in [(true, after_success), (false, after_failure)] {
                let now = Instant::now();
                let mut watch = LoggerWatch::new(leftovers_continue, now);
                assert_eq!(watch.update(vec![logger(1, 0), writer("pipe:[1]", 0)], now), Some(true));
                assert_eq!(watch.update(second.clone(), now), (!is_busy).then_some(false), "{name}");
            }
        }
    }

    #[test]
    fn without_a_logger_the_first_sample_is_the_last() {
        let mut watch = LoggerWatch::new(false, Instant::now());
        assert_eq!(watch.update(vec![writer("pipe:[1]", 0)], Instant::now()), Some(false));
        assert!(!watch.is_needed());
    }
}
