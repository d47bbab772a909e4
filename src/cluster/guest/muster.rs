//! A guest's wait for the start, for when no host is there to do the talking.

use std::time::Duration;

use crate::cluster::findings;
use crate::cluster::message::{Refusal, ToCoordinator};
use crate::model::exit;
use crate::model::finding::{self, Finding, Severity};
use crate::model::node::{NodeInfo, RendezvousSummary};
use crate::placer::RendezvousPlan;

const FIRST_REMINDER: Duration = Duration::from_secs(5);
const REMINDER: Duration = Duration::from_secs(60);
/// At the deadline the host names the missing, so we give it this long to do so.
const HOST_FIRST: Duration = Duration::from_secs(5);
/// A job that cannot start still waits this long for its other launchers, to tell them why.
const DOOMED_WAIT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Muster {
    entry: Box<NodeInfo>,
    since: Duration,
    deadline: Duration,
    reminded: Option<Duration>,
    /// Why there is no connection.
    pub trouble: String,
}

impl Muster {
    pub fn new(entry: Box<NodeInfo>, patience: Duration, now: Duration) -> Self {
        let is_doomed = finding::refusal(&entry.findings).is_some();
        let deadline = now.saturating_add(if is_doomed { patience.min(DOOMED_WAIT) } else { patience });
        Self { entry, since: now, deadline, reminded: None, trouble: "no answer".to_owned() }
    }

    pub fn message(&self, now: Duration) -> ToCoordinator {
        ToCoordinator::Muster { entry: self.entry.clone(), patience: self.deadline.saturating_sub(now) }
    }

    /// What to say now, or to give up with.
    pub fn tick(
        &mut self,
        meeting: &RendezvousPlan,
        is_connected: bool,
        now: Duration,
    ) -> Result<Vec<Finding>, Refusal> {
        let waited = now.saturating_sub(self.since);
        let reasons = |severity: Severity| {
            let loopback = findings::loopback(meeting, severity.max(Severity::Warning));
            [findings::unreachable(meeting, severity, &self.trouble, waited)].into_iter().chain(loopback)
        };
        if now >= self.deadline.saturating_add(if is_connected { HOST_FIRST } else { Duration::ZERO }) {
            return Err(self.refusal(reasons(Severity::Error)));
        }
        let news = match self.reminded {
            _ if is_connected => return Ok(Vec::new()),
            None if waited >= FIRST_REMINDER => reasons(Severity::Note).collect(),
            Some(last) if now.saturating_sub(last) >= REMINDER => reasons(Severity::Note).take(1).collect(),
            _ => return Ok(Vec::new()),
        };
        self.reminded = Some(now);
        Ok(news)
    }

    /// With no word from the host, our own pre-flight's findings are all that we know.
    pub fn refusal(&self, reasons: impl IntoIterator<Item = Finding>) -> Refusal {
        let findings: Vec<_> = self.entry.placed_findings().chain(reasons).collect();
        let exit_code = finding::refusal(&findings).unwrap_or(exit::FAILURE);
        Refusal {
            exit_code,
            summary: RendezvousSummary { findings, prints: true, ..RendezvousSummary::default() },
        }
    }
}
