//! Finds the loggers among the processes that outlive the ranks, and decides whether they are still busy.
//!
//! A logger reads a pipe on its stdin, as in `exec > >(while read line; do ...; done | tee log)`. It may
//! still hold a rank's last lines, and ends by itself when its writers have ended. A daemon that was
//! started with a here-document or with `stdin=PIPE` differs only in that it takes no more input.

use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Loggers that have not run for this long are idle.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
/// After a success, a process that takes no input for this long is probably a daemon. If it is a logger,
/// nothing is lost, because it keeps running and the keeper relays its output.
const INPUT_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest wait after a success. `ls | while read f; do upload $f; done &` takes input as a logger does.
const TIMEOUT_AFTER_SUCCESS: Duration = Duration::from_secs(5);

/// One sample of a process that outlived the ranks.
#[derive(Clone, Debug, Default)]
pub struct Leftover {
    pub pid: i32,
    /// It reads a pipe on its stdin, or an ancestor does.
    pub is_logger: bool,
    /// The pipe on its stdin, unless that is the launcher's own stdin.
    pub input: Option<InputPipe>,
    /// The targets of its descriptors 1 and 2 in /proc.
    pub outputs: Vec<PathBuf>,
    /// It is on a CPU, or waits for a CPU or a disk.
    pub is_running: bool,
    pub context_switches: u64,
}

#[derive(Clone, Debug)]
pub struct InputPipe {
    /// Its name in /proc, such as `pipe:[123]`.
    pub name: PathBuf,
    pub unread_bytes: usize,
}

pub struct LoggerWatch {
    /// Whether the job succeeded, so that its leftover processes are meant to continue.
    leftovers_continue: bool,
    previous: Option<Vec<Leftover>>,
    reported: Option<bool>,
    started: Instant,
    /// When a logger was last seen to take input.
    last_input: Instant,
    pub next_sample: Instant,
}

impl LoggerWatch {
    pub fn new(leftovers_continue: bool, now: Instant) -> Self {
        Self {
            leftovers_continue,
            previous: None,
            reported: None,
            started: now,
            last_input: now,
            next_sample: now,
        }
    }

    /// Returns whether the loggers are busy, if that differs from the last answer.
    pub fn update(&mut self, sample: Vec<Leftover>, now: Instant) -> Option<bool> {
        if self.has_taken_input(&sample) {
            self.last_input = now;
        }
        let deadline = (self.last_input + INPUT_TIMEOUT).min(self.started + TIMEOUT_AFTER_SUCCESS);
        let is_busy = self.is_busy(&sample) && !(self.leftovers_continue && now >= deadline);
        (self.previous, self.next_sample) = (Some(sample), now + SAMPLE_INTERVAL);
        (self.reported.replace(is_busy) != Some(is_busy)).then_some(is_busy)
    }

    /// Whether further samples are of use.
    pub fn is_needed(&self) -> bool {
        let has_loggers = self.previous.iter().flatten().any(|process| process.is_logger);
        has_loggers && (self.reported == Some(true) || !self.leftovers_continue)
    }

    fn has_taken_input(&self, sample: &[Leftover]) -> bool {
        let previous = self.previous.as_deref().unwrap_or_default();
        inputs(sample).any(|pipe| {
            inputs(previous).any(|old| old.name == pipe.name && old.unread_bytes > pipe.unread_bytes)
        })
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
        let writes_to_logger = |process: &Leftover| inputs(sample).any(|pipe| process.writes_to(pipe));
        let gets_new_data = others.into_iter().filter(has_run).any(writes_to_logger);
        // The reader of such a pipe has work left even while it sleeps: to read the rest, or to end.
        let is_draining =
            |pipe: &InputPipe| pipe.unread_bytes > 0 || !sample.iter().any(|process| process.writes_to(pipe));
        (loggers.iter().any(has_run) || inputs(sample).any(is_draining))
            && !(self.leftovers_continue && gets_new_data)
    }
}

impl Leftover {
    fn writes_to(&self, pipe: &InputPipe) -> bool {
        self.outputs.contains(&pipe.name)
    }
}

fn inputs(sample: &[Leftover]) -> impl Iterator<Item = &InputPipe> {
    sample.iter().filter_map(|process| process.input.as_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logger(pid: i32, context_switches: u64) -> Leftover {
        Leftover { pid, context_switches, ..sleeping_logger(0) }
    }

    fn sleeping_logger(unread_bytes: usize) -> Leftover {
        let input = Some(InputPipe { name: "pipe:[1]".into(), unread_bytes });
        Leftover { pid: 1, is_logger: true, input, ..Leftover::default() }
    }

    fn writer(stdout: &str, context_switches: u64) -> Leftover {
        Leftover { pid: 9, outputs: vec![stdout.into()], context_switches, ..Leftover::default() }
    }

    #[test]
    fn loggers_are_busy_while_they_have_work_unless_a_continuing_process_writes_to_them() {
        let running = Leftover { is_running: true, ..logger(1, 0) };
        for (name, second, after_success, after_failure) in [
            ("idle", vec![logger(1, 0), writer("pipe:[1]", 0)], false, false),
            ("sleeps with no writer left", vec![logger(1, 0)], true, true),
            ("sleeps with unread input", vec![sleeping_logger(6), writer("pipe:[1]", 0)], true, true),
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
    fn only_after_a_success_the_wait_ends_when_no_input_is_taken() {
        for (name, unread, last_second) in [
            ("a daemon", [0; 7], 1),
            ("a daemon that does not read", [9; 7], 1),
            ("reads for two seconds", [9, 5, 0, 0, 0, 0, 0], 3),
            ("keeps reading", [9, 8, 7, 6, 5, 4, 3], 5),
        ] {
            for (leftovers_continue, expected) in [(true, Some(last_second)), (false, None)] {
                let start = Instant::now();
                let mut watch = LoggerWatch::new(leftovers_continue, start);
                let end = (0..).zip(unread).position(|(second, bytes)| {
                    let now = start + Duration::from_secs(second);
                    watch.update(vec![sleeping_logger(bytes)], now) == Some(false)
                });
                assert_eq!(end, expected, "{name}");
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
