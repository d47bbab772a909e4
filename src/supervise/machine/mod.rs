//! Every decision of one attempt, as `step(event, now) -> actions`. This module has no side effects.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, *};

use super::findings;
use super::interface::{Notice, SupervisorSettings};
use crate::model::outcome::{Ending, Status};
use crate::monitor::errors::CommunicationErrorKind;
use crate::sys::signals::{ENDING, FORWARDED, ReceivedSignal, SignalSource};

/// torchrun's default for `--shutdown-timeout`.
const GRACE: Duration = Duration::from_secs(30);
/// For processes that outlive their ranks: enough for Python's resource tracker to free shared memory.
const LEFTOVER_GRACE: Duration = Duration::from_millis(500);
/// How long after the last rank's exit its loggers may be busy with its final output.
const LOGGER_TIMEOUT: Duration = Duration::from_secs(10);
/// A killed process can take many seconds to free pinned memory. After this time it counts as stuck.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);
/// From this long after SIGKILL, one more Ctrl-C makes the launcher stop waiting for the process.
const STUCK_AFTER: Duration = Duration::from_secs(2);
/// How long SIGQUIT waits for the stacks, and a communication error for the evidence.
const STACKS_TIMEOUT: Duration = Duration::from_secs(15);
/// Within this time, a signal that arrives from two sources counts once.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(1);
/// The same for a signal that a scheduler sends to every node, and that the launchers also forward.
const MULTI_NODE_DUPLICATE_WINDOW: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub struct Policy {
    shutdown_timeout: Option<Duration>,
    under_scheduler: bool,
    inspects_errors: bool,
    signals_to_handle: Vec<Signal>,
}

impl Policy {
    pub fn new(settings: &SupervisorSettings) -> Self {
        let supervision = &settings.supervision;
        Self {
            shutdown_timeout: supervision.shutdown_timeout,
            under_scheduler: settings.under_scheduler,
            inspects_errors: settings.inspects_errors,
            signals_to_handle: supervision.signals_to_handle.clone().unwrap_or_default(),
        }
    }

    fn grace(&self) -> Duration {
        self.shutdown_timeout.unwrap_or(GRACE)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MachineEvent {
    Exited {
        rank: u32,
        status: Status,
    },
    /// A rank printed an error of NCCL or gloo.
    PrintedError {
        rank: u32,
        kind: CommunicationErrorKind,
    },
    /// Whether the ranks' loggers, such as `tee`, are still working after the ranks have exited.
    Loggers {
        are_busy: bool,
    },
    /// No descendant of any worker is left.
    Empty,
    Signal(ReceivedSignal),
    /// Another part of the launcher ends the attempt.
    End(Ending),
    StacksDone,
    /// torch's watchdog is going to abort this rank, so it counts as failed now.
    WillBeAborted {
        rank: u32,
    },
    /// Time has passed.
    Tick,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MachineAction {
    /// Ask each rank's own process to end, with this signal.
    Stop(Signal),
    /// Send this signal to each rank's own process.
    Forward(Signal),
    /// Ask for [`MachineEvent::Loggers`].
    WatchLoggers,
    /// Ask the processes that outlived their ranks to end, except loggers, which are watched.
    StopLeftovers,
    /// SIGKILL for every process of the job.
    Kill,
    /// Stop the job and ourselves until the shell resumes us.
    Suspend,
    /// Pass on the terminal's new size.
    Resize,
    Notify(Notice),
}

/// The phases only follow each other in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum MachinePhase {
    Running,
    /// Every rank has succeeded, and loggers may still hold their last lines.
    Draining,
    /// SIGQUIT came, and the workers must live until their stacks are taken.
    Quitting,
    /// A rank failed with a communication error, and the others must live until the evidence is taken.
    /// It lasts even if no rank is left here, because other nodes still ask this launcher.
    Inspecting,
    Stopping,
    StoppingLeftovers,
    Killing,
    Over,
}

#[derive(Debug)]
pub struct Machine {
    policy: Policy,
    phase: MachinePhase,
    /// When the phase times out.
    deadline: Option<Instant>,
    /// Loggers cannot extend the wait for leftover processes beyond this.
    logger_deadline: Option<Instant>,
    alive: Vec<u32>,
    ending: Option<Ending>,
    /// The rank that failed first, and its status once it has exited.
    first_failure: Option<(u32, Option<Status>)>,
    ranks_with_errors: Vec<u32>,
    /// No process of the job is left.
    is_empty: bool,
    stop_signal: Option<Signal>,
    /// The first Ctrl-C that this launcher got itself.
    interrupt: Option<(SignalSource, Instant)>,
    forwarded: Vec<(ReceivedSignal, Instant)>,
    actions: Vec<MachineAction>,
}

impl Machine {
    pub fn new(policy: Policy, ranks: Vec<u32>) -> Self {
        Self {
            policy,
            phase: if ranks.is_empty() { MachinePhase::Over } else { MachinePhase::Running },
            deadline: None,
            logger_deadline: None,
            alive: ranks,
            ending: None,
            first_failure: None,
            ranks_with_errors: Vec::new(),
            is_empty: false,
            stop_signal: None,
            interrupt: None,
            forwarded: Vec::new(),
            actions: Vec::new(),
        }
    }

    /// How the attempt ended, once it is over.
    pub fn result(&self) -> Option<Ending> {
        (self.phase == MachinePhase::Over).then(|| self.ending.unwrap_or(Ending::Finished))
    }

    pub fn stop_signal(&self) -> Option<Signal> {
        self.stop_signal
    }

    /// When the next [`MachineEvent::Tick`] is needed.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    #[must_use]
    pub fn step(&mut self, event: MachineEvent, now: Instant) -> Vec<MachineAction> {
        match event {
            MachineEvent::WillBeAborted { rank } if self.phase == MachinePhase::Running => {
                self.failed(rank, None, now)
            }
            MachineEvent::Exited { rank, status } => self.exited(rank, status, now),
            MachineEvent::Loggers { are_busy } => self.loggers_changed(are_busy, now),
            MachineEvent::PrintedError { rank, kind } => self.printed_error(rank, kind),
            MachineEvent::Empty if self.alive.is_empty() => self.is_empty = true,
            MachineEvent::StacksDone | MachineEvent::End(Ending::Elsewhere)
                if self.phase == MachinePhase::Inspecting =>
            {
                self.stop_after_failure(now)
            }
            MachineEvent::Signal(received) => self.signalled(received, now),
            MachineEvent::End(ending) if self.phase == MachinePhase::Running => {
                self.stop(ending, SIGTERM, now)
            }
            MachineEvent::End(ending) if self.phase == MachinePhase::Draining => {
                self.ending = Some(ending);
                self.stop_leftovers(now);
            }
            MachineEvent::StacksDone if self.phase == MachinePhase::Quitting => self.quit(now),
            MachineEvent::Tick if self.deadline().is_some_and(|deadline| now >= deadline) => {
                self.deadline_passed(now)
            }
            MachineEvent::WillBeAborted { .. }
            | MachineEvent::Empty
            | MachineEvent::End(_)
            | MachineEvent::StacksDone
            | MachineEvent::Tick => {}
        }
        if self.is_empty && self.phase != MachinePhase::Inspecting {
            self.enter(MachinePhase::Over, None, now);
        }
        std::mem::take(&mut self.actions)
    }

    fn printed_error(&mut self, rank: u32, kind: CommunicationErrorKind) {
        self.ranks_with_errors.push(rank);
        if kind == CommunicationErrorKind::WatchdogAnnouncement && self.phase == MachinePhase::Running {
            self.notify(Notice::WatchdogTimeout { rank });
        }
    }

    fn failed(&mut self, rank: u32, status: Option<Status>, now: Instant) {
        (self.ending, self.first_failure) = (Some(Ending::RankFailed), Some((rank, status)));
        if self.policy.inspects_errors && self.ranks_with_errors.contains(&rank) {
            self.enter(MachinePhase::Inspecting, Some(STACKS_TIMEOUT), now);
            self.notify(Notice::EvidenceWanted);
        } else {
            self.stop_after_failure(now);
        }
    }

    /// The notice is emitted only now, because it stops the other nodes.
    fn stop_after_failure(&mut self, now: Instant) {
        self.stop(Ending::RankFailed, SIGTERM, now);
        if let Some((rank, status)) = self.first_failure {
            self.notify(Notice::Failing { rank, status });
        }
        if self.alive.is_empty() {
            self.stop_leftovers(now);
        }
    }

    fn exited(&mut self, rank: u32, status: Status, now: Instant) {
        self.alive.retain(|&alive| alive != rank);
        if self.phase == MachinePhase::Running && !status.is_success() {
            self.failed(rank, Some(status), now);
        } else if self.phase == MachinePhase::Inspecting && self.first_failure == Some((rank, None)) {
            self.first_failure = Some((rank, Some(status)));
        }
        if self.alive.is_empty() {
            match self.phase {
                MachinePhase::Running => {
                    self.actions.push(MachineAction::WatchLoggers);
                    self.enter(MachinePhase::Draining, Some(LOGGER_TIMEOUT), now);
                }
                MachinePhase::Quitting | MachinePhase::Stopping => self.stop_leftovers(now),
                _ => {}
            }
        }
    }

    fn stop_leftovers(&mut self, now: Instant) {
        self.actions.push(MachineAction::StopLeftovers);
        self.logger_deadline = Some(now + LOGGER_TIMEOUT);
        self.enter(MachinePhase::StoppingLeftovers, Some(LEFTOVER_GRACE), now);
    }

    fn loggers_changed(&mut self, are_busy: bool, now: Instant) {
        match self.phase {
            MachinePhase::Draining if !are_busy => self.enter(MachinePhase::Over, None, now),
            MachinePhase::StoppingLeftovers if are_busy => self.deadline = self.logger_deadline,
            MachinePhase::StoppingLeftovers => self.deadline = self.deadline.min(Some(now + LEFTOVER_GRACE)),
            _ => {}
        }
    }

    fn signalled(&mut self, received: ReceivedSignal, now: Instant) {
        let ReceivedSignal { signal, source } = received;
        match signal {
            SIGKILL => {
                self.stop_on_signal(ReceivedSignal { signal: SIGINT, source }, now);
                self.kill(None, now);
            }
            SIGQUIT if source == SignalSource::Terminal && self.alive.is_empty() => {}
            SIGQUIT if source == SignalSource::Terminal => {
                self.notify(Notice::StacksWanted { ending: false })
            }
            SIGINT if source != SignalSource::OtherLauncher => self.interrupted(received, now),
            _ if ENDING.contains(&signal) || self.policy.signals_to_handle.contains(&signal) => {
                self.stop_on_signal(received, now);
            }
            _ if FORWARDED.contains(&signal) => self.forward(received, now),
            _ if source == SignalSource::OtherLauncher => {}
            SIGTSTP => self.actions.push(MachineAction::Suspend),
            SIGWINCH => self.actions.push(MachineAction::Resize),
            SIGCONT => self.resumed(now),
            _ => {}
        }
    }

    fn interrupted(&mut self, received: ReceivedSignal, now: Instant) {
        match self.interrupt {
            None => {
                self.interrupt = Some((received.source, now));
                self.stop_on_signal(received, now);
            }
            // A parent that shares our terminal may pass on the Ctrl-C that we also got.
            Some((source, at)) if source != received.source && now < at + DUPLICATE_WINDOW => {}
            Some(_) if self.has_been_killing_for(STUCK_AFTER, now) => self.give_up(now),
            Some(_) => self.kill(None, now),
        }
    }

    fn stop_on_signal(&mut self, ReceivedSignal { signal, source }: ReceivedSignal, now: Instant) {
        let ending = Ending::Signalled(signal as i32);
        let begins_shutdown = self.phase == MachinePhase::Running;
        if self.phase == MachinePhase::Inspecting {
            self.stop_after_failure(now);
        }
        match self.phase {
            MachinePhase::Running if signal == SIGQUIT && source != SignalSource::OtherLauncher => {
                self.ending = Some(ending);
                self.enter(MachinePhase::Quitting, Some(STACKS_TIMEOUT), now);
                self.stop_signal = Some(signal);
                return self.notify(Notice::StacksWanted { ending: true });
            }
            MachinePhase::Quitting if signal == SIGQUIT => return,
            MachinePhase::Running | MachinePhase::Quitting => {
                self.stop(ending, self.passed_on_as(signal), now)
            }
            MachinePhase::Draining => self.enter(MachinePhase::Over, None, now),
            // A signal sent to every process of the job can end a worker before we get our own.
            _ if self.first_failure.and_then(|(_, status)| status) == Some(Status::Signal(signal as i32)) => {
                self.ending = Some(ending)
            }
            _ => {}
        }
        let scheduler_decides = self.policy.under_scheduler && self.policy.shutdown_timeout.is_none();
        // A deadline that is already running stays: this signal may be a user's, which no SIGKILL follows.
        if signal == SIGTERM && scheduler_decides && begins_shutdown {
            self.deadline = None;
        }
        if self.stop_signal.is_none_or(|first| first == SIGQUIT && signal != SIGQUIT) {
            self.stop_signal = Some(signal);
            if source != SignalSource::OtherLauncher {
                self.notify(Notice::Signalled(signal));
            }
        }
    }

    /// SIGQUIT itself would have every rank dump core.
    fn passed_on_as(&self, signal: Signal) -> Signal {
        if signal == SIGQUIT && !self.policy.signals_to_handle.contains(&signal) { SIGTERM } else { signal }
    }

    /// The notice is emitted only now, because other nodes must not stop before their stacks are taken.
    fn quit(&mut self, now: Instant) {
        self.stop(Ending::Signalled(SIGQUIT as i32), self.passed_on_as(SIGQUIT), now);
        self.notify(Notice::Signalled(SIGQUIT));
    }

    fn forward(&mut self, received: ReceivedSignal, now: Instant) {
        self.forwarded.retain(|&(_, at)| now < at + MULTI_NODE_DUPLICATE_WINDOW);
        let is_duplicate =
            self.forwarded.iter().any(|&(earlier, at)| match (earlier.source, received.source) {
                _ if earlier.signal != received.signal => false,
                (SignalSource::OtherLauncher, SignalSource::OtherLauncher) => now < at + DUPLICATE_WINDOW,
                (SignalSource::OtherLauncher, _) | (_, SignalSource::OtherLauncher) => true,
                _ => false,
            });
        if is_duplicate || self.alive.is_empty() {
            return;
        }
        self.forwarded.push((received, now));
        self.actions.push(MachineAction::Forward(received.signal));
        if received.source != SignalSource::OtherLauncher {
            self.notify(Notice::Forwarded(received.signal));
        }
    }

    /// The workers may have been stopped with us, so their timeouts start again.
    fn resumed(&mut self, now: Instant) {
        if self.phase == MachinePhase::Stopping && self.deadline.is_some() {
            self.enter(MachinePhase::Stopping, Some(self.policy.grace()), now);
        }
    }

    fn deadline_passed(&mut self, now: Instant) {
        match self.phase {
            MachinePhase::Draining => self.enter(MachinePhase::Over, None, now),
            MachinePhase::Quitting => self.quit(now),
            MachinePhase::Inspecting => self.stop_after_failure(now),
            MachinePhase::Stopping | MachinePhase::StoppingLeftovers => {
                self.kill(Some(self.policy.grace()), now)
            }
            MachinePhase::Killing => self.give_up(now),
            MachinePhase::Running | MachinePhase::Over => {}
        }
    }

    fn stop(&mut self, ending: Ending, signal: Signal, now: Instant) {
        self.ending.get_or_insert(ending);
        if !self.alive.is_empty() {
            self.actions.push(MachineAction::Stop(signal));
        }
        self.enter(MachinePhase::Stopping, Some(self.policy.grace()), now);
    }

    fn kill(&mut self, after: Option<Duration>, now: Instant) {
        if matches!(self.phase, MachinePhase::Killing | MachinePhase::Over) {
            return;
        }
        self.actions.push(MachineAction::Kill);
        if !self.alive.is_empty() {
            self.notify(Notice::Killing { ranks: self.alive.clone(), after });
        }
        self.enter(MachinePhase::Killing, Some(KILL_TIMEOUT), now);
    }

    fn has_been_killing_for(&self, time: Duration, now: Instant) -> bool {
        self.phase == MachinePhase::Killing
            && self.deadline.is_some_and(|deadline| now + KILL_TIMEOUT >= deadline + time)
    }

    fn give_up(&mut self, now: Instant) {
        self.notify(Notice::Warning(findings::left_behind()));
        self.enter(MachinePhase::Over, None, now);
    }

    fn enter(&mut self, phase: MachinePhase, lasting: Option<Duration>, now: Instant) {
        self.phase = phase;
        self.deadline = lasting.and_then(|lasting| now.checked_add(lasting));
    }

    fn notify(&mut self, notice: Notice) {
        self.actions.push(MachineAction::Notify(notice));
    }
}
