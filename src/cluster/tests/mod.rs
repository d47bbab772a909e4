//! The real guests and the real host, with the wires and the clock in the test's hands.

mod attempts;
mod intruders;
mod musters;

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use super::guest::{Action, ClusterEvent, Guest};
use super::host::Terms;
use super::line::Now;
use super::message::{Refusal, ToCoordinator};
use super::net::{Connection, Origin, TICK};
use super::switchboard::{Order, Switchboard};
use super::token::{Challenge, Side, Token};
use super::wire::{self, Answer, Decoder, Hello};
use crate::launch::restart;
use crate::model::attempt::{AttemptResults, Conclusion, Decision};
use crate::model::failure::Failure;
use crate::model::finding::Finding;
use crate::model::finding::FindingPolicy;
use crate::model::node::{GpuInfo, NodeInfo};
use crate::model::outcome::{Ending, Outcome, RankEnd, Status};
use crate::model::source::Source;
use crate::placer::RendezvousPlan;
use crate::plan::Placement;

fn meeting(min_launchers: u32, max_launchers: u32) -> RendezvousPlan {
    RendezvousPlan {
        host: Source::flag("--rdzv-endpoint").gave("head".to_owned()),
        port: Source::Default.gave(29400),
        spare_ports: Vec::new(),
        store_takes_port: false,
        job_key: "job".to_owned(),
        run_id: "job".to_owned(),
        min_launchers,
        max_launchers,
        rank: None,
        placer: crate::placer::PlacerProperties::FLAGS,
        expected_hosts: Vec::new(),
        is_coordinator: None,
        advertised_addr: None,
        join_timeout: Duration::from_secs(600),
        last_call_timeout: Duration::from_secs(30),
    }
}

fn under_srun(hosts: &[&str]) -> RendezvousPlan {
    let launchers = hosts.len().try_into().unwrap();
    let expected_hosts = hosts.iter().map(ToString::to_string).collect();
    RendezvousPlan {
        placer: crate::placer::PlacerProperties::SRUN,
        expected_hosts,
        ..meeting(launchers, launchers)
    }
}

fn entry(host: &str, workers: u32) -> NodeInfo {
    let gpu = |index| GpuInfo { uuid: format!("GPU-{host}-{index}"), model: "H100".to_owned() };
    let gpus = (0..workers).map(gpu).collect();
    NodeInfo { host: host.to_owned(), workers, gpus, store_port: Some(4000), ..NodeInfo::default() }
}

fn ranked(rank: u32, entry: NodeInfo) -> NodeInfo {
    NodeInfo { rank: Some(Source::flag("--node-rank").gave(rank)), ..entry }
}

struct Launcher {
    guest: Guest,
    connection: Option<Connection>,
    /// Whether bytes pass between it and the host.
    is_linked: bool,
    clock_ahead: Duration,
    events: Vec<ClusterEvent>,
}

/// Launcher 0 hosts.
struct Job {
    meeting: RendezvousPlan,
    board: Switchboard,
    launchers: Vec<Launcher>,
    ran: Duration,
    connections: u64,
    /// What the host did besides talking to launchers.
    other_orders: Vec<Order>,
}

impl Job {
    fn new(meeting: RendezvousPlan) -> Self {
        let terms =
            Terms { meeting: meeting.clone(), policy: FindingPolicy::default(), own: id(0), door: None };
        let board = Switchboard::new(terms, Token::default());
        let (launchers, other_orders) = (Vec::new(), Vec::new());
        Self { meeting, board, launchers, ran: Duration::ZERO, connections: 0, other_orders }
    }

    fn of(meeting: RendezvousPlan, entries: impl IntoIterator<Item = NodeInfo>) -> Self {
        let mut job = Self::new(meeting);
        entries.into_iter().for_each(|entry| job.join(entry));
        job
    }

    /// Hosts `n0`, `n1` and so on, with two workers each.
    fn running(meeting: RendezvousPlan) -> Self {
        let entries = (0..meeting.max_launchers).map(|number| entry(&format!("n{number}"), 2));
        Self::of(meeting, entries)
    }

    fn now(&self) -> Now {
        Now { ran: self.ran, wall: SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30) + self.ran }
    }

    fn now_on(&self, who: usize) -> Now {
        Now { wall: self.now().wall + self.launchers[who].clock_ahead, ..self.now() }
    }

    fn join(&mut self, entry: NodeInfo) {
        let guest = Guest::new(self.meeting.clone(), None);
        let (clock_ahead, events) = (Duration::ZERO, Vec::new());
        self.launchers.push(Launcher { guest, connection: None, is_linked: true, clock_ahead, events });
        self.muster(self.launchers.len() - 1, entry);
    }

    fn muster(&mut self, who: usize, entry: NodeInfo) {
        self.say(who, ToCoordinator::Muster { entry: entry.into(), patience: self.meeting.join_timeout });
    }

    fn say(&mut self, who: usize, message: ToCoordinator) {
        let now = self.now_on(who);
        self.launchers[who].guest.say(message, now);
        self.settle();
    }

    /// The launcher's first worker has ended with `code`.
    fn end(&mut self, who: usize, ending: Ending, code: u8, may_restart: bool) {
        let end = RankEnd {
            rank: self.placement(who).first_rank,
            local_rank: 0,
            host: String::new(),
            gpu: None,
            pid: 1,
            status: Status::Code(code),
            ended: self.now_on(who).wall,
            stopped: None,
            tail: Vec::new(),
            last_stdout: None,
            error_file: None,
        };
        self.say(who, ended(Outcome { ending, ranks: vec![end] }, may_restart));
    }

    /// Both ends see the connection close.
    fn reset(&mut self, who: usize) {
        let now = self.now();
        if let Some(connection) = self.launchers[who].connection.take() {
            self.board.closed(connection, now);
            self.launchers[who].guest.closed(now);
        }
    }

    fn kill(&mut self, who: usize) {
        let affected = if who == 0 { 0..self.launchers.len() } else { who..who + 1 };
        for one in affected {
            self.launchers[one].is_linked = false;
            self.reset(one);
        }
    }

    fn wait(&mut self, seconds: u64) {
        let until = self.ran + Duration::from_secs(seconds);
        while self.ran < until {
            self.ran += TICK;
            self.board.tick(self.now());
            for who in 0..self.launchers.len() {
                let now = self.now_on(who);
                self.launchers[who].guest.tick(now);
            }
            self.settle();
        }
    }

    fn accept(&mut self, who: usize) -> Connection {
        self.connections += 1;
        let address = IpAddr::from([10, 0, 0, who as u8]);
        let connection = Connection(self.connections);
        self.board.accepted(connection, Origin { address, is_this_machine: who == 0 }, [7; 16], self.now());
        connection
    }

    fn hello(&self, who: usize, returning: bool) -> Hello {
        let RendezvousPlan { job_key, min_launchers, max_launchers, .. } = self.meeting.clone();
        let challenge = Challenge { host: &[7; 16], guest: &[8; 16], job_key: &job_key };
        let proof = Token::default().prove(Side::Guest, &challenge);
        Hello {
            job_key,
            launchers: (min_launchers, max_launchers),
            id: id(who),
            returning,
            nonce: [8; 16],
            proof,
        }
    }

    /// The handshake. What followed the answer is left for [`Self::settle`].
    fn call(&mut self, who: usize, hello: &Hello) -> (Connection, Answer) {
        let connection = self.accept(who);
        self.board.orders.pop();
        self.board.received(connection, &wire::encode(hello), self.now());
        let sent = self.board.orders.iter_mut().find_map(|order| match order {
            Order::Send(to, bytes) if *to == connection => Some(bytes),
            _ => None,
        });
        let (bytes, mut decoder) = (sent.unwrap(), Decoder::default());
        decoder.feed(bytes);
        let answer = decoder.next(wire::HANDSHAKE_LIMIT).unwrap().unwrap();
        bytes.drain(..wire::encode(&answer).len());
        (connection, answer)
    }

    fn settle(&mut self) {
        loop {
            (0..self.launchers.len()).for_each(|who| self.serve(who));
            let orders = std::mem::take(&mut self.board.orders);
            if orders.is_empty() && self.launchers.iter().all(|one| one.guest.actions.is_empty()) {
                return;
            }
            orders.into_iter().for_each(|order| self.obey(order));
        }
    }

    fn serve(&mut self, who: usize) {
        let now = self.now_on(who);
        for action in std::mem::take(&mut self.launchers[who].guest.actions) {
            let launcher = &mut self.launchers[who];
            match (action, launcher.connection.filter(|_| launcher.is_linked)) {
                (Action::Send(bytes), Some(connection)) => {
                    self.board.received(connection, &bytes, self.now())
                }
                (Action::HangUp, Some(connection)) => self.board.closed(connection, now),
                (Action::Tell(ClusterEvent::Decide(gathered)), _) => {
                    let failed = gathered.outcome.ranks.iter().filter(|end| !end.status.is_success());
                    let first = failed.min_by_key(|end| end.ended);
                    let exit_code = first.map_or(0, |end| end.status.exit_code());
                    let failure = first.map(|end| Failure { rank: Some(end.rank), ..Failure::default() });
                    let restart = restart::is_due(0, &gathered, failure.as_ref());
                    launcher
                        .guest
                        .say(ToCoordinator::Decided(Decision { exit_code, failure, restart }.into()), now);
                }
                (Action::Tell(event), _) => launcher.events.push(event),
                (Action::Send(_) | Action::HangUp, None) => {}
            }
        }
        let launcher = &self.launchers[who];
        if launcher.is_linked && launcher.guest.wants_connection() {
            let hello = self.hello(who, launcher.guest.way_back().is_some());
            if let (connection, Answer::Welcome { .. }) = self.call(who, &hello) {
                self.launchers[who].connection = Some(connection);
                self.launchers[who].guest.connected(now);
            } else {
                self.launchers[who].is_linked = false;
            }
        }
    }

    fn obey(&mut self, order: Order) {
        let on = |connection: &Connection| {
            self.launchers.iter().position(|one| one.is_linked && one.connection == Some(*connection))
        };
        match &order {
            Order::Send(connection, bytes) if let Some(who) = on(connection) => {
                let now = self.now_on(who);
                self.launchers[who].guest.received(bytes, now);
            }
            Order::Close(connection) if let Some(who) = on(connection) => self.reset(who),
            _ => self.other_orders.push(order),
        }
    }

    fn last<T>(&self, who: usize, pick: impl Fn(&ClusterEvent) -> Option<&T>) -> Option<&T> {
        self.launchers[who].events.iter().rev().find_map(pick)
    }

    fn has_started(&self, who: usize) -> bool {
        self.count(who, |event| matches!(event, ClusterEvent::Start { .. })) > 0
    }

    fn placement(&self, who: usize) -> &Placement {
        self.last(
            who,
            |event| if let ClusterEvent::Start(placement, _) = event { Some(placement) } else { None },
        )
        .unwrap()
    }

    fn refusal(&self, who: usize) -> Option<&Refusal> {
        self.last(who, |event| if let ClusterEvent::Refused(refusal) = event { Some(refusal) } else { None })
    }

    fn verdict(&self, who: usize) -> Option<&Conclusion> {
        self.last(
            who,
            |event| if let ClusterEvent::Conclusion(verdict) = event { Some(verdict) } else { None },
        )
    }

    fn count(&self, who: usize, is_it: impl Fn(&ClusterEvent) -> bool) -> usize {
        self.launchers[who].events.iter().filter(|event| is_it(event)).count()
    }

    fn each<T>(&self, of: impl Fn(&Self, usize) -> T) -> Vec<T> {
        (0..self.launchers.len()).map(|who| of(self, who)).collect()
    }

    fn stops(&self) -> Vec<usize> {
        self.each(|job, who| job.count(who, |event| *event == ClusterEvent::Stop))
    }

    /// Every finding that the launcher was given, as `code: message`.
    fn heard(&self, who: usize) -> Vec<String> {
        fn findings(event: &ClusterEvent) -> &[Finding] {
            match event {
                ClusterEvent::Notice(finding) => std::slice::from_ref(finding),
                ClusterEvent::Start(_, summary) | ClusterEvent::Refused(Refusal { summary, .. }) => {
                    &summary.findings
                }
                _ => &[],
            }
        }
        let all = self.launchers[who].events.iter().flat_map(findings);
        all.map(|finding| format!("{}: {}", finding.code, finding.message)).collect()
    }
}

fn ended(outcome: Outcome, may_restart: bool) -> ToCoordinator {
    ToCoordinator::Ended(AttemptResults {
        outcome,
        errors: Vec::new(),
        max_restarts: may_restart.into(),
        is_stopping: false,
        lacks_launcher: false,
    })
}

fn id(who: usize) -> [u8; 16] {
    (who as u128).to_be_bytes()
}
