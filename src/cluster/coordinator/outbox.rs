//! The queue between the coordinator's decisions and its connections.

use super::config::LauncherId;
use crate::cluster::protocol::message::ToClient;

/// The messages that the coordinator has to send, in order.
#[derive(Debug, Default)]
pub struct Outbox(pub Vec<(LauncherId, ToClient)>);

impl Outbox {
    pub fn send_to<'a>(&mut self, ids: impl IntoIterator<Item = &'a LauncherId>, message: &ToClient) {
        self.0.extend(ids.into_iter().map(|id| (*id, message.clone())));
    }
}
