//! The loop around the state machine: it waits, turns what happened into events, and carries out actions.

use std::io;
use std::os::fd::AsFd;
use std::time::{Instant, SystemTime};

use nix::sys::signal::Signal;

use super::handle::{Mailbox, Message};
use super::keeper::{Exit, Keeper, Order, Report};
use super::machine::{Action, Event, Machine};
use super::output::Relay;
use super::signals::{FORWARDED, Listener, Origin, Received};
use super::{Notice, trouble};
use crate::model::finding::Finding;
use crate::model::outcome::{Ending, Outcome, RankEnd, Status};
use crate::plan::Worker;

pub struct Attempt<'a> {
    number: u32,
    workers: &'a [Worker],
    relay: Relay<'a>,
    keeper: &'a mut Keeper,
    mailbox: &'a Mailbox,
    signals: Listener,
    notify: &'a mut dyn FnMut(Notice),
    /// Empty until the keeper has started the workers.
    pids: Vec<i32>,
    exits: Vec<Option<Exit>>,
}

impl<'a> Attempt<'a> {
    pub fn start(
        number: u32,
        workers: &'a [Worker],
        mut relay: Relay<'a>,
        keeper: &'a mut Keeper,
        mailbox: &'a Mailbox,
        notify: &'a mut dyn FnMut(Notice),
    ) -> Result<Self, Finding> {
        for (index, worker) in workers.iter().enumerate() {
            let wiring = relay.connect(worker)?;
            keeper.enlist(index, worker, wiring).map_err(trouble::no_resources)?;
        }
        // Creating log files can hang with their file system, so up to here a signal ends us outright.
        let signals = Listener::start().map_err(trouble::no_resources)?;
        mailbox.take(is_stale);
        mailbox.ring();
        keeper.order(&Order::Start);
        let exits = vec![None; workers.len()];
        Ok(Self { number, workers, relay, keeper, mailbox, signals, notify, pids: Vec::new(), exits })
    }

    pub fn supervise(mut self, machine: &mut Machine, host: &str) -> Result<Outcome, Finding> {
        while machine.verdict().is_none() {
            for event in self.wait(machine.deadline())? {
                self.apply(machine, event);
            }
            // Ctrl-C also kills the `tee` behind us, and a broken pipe would abort the ranks' checkpoint.
            if machine.stop_signal().is_none() {
                self.relay.close_unread();
            }
        }
        let remains = self.relay.finish(machine.verdict() == Some(Ending::Finished));
        let late_signals = self.signals.finish().into_iter().map(Event::Signal);
        for event in late_signals.collect::<Vec<_>>() {
            self.apply(machine, event);
        }
        for message in self.mailbox.take(|message| matches!(message, Message::Warning(_))) {
            self.read(message);
        }

        let started = self.workers.iter().zip(self.pids).zip(self.exits).zip(remains);
        let ranks = started.map(|(((worker, pid), exit), remains)| {
            let exit = exit.unwrap_or_else(|| killed(Some(SystemTime::now())));
            RankEnd {
                rank: worker.rank,
                local_rank: worker.local_rank,
                host: host.to_owned(),
                gpu: worker.gpu.clone(),
                pid,
                status: exit.status,
                ended: exit.at,
                stopped: exit.stopped,
                tail: remains.tail,
                last_stdout: remains.last_stdout,
                error_file: remains.error_file.read(),
            }
        });
        Ok(Outcome { ending: machine.verdict().unwrap_or(Ending::Finished), ranks: ranks.collect() })
    }

    /// Relays output until something happens. Signals come first, since they explain exits.
    fn wait(&mut self, deadline: Option<Instant>) -> Result<Vec<Event>, Finding> {
        let others = [self.signals.as_fd(), self.mailbox.as_fd(), self.keeper.as_fd()];
        let ([signalled, mail, reports], active) = self.relay.pump(others, deadline);
        let mut events = Vec::new();
        if signalled || mail || reports || !active {
            events.extend(self.signals.take().into_iter().map(Event::Signal));
        }
        if active {
            events.push(Event::Activity);
        }
        if reports {
            self.hear_keeper(&mut events)?;
        }
        if mail {
            let messages = self.mailbox.take(|message| *message != Message::Wake);
            events.extend(messages.into_iter().filter_map(|message| self.read(message)));
        }
        events.push(Event::Tick);
        Ok(events)
    }

    fn read(&mut self, message: Message) -> Option<Event> {
        match message {
            Message::Stop { attempt } => (attempt == self.number).then_some(Event::End(Ending::Elsewhere)),
            Message::Signal(signal) => Some(Event::Signal(Received { signal, origin: Origin::Peer })),
            Message::StacksDone => Some(Event::StacksDone),
            Message::Hung => Some(Event::End(Ending::Hung)),
            Message::Wake => None,
            Message::Warning(finding) => {
                (self.notify)(Notice::Warning(finding));
                None
            }
        }
    }

    fn hear_keeper(&mut self, events: &mut Vec<Event>) -> Result<(), Finding> {
        let Some(reports) = self.keeper.reports() else {
            return self.lose_keeper(events);
        };
        for report in reports {
            match report {
                Report::Started { pids } => {
                    self.pids = pids;
                    (self.notify)(Notice::Started);
                    events.push(Event::Started);
                }
                Report::CannotStart { index, errno } => {
                    let error = io::Error::from_raw_os_error(errno);
                    return Err(trouble::cannot_start(&self.workers[index], error));
                }
                Report::Occupied => return Err(trouble::still_occupied()),
                // These are the last words about the previous attempt.
                Report::Exited { .. } | Report::Empty if self.pids.is_empty() => {}
                Report::Exited { index, exit } => events.push(self.record(index, exit)),
                Report::Empty => events.push(Event::Empty),
            }
        }
        Ok(())
    }

    /// The workers die with their parent. Their process groups are the most that we can still reach.
    fn lose_keeper(&mut self, events: &mut Vec<Event>) -> Result<(), Finding> {
        if self.pids.is_empty() {
            return Err(trouble::no_resources(io::Error::other("the keeper process ended")));
        }
        (self.notify)(Notice::Warning(trouble::keeper_lost()));
        for index in 0..self.workers.len() {
            if self.exits[index].is_none() {
                super::keeper::signal_group(self.pids[index], Signal::SIGKILL);
                events.push(self.record(index, killed(None)));
            }
        }
        events.push(Event::Empty);
        Ok(())
    }

    fn record(&mut self, index: usize, exit: Exit) -> Event {
        self.exits[index] = Some(exit);
        Event::Exited { rank: self.workers[index].rank, status: exit.status }
    }

    fn apply(&mut self, machine: &mut Machine, event: Event) {
        for action in machine.step(event, Instant::now()) {
            tracing::debug!(?event, ?action);
            match action {
                Action::Stop(signal) => self.keeper.order(&Order::Stop(signal as i32)),
                Action::Forward(signal) => self.keeper.order(&Order::Forward(signal as i32)),
                Action::Sweep => {
                    self.relay.allow_last_words();
                    self.keeper.order(&Order::Sweep);
                }
                Action::Kill => self.keeper.order(&Order::Kill),
                Action::Suspend => {
                    // SIGTSTP would be discarded in a worker's own session.
                    self.keeper.order(&Order::Broadcast(libc::SIGSTOP));
                    self.signals.suspend();
                    self.keeper.order(&Order::Broadcast(libc::SIGCONT));
                    // Here and not from the queue, so that they come before the next tick.
                    for signal in [Signal::SIGCONT, Signal::SIGWINCH] {
                        self.apply(machine, Event::Signal(Received { signal, origin: Origin::Process }));
                    }
                }
                Action::Resize => {
                    if self.relay.resize() {
                        self.keeper.order(&Order::Broadcast(libc::SIGWINCH));
                    }
                }
                Action::Notify(notice) => (self.notify)(notice),
            }
        }
    }
}

/// Whether a message that was sent between attempts is of no use to the next.
fn is_stale(message: &Message) -> bool {
    match message {
        Message::StacksDone | Message::Hung => true,
        // It would kill a worker that has yet to install its handler.
        Message::Signal(signal) => FORWARDED.contains(signal),
        Message::Stop { .. } | Message::Wake | Message::Warning(_) => false,
    }
}

/// The end of a rank that got SIGKILL and whose exit we cannot collect.
fn killed(stopped: Option<SystemTime>) -> Exit {
    Exit { status: Status::Signal(libc::SIGKILL), at: SystemTime::now(), stopped }
}
