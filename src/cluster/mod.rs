//! The roll call between the launchers of one job, and the link that they keep afterwards.
//!
//! One launcher hosts the meeting on a thread of its own. Every launcher, that one too, is a guest
//! that dials the endpoint, so there is one path for all.
//!
//! | layer | host | guest |
//! |---|---|---|
//! | the job: who starts, stops and reports | `host/` | `guest/` |
//! | who is on the line, and whether still | `switchboard`, `line` | `line`, `dial` |
//! | bytes | `wire`, `message`, `token`, `trim`, `skew` | the same |
//! | sockets and threads | `net`, `serve` | `net`, `link` |
//!
//! Only `net`, `dial`, `serve` and `link` have effects. The rest are given the time.

mod dial;
mod findings;
#[cfg(fuzzing)]
pub mod fuzzing;
mod guest;
mod host;
mod line;
mod link;
mod message;
mod net;
mod serve;
mod skew;
mod switchboard;
#[cfg(test)]
mod tests;
mod token;
mod trim;
mod wire;

pub use guest::ClusterEvent;
pub use link::{ClientSender, ClusterClient};
pub use message::ToCoordinator;
