//! Puts a launcher's times on the host's clock.

use std::time::{Duration, SystemTime};

use crate::model::outcome::{Outcome, RankEnd};

/// How far the host's clock is from ours, as far as a round trip can prove it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Skew {
    ahead: Duration,
    behind: Duration,
}

impl Skew {
    /// The host read its clock between our asking and our hearing the answer.
    pub fn measured(asked: SystemTime, host: SystemTime, heard: SystemTime) -> Self {
        Self {
            ahead: host.duration_since(heard).unwrap_or_default(),
            behind: asked.duration_since(host).unwrap_or_default(),
        }
    }

    /// Puts an outcome on the host's clock: the first to fail is found by comparing times.
    pub fn correct(self, outcome: &mut Outcome) {
        for time in outcome.ranks.iter_mut().flat_map(times) {
            let moved = time.checked_add(self.ahead).and_then(|time| time.checked_sub(self.behind));
            *time = moved.unwrap_or(*time);
        }
    }
}

/// A rank's times are compared with each other too, so all must move. The pattern has no `..`, so that
/// a new field cannot be overlooked.
fn times(end: &mut RankEnd) -> impl Iterator<Item = &mut SystemTime> {
    let RankEnd {
        ended,
        stopped,
        tail,
        last_stdout,
        rank: _,
        local_rank: _,
        host: _,
        gpu: _,
        pid: _,
        status: _,
        error_file: _,
    } = end;
    tail.iter_mut().map(|line| &mut line.at).chain([ended]).chain(stopped).chain(last_stdout)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::outcome::{Ending, Status, TailLine};

    fn all_at(at: SystemTime) -> Outcome {
        let end = RankEnd {
            rank: 0,
            local_rank: 0,
            host: String::new(),
            gpu: None,
            pid: 1,
            status: Status::Code(1),
            ended: at,
            stopped: Some(at),
            tail: vec![TailLine { at, text: "ValueError".to_owned() }],
            last_stdout: Some(at),
            error_file: None,
        };
        Outcome { ending: Ending::RankFailed, ranks: vec![end] }
    }

    #[test]
    fn every_time_of_a_rank_moves_to_the_hosts_clock() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        for (ours, hosts) in [(at(1000), at(910)), (at(910), at(1000))] {
            let mut outcome = all_at(ours);
            Skew::measured(ours, hosts, ours).correct(&mut outcome);
            assert_eq!(outcome, all_at(hosts));
        }
    }
}
