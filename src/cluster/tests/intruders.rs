use proptest::prelude::*;

use super::*;
use crate::cluster::message::{Office, Start, ToClient};
use crate::cluster::switchboard::SPARE_CALLERS;
use crate::cluster::wire::{Denial, Frame};
use crate::model::node::RendezvousSummary;

fn half_full() -> Job {
    Job::of(meeting(2, 2), [entry("a", 1)])
}

fn first_frame(body: &impl serde::Serialize) -> Vec<u8> {
    wire::encode(&Frame::Message { number: 1, body })
}

#[test]
fn the_wrong_launcher_is_turned_away_and_takes_no_place() {
    let mut job = half_full();
    let good = job.hello(9, false);
    let cases = [
        (Hello { job_key: "other".to_owned(), ..good.clone() }, Denial::OtherJob),
        (Hello { proof: "00".repeat(32), ..good.clone() }, Denial::WrongToken),
        (Hello { launchers: (3, 3), ..good.clone() }, Denial::OtherSize { min: 2, max: 2 }),
        (Hello { returning: true, ..good }, Denial::Started),
    ];
    for (hello, denial) in cases {
        assert_eq!(job.call(9, &hello).1, Answer::Denied(denial));
    }
    job.join(entry("b", 1));
    assert_eq!(job.placement(1).world_size, 2);
}

#[test]
fn silent_callers_are_few_and_do_not_stay() {
    let mut job = half_full();
    let closed = |job: &Job| job.other_orders.iter().filter(|order| matches!(order, Order::Close(_))).count();
    (0..1000).for_each(|_| _ = job.accept(9));
    job.join(entry("b", 1));
    assert!(job.has_started(1));
    assert_eq!(closed(&job), 1000 - SPARE_CALLERS);
    job.wait(21);
    assert_eq!((closed(&job), job.stops()), (1000, vec![0, 0]));
}

#[test]
fn an_address_that_is_more_than_an_address_gets_no_further() {
    let mut job = half_full();
    let (connection, _) = job.call(9, &job.hello(9, false));
    let entry = NodeInfo { advertised_addr: Some("x; id".to_owned()), ..ranked(0, entry("b", 1)) };
    let muster = ToCoordinator::Muster { entry: entry.into(), patience: Duration::MAX };
    job.board.received(connection, &first_frame(&muster), job.now());
    job.settle();
    assert!(job.other_orders.contains(&Order::Close(connection)) && !job.has_started(0));
}

#[test]
fn a_guest_does_not_start_from_an_impossible_place() {
    let good = Start {
        node_rank: 1,
        nodes: 2,
        first_rank: 2,
        world_size: 4,
        store_host: None,
        store_port: 1,
        door: None,
        launchers: 2,
        host_name: String::new(),
        office: Office::Deputy,
        summary: RendezvousSummary::default(),
    };
    let starts = |start: Start| {
        let now = half_full().now();
        let mut guest = Guest::new(meeting(2, 2), None);
        guest.say(ToCoordinator::Muster { entry: entry("b", 2).into(), patience: Duration::MAX }, now);
        guest.connected(now);
        guest.received(&first_frame(&ToClient::Start(start)), now);
        matches!(guest.actions.last(), Some(Action::Tell(ClusterEvent::Start { .. })))
    };
    assert!(starts(good.clone()));
    assert!(!starts(Start { first_rank: 3, ..good.clone() }));
    assert!(!starts(Start { first_rank: u32::MAX, ..good.clone() }));
    assert!(!starts(Start { node_rank: 2, ..good.clone() }));
    assert!(!starts(Start { store_port: 0, ..good.clone() }));
    assert!(!starts(Start { store_host: Some("a\nLD_PRELOAD=x".to_owned()), ..good }));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_bytes_from_a_stranger_disturb_the_roll_call(bytes: Vec<u8>, is_framed: bool) {
        let mut job = half_full();
        let header = u32::try_from(bytes.len()).unwrap().to_be_bytes();
        let connection = job.accept(9);
        job.board.received(connection, &[if is_framed { &header[..] } else { &[] }, &bytes].concat(), job.now());
        job.join(entry("b", 1));
        prop_assert_eq!(job.placement(0).world_size, 2);
    }

    /// Damage to a real message gets much further than random bytes do.
    #[test]
    fn no_bytes_from_a_member_cause_a_panic(
        numbers in prop::array::uniform2(prop_oneof![Just(0), Just(u32::MAX), 0..4_u32]),
        patience in prop_oneof![Just(Duration::ZERO), Just(Duration::MAX)],
        damage in prop::option::of(any::<(prop::sample::Index, u8)>()),
    ) {
        let [rank, workers] = numbers;
        let entry = NodeInfo { workers, ..ranked(rank, entry("b", 1)) };
        let mut bytes = first_frame(&ToCoordinator::Muster { entry: entry.into(), patience });
        if let Some((at, byte)) = damage {
            *at.get_mut(&mut bytes) = byte;
        }
        let mut job = half_full();
        let (connection, _) = job.call(9, &job.hello(9, false));
        job.board.received(connection, &bytes, job.now());
        job.wait(4);
        let now = job.now();
        job.launchers[0].guest.received(&bytes, now);
        job.settle();
        let answers = job.count(0, |event| matches!(event, ClusterEvent::Start { .. } | ClusterEvent::Refused(_)));
        prop_assert!(answers <= 1);
    }
}
