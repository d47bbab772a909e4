//! What the launchers conclude if the coordinator or another launcher is lost near the end of the job.

use super::*;

const TERM: ToCoordinator = ToCoordinator::Signal { number: libc::SIGTERM, stops: true };

fn exit_code(job: &SimulatedJob, who: usize) -> u8 {
    job.conclusion(who).unwrap().decision.exit_code
}

fn messages(job: &SimulatedJob, who: usize) -> Vec<&str> {
    job.conclusion(who).unwrap().errors.iter().map(|finding| finding.message.as_str()).collect()
}

#[test]
fn a_failure_stays_the_cause_if_the_coordinator_dies_while_the_job_stops() {
    for coordinator_has_ended in [false, true] {
        let mut job = SimulatedJob::running(under_srun(&["n0", "n1", "n2", "n3"]));
        job.start_failing(1, 3);
        if coordinator_has_ended {
            job.end(0, Ending::Elsewhere, 143, true);
        }
        job.kill(0);
        job.wait(2);
        job.end(1, Ending::RankFailed, 3, true);
        job.end(2, Ending::Finished, 0, true);
        job.end(3, Ending::Elsewhere, 143, true);
        for who in 1..4 {
            let decision = &job.conclusion(who).unwrap().decision;
            let rank = decision.failure.as_ref().unwrap().rank;
            assert_eq!((decision.exit_code, rank, decision.restart), (3, Some(2), false));
            assert!(
                matches!(messages(&job, who)[..], [only] if only.contains("unknown, because the coordinator on n0 died"))
            );
        }
        assert_eq!([1, 2, 3].map(|who| job.conclusion(who).unwrap().prints_failure), [true, false, true]);
    }
}

#[test]
fn every_other_cause_also_outlasts_the_coordinator() {
    for (message, ending) in [(TERM, Ending::Signalled(libc::SIGTERM)), (ToCoordinator::Hung, Ending::Hung)] {
        let mut job = SimulatedJob::running(plan(3, 3));
        job.end(2, Ending::Finished, 0, true);
        job.send(1, message);
        job.kill(0);
        job.wait(2);
        assert_eq!(job.conclusion(2).unwrap().outcome.ending, ending);
    }
    let mut job = SimulatedJob::running(plan(3, 3));
    for dead in [1, 0] {
        job.kill(dead);
        job.wait(2);
    }
    job.end(2, Ending::Elsewhere, 143, true);
    assert_eq!((exit_code(&job, 2), messages(&job, 2)), (69, vec!["the launcher on n1 died"]));
}

#[test]
fn a_launcher_that_stopped_waiting_prevents_the_restart_and_is_not_blamed() {
    let mut job = SimulatedJob::running(plan(3, 3));
    // The coordinator is suspended: its clock stops, and it reads what launcher 1 sent only afterwards.
    let (before, connection) = (job.now(), job.launchers[1].connection.take().unwrap());
    let later = Now { elapsed: before.elapsed + Duration::from_secs(30), ..before };
    let (client, mut unread) = (&mut job.launchers[1].client, Vec::new());
    client.submit(ToCoordinator::Failing { rank: 2, status: Status::Code(3) }, before);
    client.submit(ended(Outcome { ending: Ending::RankFailed, ranks: Vec::new() }, true), before);
    client.tick(later);
    client.submit(ToCoordinator::Decided(Box::default()), later);
    for action in client.actions.drain(..) {
        if let ClientAction::Send(bytes) = action {
            unread.extend(bytes);
        }
    }
    job.coordinator.received(connection, &unread, before);
    job.coordinator.closed(connection, before);
    job.end(0, Ending::Elsewhere, 143, true);
    job.end(2, Ending::Elsewhere, 143, true);
    for who in [0, 2] {
        assert!(!job.conclusion(who).unwrap().decision.restart && messages(&job, who).is_empty());
    }
}

#[test]
fn both_sides_of_a_network_failure_name_the_results_that_they_lack() {
    let mut job = SimulatedJob::running(plan(3, 3));
    job.launchers[1].has_network = false;
    (0..3).for_each(|who| job.end(who, Ending::Finished, 0, true));
    job.wait(21);
    assert_eq!(job.each(exit_code), [0; 3]);
    for (who, whose) in
        [(0, "3 on n1 are unknown"), (1, "the other nodes are unknown"), (2, "3 on n1 are unknown")]
    {
        assert!(
            matches!(messages(&job, who)[..], [only] if only.contains(whose)),
            "{:?}",
            messages(&job, who)
        );
    }
}

#[test]
fn only_launchers_without_a_signal_of_their_own_are_informed_of_it_once() {
    let mut job = SimulatedJob::running(plan(3, 3));
    job.end(2, Ending::Finished, 0, true);
    job.send(1, TERM);
    job.send(1, TERM);
    let expected = ClusterEvent::SignalledElsewhere("n1".to_owned(), libc::SIGTERM);
    assert_eq!(job.each(|job, who| job.count(who, |event| *event == expected)), [1, 0, 1]);
}
