//! The messages between a guard and its launcher. Each is one line.
//!
//! A guard opens a connection with a [`FirstMessage`] in JSON. If that names its rank, the connection
//! stays open. The launcher then sends requests as `SERIAL NAME`, and the guard sends each reply as
//! `{"serial": SERIAL, "body": ...}`. A guard skips a request if a newer one of the same name is
//! waiting, and sends no reply if its handler fails.
//!
//! To add a request, implement [`ReplyBody`] here and add its name to `HANDLERS` in `channel.py`.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::late::LateChange;
use crate::model::stacks::Threads;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FirstMessage {
    /// The guard is ready for requests.
    Ready(GuardIdentity),
    /// The only message of its connection.
    TooLate(LateChange),
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct GuardIdentity {
    pub rank: u32,
    /// The number and the inode of the guard's end of the connection.
    pub descriptor: i32,
    pub inode: u64,
}

/// What a guard returns for one kind of request.
pub trait ReplyBody: DeserializeOwned {
    /// The name of the request.
    const REQUEST: &str;
}

#[derive(Deserialize)]
pub struct StacksReply {
    pub has_torch: bool,
    pub stacks: Threads,
}

impl ReplyBody for StacksReply {
    const REQUEST: &str = "stacks";
}

pub fn request_line<Body: ReplyBody>(serial: u32) -> String {
    format!("{serial} {}\n", Body::REQUEST)
}

/// Returns `None` if `line` is not the reply to the request with this serial number.
pub fn parse_reply<Body: ReplyBody>(line: &str, serial: u32) -> Option<Body> {
    #[derive(Deserialize)]
    struct GuardReply<Body> {
        serial: u32,
        body: Body,
    }
    let reply: GuardReply<Body> = serde_json::from_str(line).ok()?;
    (reply.serial == serial).then_some(reply.body)
}
