//! Plays a fuzzer's bytes to both ends of the roll call.

use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use super::guest::Guest;
use super::host::Terms;
use super::line::Now;
use super::message::ToCoordinator;
use super::net::{Connection, Origin};
use super::switchboard::Switchboard;
use super::token::{Challenge, Side, Token};
use super::wire::{self, Hello};
use crate::model::finding::FindingPolicy;
use crate::model::node::NodeInfo;
use crate::model::source::Source;
use crate::placer::{self, Role};
use crate::request::{NodeRange, Request};

/// Each line is a step. `0` and `1` make the rest a frame from that admitted launcher, `s` one from a
/// stranger, and `g` one from the host to a guest. `x` cuts launcher 1 off. Any other lets time pass.
pub fn play(script: &[u8]) {
    let mut request = Request::default();
    request.shape.nodes = Some(Source::Default.gave(NodeRange { min: 2, max: 2 }));
    let Role::MultiNode(meeting) = placer::decide(&request, None, "host").role else {
        unreachable!("two nodes meet")
    };
    let mut now = Now { ran: Duration::ZERO, wall: SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30) };

    let terms =
        Terms { meeting: (*meeting).clone(), policy: FindingPolicy::default(), own: [0; 16], door: None };
    let mut host = Switchboard::new(terms, Token::default());
    for who in 0..3_u8 {
        let (connection, nonce, job_key) = (Connection(who.into()), [7; 16], meeting.job_key.clone());
        let origin = Origin { address: Ipv4Addr::LOCALHOST.into(), is_this_machine: who == 0 };
        host.accepted(connection, origin, nonce, now);
        let proof = Token::default()
            .prove(Side::Guest, &Challenge { host: &nonce, guest: &nonce, job_key: &job_key });
        let hello = Hello { job_key, launchers: (2, 2), id: [who; 16], returning: false, nonce, proof };
        if who < 2 {
            host.received(connection, &wire::encode(&hello), now);
        }
    }
    let mut guest = Guest::new(*meeting, None);
    guest.say(
        ToCoordinator::Muster {
            entry: NodeInfo { workers: 1, ..NodeInfo::default() }.into(),
            patience: Duration::from_secs(60),
        },
        now,
    );
    guest.connected(now);

    for (step, body) in script.split(|byte| *byte == b'\n').filter_map(<[u8]>::split_first) {
        let frame = [&(body.len() as u32).to_be_bytes(), body].concat();
        match step {
            b'0' | b'1' => host.received(Connection((step - b'0').into()), &frame, now),
            b's' => host.received(Connection(2), &frame, now),
            b'g' => guest.received(&frame, now),
            b'x' => host.closed(Connection(1), now),
            _ => {
                now.ran += Duration::from_secs((*step).into());
                host.tick(now);
                guest.tick(now);
            }
        }
    }
}
