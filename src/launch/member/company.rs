//! Joins this launcher's supervisor to the link: what either hears, the other acts on.

use std::sync::mpsc::{self, Receiver};

use nix::sys::signal::Signal;

use crate::checks::machine::port_taken;
use crate::cluster::{ClusterClient, ClusterEvent, ToCoordinator};
use crate::facts::host;
use crate::launch::preflight::Preflight;
use crate::launch::running::{self, Running};
use crate::model::attempt::{AttemptResults, Conclusion, Decision};
use crate::model::exit;
use crate::model::finding::{self, Finding};
use crate::model::node::{NodeInfo, RendezvousSummary};
use crate::model::outcome::{Ending, Outcome};
use crate::model::source::Sourced;
use crate::placer::RendezvousPlan;
use crate::plan::{Placement, Worker};
use crate::request::Request;
use crate::supervise::{Notice, signals};
use crate::{diagnose, report};

/// The link goes first when this is dropped: the others must not wait for a reader of our output.
pub struct Company {
    link: ClusterClient,
    pub running: Running,
    /// The events that the main thread waits for. The rest are acted on as they come.
    answers: Receiver<ClusterEvent>,
    port: Sourced<u16>,
}

impl Company {
    pub fn join(meeting: &RendezvousPlan, request: &Request, running: Running) -> Result<Self, Finding> {
        let (handle, watch, quiet) =
            (running.supervisor.handle(), running.watch.clone(), request.reporting.quiet);
        let (answer, answers) = mpsc::channel();
        let mut attempt = 0;
        let on_event = move |event: ClusterEvent| match event {
            ClusterEvent::Notice(finding) => {
                handle.say(&report::for_stderr(&report::findings::in_launch([&finding], quiet)));
            }
            ClusterEvent::Stop => handle.stop(attempt),
            ClusterEvent::Signal(number) => {
                Signal::try_from(number).into_iter().for_each(|signal| handle.signal(signal))
            }
            ClusterEvent::CollectStacks(reason) => watch.collect(reason),
            ClusterEvent::Stacks(reason, stacks) => watch.report(reason, stacks),
            awaited => {
                attempt += u32::from(matches!(awaited, ClusterEvent::Conclusion(_)));
                let _ = answer.send(awaited);
                handle.wake();
            }
        };
        let link = ClusterClient::open(meeting, request, on_event)?;
        running.watch.join(link.sender().clone());
        Ok(Self { link, running, answers, port: meeting.port.clone() })
    }

    /// What the roll call found, and this launcher's place or the job's exit code.
    pub fn muster(&mut self, entry: NodeInfo) -> (RendezvousSummary, Result<Placement, u8>) {
        let own: Vec<_> = entry.placed_findings().collect();
        self.link.muster(entry);
        match self.answer() {
            ClusterEvent::Start(place, summary) => (summary, Ok(place)),
            ClusterEvent::Refused(refusal) => (refusal.summary, Err(refusal.exit_code)),
            _ => {
                let taken = port_taken(&self.port, host::port_holder(self.port.value).as_ref());
                let findings = [own, vec![taken]].concat();
                let exit_code = finding::refusal(&findings).unwrap_or(exit::JOB_FAULT);
                (RendezvousSummary { findings, prints: true, ..RendezvousSummary::default() }, Err(exit_code))
            }
        }
    }

    pub fn attempt(
        &mut self,
        preflight: &mut Preflight,
        when: (&Placement, u32),
        workers: &[Worker],
    ) -> Result<Outcome, Finding> {
        let sender = self.link.sender();
        self.running.attempt(preflight, when, workers, &mut |notice| {
            news(notice).into_iter().for_each(|news| sender.say(news));
        })
    }

    /// Waits until every node's workers are gone.
    pub fn conclude(
        &mut self,
        preflight: &Preflight,
        ended: Result<Outcome, Finding>,
        (attempt, max_restarts): (u32, u32),
    ) -> Conclusion {
        let is_stopping = self.running.supervisor.stop_signal().is_some();
        let (outcome, trouble) = match ended {
            Ok(outcome) => (outcome, None),
            Err(trouble) => {
                let trouble = Finding { node: Some(preflight.node_name()), ..trouble };
                (Outcome { ending: Ending::Elsewhere, ranks: Vec::new() }, Some(trouble))
            }
        };
        self.link.sender().say(ToCoordinator::Ended(AttemptResults {
            outcome: outcome.clone(),
            errors: Vec::from_iter(trouble),
            max_restarts,
            is_stopping,
            lacks_launcher: false,
        }));
        loop {
            match self.answer() {
                ClusterEvent::Decide(gathered) => self
                    .link
                    .sender()
                    .say(ToCoordinator::Decided(judge(preflight, attempt, &gathered).into())),
                ClusterEvent::Conclusion(verdict) if verdict.outcome.ranks.is_empty() => {
                    return Conclusion {
                        outcome: Outcome { ranks: outcome.ranks, ..verdict.outcome },
                        ..verdict
                    };
                }
                ClusterEvent::Conclusion(verdict) => return verdict,
                _ => {}
            }
        }
    }

    /// With no workers here, the signals that we get meanwhile are still the other nodes' business.
    fn answer(&mut self) -> ClusterEvent {
        loop {
            if let Ok(event) = self.answers.try_recv() {
                return event;
            }
            let was_interrupted = self.running.supervisor.stop_signal() == Some(Signal::SIGINT);
            for signal in self.running.supervisor.idle().unwrap_or_default() {
                let stops = signals::ends(signal);
                let signal =
                    if was_interrupted && signal == Signal::SIGINT { Signal::SIGKILL } else { signal };
                self.link.sender().say(ToCoordinator::Signal { number: signal as i32, stops });
            }
        }
    }
}

/// What the other nodes need to know of a notice.
fn news(notice: &Notice) -> Option<ToCoordinator> {
    match *notice {
        Notice::Failing { .. } => Some(ToCoordinator::Failing { hung: false }),
        Notice::Signalled(signal) => Some(ToCoordinator::Signal { number: signal as i32, stops: true }),
        Notice::Forwarded(signal) => Some(ToCoordinator::Signal { number: signal as i32, stops: false }),
        Notice::Killing { after: None, .. } => {
            Some(ToCoordinator::Signal { number: Signal::SIGKILL as i32, stops: true })
        }
        _ => None,
    }
}

/// Where a launcher is the cause, what the workers went through is only its consequence.
fn judge(preflight: &Preflight, attempt: u32, results: &AttemptResults) -> Decision {
    let (exit_code, failure) = match finding::refusal(&results.errors) {
        Some(exit_code) => (exit_code, None),
        None => (diagnose::exit_code(&results.outcome), running::diagnose(preflight, &results.outcome)),
    };
    Decision {
        exit_code,
        restart: crate::launch::restart::is_due(attempt, results, failure.as_ref()),
        failure,
    }
}
