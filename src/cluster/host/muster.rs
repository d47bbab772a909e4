//! Waiting for the launchers, before the first attempt and before each restart.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::attempt::Attempt;
use super::roll::{Arrival, Roll};
use super::{Id, Outbox, Phase, Terms};
use crate::cluster::findings::{self, NODES_MISSING, seconds};
use crate::cluster::line::Change;
use crate::cluster::message::{ToClient, ToCoordinator};
use crate::cluster::wire::Denial;
use crate::model::finding::{self, Finding, Severity};
use crate::text::{count, listed, ranges};

const FIRST_REMINDER: Duration = Duration::from_secs(3);
const REMINDER: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Muster {
    arrivals: BTreeMap<Id, Arrival>,
    /// Before a restart: those of the last attempt in order, with their names. Else empty.
    veterans: Vec<(Id, String)>,
    /// Veterans that are out of contact.
    absent: BTreeSet<Id>,
    lost: Vec<String>,
    opened: Option<Duration>,
    latest_arrival: Duration,
    /// When the first of those present would give up.
    deadline: Option<Duration>,
    reminded: Option<Duration>,
    pub turned_away: Option<(IpAddr, Denial)>,
}

impl Muster {
    pub fn again(veterans: Vec<(Id, String)>) -> Self {
        Self { veterans, ..Self::default() }
    }

    pub fn hear(
        &mut self,
        id: Id,
        remote: Option<IpAddr>,
        message: ToCoordinator,
        now: Duration,
        outbox: &mut Outbox,
    ) {
        match message {
            ToCoordinator::Muster { entry, patience } => {
                let deadline = now.saturating_add(patience);
                self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
                self.opened.get_or_insert(now);
                self.latest_arrival = now;
                self.arrivals.insert(id, Arrival { id, entry: *entry, remote, deadline });
            }
            ToCoordinator::Signal { number, stops: true } => {
                let veterans = self.veterans.iter().map(|(id, _)| id);
                outbox.tell(veterans, &ToClient::Signal { number, stops: true });
            }
            _ => {}
        }
    }

    pub fn notice(&mut self, ids: &[Id], change: Change, now: Duration, terms: &Terms) {
        if !self.veterans.is_empty() {
            let died = self.veterans.iter().filter(|(id, _)| change == Change::Died && ids.contains(id));
            self.lost.extend(died.map(|(_, name)| name.clone()));
            self.absent.retain(|id| !ids.contains(id));
            self.absent.extend(ids.iter().filter(|_| change != Change::Back));
            return;
        }
        for left in ids.iter().filter_map(|id| self.arrivals.remove(id)) {
            // Elsewhere someone may start it again, and it takes the place that it left.
            if change == Change::Died && !terms.meeting.placer.launchers_can_return {
                self.lost.push(left.entry.host);
            }
            self.latest_arrival = now;
        }
        self.deadline = self.arrivals.values().map(|arrival| arrival.deadline).min();
    }

    /// How many launchers are enough, and how many are all.
    fn wanted(&self, terms: &Terms) -> (usize, usize) {
        match self.veterans.len() {
            0 => (terms.meeting.min_launchers as usize, terms.meeting.max_launchers as usize),
            all => (all, all),
        }
    }

    pub fn advance(&mut self, now: Duration, terms: &Terms, outbox: &mut Outbox) -> Option<Phase> {
        let waited = now.saturating_sub(self.opened?);
        let (enough, all) = self.wanted(terms);
        let present = self.arrivals.len();
        let is_late = self.deadline.is_some_and(|deadline| now >= deadline);
        let last_call_is_over = now.saturating_sub(self.latest_arrival) >= terms.meeting.last_call_timeout;
        // Where the host's own guest is not here, the endpoint leads to someone else's roll call.
        let can_start = present >= enough && self.absent.is_empty() && self.arrivals.contains_key(&terms.own);

        let own_findings = if !self.lost.is_empty() && (is_late || self.lost.len() + present >= all) {
            vec![findings::lost(&self.lost)]
        } else if can_start && (present >= all || last_call_is_over || is_late) {
            self.short_of(all).into_iter().collect()
        } else if is_late {
            self.missing(Severity::Error, waited, terms)
        } else {
            self.remind(now, waited, terms, outbox);
            return None;
        };
        let mut arrivals = std::mem::take(&mut self.arrivals);
        let in_old_order = self.veterans.iter().filter_map(|(id, _)| arrivals.remove(id)).collect::<Vec<_>>();
        let roll = if in_old_order.is_empty() {
            Roll::sorted(arrivals.into_values().collect(), terms)
        } else {
            Roll::new(in_old_order, terms)
        };
        Some(
            roll.call(own_findings, outbox)
                .map_or(Phase::Over, |seats| Phase::Attempt(Attempt::new(seats).into())),
        )
    }

    fn short_of(&self, all: usize) -> Option<Finding> {
        let present = self.arrivals.len();
        (present < all).then(|| {
            let message =
                format!("starting with {present} of at most {all} nodes; the job will not grow later");
            NODES_MISSING.note(message, "`--rdzv-conf last_call_timeout=SECONDS` waits longer for more")
        })
    }

    fn remind(&mut self, now: Duration, waited: Duration, terms: &Terms, outbox: &mut Outbox) {
        if !self.reminded.map_or(waited >= FIRST_REMINDER, |last| now.saturating_sub(last) >= REMINDER) {
            return;
        }
        let mut notices = self.missing(Severity::Note, waited, terms);
        if self.reminded.replace(now).is_some() {
            notices.truncate(1);
        }
        for notice in notices {
            outbox.tell(self.arrivals.keys().filter(|id| terms.prints(id)), &ToClient::Notice(notice));
        }
    }

    /// Who is not here, and then what may be the reason.
    fn missing(&self, severity: Severity, waited: Duration, terms: &Terms) -> Vec<Finding> {
        let (enough, all) = self.wanted(terms);
        let (who, present) = (self.who_is_missing(terms), self.arrivals.len());
        let endpoint = findings::endpoint(&terms.meeting);
        let mut message = if severity == Severity::Error {
            format!("{who} did not come to the roll call at {endpoint} within {}", seconds(waited))
        } else if present >= enough {
            format!("last call at {endpoint} for {who}")
        } else {
            format!("waiting at {endpoint} for {who}")
        };
        let hosts: BTreeSet<_> = self.arrivals.values().map(|arrival| &arrival.entry.host).collect();
        message += &format!("; {present} of {all} here, on {}", listed(hosts));
        let failed =
            self.arrivals.values().filter(|arrival| finding::refusal(&arrival.entry.findings).is_some());
        let failed = listed(failed.map(|arrival| &arrival.entry.host));
        let hint = match self.turned_away {
            _ if severity != Severity::Error && !failed.is_empty() => {
                format!("pre-flight failed on {failed}, so the job will be refused once all have heard why")
            }
            Some((address, denial)) => {
                format!("a launcher from {address} was turned away: {}", reason(denial))
            }
            None if severity == Severity::Error => {
                let cure = if terms.meeting.placer.starts_all_launchers {
                    "look above for why a task is late or has ended"
                } else {
                    "start the same command on every node, and read its output there"
                };
                format!("{cure}; `--rdzv-conf join_timeout=SECONDS` waits longer")
            }
            None => String::new(),
        };
        let is_alone = present < enough && self.veterans.is_empty();
        let none_came_by_network = self.arrivals.values().all(|arrival| arrival.remote.is_none());
        let loopback = findings::loopback(&terms.meeting, severity.max(Severity::Warning));
        let loopback = loopback.filter(|_| is_alone && none_came_by_network);
        [NODES_MISSING.at(severity, message, hint)].into_iter().chain(loopback).collect()
    }

    fn who_is_missing(&self, terms: &Terms) -> String {
        if !self.veterans.is_empty() {
            let absent = self
                .veterans
                .iter()
                .filter(|(id, _)| self.absent.contains(id) || !self.arrivals.contains_key(id));
            return listed(absent.map(|(_, name)| name));
        }
        let (enough, all) = self.wanted(terms);
        let claimed = self.arrivals.values().map(|arrival| Some(arrival.entry.rank.as_ref()?.value));
        let Some(claimed) = claimed.collect::<Option<BTreeSet<_>>>() else {
            let present = self.arrivals.len();
            let wanted = if present < enough { enough } else { all };
            return count(wanted.saturating_sub(present), "more node");
        };
        let unclaimed = (0..terms.meeting.max_launchers).filter(|rank| !claimed.contains(rank));
        if !terms.meeting.expected_hosts.is_empty() {
            let mut hosts: Vec<_> =
                unclaimed.filter_map(|rank| terms.meeting.expected_hosts.get(rank as usize)).collect();
            hosts.dedup();
            listed(hosts)
        } else {
            let noun = if terms.meeting.placer.launchers_are_tasks { "task" } else { "node rank" };
            format!("{noun} {}", ranges(unclaimed))
        }
    }
}

fn reason(denial: Denial) -> &'static str {
    match denial {
        Denial::OtherJob => "it has another `--rdzv-id`, or is another job's",
        Denial::WrongToken => "its GPULAUNCH_TOKEN differs",
        Denial::OtherSize { .. } => "its `--nnodes` differs",
        Denial::Started => "it is from an earlier job",
    }
}
