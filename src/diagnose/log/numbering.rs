//! Turns the numbers in a saved log into global ranks: srun's tasks, local ranks and Ray's process ids.

use std::collections::BTreeMap;

use crate::diagnose::exit_message::ExitMessage;
use crate::diagnose::incident::Incident;
use crate::diagnose::scan::Scan;

/// Ray names the process of a dead actor in a line that starts like this.
const ACTOR_PID: &str = "pid: ";

pub struct Numbering<'a> {
    scan: &'a Scan,
    /// A launcher started the workers. If srun or mpirun ran too, their tasks are launchers.
    has_launcher: bool,
    /// Local ranks are not global ranks.
    is_multi_node: bool,
    /// srun ran several tasks on one node.
    pub tasks_share_a_node: bool,
}

impl<'a> Numbering<'a> {
    pub fn of(scan: &'a Scan) -> Self {
        let tasks =
            || scan.incidents.iter().filter_map(|found| Some((found.writer.task?, found.writer.rank)));
        let has_launcher = scan.logged_ranks.has_launcher
            || scan.exits().any(|exit| exit.local_rank.is_some())
            || scan.incidents.iter().any(|found| found.writer.local_rank.is_some())
            || tasks().any(|(task, rank)| rank.is_some_and(|rank| rank != task));
        let is_multi_node = scan.logged_ranks.is_multi_node
            || scan.ranks.values().any(|exit| exit.rank != exit.local_rank)
            || tasks().any(|(task, _)| task > 0);
        let mut first_tasks = BTreeMap::new();
        let tasks_share_a_node = scan.exits().any(|exit| {
            exit.has_more_tasks
                || exit.task.is_some_and(|task| *first_tasks.entry(&exit.host).or_insert(task) != task)
        });
        Self { scan, has_launcher, is_multi_node, tasks_share_a_node }
    }

    pub fn rank_of(&self, incident: &Incident) -> Option<u32> {
        // A process that crashes prints that itself, so its prefix or its file can show its rank.
        if let Some(exit) = incident.exit.as_ref().filter(|exit| !exit.is_signal_notice) {
            return self.rank_of_exit(exit);
        }
        let actor =
            || incident.text.lines().find_map(|line| line.trim().strip_prefix(ACTOR_PID)?.parse().ok());
        let by_pid = || self.scan.logged_ranks.rank_of(actor().or(incident.writer.pid)?);
        incident.writer.rank.or_else(by_pid).or(match incident.writer.local_rank {
            Some(local_rank) => (!self.is_multi_node).then_some(local_rank),
            None => incident.writer.task.filter(|_| !self.has_launcher),
        })
    }

    /// The ranks that printed the error.
    pub fn ranks_of(&self, error: &Incident) -> impl Iterator<Item = u32> + use<> {
        self.rank_of(error).into_iter().chain(error.copied_by.clone())
    }

    fn rank_of_exit(&self, exit: &ExitMessage) -> Option<u32> {
        match (exit.local_rank, exit.task) {
            (Some(local_rank), _) => exit.rank.or((!self.is_multi_node).then_some(local_rank)),
            // A launcher that exits by itself says so, but a signal can end it before it has printed anything.
            (None, Some(task)) => {
                (!self.has_launcher && (exit.signal().is_none() || self.tasks_share_a_node)).then_some(task)
            }
            (None, None) => exit.rank.filter(|_| !self.has_launcher),
        }
    }

    pub fn host_of(&self, rank: u32) -> Option<String> {
        let is_own = |exit: &&ExitMessage| exit.host.is_some() && self.rank_of_exit(exit) == Some(rank);
        self.scan.ranks.get(&rank).or_else(|| self.scan.exits().find(is_own))?.host.clone()
    }

    /// What the log does say about a process whose rank is unknown.
    pub fn note_on(incident: &Incident) -> Option<String> {
        let of_exit = incident.exit.as_ref().and_then(|exit| exit.local_rank);
        if let Some(rank) = of_exit.or(incident.writer.local_rank) {
            return Some(format!(
                "it was local rank {rank} of its node; the log does not show its global rank"
            ));
        }
        let task = incident.writer.task.filter(|task| *task > 0)?;
        Some(format!("it was task {task}, which is not a rank if each task starts several workers"))
    }
}
