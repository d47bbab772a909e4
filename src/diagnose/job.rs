//! The failure of a job that we ran: which rank is to blame, and for what.

use std::time::{Duration, SystemTime};

use super::incident::{Blame, Claim, Fatality, Incident};
use super::signatures::{HANG, LEFT_EARLY, Role, STORE_GONE};
use super::suspect::Suspect;
use crate::model::exit;
use crate::model::failure::Failure;
use crate::model::outcome::{Ending, Outcome, RankEnd, Status};
use crate::text;

/// As `timeout` exits.
const HUNG: u8 = 124;
/// A process closes its sockets so long before we see it exit, and we may tell it to stop meanwhile.
const EXITING: Duration = Duration::from_secs(2);
/// An error with one of these comes from torch's store, and not from a collective.
const STORE_WORDS: &[&str] = &["DistNetworkError", "Broken pipe", "TCPStore", "store->get"];

/// How the job was launched.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context<'a> {
    /// The command that runs it again with launch blocking.
    pub rerun: &'a str,
    pub launch_blocking: bool,
}

/// `None` where nothing failed: the job finished, or it stopped as it was told to.
pub fn job(outcome: &Outcome, context: &Context<'_>) -> Option<Failure> {
    let suspects = suspects(outcome);
    let Some((culprit, blame)) = culprit(&suspects, outcome.ending) else {
        return (outcome.ending == Ending::Hung).then(hang);
    };
    let end = culprit.end;
    let mut failure = Failure {
        rank: Some(end.rank),
        host: Some(end.host.clone()),
        gpu: end.gpu.clone(),
        status: culprit.own_status(),
        ..Failure::of(blame, &culprit.scan, context.launch_blocking)
    };
    if failure.rerun.is_some() {
        failure.rerun = Some(context.rerun.to_owned());
    }
    if blame.incident.role() == Role::PeerLost {
        blame_finished_peer(&mut failure, outcome, blame.incident, culprit.time_of(blame.incident.line));
    }
    for other in suspects.iter().filter(|other| other.end.rank != end.rank) {
        let is_failure = |theirs: &Blame<'_>| match theirs.incident.role() {
            _ if !other.was_stopped() => true,
            Role::Timeout | Role::PeerLost => true,
            _ => other.claim(*theirs) == Claim::Fatal,
        };
        match other.blame().filter(is_failure) {
            Some(theirs) => failure.others.add(other.end.rank, theirs.incident, blame.incident),
            None => failure.others.stopped.push(other.end.rank),
        }
    }
    Some(failure)
}

pub fn exit_code(outcome: &Outcome) -> u8 {
    match outcome.ending {
        Ending::Finished => exit::SUCCESS,
        Ending::Hung => HUNG,
        Ending::Signalled(signal) => {
            let own = outcome.ranks.iter().filter(|end| matches!(end.status, Status::Code(1..)));
            own.min_by_key(|end| end.ended).map_or(exit::for_signal(signal), |end| end.status.exit_code())
        }
        Ending::RankFailed | Ending::Elsewhere => {
            let suspects = suspects(outcome);
            let status = culprit(&suspects, outcome.ending).and_then(|(culprit, _)| culprit.own_status());
            // Had we not stopped it, Python would have exited with 1.
            status.map_or(exit::FAILURE, Status::exit_code)
        }
    }
}

fn suspects(outcome: &Outcome) -> Vec<Suspect<'_>> {
    let has_finished = |end: &RankEnd| end.status.is_success() && end.stopped.is_none();
    outcome.ranks.iter().filter(|end| !has_finished(end)).map(Suspect::new).collect()
}

fn culprit<'a>(suspects: &'a [Suspect<'a>], ending: Ending) -> Option<(&'a Suspect<'a>, Blame<'a>)> {
    let counts = |(suspect, blame): &(&Suspect<'_>, Blame<'_>)| {
        let has_error = blame.incident.is_own_error() && blame.incident.fatality <= Fatality::Likely;
        let has_stalled = blame.explanation.role() == Role::Stall;
        match ending {
            Ending::Finished => false,
            Ending::RankFailed => true,
            Ending::Elsewhere => !suspect.was_stopped() || blame.incident.is_own_error(),
            Ending::Hung => has_error || has_stalled,
            Ending::Signalled(_) if has_stalled => suspect.lingered_after(blame.explanation),
            Ending::Signalled(_) => has_error && suspect.own_status().is_some(),
        }
    };
    let blamed = suspects.iter().filter_map(|suspect| Some((suspect, suspect.blame()?)));
    blamed.filter(counts).min_by_key(|(suspect, blame)| {
        (suspect.claim(*blame), suspect.time_of(blame.incident.line), suspect.end.rank)
    })
}

/// A rank that lost a peer, when no rank failed before it, lost one that had finished.
fn blame_finished_peer(failure: &mut Failure, outcome: &Outcome, incident: &Incident, at: SystemTime) {
    let has_left =
        |end: &&RankEnd| end.status.is_success() && (end.stopped.is_none() || end.ended < at + EXITING);
    let finished: Vec<_> = outcome.ranks.iter().filter(has_left).map(|end| end.rank).collect();
    if finished.is_empty() {
        return;
    }
    let is_stores = STORE_WORDS.iter().any(|word| incident.text.contains(word));
    failure.set_cause(if is_stores && finished.contains(&0) { &STORE_GONE } else { &LEFT_EARLY });
    failure.notes.push(format!("{} had exited with 0", text::numbered("rank", finished)));
}

fn hang() -> Failure {
    Failure { cause: Some((&HANG).into()), ..Failure::default() }
}
