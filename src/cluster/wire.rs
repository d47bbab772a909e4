//! Frames: a length of four bytes, then that much JSON.
//!
//! The host prints first, so a launcher that reaches some other service sends it nothing.

use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::token::Nonce;

/// Raised whenever a frame or a message changes. [`Greeting`] itself never changes.
pub const VERSION: u32 = 2;

/// The longest frame from someone who has proved nothing.
pub const HANDSHAKE_LIMIT: usize = 4 << 10;
pub const UP_LIMIT: usize = 4 << 20;
/// Room for what every launcher sent, together.
pub const DOWN_LIMIT: usize = 64 << 20;

pub const HEADER: usize = size_of::<u32>();

#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    #[serde(rename = "gpulaunch")]
    pub version: u32,
    pub nonce: Nonce,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub job_key: String,
    pub launchers: (u32, u32),
    /// The same for all of a launcher's connections.
    pub id: Nonce,
    /// It has started workers, and comes back to a line that the host must know.
    pub returning: bool,
    pub nonce: Nonce,
    pub proof: String,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    Welcome { proof: String },
    Denied(Denial),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Denial {
    OtherJob,
    WrongToken,
    OtherSize { min: u32, max: u32 },
    Started,
}

/// What follows the handshake, in both directions.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Frame<M> {
    Message {
        number: u64,
        body: M,
    },
    /// A sign of life, which the guest sends and the host answers. The times tell the guest how
    /// far its clock is from the host's.
    Beat {
        sent: u64,
        received: u64,
        asked: SystemTime,
        clock: SystemTime,
    },
}

pub fn encode(frame: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![0; HEADER];
    // What has no JSON form goes out as an empty frame, which the other side rejects.
    if serde_json::to_writer(&mut bytes, frame).is_err() {
        bytes.truncate(HEADER);
    }
    let length = u32::try_from(bytes.len() - HEADER).unwrap_or(u32::MAX);
    bytes[..HEADER].copy_from_slice(&length.to_be_bytes());
    bytes
}

/// Bytes that no launcher of this version would send.
#[derive(Debug, PartialEq, Eq)]
pub struct Garbage;

pub fn body_length(header: [u8; HEADER], limit: usize) -> Result<usize, Garbage> {
    usize::try_from(u32::from_be_bytes(header)).ok().filter(|length| *length <= limit).ok_or(Garbage)
}

/// Cuts a stream into frames.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    taken: usize,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    pub fn next<T: DeserializeOwned>(&mut self, limit: usize) -> Result<Option<T>, Garbage> {
        let rest = &self.buffer[self.taken..];
        if let Some((header, rest)) = rest.split_first_chunk()
            && let Some(body) = rest.get(..body_length(*header, limit)?)
        {
            self.taken += HEADER + body.len();
            return serde_json::from_slice(body).map(Some).map_err(|_| Garbage);
        }
        if self.taken > 0 {
            self.buffer = self.buffer.split_off(self.taken);
            self.taken = 0;
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_being_cut_anywhere() {
        let bytes = [encode(&"one"), encode(&""), encode(&"three")].concat();
        for size in 1..=bytes.len() {
            let (mut decoder, mut seen) = (Decoder::default(), Vec::<String>::new());
            for piece in bytes.chunks(size) {
                decoder.feed(piece);
                seen.extend(std::iter::from_fn(|| decoder.next(16).unwrap()));
            }
            assert_eq!(seen, ["one", "", "three"]);
        }
    }

    #[test]
    fn a_long_frame_is_rejected_by_its_header() {
        let mut decoder = Decoder::default();
        decoder.feed(b"GET ");
        assert_eq!(decoder.next::<String>(UP_LIMIT), Err(Garbage));
    }
}
