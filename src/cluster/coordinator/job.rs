//! The coordinator's decisions about the job: which launchers start, when all stop, and which one reports.

use std::net::IpAddr;
use std::time::Duration;

use super::attempt::{AfterAttempt, CoordinatedAttempt};
use super::config::{CoordinatorConfig, LauncherId};
use super::outbox::Outbox;
use super::rendezvous::{RendezvousEnd, RendezvousState};
use crate::cluster::protocol::message::ToCoordinator;
use crate::cluster::protocol::wire::Denial;
use crate::cluster::transport::session::ContactChange;

#[derive(Debug)]
enum CoordinatorPhase {
    Rendezvous(RendezvousState),
    Attempt(Box<CoordinatedAttempt>),
    Over,
}

#[derive(Debug)]
pub struct CoordinatedJob {
    config: CoordinatorConfig,
    phase: CoordinatorPhase,
    has_started: bool,
    pub outbox: Outbox,
}

impl CoordinatedJob {
    pub fn new(config: CoordinatorConfig) -> Self {
        Self {
            config,
            phase: CoordinatorPhase::Rendezvous(RendezvousState::default()),
            has_started: false,
            outbox: Outbox::default(),
        }
    }

    pub fn config(&self) -> &CoordinatorConfig {
        &self.config
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, CoordinatorPhase::Over)
    }

    /// `remote` is the launcher's address, unless it is on this machine.
    pub fn handle_message(
        &mut self,
        id: LauncherId,
        remote: Option<IpAddr>,
        message: ToCoordinator,
        now: Duration,
    ) {
        let (config, outbox) = (&self.config, &mut self.outbox);
        match &mut self.phase {
            CoordinatorPhase::Rendezvous(rendezvous) => {
                rendezvous.handle_message(id, remote, message, now, outbox)
            }
            CoordinatorPhase::Attempt(attempt) => attempt.handle_message(id, message, now, config, outbox),
            CoordinatorPhase::Over => {}
        }
        self.advance(now);
    }

    /// These launchers have become silent, have died or are reachable again.
    pub fn handle_contact_change(&mut self, ids: &[LauncherId], change: ContactChange, now: Duration) {
        match &mut self.phase {
            CoordinatorPhase::Rendezvous(rendezvous) => {
                rendezvous.handle_contact_change(ids, change, now, &self.config)
            }
            CoordinatorPhase::Attempt(attempt) => {
                attempt.handle_contact_change(ids, change, now, &self.config, &mut self.outbox)
            }
            CoordinatorPhase::Over => {}
        }
        self.advance(now);
    }

    pub fn record_denial(&mut self, address: IpAddr, denial: Denial) {
        if let CoordinatorPhase::Rendezvous(rendezvous) = &mut self.phase {
            rendezvous.last_denial = Some((address, denial));
        }
    }

    /// Acts on deadlines and completed steps. If there are none, its cost does not depend on the number of
    /// launchers.
    pub fn advance(&mut self, now: Duration) {
        let next = match &mut self.phase {
            CoordinatorPhase::Rendezvous(rendezvous) => {
                rendezvous.advance(now, &self.config, &mut self.outbox).map(|end| match end {
                    RendezvousEnd::Started(assignments) => {
                        CoordinatorPhase::Attempt(CoordinatedAttempt::new(assignments).into())
                    }
                    RendezvousEnd::Refused => CoordinatorPhase::Over,
                })
            }
            CoordinatorPhase::Attempt(attempt) => {
                attempt.advance(now, &self.config, &mut self.outbox).map(|next| match next {
                    AfterAttempt::Restart(launchers) => {
                        CoordinatorPhase::Rendezvous(RendezvousState::for_restart(launchers))
                    }
                    AfterAttempt::JobOver => CoordinatorPhase::Over,
                })
            }
            CoordinatorPhase::Over => None,
        };
        if let Some(next) = next {
            self.has_started |= matches!(next, CoordinatorPhase::Attempt(_));
            self.phase = next;
        }
    }
}
