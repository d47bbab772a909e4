//! The coordinator's settings.

use crate::cluster::protocol::token::Nonce;
use crate::model::finding::FindingPolicy;
use crate::placer::RendezvousPlan;

pub type LauncherId = Nonce;

/// The coordinating launcher's settings, which apply to the whole job.
#[derive(Clone, Debug)]
pub struct CoordinatorConfig {
    pub plan: RendezvousPlan,
    /// For `--allow` and `--strict`.
    pub policy: FindingPolicy,
    /// The id of the coordinating launcher's own client.
    pub own_id: LauncherId,
    /// The port that stays open after the endpoint's port is released for torch's store.
    pub reconnect_port: Option<u16>,
}

impl CoordinatorConfig {
    /// Whether this launcher prints the messages about the whole job.
    pub fn prints(&self, id: &LauncherId) -> bool {
        !self.plan.placer.merges_output || *id == self.own_id
    }
}
