//! Every decision of one attempt, as `step(event, now) -> actions`. Nothing here has an effect.

mod silence;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, *};

use self::silence::Silence;
use super::signals::{ENDING, FORWARDED, Origin, Received};
use super::{Notice, Settings, trouble};
use crate::model::outcome::{Ending, Status};

/// torchrun's default for `--shutdown-timeout`.
const GRACE: Duration = Duration::from_secs(30);
/// For what the ranks leave behind: enough for Python's resource tracker to free shared memory.
const SWEEP_GRACE: Duration = Duration::from_millis(500);
/// A killed process can take many seconds to give back pinned memory. Beyond this it is stuck.
const KILL_PATIENCE: Duration = Duration::from_secs(60);
/// After this much of that, one more Ctrl-C leaves the process behind.
const STUCK: Duration = Duration::from_secs(2);
/// How long SIGQUIT waits for the stacks.
const STACKS_PATIENCE: Duration = Duration::from_secs(15);
/// Within this time, a signal that comes by two routes is one signal.
const ECHO: Duration = Duration::from_secs(1);
/// The same for a signal that a scheduler sends to every node, and that the first tells the others of.
const PEER_ECHO: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub struct Policy {
    shutdown_timeout: Option<Duration>,
    hang_timeout: Option<Duration>,
    under_scheduler: bool,
    signals_to_handle: Vec<Signal>,
}

impl Policy {
    pub fn new(settings: &Settings) -> Self {
        let supervision = &settings.supervision;
        Self {
            shutdown_timeout: supervision.shutdown_timeout,
            hang_timeout: supervision.hang_timeout,
            under_scheduler: settings.under_scheduler,
            signals_to_handle: supervision.signals_to_handle.clone().unwrap_or_default(),
        }
    }

    fn grace(&self) -> Duration {
        self.shutdown_timeout.unwrap_or(GRACE)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Started,
    Exited {
        rank: u32,
        status: Status,
    },
    /// No descendant of any worker is left.
    Empty,
    Signal(Received),
    /// Another part of the launcher ends the attempt.
    End(Ending),
    StacksDone,
    /// A worker wrote, or was held back by our reader.
    Activity,
    /// Time has passed.
    Tick,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Ask each rank's own process to end, with this signal.
    Stop(Signal),
    /// Send this signal to each rank's own process.
    Forward(Signal),
    /// Ask whatever the ranks left behind to end.
    Sweep,
    /// SIGKILL for every process of the job.
    Kill,
    /// Stop the job and ourselves until the shell resumes us.
    Suspend,
    /// Pass on the terminal's new size.
    Resize,
    Notify(Notice),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Running,
    /// SIGQUIT came, and the workers must live until their stacks are taken.
    Quitting,
    Stopping,
    Sweeping,
    Killing,
    Over,
}

#[derive(Debug)]
pub struct Machine {
    policy: Policy,
    phase: Phase,
    /// When the phase runs out.
    deadline: Option<Instant>,
    alive: Vec<u32>,
    ending: Option<Ending>,
    first_failure: Option<Status>,
    stop_signal: Option<Signal>,
    /// The first Ctrl-C that this launcher got itself.
    interrupt: Option<(Origin, Instant)>,
    forwarded: Vec<(Received, Instant)>,
    silence: Silence,
    actions: Vec<Action>,
}

impl Machine {
    pub fn new(policy: Policy, ranks: Vec<u32>) -> Self {
        Self {
            silence: Silence::new(policy.hang_timeout),
            policy,
            phase: if ranks.is_empty() { Phase::Over } else { Phase::Running },
            deadline: None,
            alive: ranks,
            ending: None,
            first_failure: None,
            stop_signal: None,
            interrupt: None,
            forwarded: Vec::new(),
            actions: Vec::new(),
        }
    }

    /// How the attempt ended, once it is over.
    pub fn verdict(&self) -> Option<Ending> {
        (self.phase == Phase::Over).then(|| self.ending.unwrap_or(Ending::Finished))
    }

    pub fn stop_signal(&self) -> Option<Signal> {
        self.stop_signal
    }

    /// When the next [`Event::Tick`] is due.
    pub fn deadline(&self) -> Option<Instant> {
        if self.phase == Phase::Running { self.silence.deadline() } else { self.deadline }
    }

    #[must_use]
    pub fn step(&mut self, event: Event, now: Instant) -> Vec<Action> {
        match event {
            Event::Started | Event::Activity => {
                if self.silence.broken(now) && self.phase == Phase::Running {
                    self.notify(Notice::Writing);
                }
            }
            Event::Exited { rank, status } => self.exited(rank, status, now),
            Event::Empty if self.alive.is_empty() => self.enter(Phase::Over, None, now),
            Event::Signal(received) => self.signalled(received, now),
            Event::End(ending) if self.phase == Phase::Running => self.stop(ending, SIGTERM, now),
            Event::StacksDone if self.phase == Phase::Quitting => self.quit(now),
            Event::Tick if self.deadline().is_some_and(|deadline| now >= deadline) => self.time_is_up(now),
            Event::Empty | Event::End(_) | Event::StacksDone | Event::Tick => {}
        }
        std::mem::take(&mut self.actions)
    }

    fn exited(&mut self, rank: u32, status: Status, now: Instant) {
        self.alive.retain(|&alive| alive != rank);
        if self.phase == Phase::Running && !status.is_success() {
            self.first_failure = Some(status);
            self.stop(Ending::RankFailed, SIGTERM, now);
            self.notify(Notice::Failing { rank, status });
        }
        if self.alive.is_empty() {
            match self.phase {
                Phase::Running => self.enter(Phase::Over, None, now),
                Phase::Quitting | Phase::Stopping => {
                    self.actions.push(Action::Sweep);
                    self.enter(Phase::Sweeping, Some(SWEEP_GRACE), now);
                }
                Phase::Sweeping | Phase::Killing | Phase::Over => {}
            }
        }
    }

    fn signalled(&mut self, received: Received, now: Instant) {
        let Received { signal, origin } = received;
        match signal {
            SIGKILL => {
                self.told_to_stop(Received { signal: SIGINT, origin }, now);
                self.kill(None, now);
            }
            SIGQUIT if origin == Origin::Terminal && self.alive.is_empty() => {}
            SIGQUIT if origin == Origin::Terminal => self.notify(Notice::StacksWanted { ending: false }),
            SIGINT if origin != Origin::Peer => self.interrupted(received, now),
            _ if ENDING.contains(&signal) || self.policy.signals_to_handle.contains(&signal) => {
                self.told_to_stop(received, now);
            }
            _ if FORWARDED.contains(&signal) => self.forward(received, now),
            _ if origin == Origin::Peer => {}
            SIGTSTP => self.actions.push(Action::Suspend),
            SIGWINCH => self.actions.push(Action::Resize),
            SIGCONT => self.resumed(now),
            _ => {}
        }
    }

    fn interrupted(&mut self, received: Received, now: Instant) {
        match self.interrupt {
            None => {
                self.interrupt = Some((received.origin, now));
                self.told_to_stop(received, now);
            }
            // A parent that shares our terminal may pass on the Ctrl-C that we also got.
            Some((origin, at)) if origin != received.origin && now < at + ECHO => {}
            Some(_) if self.has_been_killing_for(STUCK, now) => self.give_up(now),
            Some(_) => self.kill(None, now),
        }
    }

    fn told_to_stop(&mut self, Received { signal, origin }: Received, now: Instant) {
        let ending = Ending::Signalled(signal as i32);
        match self.phase {
            Phase::Running if signal == SIGQUIT && origin != Origin::Peer => {
                self.ending = Some(ending);
                self.enter(Phase::Quitting, Some(STACKS_PATIENCE), now);
                self.stop_signal = Some(signal);
                return self.notify(Notice::StacksWanted { ending: true });
            }
            Phase::Quitting if signal == SIGQUIT => return,
            Phase::Running | Phase::Quitting => self.stop(ending, self.passed_on_as(signal), now),
            // A signal sent to every process of the job can end a worker before we get our own.
            _ if self.first_failure == Some(Status::Signal(signal as i32)) => self.ending = Some(ending),
            _ => {}
        }
        let scheduler_decides = self.policy.under_scheduler && self.policy.shutdown_timeout.is_none();
        if signal == SIGTERM && scheduler_decides && self.phase == Phase::Stopping {
            self.deadline = None;
        }
        if self.stop_signal.is_none_or(|first| first == SIGQUIT && signal != SIGQUIT) {
            self.stop_signal = Some(signal);
            if origin != Origin::Peer {
                self.notify(Notice::Signalled(signal));
            }
        }
    }

    /// SIGQUIT itself would have every rank dump core.
    fn passed_on_as(&self, signal: Signal) -> Signal {
        if signal == SIGQUIT && !self.policy.signals_to_handle.contains(&signal) { SIGTERM } else { signal }
    }

    /// The notice comes only now, since other nodes must not stop before their stacks are taken.
    fn quit(&mut self, now: Instant) {
        self.stop(Ending::Signalled(SIGQUIT as i32), self.passed_on_as(SIGQUIT), now);
        self.notify(Notice::Signalled(SIGQUIT));
    }

    fn forward(&mut self, received: Received, now: Instant) {
        self.forwarded.retain(|&(_, at)| now < at + PEER_ECHO);
        let is_echo = self.forwarded.iter().any(|&(earlier, at)| match (earlier.origin, received.origin) {
            _ if earlier.signal != received.signal => false,
            (Origin::Peer, Origin::Peer) => now < at + ECHO,
            (Origin::Peer, _) | (_, Origin::Peer) => true,
            _ => false,
        });
        if is_echo || self.alive.is_empty() {
            return;
        }
        self.forwarded.push((received, now));
        self.actions.push(Action::Forward(received.signal));
        if received.origin != Origin::Peer {
            self.notify(Notice::Forwarded(received.signal));
        }
    }

    /// The workers may have been stopped with us, so that time is not held against them.
    fn resumed(&mut self, now: Instant) {
        self.silence.restart(now);
        if self.phase == Phase::Stopping && self.deadline.is_some() {
            self.enter(Phase::Stopping, Some(self.policy.grace()), now);
        }
    }

    fn time_is_up(&mut self, now: Instant) {
        match self.phase {
            Phase::Running if self.silence.expired(now) => self.notify(Notice::Silent),
            Phase::Quitting => self.quit(now),
            Phase::Stopping | Phase::Sweeping => self.kill(Some(self.policy.grace()), now),
            Phase::Killing => self.give_up(now),
            Phase::Running | Phase::Over => {}
        }
    }

    fn stop(&mut self, ending: Ending, signal: Signal, now: Instant) {
        self.ending.get_or_insert(ending);
        if !self.alive.is_empty() {
            self.actions.push(Action::Stop(signal));
        }
        self.enter(Phase::Stopping, Some(self.policy.grace()), now);
    }

    fn kill(&mut self, after: Option<Duration>, now: Instant) {
        if matches!(self.phase, Phase::Killing | Phase::Over) {
            return;
        }
        self.actions.push(Action::Kill);
        if !self.alive.is_empty() {
            self.notify(Notice::Killing { ranks: self.alive.clone(), after });
        }
        self.enter(Phase::Killing, Some(KILL_PATIENCE), now);
    }

    fn has_been_killing_for(&self, time: Duration, now: Instant) -> bool {
        self.phase == Phase::Killing
            && self.deadline.is_some_and(|deadline| now + KILL_PATIENCE >= deadline + time)
    }

    fn give_up(&mut self, now: Instant) {
        self.notify(Notice::Warning(trouble::left_behind()));
        self.enter(Phase::Over, None, now);
    }

    fn enter(&mut self, phase: Phase, lasting: Option<Duration>, now: Instant) {
        self.phase = phase;
        self.deadline = lasting.and_then(|lasting| now.checked_add(lasting));
    }

    fn notify(&mut self, notice: Notice) {
        self.actions.push(Action::Notify(notice));
    }
}
