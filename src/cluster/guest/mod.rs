//! One launcher's decisions: what to make of the host's words, and of their absence.

mod event;
mod muster;

use std::time::Duration;

pub use self::event::{Action, ClusterEvent};
use self::muster::Muster;
use super::dial::Trouble;
use super::findings;
use super::line::{BEAT, Change, Line, Now};
use super::message::{Office, Refusal, Start, ToClient, ToCoordinator};
use super::skew::Skew;
use super::trim;
use super::wire::{self, Decoder, Frame, Garbage};
use crate::model::attempt::{AttemptResults, Conclusion};
use crate::model::exit;
use crate::model::finding::Finding;
use crate::model::node::RendezvousSummary;
use crate::model::outcome::Ending;
use crate::placer::RendezvousPlan;
use crate::plan::Placement;

/// As torchrun's.
const EXIT_BARRIER: Duration = Duration::from_secs(300);

#[derive(Debug)]
enum Phase {
    /// Between attempts, while the launcher looks at its node.
    Preparing,
    Mustering(Muster),
    Running,
    /// Our workers are gone, and the others' are not.
    Ended {
        own: AttemptResults,
        since: Duration,
    },
    /// There will be no verdict from the host, so the launcher judges what it has.
    Judging(AttemptResults),
    Over,
}

/// What we know of the host since the attempt started.
#[derive(Debug)]
struct Session {
    start: Start,
    host_has_ended: bool,
    host_died: bool,
    is_stopping: bool,
    /// Reached without us, while we were out of contact.
    early_verdict: Option<Conclusion>,
}

#[derive(Debug)]
pub struct Guest {
    meeting: RendezvousPlan,
    exit_barrier: Option<Duration>,
    phase: Phase,
    session: Option<Session>,
    workers: u32,
    line: Line,
    /// There is one for as long as there is a connection.
    decoder: Option<Decoder>,
    skew: Skew,
    last_beat: Duration,
    pub actions: Vec<Action>,
}

impl Guest {
    pub fn new(meeting: RendezvousPlan, exit_barrier: Option<Duration>) -> Self {
        Self {
            meeting,
            exit_barrier,
            phase: Phase::Preparing,
            session: None,
            workers: 0,
            line: Line::new(Duration::ZERO),
            decoder: None,
            skew: Skew::default(),
            last_beat: Duration::ZERO,
            actions: Vec::new(),
        }
    }

    /// A silent connection is kept until there is a better one: closing it would look like a death.
    pub fn wants_connection(&self) -> bool {
        let has_business = match self.phase {
            Phase::Preparing => self.session.is_some(),
            Phase::Judging(_) | Phase::Over => false,
            _ => true,
        };
        has_business && (self.decoder.is_none() || !self.line.is_present())
    }

    /// Once the job has started: the port to dial in place of the endpoint's, if there is one.
    pub fn way_back(&self) -> Option<Option<u16>> {
        self.session.as_ref().map(|session| session.start.door)
    }

    pub fn say(&mut self, message: ToCoordinator, now: Now) {
        match (message, &self.phase) {
            (ToCoordinator::Muster { entry, patience }, Phase::Preparing) => {
                self.workers = entry.workers;
                let muster = Muster::new(entry, patience, now.ran);
                self.send(muster.message(now.ran));
                self.phase = Phase::Mustering(muster);
            }
            (ToCoordinator::Ended(mut results), Phase::Running) => {
                // If this launcher has to decide from its own results, it has lost the others.
                let own = AttemptResults { lacks_launcher: true, ..results.clone() };
                self.phase = Phase::Ended { own, since: now.ran };
                self.skew.correct(&mut results.outcome);
                self.send(ToCoordinator::Ended(results));
            }
            (ToCoordinator::Decided(decision), Phase::Judging(gathered)) => {
                let AttemptResults { outcome, errors, .. } = gathered.clone();
                let prints_failure = self.lost().is_none() || self.speaks_for_the_host();
                self.finish(ClusterEvent::Conclusion(Conclusion {
                    outcome,
                    errors,
                    decision,
                    prints_failure,
                }));
            }
            (signal @ ToCoordinator::Signal { number, stops: true }, Phase::Mustering(_)) => {
                self.send(signal);
                self.leave_for(number);
            }
            (message, _) => self.send(message),
        }
        self.tick(now);
    }

    /// Before the start, each connection is a fresh line.
    pub fn connected(&mut self, now: Now) {
        self.decoder = Some(Decoder::default());
        if let (None, Phase::Mustering(muster)) = (&self.session, &self.phase) {
            self.line = Line::new(now.ran);
            self.send(muster.message(now.ran));
        } else {
            self.actions.push(Action::Send(self.line.connected(now.ran)));
        }
        self.beat(now);
        self.tick(now);
    }

    pub fn not_connected(&mut self, trouble: Trouble) {
        let (None, Phase::Mustering(muster)) = (&self.session, &mut self.phase) else { return };
        match trouble {
            Trouble::Unreachable(why) => muster.trouble = why,
            Trouble::Final(finding) => self.give_up(*finding),
            Trouble::PortTaken => self.finish(ClusterEvent::PortTaken),
        }
    }

    pub fn received(&mut self, bytes: &[u8], now: Now) {
        self.decoder.iter_mut().for_each(|decoder| decoder.feed(bytes));
        if self.listen(now).is_err() {
            self.actions.push(Action::HangUp);
            self.closed(now);
        }
    }

    pub fn closed(&mut self, now: Now) {
        self.decoder = None;
        self.line.closed(now.ran);
        // Elsewhere someone may start the host again.
        if self.session.is_none()
            && !self.meeting.placer.launchers_can_return
            && self.line.is_in_contact(now.ran)
        {
            self.give_up(findings::lost(&[self
                .meeting
                .expected_hosts
                .first()
                .unwrap_or(&self.meeting.host.value)
                .clone()]));
        }
    }

    pub fn tick(&mut self, now: Now) {
        if self.decoder.is_some() && now.ran.saturating_sub(self.last_beat) >= BEAT {
            self.beat(now);
        }
        if let Some(change) = self.line.tick(now.ran) {
            self.notice(change);
        }
        let is_connected = self.decoder.is_some() && self.line.is_present();
        let lost = self.lost();
        match (&mut self.phase, lost) {
            (Phase::Mustering(_), Some(lost)) => self.give_up(lost),
            (Phase::Mustering(muster), None) => match muster.tick(&self.meeting, is_connected, now.ran) {
                Ok(news) => news.into_iter().for_each(|finding| self.tell(ClusterEvent::Notice(finding))),
                Err(refusal) => self.finish(ClusterEvent::Refused(refusal)),
            },
            _ => self.wait_for_verdict(now.ran),
        }
    }

    fn tell(&mut self, event: ClusterEvent) {
        self.actions.push(Action::Tell(event));
    }

    fn send(&mut self, mut message: ToCoordinator) {
        let launchers =
            self.session.as_ref().map_or(self.meeting.max_launchers, |session| session.start.launchers);
        trim::to_share(&mut message, launchers);
        let bytes = self.line.send(&message);
        self.actions.extend(self.decoder.is_some().then_some(Action::Send(bytes)));
    }

    fn beat(&mut self, now: Now) {
        self.last_beat = now.ran;
        self.actions.push(Action::Send(self.line.beat(now.wall, now)));
    }

    fn finish(&mut self, event: ClusterEvent) {
        (self.phase, self.decoder) = (Phase::Over, None);
        self.actions.push(Action::HangUp);
        self.tell(event);
    }

    fn give_up(&mut self, reason: Finding) {
        if let Phase::Mustering(muster) = &self.phase {
            self.finish(ClusterEvent::Refused(muster.refusal([reason])));
        }
    }

    /// A signal has ended the job while it had no workers.
    fn leave_for(&mut self, signal: i32) {
        let summary = RendezvousSummary {
            prints: self.session.is_none() || self.speaks_for_the_host(),
            ..RendezvousSummary::default()
        };
        self.finish(ClusterEvent::Refused(Refusal { exit_code: exit::for_signal(signal), summary }));
    }

    fn listen(&mut self, now: Now) -> Result<(), Garbage> {
        while let Some(decoder) = &mut self.decoder
            && let Some(frame) = decoder.next::<Frame<ToClient>>(wire::DOWN_LIMIT)?
        {
            if let Frame::Beat { asked, clock, .. } = frame {
                self.skew = Skew::measured(asked, clock, now.wall);
            }
            match self.line.receive(frame, now.ran)? {
                Some(message) if message.is_valid(self.workers) => self.hear(message),
                Some(_) => return Err(Garbage),
                None => {}
            }
        }
        Ok(())
    }

    fn hear(&mut self, message: ToClient) {
        match (message, &self.phase, &mut self.session) {
            (ToClient::Notice(finding), ..) => self.tell(ClusterEvent::Notice(finding)),
            (ToClient::Start(start), Phase::Mustering(_), _) => self.start(start),
            (ToClient::Refuse(refusal), Phase::Mustering(_), _) => {
                self.finish(ClusterEvent::Refused(refusal))
            }
            (ToClient::Stop, _, Some(_)) => self.stop(),
            (ToClient::Signal { number, stops: true }, Phase::Preparing | Phase::Mustering(_), _) => {
                self.leave_for(number)
            }
            (ToClient::Signal { number, stops }, phase, Some(session)) => {
                session.is_stopping |= stops;
                self.actions.extend(
                    matches!(phase, Phase::Running).then_some(Action::Tell(ClusterEvent::Signal(number))),
                );
            }
            (ToClient::CollectStacks(reason), Phase::Running, _) => {
                self.tell(ClusterEvent::CollectStacks(reason))
            }
            (ToClient::Stacks(reason, stacks), ..) => self.tell(ClusterEvent::Stacks(reason, stacks)),
            (ToClient::HostEnded, _, Some(session)) => session.host_has_ended = true,
            (ToClient::Decide(gathered), Phase::Ended { .. }, _) => self.tell(ClusterEvent::Decide(gathered)),
            (ToClient::Conclusion(verdict), Phase::Ended { .. }, Some(session))
                if verdict.decision.restart =>
            {
                session.host_has_ended = false;
                self.phase = Phase::Preparing;
                self.tell(ClusterEvent::Conclusion(verdict));
            }
            (ToClient::Conclusion(verdict), Phase::Ended { .. }, _) => {
                self.finish(ClusterEvent::Conclusion(verdict))
            }
            (ToClient::Conclusion(verdict), Phase::Running, Some(session)) => {
                session.early_verdict = Some(verdict)
            }
            _ => {}
        }
    }

    fn start(&mut self, mut start: Start) {
        let placement = Placement {
            node_rank: start.node_rank,
            nodes: start.nodes,
            first_rank: start.first_rank,
            world_size: start.world_size,
            master_addr: start.store_host.clone().unwrap_or_else(|| self.meeting.host.value.clone()),
            master_port: start.store_port,
            run_id: self.meeting.run_id.clone(),
        };
        self.tell(ClusterEvent::Start(placement, std::mem::take(&mut start.summary)));
        self.session = Some(Session {
            start,
            host_has_ended: false,
            host_died: false,
            is_stopping: false,
            early_verdict: None,
        });
        self.phase = Phase::Running;
    }

    fn stop(&mut self) {
        if self.session.as_mut().is_some_and(|session| !std::mem::replace(&mut session.is_stopping, true))
            && matches!(self.phase, Phase::Running)
        {
            self.tell(ClusterEvent::Stop);
        }
    }

    fn notice(&mut self, change: Change) {
        let prints = self.speaks_for_the_host() && !matches!(self.phase, Phase::Judging(_) | Phase::Over);
        let Some(session) = &mut self.session else {
            if self.decoder.take().is_some() {
                self.actions.push(Action::HangUp);
            }
            return;
        };
        let host = [session.start.host_name.clone()];
        match change {
            Change::Died if !session.host_has_ended => {
                session.host_died = true;
                self.stop();
            }
            Change::Silent if prints => self.tell(ClusterEvent::Notice(findings::silent(&host))),
            Change::Back if prints => self.tell(ClusterEvent::Notice(findings::back(&host))),
            _ => {}
        }
    }

    fn speaks_for_the_host(&self) -> bool {
        let is_deputy = self.session.as_ref().is_some_and(|session| session.start.office == Office::Deputy);
        is_deputy || !self.meeting.placer.merges_output
    }

    fn lost(&self) -> Option<Finding> {
        let session = self.session.as_ref().filter(|session| session.host_died)?;
        Some(findings::lost(std::slice::from_ref(&session.start.host_name)))
    }

    fn wait_for_verdict(&mut self, now: Duration) {
        let lost = self.lost();
        let (Phase::Ended { own, since }, Some(session)) = (&self.phase, &mut self.session) else { return };
        // The hosting launcher outstays the barrier unless told otherwise: the others' link is its.
        let barrier = self.exit_barrier.or((session.start.office != Office::Host).then_some(EXIT_BARRIER));
        let finished_early = own.outcome.ending == Ending::Finished && !session.is_stopping;
        let may_leave =
            finished_early && barrier.is_some_and(|barrier| now.saturating_sub(*since) >= barrier);
        match session.early_verdict.take() {
            Some(verdict) if verdict.outcome.ending != Ending::Finished => {
                self.finish(ClusterEvent::Conclusion(verdict))
            }
            None if self.line.is_present() && !may_leave => {}
            _ => {
                let mut own = own.clone();
                own.errors.extend(lost.filter(|_| !matches!(own.outcome.ending, Ending::Signalled(_))));
                self.phase = Phase::Judging(own.clone());
                self.tell(ClusterEvent::Decide(own));
            }
        }
    }
}
