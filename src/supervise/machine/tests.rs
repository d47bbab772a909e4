use proptest::prelude::*;

use super::MachineAction::{Forward, Kill, Notify, Stop, StopLeftovers, Suspend, WatchLoggers};
use super::MachineEvent::{Empty, End, StacksDone, Tick};
use super::SignalSource::{OtherLauncher, Process, Terminal};
use super::*;
use crate::monitor::errors::CommunicationErrorKind::{Error, WatchdogAnnouncement};

const RANKS: u32 = 3;
const KILLED: Status = Status::Signal(9);

/// The time in seconds, an event, and the actions that it must cause.
type ScriptStep = (f64, MachineEvent, Vec<MachineAction>);

fn play<const N: usize>(policy: Policy, script: [ScriptStep; N]) -> Machine {
    let start = Instant::now();
    let mut machine = Machine::new(policy, (0..RANKS).collect());
    for (seconds, event, actions) in script {
        assert_eq!(machine.result(), None, "over before {event:?} at {seconds}");
        assert_eq!(
            machine.step(event, start + Duration::from_secs_f64(seconds)),
            actions,
            "{event:?} at {seconds}"
        );
    }
    machine
}

fn exits(rank: u32, code: u8) -> MachineEvent {
    MachineEvent::Exited { rank, status: Status::Code(code) }
}

fn loggers(are_busy: bool) -> MachineEvent {
    MachineEvent::Loggers { are_busy }
}

fn from(source: SignalSource, signal: Signal) -> MachineEvent {
    MachineEvent::Signal(ReceivedSignal { signal, source })
}

fn fails(rank: u32, status: Status) -> ScriptStep {
    (
        0.0,
        MachineEvent::Exited { rank, status },
        vec![Stop(SIGTERM), Notify(Notice::Failing { rank, status: Some(status) })],
    )
}

fn stopped_by(source: SignalSource, signal: Signal) -> ScriptStep {
    (0.0, from(source, signal), vec![Stop(signal), Notify(Notice::Signalled(signal))])
}

fn kills(ranks: &[u32], after: Option<u64>) -> Vec<MachineAction> {
    vec![Kill, Notify(Notice::Killing { ranks: ranks.to_vec(), after: after.map(Duration::from_secs) })]
}

fn scheduled() -> Policy {
    Policy { under_scheduler: true, ..Policy::default() }
}

#[test]
fn a_job_that_succeeds_waits_only_for_its_loggers() {
    let script = [(1.0, exits(1, 0), vec![]), (2.0, exits(0, 0), vec![])];
    assert_eq!(play(Policy::default(), script.clone()).deadline(), None);
    let [first, second] = script;
    let last = (3.0, exits(2, 0), vec![WatchLoggers]);
    for (end, ending) in [
        ((3.0, Empty, vec![]), Some(Ending::Finished)),
        ((3.0, loggers(false), vec![]), Some(Ending::Finished)),
        ((3.0, loggers(true), vec![]), None),
        ((12.0, Tick, vec![]), None),
        ((13.0, Tick, vec![]), Some(Ending::Finished)),
        ((4.0, from(Terminal, SIGINT), vec![Notify(Notice::Signalled(SIGINT))]), Some(Ending::Finished)),
        ((4.0, End(Ending::Elsewhere), vec![StopLeftovers]), None),
    ] {
        let machine = play(Policy::default(), [first.clone(), second.clone(), last.clone(), end.clone()]);
        assert_eq!(machine.result(), ending, "{end:?}");
    }
}

#[test]
fn busy_loggers_delay_the_kill_of_leftover_processes_up_to_a_limit() {
    for (are_busy, changed_at, killed_at) in [(false, 3.0, 3.5), (false, 9.9, 10.0), (true, 9.0, 10.0)] {
        let script = [
            fails(1, KILLED),
            (0.0, exits(0, 1), vec![]),
            (0.0, exits(2, 1), vec![StopLeftovers]),
            (0.1, loggers(true), vec![]),
            (changed_at, loggers(are_busy), vec![]),
            (killed_at - 0.05, Tick, vec![]),
            (killed_at, Tick, vec![Kill]),
        ];
        play(Policy::default(), script);
    }
}

#[test]
fn a_schedulers_sigterm_does_not_cancel_a_deadline() {
    let sigterm = |actions| (5.0, from(Process, SIGTERM), actions);
    let noticed = sigterm(vec![Notify(Notice::Signalled(SIGTERM))]);
    let all_killed = (30.0, Tick, kills(&[0, 1, 2], Some(30)));
    play(scheduled(), [fails(1, KILLED), noticed.clone(), (30.0, Tick, kills(&[0, 2], Some(30)))]);
    play(scheduled(), [(0.0, End(Ending::Elsewhere), vec![Stop(SIGTERM)]), noticed, all_killed.clone()]);
    play(scheduled(), [stopped_by(Process, SIGINT), sigterm(vec![]), all_killed]);
}

#[test]
fn a_failure_stops_the_others_and_then_their_leftover_processes() {
    let script = [
        fails(1, Status::Code(7)),
        (0.1, exits(0, 1), vec![]),
        (0.2, exits(2, 0), vec![StopLeftovers]),
        (0.6, Tick, vec![]),
        (0.8, Tick, vec![Kill]),
        (0.9, Empty, vec![]),
    ];
    assert_eq!(play(Policy::default(), script).result(), Some(Ending::RankFailed));
}

#[test]
fn ranks_that_do_not_stop_are_killed_and_finally_left_behind() {
    let script = [
        fails(1, KILLED),
        (29.0, Tick, vec![]),
        (30.0, Tick, kills(&[0, 2], Some(30))),
        (31.0, exits(0, 1), vec![]),
        (90.0, Tick, vec![Notify(Notice::Warning(findings::left_behind()))]),
    ];
    assert_eq!(play(scheduled(), script).result(), Some(Ending::RankFailed));
}

#[test]
fn sigterm_is_passed_on_once_and_a_failing_rank_does_not_shorten_the_timeout() {
    let script = [
        stopped_by(Process, SIGTERM),
        (0.1, from(Process, SIGTERM), vec![]),
        (5.0, from(Process, SIGTERM), vec![]),
        (6.0, exits(0, 3), vec![]),
        (30.0, Tick, kills(&[1, 2], Some(30))),
    ];
    assert_eq!(play(Policy::default(), script).stop_signal(), Some(SIGTERM));
}

#[test]
fn a_schedulers_sigterm_has_no_deadline_unless_one_is_given() {
    assert_eq!(play(scheduled(), [stopped_by(Process, SIGTERM)]).deadline(), None);
    assert_eq!(
        play(scheduled(), [(0.0, from(OtherLauncher, SIGTERM), vec![Stop(SIGTERM)])]).deadline(),
        None
    );
    play(scheduled(), [stopped_by(Process, SIGINT), (30.0, Tick, kills(&[0, 1, 2], Some(30)))]);
    let given = Policy { shutdown_timeout: Some(Duration::from_secs(5)), ..scheduled() };
    play(given, [stopped_by(Process, SIGTERM), (5.0, Tick, kills(&[0, 1, 2], Some(5)))]);
}

#[test]
fn a_rank_that_our_own_signal_reached_first_has_not_failed() {
    for (status, ending) in [(Status::Signal(15), Ending::Signalled(15)), (KILLED, Ending::RankFailed)] {
        let script = [
            fails(0, status),
            (0.0, from(Process, SIGTERM), vec![Notify(Notice::Signalled(SIGTERM))]),
            (29.0, Tick, vec![]),
            (29.0, exits(1, 0), vec![]),
            (29.0, exits(2, 0), vec![StopLeftovers]),
            (29.0, Empty, vec![]),
        ];
        let machine = play(scheduled(), script);
        assert_eq!((machine.result(), machine.stop_signal()), (Some(ending), Some(SIGTERM)));
    }
}

#[test]
fn a_second_ctrl_c_kills_but_a_duplicate_of_the_first_does_not() {
    let script = [
        stopped_by(Terminal, SIGINT),
        (0.1, from(Process, SIGINT), vec![]),
        (0.2, from(OtherLauncher, SIGINT), vec![]),
        (0.3, from(Terminal, SIGINT), kills(&[0, 1, 2], None)),
        (0.4, from(Terminal, SIGINT), vec![]),
        (9.0, from(Terminal, SIGINT), vec![Notify(Notice::Warning(findings::left_behind()))]),
    ];
    assert_eq!(play(Policy::default(), script).result(), Some(Ending::Signalled(2)));
}

#[test]
fn a_second_ctrl_c_on_another_node_kills_here() {
    let script = [
        (0.0, from(OtherLauncher, SIGINT), vec![Stop(SIGINT)]),
        (2.0, from(Process, SIGINT), vec![]),
        (3.0, from(OtherLauncher, SIGKILL), kills(&[0, 1, 2], None)),
    ];
    play(Policy::default(), script);
}

#[test]
fn usr1_is_forwarded_once_however_many_nodes_got_it() {
    let own = vec![Forward(SIGUSR1), Notify(Notice::Forwarded(SIGUSR1))];
    let script = [
        (0.0, from(Process, SIGUSR1), own.clone()),
        (0.1, from(OtherLauncher, SIGUSR1), vec![]),
        (0.2, from(Process, SIGUSR1), own),
        (0.3, from(OtherLauncher, SIGUSR2), vec![Forward(SIGUSR2)]),
        (0.4, from(OtherLauncher, SIGUSR2), vec![]),
        (3.0, from(Process, SIGUSR2), vec![]),
        (9.0, from(OtherLauncher, SIGUSR2), vec![Forward(SIGUSR2)]),
    ];
    assert_eq!(play(Policy::default(), script).stop_signal(), None);
}

#[test]
fn a_signal_to_handle_is_forwarded_as_it_is_and_ends_the_job() {
    let policy = Policy { signals_to_handle: vec![SIGUSR1, SIGQUIT], ..Policy::default() };
    play(policy.clone(), [stopped_by(Process, SIGUSR1)]);
    play(policy.clone(), [stopped_by(Process, SIGTERM)]);
    play(policy, [(0.0, from(OtherLauncher, SIGQUIT), vec![Stop(SIGQUIT)])]);
}

#[test]
fn sigquit_asks_for_stacks_and_ends_the_job_unless_it_was_typed() {
    let wanted = |ending| vec![Notify(Notice::StacksWanted { ending })];
    let quits = vec![Stop(SIGTERM), Notify(Notice::Signalled(SIGQUIT))];
    let sent = (0.0, from(Process, SIGQUIT), wanted(true));
    play(Policy::default(), [(0.0, from(Terminal, SIGQUIT), wanted(false)), (1.0, StacksDone, vec![])]);
    play(
        Policy::default(),
        [sent.clone(), (1.0, from(Process, SIGQUIT), vec![]), (2.0, StacksDone, quits.clone())],
    );
    play(Policy::default(), [sent.clone(), (15.0, Tick, quits), (16.0, StacksDone, vec![])]);
    play(Policy::default(), [sent, stopped_by(Process, SIGTERM)]);
}

#[test]
fn only_the_first_reason_to_end_counts() {
    let script = [
        (0.0, End(Ending::Hung), vec![Stop(SIGTERM)]),
        (0.0, End(Ending::Elsewhere), vec![]),
        (1.0, exits(0, 1), vec![]),
        (1.0, exits(1, 1), vec![]),
        (1.0, exits(2, 1), vec![StopLeftovers]),
        (1.0, Empty, vec![]),
    ];
    assert_eq!(play(Policy::default(), script).result(), Some(Ending::Hung));
}

#[test]
fn time_in_which_we_were_stopped_does_not_count() {
    let resumed = |at| (at, from(Process, SIGCONT), vec![]);
    let ctrl_z = (1.0, from(Terminal, SIGTSTP), vec![Suspend]);
    let killed = (70.0, Tick, kills(&[1, 2], Some(30)));
    play(Policy::default(), [fails(0, KILLED), ctrl_z, resumed(40.0), (40.0, Tick, vec![]), killed]);
}

#[test]
fn timeouts_too_long_for_the_clock_never_expire() {
    let policy = Policy { shutdown_timeout: Some(Duration::MAX), ..scheduled() };
    assert_eq!(play(policy.clone(), []).deadline(), None);
    assert_eq!(play(policy, [fails(0, KILLED)]).deadline(), None);
}

fn inspecting() -> Policy {
    Policy { inspects_errors: true, ..scheduled() }
}

fn prints(rank: u32, kind: CommunicationErrorKind) -> MachineEvent {
    MachineEvent::PrintedError { rank, kind }
}

fn failing(rank: u32, code: Option<u8>) -> MachineAction {
    Notify(Notice::Failing { rank, status: code.map(Status::Code) })
}

#[test]
fn only_a_rank_that_printed_a_communication_error_delays_the_stop() {
    let printed = |rank| (0.0, prints(rank, Error), vec![]);
    play(inspecting(), [fails(1, KILLED)]);
    play(inspecting(), [printed(0), fails(1, KILLED), (0.0, prints(2, WatchdogAnnouncement), vec![])]);
    play(Policy::default(), [printed(1), fails(1, KILLED)]);
    assert_eq!(play(inspecting(), [printed(1), (1.0, exits(1, 0), vec![])]).deadline(), None);
}

#[test]
fn after_a_communication_error_the_other_ranks_live_until_the_evidence_is_taken() {
    let signalled = |signal| vec![Notify(Notice::Signalled(signal))];
    for (event, further_actions) in [
        (StacksDone, vec![]),
        (End(Ending::Elsewhere), vec![]),
        (Tick, vec![]),
        (from(Process, SIGTERM), signalled(SIGTERM)),
        (from(Terminal, SIGINT), signalled(SIGINT)),
        (from(Process, SIGQUIT), signalled(SIGQUIT)),
        (from(OtherLauncher, SIGTERM), vec![]),
    ] {
        let script = [
            (0.0, prints(1, Error), vec![]),
            (0.0, exits(1, 7), vec![Notify(Notice::EvidenceWanted)]),
            (1.0, exits(0, 1), vec![]),
            (2.0, End(Ending::Hung), vec![]),
            (14.0, Tick, vec![]),
            (15.0, event, [vec![Stop(SIGTERM), failing(1, Some(7))], further_actions].concat()),
            (45.0, Tick, kills(&[2], Some(30))),
            (45.0, exits(2, 1), vec![]),
            (45.0, Empty, vec![]),
        ];
        assert_eq!(play(inspecting(), script).result(), Some(Ending::RankFailed), "{event:?}");
    }
}

#[test]
fn the_attempt_lasts_until_the_evidence_is_taken_even_if_no_process_is_left() {
    for (event, ending) in [(Empty, Some(Ending::RankFailed)), (Tick, None)] {
        let script = [
            (0.0, exits(0, 0), vec![]),
            (0.0, exits(2, 0), vec![]),
            (0.0, prints(1, Error), vec![]),
            (0.0, exits(1, 7), vec![Notify(Notice::EvidenceWanted)]),
            (1.0, event, vec![]),
            (2.0, StacksDone, vec![failing(1, Some(7)), StopLeftovers]),
        ];
        assert_eq!(play(inspecting(), script).result(), ending);
    }
}

#[test]
fn the_watchdogs_announcement_is_a_failure_only_if_the_launcher_says_so() {
    let announced = (0.0, prints(1, WatchdogAnnouncement), vec![Notify(Notice::WatchdogTimeout { rank: 1 })]);
    let aborted = |actions| (0.0, MachineEvent::WillBeAborted { rank: 1 }, actions);
    let wanted = vec![Notify(Notice::EvidenceWanted)];
    let done = |code| (2.0, StacksDone, vec![Stop(SIGTERM), failing(1, code)]);
    play(inspecting(), [announced.clone(), aborted(wanted.clone()), aborted(vec![]), done(None)]);
    play(
        inspecting(),
        [announced.clone(), aborted(wanted.clone()), (1.0, exits(1, 7), vec![]), done(Some(7))],
    );
    play(scheduled(), [announced.clone(), aborted(vec![Stop(SIGTERM), failing(1, None)])]);
    play(inspecting(), [announced, (1.0, exits(1, 7), wanted), done(Some(7))]);
}

fn any_policy() -> impl Strategy<Value = Policy> {
    any::<[bool; 2]>().prop_map(|[under_scheduler, inspects_errors]| Policy {
        under_scheduler,
        inspects_errors,
        ..Policy::default()
    })
}

fn any_event() -> impl Strategy<Value = MachineEvent> {
    let signals = vec![SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGTSTP, SIGCONT, SIGKILL];
    let origins = vec![Terminal, Process, OtherLauncher];
    let others = vec![
        Empty,
        End(Ending::Hung),
        End(Ending::Elsewhere),
        StacksDone,
        MachineEvent::WillBeAborted { rank: 0 },
        Tick,
        Tick,
    ];
    prop_oneof![
        (0..RANKS, 0..2_u8).prop_map(|(rank, code)| exits(rank, code)),
        (prop::sample::select(origins), prop::sample::select(signals))
            .prop_map(|(source, signal)| from(source, signal)),
        prop::sample::select(others),
        any::<bool>().prop_map(loggers),
        (0..RANKS, prop::sample::select(vec![Error, WatchdogAnnouncement]))
            .prop_map(|(rank, kind)| prints(rank, kind)),
    ]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_shutdown_only_escalates(
        policy in any_policy(),
        script in prop::collection::vec((0..5_000_u64, any_event()), 0..30),
    ) {
        let mut machine = Machine::new(policy, (0..RANKS).collect());
        let mut now = Instant::now();
        for (milliseconds, event) in script {
            let (phase, deadline, logger_deadline) = (machine.phase, machine.deadline, machine.logger_deadline);
            now += Duration::from_millis(milliseconds);
            let _ = machine.step(event, now);
            prop_assert!(machine.phase >= phase);
            if deadline.is_some() && machine.result().is_none() {
                let latest = match event {
                    _ if machine.phase > phase => Some(now + KILL_TIMEOUT),
                    // The workers may have been stopped with us.
                    MachineEvent::Signal(ReceivedSignal { signal: SIGCONT, .. }) => deadline.max(Some(now + GRACE)),
                    MachineEvent::Loggers { are_busy: true } => deadline.max(logger_deadline),
                    _ => deadline,
                };
                prop_assert!(machine.deadline.is_some() && machine.deadline <= latest, "{event:?} in {phase:?}");
            }
        }
    }

    #[test]
    fn whatever_happens_the_job_is_stopped_once_and_ends(
        policy in any_policy(),
        script in prop::collection::vec((0..20_000_u64, any_event()), 0..30),
    ) {
        let under_scheduler = policy.under_scheduler;
        let mut machine = Machine::new(policy, (0..RANKS).collect());
        let mut now = Instant::now();
        let mut actions = Vec::new();
        let (mut exited, mut failed, mut terminated) = (Vec::new(), false, false);
        for (milliseconds, event) in script {
            match event {
                _ if machine.result().is_some() => break,
                MachineEvent::Exited { rank, .. } if exited.contains(&rank) => continue,
                MachineEvent::Exited { rank, status } => {
                    exited.push(rank);
                    failed |= !status.is_success();
                }
                MachineEvent::Signal(received) => terminated |= received.signal == SIGTERM,
                _ => {}
            }
            now += Duration::from_millis(milliseconds);
            actions.extend(machine.step(event, now));
            // A deadline that a tick leaves in the past would make the loop spin.
            actions.extend(machine.step(Tick, now));
            prop_assert!(machine.deadline().is_none_or(|deadline| deadline > now));
        }
        // Even if no process ever ends, the timers end an attempt that has begun to stop.
        while let Some(deadline) = machine.deadline() {
            actions.extend(machine.step(Tick, deadline));
        }
        let count = |wanted: fn(&MachineAction) -> bool| actions.iter().filter(|action| wanted(action)).count();
        let (stops, kills) = (count(|action| matches!(action, Stop(_))), count(|action| *action == Kill));
        let failings = count(|action| matches!(action, Notify(Notice::Failing { .. })));
        prop_assert!(stops <= 1 && kills <= 1 && failings <= 1);
        match machine.result() {
            Some(Ending::Finished) => prop_assert!(!failed && exited.len() == RANKS as usize && stops + kills == 0),
            Some(_) => prop_assert!(kills == 1 || actions.contains(&StopLeftovers)),
            None => prop_assert!((stops == 0 && !failed) || (under_scheduler && terminated)),
        }
    }
}
