use proptest::prelude::*;

use super::*;
use crate::cluster::findings::{CANNOT_HOST, NODES_MISSING};

#[test]
fn uneven_nodes_get_consecutive_ranks_in_the_order_claimed() {
    let job = Job::of(
        meeting(3, 3),
        [ranked(0, entry("a", 2)), ranked(2, entry("b", 3)), ranked(1, entry("c", 3))],
    );
    let places = job.each(|job, who| (job.placement(who).node_rank, job.placement(who).first_rank));
    assert_eq!(places, [(0, 0), (2, 5), (1, 2)]);
    assert_eq!((job.placement(1).world_size, job.placement(1).nodes), (8, 3));
    assert!(job.heard(0).is_empty());
}

#[test]
fn the_tasks_of_one_host_are_one_node() {
    let hosts = ["a", "b", "a", "b"];
    let task = |(rank, host)| NodeInfo { gpus: Vec::new(), ..ranked(rank, entry(host, 1)) };
    let job = Job::of(under_srun(&hosts), (0..).zip(hosts).map(task));
    assert_eq!(job.each(|job, who| job.placement(who).node_rank), [0, 1, 0, 1]);
    assert_eq!(job.placement(3).nodes, 2);
    let job = Job::of(meeting(4, 4), (0..).zip(hosts).map(task));
    assert_eq!(job.each(|job, who| job.placement(who).node_rank), [0, 1, 2, 3]);
}

#[test]
fn the_store_is_found_with_no_name_but_the_endpoint() {
    let store = |meeting, entries: [NodeInfo; 2]| {
        let job = Job::of(meeting, entries);
        let hands_over = job.other_orders.contains(&Order::HandOver);
        format!("{}:{} {hands_over}", job.placement(1).master_addr, job.placement(1).master_port)
    };
    let (a, z) = (entry("a", 1), entry("z", 1));
    let advertised = NodeInfo { advertised_addr: Some("z-ib".to_owned()), ..z.clone() };
    assert_eq!(store(meeting(2, 2), [z.clone(), a.clone()]), "head:4000 false");
    assert_eq!(store(meeting(2, 2), [advertised, a.clone()]), "z-ib:4000 false");
    assert_eq!(store(meeting(2, 2), [z.clone(), ranked(0, a.clone())]), "10.0.0.1:4000 false");
    assert_eq!(store(RendezvousPlan { store_takes_port: true, ..meeting(2, 2) }, [z, a]), "head:29400 true");
}

#[test]
fn one_nodes_error_refuses_all_with_its_name_and_one_code() {
    let bad = NodeInfo { findings: vec![CANNOT_HOST.error("broken", "")], ..entry("b", 1) };
    let job = Job::of(under_srun(&["a", "b", "c"]), [entry("a", 1), bad, entry("c", 1)]);
    for who in 0..3 {
        let refusal = job.refusal(who).unwrap();
        assert_eq!((refusal.exit_code, refusal.summary.prints), (69, who == 0));
        assert_eq!(
            refusal.summary.findings.iter().map(|one| one.node.as_deref()).collect::<Vec<_>>(),
            [Some("b")]
        );
    }
}

#[test]
fn a_doomed_job_waits_only_a_minute_for_the_rest() {
    let bad = NodeInfo { findings: vec![NODES_MISSING.error("wrong", "")], ..entry("b", 1) };
    let mut job = Job::of(meeting(3, 3), [entry("a", 1), bad]);
    job.wait(59);
    assert!(job.refusal(0).is_none());
    job.wait(2);
    assert_eq!(job.each(|job, who| job.refusal(who).unwrap().exit_code), [78, 78]);
}

#[test]
fn comparing_the_nodes_finds_what_none_can_see_alone() {
    type Spoil = fn(&mut NodeInfo, &mut NodeInfo);
    let cases: [(Spoil, bool, &str); 6] = [
        (
            |a, b| b.rank = a.rank.clone(),
            false,
            "repeated-rank: 2 launchers claim node rank 0: a (from `--node-rank`), b (from `--node-rank`)",
        ),
        (
            |a, b| b.gpus = a.gpus.clone(),
            false,
            "shared-gpu: the launchers on a, b would each put a rank on GPU-a-0, and the same goes for 1 more GPU",
        ),
        (
            |a, _| a.advertised_addr = Some("localhost".to_owned()),
            false,
            "loopback-endpoint: rank 0 is to be found at localhost (from `--local-addr`), which b cannot reach",
        ),
        (
            |_, b| b.driver = Some("570".to_owned()),
            true,
            "drivers-differ: the nodes' drivers differ: 570 on b; 580 on a",
        ),
        (
            |_, b| b.gpus[1].model = "A100".to_owned(),
            true,
            "gpu-models-differ: the nodes' GPU models differ: A100 and H100 on b; H100 on a",
        ),
        (
            |_, b| b.torch = Some("2.9".to_owned()),
            true,
            "torch-versions-differ: the nodes' torch versions differ: 2.8 on a; 2.9 on b",
        ),
    ];
    let healthy = |rank, host| NodeInfo {
        driver: Some("580".to_owned()),
        torch: Some("2.8".to_owned()),
        ..ranked(rank, entry(host, 2))
    };
    assert!(
        Job::of(meeting(2, 2), [healthy(0, "a"), NodeInfo { torch: None, ..healthy(1, "b") }])
            .heard(0)
            .is_empty()
    );
    for (spoil, starts, expected) in cases {
        let (mut a, mut b) = (healthy(0, "a"), healthy(1, "b"));
        spoil(&mut a, &mut b);
        let job = Job::of(meeting(2, 2), [a, b]);
        assert_eq!(job.each(Job::heard), [[expected], [expected]]);
        assert_eq!(job.each(Job::has_started), [starts, starts], "{expected}");
    }
}

#[test]
fn those_waiting_are_told_who_is_missing_and_at_the_deadline_give_up() {
    let cases = [
        (under_srun(&["a", "b", "c"]), ranked(0, entry("a", 1)), "b, c"),
        (meeting(3, 3), ranked(0, entry("a", 1)), "node rank 1-2"),
        (meeting(3, 3), entry("a", 1), "2 more nodes"),
    ];
    for (meeting, entry, who) in cases {
        let mut job = Job::of(meeting, [entry]);
        job.wait(4);
        assert_eq!(
            job.heard(0),
            [format!("nodes-missing: waiting at head:29400 for {who}; 1 of 3 here, on a")]
        );
        job.wait(597);
        let refusal = job.refusal(0).unwrap();
        assert!(
            refusal.summary.findings[0].message.starts_with(&format!("{who} did not come")),
            "{refusal:?}"
        );
        assert_eq!((refusal.exit_code, refusal.summary.findings.len()), (78, 1));
    }
}

#[test]
fn a_loopback_endpoint_is_blamed_only_when_someone_is_missing() {
    let on_loopback = |nodes| RendezvousPlan {
        host: Source::Default.gave("127.0.0.1".to_owned()),
        ..meeting(nodes, nodes)
    };
    let mut job = Job::of(on_loopback(2), [entry("a", 1)]);
    job.wait(4);
    assert!(job.heard(0)[1].starts_with("loopback-endpoint"));
    assert!(Job::running(on_loopback(2)).heard(0).is_empty());
}

#[test]
fn a_range_starts_after_the_last_call_and_does_not_grow() {
    let mut job = Job::of(meeting(2, 4), [entry("a", 1), entry("b", 1)]);
    job.wait(20);
    job.join(entry("c", 1));
    job.wait(29);
    assert!(!job.has_started(0));
    job.wait(2);
    assert_eq!(job.placement(2).world_size, 3);
    let hello = job.hello(3, false);
    assert_eq!(job.call(3, &hello).1, Answer::Denied(wire::Denial::Started));
}

#[test]
fn a_launcher_that_leaves_early_frees_its_place_unless_srun_started_it() {
    let mut job = Job::of(meeting(3, 3), [ranked(0, entry("a", 1)), ranked(1, entry("b", 1))]);
    job.kill(1);
    job.join(ranked(1, entry("b", 1)));
    job.join(ranked(2, entry("c", 1)));
    assert_eq!(job.placement(2).first_rank, 1);

    let mut job = Job::of(under_srun(&["a", "b", "c"]), [entry("a", 1), entry("b", 1)]);
    job.kill(1);
    job.join(entry("c", 1));
    assert_eq!(job.heard(2), ["launcher-lost: the launcher on b died"]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn ranks_cover_the_world_once(nodes in prop::collection::vec((1..9_u32, any::<bool>()), 1..12)) {
        let size = u32::try_from(nodes.len()).unwrap();
        let entries = (0..size).rev().zip(&nodes).map(|(rank, &(workers, claims))| {
            let entry = entry(&format!("n{rank}"), workers);
            if claims { ranked(rank, entry) } else { entry }
        });
        let job = Job::of(meeting(size, size), entries);
        let mut ranks = job.each(|job, who| (job.placement(who).first_rank..).take(nodes[who].0 as usize).collect::<Vec<_>>()).concat();
        ranks.sort_unstable();
        prop_assert_eq!(ranks, (0..job.placement(0).world_size).collect::<Vec<_>>());
    }
}
