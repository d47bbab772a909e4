//! What a guest asks of its launcher, and of its socket.

use crate::cluster::message::Refusal;
use crate::model::attempt::{AttemptResults, Conclusion};
use crate::model::finding::Finding;
use crate::model::node::RendezvousSummary;
use crate::model::stacks::{RankStack, StackReason};
use crate::plan::Placement;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClusterEvent {
    Notice(Finding),
    Start(Placement, RendezvousSummary),
    Refused(Refusal),
    /// We are to host, and another program has the endpoint's port.
    PortTaken,
    /// The attempt has failed elsewhere.
    Stop,
    /// Another launcher got this signal, while our workers run.
    Signal(i32),
    /// To be answered with `ToCoordinator::Stacks`.
    CollectStacks(StackReason),
    /// Every rank's, for the one report.
    Stacks(StackReason, Vec<RankStack>),
    /// To be answered with `ToCoordinator::Decided`.
    Decide(AttemptResults),
    Conclusion(Conclusion),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Send(Vec<u8>),
    HangUp,
    Tell(ClusterEvent),
}
