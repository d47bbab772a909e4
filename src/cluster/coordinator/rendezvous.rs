//! Waits for the launchers, before the first attempt and before each restart.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::config::{CoordinatorConfig, LauncherId};
use super::launchers::{JoinedLauncher, RankedLaunchers};
use super::outbox::Outbox;
use super::start::{self, RankAssignment};
use crate::cluster::findings::{self, NODES_MISSING, seconds};
use crate::cluster::protocol::message::{ToClient, ToCoordinator};
use crate::cluster::protocol::wire::Denial;
use crate::cluster::transport::session::ContactChange;
use crate::model::finding::{self, Finding, Severity};
use crate::text::{count, listed, ranges};

const FIRST_REMINDER: Duration = Duration::from_secs(3);
const REMINDER: Duration = Duration::from_secs(30);

pub enum RendezvousEnd {
    Started(Vec<RankAssignment>),
    Refused,
}

#[derive(Debug, Default)]
pub struct RendezvousState {
    joined: BTreeMap<LauncherId, JoinedLauncher>,
    /// The launchers of the previous attempt in rank order, with their names. Empty before the first
    /// attempt.
    previous: Vec<(LauncherId, String)>,
    /// Launchers of the previous attempt that are unreachable.
    unreachable: BTreeSet<LauncherId>,
    lost: Vec<String>,
    opened: Option<Duration>,
    last_change: Duration,
    /// The earliest deadline of the launchers that have joined.
    deadline: Option<Duration>,
    reminded: Option<Duration>,
    pub last_denial: Option<(IpAddr, Denial)>,
}

impl RendezvousState {
    pub fn for_restart(previous: Vec<(LauncherId, String)>) -> Self {
        Self { previous, ..Self::default() }
    }

    pub fn handle_message(
        &mut self,
        id: LauncherId,
        remote: Option<IpAddr>,
        message: ToCoordinator,
        now: Duration,
        outbox: &mut Outbox,
    ) {
        match message {
            ToCoordinator::Join { node, timeout } => {
                let deadline = now.saturating_add(timeout);
                self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
                self.opened.get_or_insert(now);
                self.last_change = now;
                self.joined.insert(id, JoinedLauncher { id, node: *node, remote, deadline });
            }
            ToCoordinator::Signal { number, stops: true } => {
                let sender = self.previous.iter().find(|(other, _)| *other == id);
                let from = sender.map(|(_, name)| name.clone()).unwrap_or_default();
                let previous = self.previous.iter().map(|(id, _)| id);
                outbox.send_to(previous, &ToClient::Signal { from, number, stops: true });
            }
            _ => {}
        }
    }

    pub fn handle_contact_change(
        &mut self,
        ids: &[LauncherId],
        change: ContactChange,
        now: Duration,
        config: &CoordinatorConfig,
    ) {
        if !self.previous.is_empty() {
            let died =
                self.previous.iter().filter(|(id, _)| change == ContactChange::Died && ids.contains(id));
            self.lost.extend(died.map(|(_, name)| name.clone()));
            self.unreachable.retain(|id| !ids.contains(id));
            self.unreachable.extend(ids.iter().filter(|_| change != ContactChange::Returned));
            return;
        }
        for left in ids.iter().filter_map(|id| self.joined.remove(id)) {
            // If launchers can be started again, the job keeps waiting for this one.
            if change == ContactChange::Died && !config.plan.placer.launchers_can_return {
                self.lost.push(left.node.host);
            }
            self.last_change = now;
        }
        self.deadline = self.joined.values().map(|launcher| launcher.deadline).min();
    }

    /// The minimum and the maximum number of launchers.
    fn needed(&self, config: &CoordinatorConfig) -> (usize, usize) {
        match self.previous.len() {
            0 => (config.plan.min_launchers as usize, config.plan.max_launchers as usize),
            all => (all, all),
        }
    }

    pub fn advance(
        &mut self,
        now: Duration,
        config: &CoordinatorConfig,
        outbox: &mut Outbox,
    ) -> Option<RendezvousEnd> {
        let waited = now.saturating_sub(self.opened?);
        let (enough, all) = self.needed(config);
        let present = self.joined.len();
        let is_late = self.deadline.is_some_and(|deadline| now >= deadline);
        let last_call_has_expired = now.saturating_sub(self.last_change) >= config.plan.last_call_timeout;
        // If this launcher's own client has not joined, the endpoint leads to another coordinator.
        let can_start =
            present >= enough && self.unreachable.is_empty() && self.joined.contains_key(&config.own_id);

        let own_findings = if !self.lost.is_empty() && (is_late || self.lost.len() + present >= all) {
            vec![findings::lost(&self.lost)]
        } else if can_start && (present >= all || last_call_has_expired || is_late) {
            self.fewer_than_maximum(all).into_iter().collect()
        } else if is_late {
            self.missing(Severity::Error, waited, config)
        } else {
            self.remind(now, waited, config, outbox);
            return None;
        };
        let mut joined = std::mem::take(&mut self.joined);
        let in_old_order = self.previous.iter().filter_map(|(id, _)| joined.remove(id)).collect::<Vec<_>>();
        let launchers = if in_old_order.is_empty() {
            RankedLaunchers::sorted(joined.into_values().collect(), config)
        } else {
            RankedLaunchers::new(in_old_order, config)
        };
        Some(
            start::start_or_refuse(&launchers, own_findings, outbox)
                .map_or(RendezvousEnd::Refused, RendezvousEnd::Started),
        )
    }

    fn fewer_than_maximum(&self, all: usize) -> Option<Finding> {
        let present = self.joined.len();
        (present < all).then(|| {
            let message = format!("starting with {present} of at most {all} nodes; no node can join later");
            NODES_MISSING.note(message, "`--rdzv-conf last_call_timeout=SECONDS` waits longer for more nodes")
        })
    }

    fn remind(&mut self, now: Duration, waited: Duration, config: &CoordinatorConfig, outbox: &mut Outbox) {
        if !self.reminded.map_or(waited >= FIRST_REMINDER, |last| now.saturating_sub(last) >= REMINDER) {
            return;
        }
        let mut notices = self.missing(Severity::Note, waited, config);
        if self.reminded.replace(now).is_some() {
            notices.truncate(1);
        }
        for notice in notices {
            outbox.send_to(self.joined.keys().filter(|id| config.prints(id)), &ToClient::Notice(notice));
        }
    }

    /// A finding that names the missing launchers, followed by any finding about a possible reason.
    fn missing(&self, severity: Severity, waited: Duration, config: &CoordinatorConfig) -> Vec<Finding> {
        let (enough, all) = self.needed(config);
        let (who, present) = (self.who_is_missing(config), self.joined.len());
        let endpoint = findings::endpoint(&config.plan);
        let mut message = if severity == Severity::Error {
            format!("{who} did not join the rendezvous at {endpoint} within {}", seconds(waited))
        } else if present >= enough {
            format!("enough nodes have joined, but still waiting at {endpoint} for {who}")
        } else {
            format!("waiting at {endpoint} for {who}")
        };
        let hosts: BTreeSet<_> = self.joined.values().map(|launcher| &launcher.node.host).collect();
        message += &format!("; {present} of {all} joined, on {}", listed(hosts));
        let failed =
            self.joined.values().filter(|launcher| finding::refusal(&launcher.node.findings).is_some());
        let failed = listed(failed.map(|launcher| &launcher.node.host));
        let hint = match self.last_denial {
            _ if severity != Severity::Error && !failed.is_empty() => {
                format!(
                    "pre-flight failed on {failed}, so the job will be refused when all nodes have received the reason"
                )
            }
            Some((address, denial)) => {
                format!("a launcher from {address} was rejected: {}", reason(denial))
            }
            None if severity == Severity::Error => {
                let fix = if config.plan.placer.starts_all_launchers {
                    "the output above may show why a task is late or has ended"
                } else {
                    "start the same command on every node, and read its output there"
                };
                format!("{fix}; `--rdzv-conf join_timeout=SECONDS` waits longer")
            }
            None => String::new(),
        };
        let has_too_few = present < enough && self.previous.is_empty();
        let none_came_by_network = self.joined.values().all(|launcher| launcher.remote.is_none());
        let loopback = findings::loopback(&config.plan, severity.max(Severity::Warning));
        let loopback = loopback.filter(|_| has_too_few && none_came_by_network);
        [NODES_MISSING.at(severity, message, hint)].into_iter().chain(loopback).collect()
    }

    fn who_is_missing(&self, config: &CoordinatorConfig) -> String {
        if !self.previous.is_empty() {
            let unreachable = self
                .previous
                .iter()
                .filter(|(id, _)| self.unreachable.contains(id) || !self.joined.contains_key(id));
            return listed(unreachable.map(|(_, name)| name));
        }
        let (enough, all) = self.needed(config);
        let taken_ranks = self.joined.values().map(|launcher| Some(launcher.node.rank.as_ref()?.value));
        let Some(taken_ranks) = taken_ranks.collect::<Option<BTreeSet<_>>>() else {
            let present = self.joined.len();
            let needed = if present < enough { enough } else { all };
            return count(needed.saturating_sub(present), "more node");
        };
        let missing_ranks = (0..config.plan.max_launchers).filter(|rank| !taken_ranks.contains(rank));
        if !config.plan.expected_hosts.is_empty() {
            let mut hosts: Vec<_> =
                missing_ranks.filter_map(|rank| config.plan.expected_hosts.get(rank as usize)).collect();
            hosts.dedup();
            listed(hosts)
        } else {
            let noun = if config.plan.placer.launchers_are_tasks { "task" } else { "node rank" };
            format!("{noun} {}", ranges(missing_ranks))
        }
    }
}

fn reason(denial: Denial) -> &'static str {
    match denial {
        Denial::OtherJob => "it has another `--rdzv-id`, or belongs to another job",
        Denial::WrongToken => "its GPULAUNCH_TOKEN differs",
        Denial::OtherSize { .. } => "its `--nnodes` differs",
        Denial::Started => "it is from an earlier job",
    }
}
