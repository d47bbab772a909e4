//! What happens to an attempt when a launcher is unreachable, is lost or leaves.

use std::time::Duration;

use super::CoordinatedAttempt;
use crate::cluster::coordinator::config::{CoordinatorConfig, LauncherId};
use crate::cluster::coordinator::outbox::Outbox;
use crate::cluster::coordinator::participant::Participant;
use crate::cluster::coordinator::start::RankAssignment;
use crate::cluster::findings::{Loss, LostLauncher};
use crate::cluster::transport::session::RECONNECT_TIMEOUT;
use crate::model::outcome::Ending;
use crate::monitor::progress::has_timed_out;

/// When a launcher dies, ranks on other nodes may fail this long before its death is detected.
const DEATH_DETECTED_WITHIN: Duration = RECONNECT_TIMEOUT.saturating_add(Duration::from_secs(1));

impl CoordinatedAttempt {
    pub fn set_reachable(&mut self, ids: &[LauncherId], is_reachable: bool) {
        for index in ids.iter().filter_map(|id| self.indices.get(id).copied()).collect::<Vec<_>>() {
            self.update(index, |participant| participant.is_reachable = is_reachable);
        }
    }

    /// Whether a restart would follow if the workers were stopped now.
    pub fn can_restart(&self, config: &CoordinatorConfig) -> bool {
        self.restarts() < config.plan.recovery.max_restarts && !self.is_stopping && !self.is_finishing()
    }

    /// Stops all workers, so that the job can restart without this launcher.
    pub fn let_leave(&mut self, id: &LauncherId, now: Duration, outbox: &mut Outbox) {
        let Some(participant) = self.indices.get(id).map(|index| &mut self.participants[*index]) else {
            return;
        };
        let is_new = !std::mem::replace(&mut participant.is_leaving, true);
        let RankAssignment { name, host, .. } = participant.assignment.clone();
        let has_other_cause =
            self.cause.is_some_and(|(ending, _)| ending != Ending::Resized) && !self.is_eviction();
        if is_new && !has_other_cause && !self.is_deciding {
            self.lost_causes.push(LostLauncher { name, host, loss: Loss::Terminated });
            self.fail_by_loss(now, outbox);
        }
    }

    /// Whether the attempt is ending only because launchers got SIGTERM.
    pub(super) fn is_eviction(&self) -> bool {
        !self.lost_causes.is_empty() && self.lost_causes.iter().all(|lost| lost.loss == Loss::Terminated)
    }

    /// Only the launchers that had workers come with a [`LostLauncher`].
    pub fn lose(
        &mut self,
        launchers: Vec<(LauncherId, Option<LostLauncher>)>,
        now: Duration,
        outbox: &mut Outbox,
    ) {
        let mut had_workers = false;
        for (id, lost) in launchers {
            self.planned_growth.retain(|(new, _)| *new != id);
            let Some(&index) = self.indices.get(&id) else { continue };
            self.update(index, |participant| (participant.is_reachable, participant.is_lost) = (false, true));
            if outbox.ended_sessions.contains(&id) {
                self.indices.remove(&id);
            }
            let Some(lost) = lost else { continue };
            if !self.participants[index].has_ended {
                had_workers = true;
                self.lost_causes.extend(self.is_the_cause(lost.loss, now).then(|| lost.clone()));
            }
            self.lost.push(lost);
        }
        if had_workers {
            self.fail_by_loss(now, outbox);
        }
    }

    fn fail_by_loss(&mut self, now: Duration, outbox: &mut Outbox) {
        if let Some((ending @ Ending::Resized, _)) = &mut self.cause {
            *ending = Ending::Elsewhere;
        }
        self.fail(Ending::Elsewhere, None, now, outbox);
    }

    /// Whether a launcher that is lost now explains the end of the attempt. Only a death is detected at once.
    fn is_the_cause(&self, loss: Loss, now: Duration) -> bool {
        match self.cause {
            None | Some((Ending::Resized, _)) => true,
            Some((Ending::RankFailed | Ending::Elsewhere, since)) => {
                loss != Loss::Died || now.saturating_sub(since) <= DEATH_DETECTED_WITHIN
            }
            Some(_) => false,
        }
    }

    fn restarts(&self) -> u32 {
        self.spare_start.summary.attempt.restarts
    }

    /// Whether the attempt can only be concluded when the silent launchers have returned or are lost. A restart
    /// must not begin while they may still have workers.
    pub(super) fn waits_for_silent_launchers(&self, config: &CoordinatorConfig) -> bool {
        let has_restart_left = self.restarts() < config.plan.recovery.max_restarts;
        let may_restart = self.cause.is_some_and(|(ending, _)| has_restart_left || ending == Ending::Resized);
        (may_restart || !self.has_results)
            && !self.is_stopping
            && !self.is_deciding
            && self.participants.iter().any(Participant::is_silent)
    }

    /// Whether launchers that have been unreachable for `--node-timeout` now count as lost.
    pub fn may_give_up_launchers(&self, config: &CoordinatorConfig) -> bool {
        if self.awaited == 0 {
            return self.waits_for_silent_launchers(config);
        }
        let running = self.participants.iter().filter(|participant| participant.is_awaited());
        config.plan.recovery.gives_up_nodes(self.restarts())
            && has_timed_out(running.map(|participant| participant.idleness))
    }
}
