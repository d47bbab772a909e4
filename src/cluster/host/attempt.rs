//! One attempt as the host sees it, from the start to the verdict.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::muster::Muster;
use super::roll::Seat;
use super::{Id, Outbox, Phase, Terms, findings};
use crate::cluster::line::{Change, GRACE};
use crate::cluster::message::{ToClient, ToCoordinator};
use crate::model::attempt::{AttemptResults, Conclusion, Decision};
use crate::model::finding::Finding;
use crate::model::outcome::{Ending, Outcome, RankEnd};
use crate::model::stacks::{RankStack, RankState, StackReason};

/// A scheduler's signal reaches all nodes within this time.
const ONE_SIGNAL: Duration = Duration::from_secs(5);
const STACKS_WAIT: Duration = Duration::from_secs(15);
/// The peers of a dead launcher's workers may fail before we are sure of the death.
const DEATH_SHOWS_WITHIN: Duration = GRACE.saturating_add(Duration::from_secs(1));

#[derive(Debug)]
struct Member {
    seat: Seat,
    is_present: bool,
    is_quiet: bool,
    has_ended: bool,
}

impl Member {
    fn is_awaited(&self) -> bool {
        self.is_present && !self.has_ended
    }
}

/// The sendings of one signal that came close together. Any number of launchers may see each.
#[derive(Debug, Default)]
struct Wave {
    ends: Duration,
    relayed: u32,
    seen: HashMap<Id, u32>,
}

#[derive(Debug)]
struct Collection {
    asker: Id,
    deadline: Duration,
    awaited: HashSet<Id>,
    reason: StackReason,
    stacks: Vec<RankStack>,
}

#[derive(Debug, Default)]
pub struct Attempt {
    members: Vec<Member>,
    places: HashMap<Id, usize>,
    /// How many are present and still have workers.
    awaited: usize,
    /// How many have workers that may be writing, as far as we can know.
    not_quiet: usize,
    /// What ended the attempt, and when.
    cause: Option<(Ending, Duration)>,
    is_stopping: bool,
    max_restarts: u32,
    lost: Vec<String>,
    trouble: Option<Finding>,
    ranks: Vec<RankEnd>,
    waves: BTreeMap<i32, Wave>,
    collection: Option<Collection>,
    is_judging: bool,
    blame: Option<Box<Decision>>,
}

impl Attempt {
    pub fn new(seats: Vec<Seat>) -> Self {
        let places = seats.iter().enumerate().map(|(place, seat)| (seat.id, place)).collect();
        let member = |seat| Member { seat, is_present: true, is_quiet: false, has_ended: false };
        let members: Vec<_> = seats.into_iter().map(member).collect();
        Self {
            awaited: members.len(),
            not_quiet: members.len(),
            members,
            places,
            max_restarts: u32::MAX,
            ..Self::default()
        }
    }

    fn ids(&self) -> impl Iterator<Item = &Id> {
        self.members.iter().map(|member| &member.seat.id)
    }

    /// Changes a member, and keeps the counts right.
    fn update(&mut self, place: usize, change: impl FnOnce(&mut Member)) {
        let counts = |member: &Member| {
            let may_be_writing = !(member.has_ended || member.is_present && member.is_quiet);
            (usize::from(member.is_awaited()), usize::from(may_be_writing))
        };
        let member = &mut self.members[place];
        let before = counts(member);
        change(member);
        let after = counts(member);
        self.awaited = self.awaited + after.0 - before.0;
        self.not_quiet = self.not_quiet + after.1 - before.1;
    }

    pub fn hear(
        &mut self,
        id: Id,
        message: ToCoordinator,
        now: Duration,
        terms: &Terms,
        outbox: &mut Outbox,
    ) {
        let Some(&place) = self.places.get(&id) else { return };
        let was_writing = self.not_quiet > 0;
        match message {
            ToCoordinator::Failing { hung } => {
                self.fail(if hung { Ending::Hung } else { Ending::RankFailed }, now, outbox)
            }
            ToCoordinator::Signal { number, stops } => self.relay(id, number, stops, now, outbox),
            ToCoordinator::Quiet(is_quiet) => self.update(place, |member| member.is_quiet = is_quiet),
            ToCoordinator::WantStacks(reason) => self.collect(id, reason, now, outbox),
            ToCoordinator::Stacks(ranks) => {
                if let Some(collection) = &mut self.collection
                    && collection.awaited.remove(&id)
                {
                    let own = &self.members[place].seat.ranks;
                    collection.stacks.extend(ranks.into_iter().filter(|stack| own.contains(&stack.rank)));
                }
            }
            ToCoordinator::Ended(results) if !self.members[place].has_ended => {
                self.trouble = self.trouble.take().or(results.errors.into_iter().next());
                self.max_restarts = self.max_restarts.min(results.max_restarts);
                self.is_stopping |= results.is_stopping;
                self.end(place, results.outcome, now, outbox);
                if id == terms.own {
                    outbox.tell(self.ids(), &ToClient::HostEnded);
                }
            }
            ToCoordinator::Decided(blame) if self.is_judging && id == terms.own => self.blame = Some(blame),
            ToCoordinator::Muster { .. } | ToCoordinator::Ended { .. } | ToCoordinator::Decided(_) => {}
        }
        if was_writing && self.not_quiet == 0 && self.awaited > 0 && self.cause.is_none() {
            self.collect(terms.own, StackReason::Silence, now, outbox);
        }
    }

    pub fn notice(&mut self, ids: &[Id], change: Change, now: Duration, terms: &Terms, outbox: &mut Outbox) {
        let mut names = Vec::new();
        for id in ids {
            let Some(&place) = self.places.get(id) else { continue };
            self.update(place, |member| member.is_present = change == Change::Back);
            let member = &self.members[place];
            names.extend((!member.has_ended).then(|| member.seat.name.clone()));
        }
        let notice = match change {
            _ if names.is_empty() => return,
            Change::Silent => findings::silent(&names),
            Change::Back => findings::back(&names),
            Change::Died => {
                let is_the_cause = self.cause.is_none_or(|(ending, since)| match ending {
                    Ending::RankFailed | Ending::Elsewhere => now.saturating_sub(since) <= DEATH_SHOWS_WITHIN,
                    _ => false,
                });
                self.lost.extend(names.into_iter().filter(|_| is_the_cause));
                return self.fail(Ending::Elsewhere, now, outbox);
            }
        };
        let hearers = self.members.iter().filter(|member| member.is_present).map(|member| &member.seat.id);
        outbox.tell(hearers.filter(|id| terms.prints(id) && !ids.contains(id)), &ToClient::Notice(notice));
    }

    /// After a stopping signal nobody is told to stop again: that would cut a checkpoint short.
    fn fail(&mut self, ending: Ending, now: Duration, outbox: &mut Outbox) {
        if self.cause.is_none() {
            self.cause = Some((ending, now));
            outbox.tell(self.ids(), &ToClient::Stop);
        }
    }

    fn relay(&mut self, from: Id, number: i32, stops: bool, now: Duration, outbox: &mut Outbox) {
        if stops {
            self.is_stopping = true;
            self.cause.get_or_insert((Ending::Signalled(number), now));
        }
        let wave = self.waves.entry(number).or_default();
        if now >= wave.ends {
            *wave = Wave::default();
        }
        let seen = wave.seen.entry(from).or_default();
        *seen = seen.saturating_add(1);
        if *seen > wave.relayed {
            (wave.relayed, wave.ends) = (*seen, now + ONE_SIGNAL);
            outbox.tell(self.ids().filter(|id| **id != from), &ToClient::Signal { number, stops });
        }
    }

    fn collect(&mut self, asker: Id, reason: StackReason, now: Duration, outbox: &mut Outbox) {
        if self.collection.is_none() {
            let running = self.members.iter().filter(|member| !member.has_ended);
            let awaited: HashSet<_> = running.map(|member| member.seat.id).collect();
            outbox.tell(self.ids().filter(|id| awaited.contains(*id)), &ToClient::CollectStacks(reason));
            self.collection =
                Some(Collection { asker, deadline: now + STACKS_WAIT, awaited, reason, stacks: Vec::new() });
        }
    }

    fn end(&mut self, place: usize, outcome: Outcome, now: Duration, outbox: &mut Outbox) {
        self.update(place, |member| member.has_ended = true);
        let seat = &self.members[place].seat;
        if let Some(collection) = &mut self.collection {
            collection.awaited.remove(&seat.id);
        }
        self.ranks.extend(outcome.ranks.into_iter().filter(|end| seat.ranks.contains(&end.rank)));
        match (outcome.ending, &mut self.cause) {
            (Ending::Finished, _) => {}
            // That node was ending before it heard of the failure, which is then a consequence.
            (first @ (Ending::Hung | Ending::Signalled(_)), Some((cause @ Ending::RankFailed, _))) => {
                *cause = first
            }
            (ending, _) => self.fail(ending, now, outbox),
        }
    }

    pub fn advance(&mut self, now: Duration, terms: &Terms, outbox: &mut Outbox) -> Option<Phase> {
        if let Some(done) = self.collection.take_if(|one| one.awaited.is_empty() || now >= one.deadline) {
            outbox.0.push((done.asker, ToClient::Stacks(done.reason, self.every_stack(done.stacks))));
        }
        if self.awaited == 0 && !std::mem::replace(&mut self.is_judging, true) {
            self.ranks.sort_by_key(|end| end.rank);
            let with_output = |end: &mut RankEnd| {
                let (tail, error_file) = (std::mem::take(&mut end.tail), end.error_file.take());
                RankEnd { tail, error_file, ..end.clone() }
            };
            let outcome =
                Outcome { ending: self.ending(), ranks: self.ranks.iter_mut().map(with_output).collect() };
            let results = AttemptResults {
                outcome,
                errors: self.errors(),
                max_restarts: self.max_restarts,
                is_stopping: self.is_stopping,
                lacks_launcher: self.lacks_launcher(),
            };
            outbox.0.push((terms.own, ToClient::Decide(results)));
        }
        self.blame.take().map(|blame| self.pronounce(blame, terms, outbox))
    }

    /// What was sent, and what became of the other ranks.
    fn every_stack(&self, sent: Vec<RankStack>) -> Vec<RankStack> {
        let mut sent: HashMap<_, _> = sent.into_iter().map(|stack| (stack.rank, stack.state)).collect();
        let ranks =
            self.members.iter().flat_map(|member| member.seat.ranks.clone().map(move |rank| (rank, member)));
        let stack = |(rank, member): (u32, &Member)| {
            let unsent = if member.has_ended { RankState::Exited } else { RankState::Unheard };
            RankStack { rank, state: sent.remove(&rank).unwrap_or(unsent) }
        };
        ranks.map(stack).collect()
    }

    fn errors(&self) -> Vec<Finding> {
        let lost = (!self.lost.is_empty()).then(|| findings::lost(&self.lost));
        lost.into_iter().chain(self.trouble.clone()).collect()
    }

    fn ending(&self) -> Ending {
        self.cause.map_or(Ending::Finished, |(ending, _)| ending)
    }

    fn lacks_launcher(&self) -> bool {
        self.members.iter().any(|member| !member.is_present || !member.has_ended)
    }

    fn pronounce(&self, mut blame: Box<Decision>, terms: &Terms, outbox: &mut Outbox) -> Phase {
        let ending = self.ending();
        // A signal can come, or a launcher can be lost, while the decision is on its way here.
        blame.restart &= !self.is_stopping && !self.lacks_launcher();
        let rank = blame.failure.as_ref().and_then(|failure| failure.rank);
        let is_to_blame = |member: &&Member| rank.is_some_and(|rank| member.seat.ranks.contains(&rank));
        let culprit = self.members.iter().find(is_to_blame).filter(|member| member.is_present);
        let reporter = culprit.map_or(terms.own, |member| member.seat.id);
        for id in self.ids() {
            let reports = *id == reporter;
            let ranks = if reports || *id == terms.own { self.ranks.clone() } else { Vec::new() };
            let outcome = Outcome { ending, ranks };
            let verdict = Conclusion {
                outcome,
                decision: blame.clone(),
                errors: self.errors(),
                prints_failure: reports,
            };
            outbox.0.push((*id, ToClient::Conclusion(verdict)));
        }
        if blame.restart {
            let veterans = self.members.iter().map(|member| (member.seat.id, member.seat.name.clone()));
            Phase::Muster(Muster::again(veterans.collect()))
        } else {
            Phase::Over
        }
    }
}
