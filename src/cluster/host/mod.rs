//! The host's decisions about the job: who starts, when all stop, and who reports.

mod attempt;
mod compare;
mod muster;
mod roll;

use std::net::IpAddr;
use std::time::Duration;

use self::attempt::Attempt;
use self::muster::Muster;
use super::findings;
use super::line::Change;
use super::message::{ToClient, ToCoordinator};
use super::token::Nonce;
use super::wire::Denial;
use crate::model::finding::FindingPolicy;
use crate::placer::RendezvousPlan;

pub type Id = Nonce;

/// What the hosting launcher was told, which holds for all.
#[derive(Clone, Debug)]
pub struct Terms {
    pub meeting: RendezvousPlan,
    /// For `--allow` and `--strict`.
    pub policy: FindingPolicy,
    /// The hosting launcher's own guest.
    pub own: Id,
    /// The port that stays open when the endpoint's is handed over.
    pub door: Option<u16>,
}

/// What the host has to say, in order.
#[derive(Debug, Default)]
pub struct Outbox(pub Vec<(Id, ToClient)>);

impl Outbox {
    fn tell<'a>(&mut self, ids: impl IntoIterator<Item = &'a Id>, message: &ToClient) {
        self.0.extend(ids.into_iter().map(|id| (*id, message.clone())));
    }
}

impl Terms {
    /// Whether this launcher prints what concerns the whole job.
    fn prints(&self, id: &Id) -> bool {
        !self.meeting.placer.merges_output || *id == self.own
    }
}

#[derive(Debug)]
enum Phase {
    Muster(Muster),
    Attempt(Box<Attempt>),
    Over,
}

#[derive(Debug)]
pub struct Host {
    terms: Terms,
    phase: Phase,
    has_started: bool,
    pub outbox: Outbox,
}

impl Host {
    pub fn new(terms: Terms) -> Self {
        Self { terms, phase: Phase::Muster(Muster::default()), has_started: false, outbox: Outbox::default() }
    }

    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over)
    }

    /// `remote` is the launcher's address, unless it is on this machine.
    pub fn hear(&mut self, id: Id, remote: Option<IpAddr>, message: ToCoordinator, now: Duration) {
        let (terms, outbox) = (&self.terms, &mut self.outbox);
        match &mut self.phase {
            Phase::Muster(muster) => muster.hear(id, remote, message, now, outbox),
            Phase::Attempt(attempt) => attempt.hear(id, message, now, terms, outbox),
            Phase::Over => {}
        }
        self.advance(now);
    }

    /// Launchers have fallen silent, died or come back.
    pub fn notice(&mut self, ids: &[Id], change: Change, now: Duration) {
        match &mut self.phase {
            Phase::Muster(muster) => muster.notice(ids, change, now, &self.terms),
            Phase::Attempt(attempt) => attempt.notice(ids, change, now, &self.terms, &mut self.outbox),
            Phase::Over => {}
        }
        self.advance(now);
    }

    pub fn turned_away(&mut self, address: IpAddr, denial: Denial) {
        if let Phase::Muster(muster) = &mut self.phase {
            muster.turned_away = Some((address, denial));
        }
    }

    /// Does whatever is due. It costs nothing for each launcher unless something is.
    pub fn advance(&mut self, now: Duration) {
        let next = match &mut self.phase {
            Phase::Muster(muster) => muster.advance(now, &self.terms, &mut self.outbox),
            Phase::Attempt(attempt) => attempt.advance(now, &self.terms, &mut self.outbox),
            Phase::Over => None,
        };
        if let Some(next) = next {
            self.has_started |= matches!(next, Phase::Attempt(_));
            self.phase = next;
        }
    }
}
