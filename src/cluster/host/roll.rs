//! From those who came to each one's ranks, or to a refusal for all.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

use super::{Id, Outbox, Terms, compare};
use crate::cluster::message::{Office, Refusal, Start, ToClient};
use crate::model::finding::{self, Finding, Severity};
use crate::model::node::{NodeInfo, RendezvousSummary};

/// How many of the other nodes' errors each launcher is told. The hosting one gets all.
const SHARED_ERRORS: usize = 16;

#[derive(Clone, Debug)]
pub struct Arrival {
    pub id: Id,
    pub entry: NodeInfo,
    /// Its address, unless it is on the host's machine.
    pub remote: Option<IpAddr>,
    pub deadline: Duration,
}

/// A launcher's part in an attempt.
#[derive(Clone, Debug)]
pub struct Seat {
    pub id: Id,
    pub name: String,
    pub ranks: Range<u32>,
}

/// The launchers in the order of their ranks.
pub struct Roll<'a> {
    pub arrivals: Vec<Arrival>,
    /// What to call each: its host, and its place too where the host has several.
    pub names: Vec<String>,
    pub terms: &'a Terms,
}

impl<'a> Roll<'a> {
    /// Those with a rank get it, and the rest fill the gaps: the host first, so that torch's store
    /// is at the endpoint, which all have reached, and then by name.
    pub fn sorted(arrivals: Vec<Arrival>, terms: &'a Terms) -> Self {
        let claim = |arrival: &Arrival| arrival.entry.rank.as_ref().map(|rank| rank.value);
        let claimed: HashSet<_> = arrivals.iter().filter_map(claim).collect();
        let mut gaps = (0..).filter(|rank| !claimed.contains(rank));
        let mut arrivals = arrivals;
        arrivals.sort_by_cached_key(|Arrival { id, entry, .. }| {
            (*id != terms.own, entry.host.len(), entry.host.clone())
        });
        arrivals.truncate(terms.meeting.max_launchers as usize);
        let mut placed: Vec<_> =
            arrivals.into_iter().map(|one| (claim(&one).or_else(|| gaps.next()), one)).collect();
        placed.sort_by_key(|(rank, _)| *rank);
        Self::new(placed.into_iter().map(|(_, arrival)| arrival).collect(), terms)
    }

    pub fn new(arrivals: Vec<Arrival>, terms: &'a Terms) -> Self {
        let mut launchers_on = HashMap::<&str, u32>::new();
        for arrival in &arrivals {
            *launchers_on.entry(&arrival.entry.host).or_default() += 1;
        }
        let noun = if terms.meeting.placer.launchers_are_tasks { "task" } else { "node" };
        let name = |(place, Arrival { entry, .. }): (u32, &Arrival)| match launchers_on[entry.host.as_str()] {
            1 => entry.host.clone(),
            _ => format!("{} ({noun} {})", entry.host, entry.rank.as_ref().map_or(place, |rank| rank.value)),
        };
        let names = (0..).zip(&arrivals).map(name).collect();
        Self { arrivals, names, terms }
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, &NodeInfo)> {
        self.names.iter().zip(&self.arrivals).map(|(name, arrival)| (name.as_str(), &arrival.entry))
    }

    /// Tells each launcher to start or that nobody will, given what the muster itself found.
    pub fn call(self, mut shared: Vec<Finding>, outbox: &mut Outbox) -> Option<Vec<Seat>> {
        shared.extend(compare::all(&self));
        let mut all: Vec<_> = self
            .entries()
            .flat_map(|(_, entry)| entry.placed_findings())
            .chain(shared.iter().cloned())
            .collect();
        let refusal = finding::refusal(&all);
        all.sort_by_key(|finding| Reverse(finding.severity));

        let errors =
            all.iter().filter(|finding| finding.severity == Severity::Error && finding.node.is_some());
        let errors: Vec<_> = errors.take(SHARED_ERRORS).collect();
        let all_have_torch = self.entries().all(|(_, entry)| entry.torch.is_some());
        let summary_for = |arrival: &Arrival| {
            let (findings, nodes) = if arrival.id == self.terms.own {
                let nodes =
                    self.entries().map(|(_, entry)| NodeInfo { findings: Vec::new(), ..entry.clone() });
                (all.clone(), nodes.collect())
            } else {
                let own: Vec<_> = arrival.entry.placed_findings().collect();
                let others = errors.iter().copied().filter(|error| !own.contains(error));
                (others.chain(&own).chain(&shared).cloned().collect(), Vec::new())
            };
            RendezvousSummary { findings, nodes, all_have_torch, prints: self.terms.prints(&arrival.id) }
        };
        let Some(exit_code) = refusal else {
            return Some(self.start(summary_for, outbox));
        };
        for arrival in &self.arrivals {
            let refusal = Refusal { exit_code, summary: summary_for(arrival) };
            outbox.0.push((arrival.id, ToClient::Refuse(refusal)));
        }
        None
    }

    fn start(&self, summary_for: impl Fn(&Arrival) -> RendezvousSummary, outbox: &mut Outbox) -> Vec<Seat> {
        let own = self.terms.own;
        let (node_ranks, nodes) = self.node_ranks();
        let (store_host, store_port) = self.store();
        let world_size = self.entries().map(|(_, entry)| entry.workers).fold(0, u32::saturating_add);
        let host = self.arrivals.iter().zip(&self.names).find(|(arrival, _)| arrival.id == own);
        // The last is the least likely to share the host's machine, and so its fate.
        let deputy = self.arrivals.iter().map(|arrival| arrival.id).rfind(|id| *id != own);
        let mut seats = Vec::<Seat>::new();
        for ((arrival, name), node_rank) in self.arrivals.iter().zip(&self.names).zip(node_ranks) {
            let first_rank = seats.last().map_or(0, |before| before.ranks.end);
            let office = match arrival.id {
                id if id == own => Office::Host,
                id if Some(id) == deputy => Office::Deputy,
                _ => Office::Member,
            };
            let start = Start {
                node_rank,
                nodes,
                first_rank,
                world_size,
                store_host: store_host.clone(),
                store_port,
                door: self.terms.door,
                launchers: u32::try_from(self.arrivals.len()).unwrap_or(u32::MAX),
                host_name: host.map(|(_, name)| name.clone()).unwrap_or_default(),
                office,
                summary: summary_for(arrival),
            };
            outbox.0.push((arrival.id, ToClient::Start(start)));
            let ranks = first_rank..first_rank.saturating_add(arrival.entry.workers);
            seats.push(Seat { id: arrival.id, name: name.clone(), ranks });
        }
        seats
    }

    /// Each launcher's `GROUP_RANK`, and how many there are. Under `srun` a host is one node however
    /// many tasks it has; elsewhere a launcher is a node, as it is to torchrun.
    fn node_ranks(&self) -> (Vec<u32>, u32) {
        let mut known = HashMap::new();
        let mut nodes = 0;
        let rank_of = |(place, (_, entry)): (usize, (_, &NodeInfo))| {
            let node =
                (entry.host.clone(), (!self.terms.meeting.placer.launchers_are_tasks).then_some(place));
            *known.entry(node).or_insert_with(|| {
                nodes += 1;
                nodes - 1
            })
        };
        let ranks = self.entries().enumerate().map(rank_of).collect();
        (ranks, nodes)
    }

    /// Where rank 0 will host torch's store. No name is used that was not given to us.
    pub fn store(&self) -> (Option<String>, u16) {
        let meeting = &self.terms.meeting;
        match self.arrivals.first() {
            Some(Arrival { id, entry, remote, .. }) if !meeting.store_takes_port => {
                let seen_at = remote.filter(|_| *id != self.terms.own).map(|address| address.to_string());
                (entry.advertised_addr.clone().or(seen_at), entry.store_port.unwrap_or_default())
            }
            _ => (None, meeting.port.value),
        }
    }
}
