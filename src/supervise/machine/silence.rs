//! The timer for `--hang-timeout`.

use std::time::{Duration, Instant};

/// If we wake this long after the deadline, we were not running. There is no SIGCONT after a container
/// was frozen or a machine was paused.
const MAX_WAKE_DELAY: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Silence {
    timeout: Option<Duration>,
    /// Absent until the workers have started.
    since: Option<Instant>,
    reported: bool,
}

impl Silence {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, since: None, reported: false }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.since?.checked_add(self.timeout?).filter(|_| !self.reported)
    }

    pub fn restart(&mut self, now: Instant) {
        self.since = Some(now);
    }

    /// Something was written. Returns whether that ends a silence that was reported.
    pub fn record_activity(&mut self, now: Instant) -> bool {
        self.restart(now);
        std::mem::take(&mut self.reported)
    }

    /// The deadline has passed. Returns whether that is a silence to report.
    pub fn expired(&mut self, now: Instant) -> bool {
        self.reported = self.deadline().is_some_and(|deadline| now < deadline + MAX_WAKE_DELAY);
        self.restart(now);
        self.reported
    }
}
