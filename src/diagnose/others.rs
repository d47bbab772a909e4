//! What happened to the ranks that are not to blame.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::incident::{Fatality, Incident};
use super::quote::shortened;
use super::signatures::ErrorRole;
use crate::model::failure::Others;
use crate::text;

/// Two unknown errors are the same if their classes and this many words of their messages are equal.
const COMPARED_WORDS: usize = 2;

impl Others {
    /// Adds `rank` to the group that its `incident` belongs to.
    pub(super) fn add(&mut self, rank: u32, incident: &Incident, first_error: &Incident) {
        let is_same = kind_of(incident) == kind_of(first_error) && incident.status() == first_error.status();
        let ranks = match incident.role() {
            _ if is_same => &mut self.same_error,
            ErrorRole::Cause | ErrorRole::Symptom if !incident.is_about_another_process() => {
                &mut self.other_error
            }
            _ => &mut self.consequence,
        };
        ranks.push(rank);
    }
}

/// Equal for the same error in two ranks, whose messages can have different numbers and names.
pub(super) fn kind_of(incident: &Incident) -> Vec<&str> {
    if let Some(signature) = incident.signature {
        return vec![signature.code];
    }
    let words =
        incident.message().split_whitespace().take_while(|word| word.chars().all(char::is_alphabetic));
    [incident.class()].into_iter().chain(words.take(COMPARED_WORDS)).collect()
}

/// A note if several of `errors`, whose ranks are unknown, are the same as the first.
pub fn copies_without_rank<'a>(
    errors: impl Iterator<Item = &'a Incident>,
    first_error: &Incident,
) -> Option<String> {
    let is_copy = |error: &&Incident| !error.stack.is_empty() && kind_of(error) == kind_of(first_error);
    (errors.filter(is_copy).count() > 1).then(|| {
        "the log shows this error several times, so other ranks probably failed in the same way".to_owned()
    })
}

/// A note on the most common error that differs from the first. `errors` are those of the other processes, each
/// with its rank.
pub fn second_error<'a>(
    errors: impl Iterator<Item = (Option<u32>, &'a Incident)>,
    first_error: &Incident,
) -> Option<String> {
    let mut by_kind = BTreeMap::<_, (&Incident, Vec<u32>)>::new();
    for (rank, error) in errors {
        let is_own = error.is_own_error() && !error.is_about_another_process();
        let is_fatal = error.fatality <= Fatality::Likely || error.is_from_interpreter();
        if is_own && is_fatal && kind_of(error) != kind_of(first_error) {
            by_kind.entry(kind_of(error)).or_insert((error, Vec::new())).1.extend(rank);
        }
    }
    let (error, ranks) =
        by_kind.into_values().min_by_key(|(error, ranks)| (Reverse(ranks.len()), error.line))?;
    let who = if ranks.is_empty() { "another process".to_owned() } else { text::numbered("rank", ranks) };
    Some(format!("{who} failed with a different error: {}", shortened(error.headline())))
}
