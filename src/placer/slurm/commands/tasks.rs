//! Our own step: finds its tasks that have exited, and ends it.
//!
//! SLURM reports the end of a task only to `srun`, and to `scontrol listpids` on the task's node. So that
//! command is run on the nodes, in a short step beside ours.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::thread;
use std::time::Duration;

use super::control;
use super::srun::SIDE_STEP_OPTIONS;
use crate::model::environment::Environment;
use crate::placer::assignment::RendezvousPlan;
use crate::placer::slurm::job::{SlurmJob, SlurmStep};

const OPTIONS: [&str; 3] = ["--job-name=gpulaunch-tasks", "--ntasks-per-node=1", "--input=none"];

/// The running tasks of each node that has answered: their numbers on the node, and in the step.
type RunningTasks<'a> = BTreeMap<&'a str, BTreeMap<u32, u32>>;

/// The rank and host of each launcher whose task has exited. A task other than the first asks only about
/// the first. Empty if SLURM gives no clear answer.
pub fn exited(
    slurm: &SlurmJob,
    step: &SlurmStep,
    plan: &RendezvousPlan,
    environment: &Environment,
) -> Vec<(u32, String)> {
    // The other tasks of the step are idle, or form another job.
    if plan.max_launchers + plan.recovery.spare_launchers != step.tasks.iter().sum::<u32>() {
        return Vec::new();
    }
    let is_asked = |node: &usize| step.task == 0 || [0, step.node].contains(node);
    let hosts: Vec<_> =
        (0..step.hosts.len()).filter(is_asked).map(|node| step.hosts[node].as_str()).collect();
    let script = format!(r#"scontrol listpids {}.{} | sed "s/^/$SLURMD_NODENAME /""#, slurm.job_id, step.id);
    let options = [
        format!("--jobid={}", slurm.job_id),
        format!("--nodelist={}", hosts.join(",")),
        format!("--nodes={}", hosts.len()),
        format!("--ntasks={}", hosts.len()),
    ];
    let arguments: Vec<_> = options
        .iter()
        .map(String::as_str)
        .chain(SIDE_STEP_OPTIONS)
        .chain(OPTIONS)
        .chain(["/bin/sh", "-c", &script])
        .collect();
    let listing = control::run("srun", &arguments, environment);
    tracing::debug!(?listing, "asked for the running tasks");
    missing_from(&running(&listing.unwrap_or_default()), step, !plan.expected_hosts.is_empty())
}

/// Each line has a node's name, and then `PID JOBID STEPID LOCALID GLOBALID` or the values of these.
fn running(listing: &str) -> RunningTasks<'_> {
    let mut nodes = RunningTasks::new();
    for line in listing.lines() {
        let [host, _, _, _, local, global] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            continue;
        };
        nodes.entry(host).or_default().extend(local.parse::<u32>().ok().zip(global.parse::<u32>().ok()));
    }
    nodes
}

/// If the launchers are not `ranked_by_node`, their ranks are the tasks' numbers in the step.
fn missing_from(running: &RunningTasks<'_>, step: &SlurmStep, ranked_by_node: bool) -> Vec<(u32, String)> {
    let has_exited = |host: &str, local| running.get(host).map(|tasks| !tasks.contains_key(&local));
    // An answer that lacks this task cannot be trusted.
    if has_exited(&step.hosts[step.node], step.local_task) != Some(false) {
        return Vec::new();
    }
    let tasks = iter::zip(&step.hosts, &step.tasks)
        .flat_map(|(host, &tasks)| (0..tasks).map(move |task| (host, task)));
    let asked = (0..).zip(tasks).take(if step.task == 0 { usize::MAX } else { 1 });
    let exited = asked.filter(|(_, (host, local))| has_exited(host, *local) == Some(true));
    let exited = exited.map(|(rank, (host, _))| (rank, host.clone()));
    if ranked_by_node || step.task > 0 {
        return exited.collect();
    }
    let numbers: BTreeSet<_> = running.values().flat_map(BTreeMap::values).collect();
    let unlisted = (0..).filter(|number| !numbers.contains(number));
    if running.len() < step.hosts.len() {
        return Vec::new();
    }
    exited.zip(unlisted).map(|((_, host), rank)| (rank, host)).collect()
}

/// SLURM does not tell when `srun` has received a task's output. TCP can hold it back for 200 ms.
pub fn wait_for_output() {
    thread::sleep(Duration::from_millis(300));
}

/// Sends SIGTERM to all tasks of the step.
pub fn end_step(slurm: &SlurmJob, step: &SlurmStep, environment: &Environment) {
    let name = format!("{}.{}", slurm.job_id, step.id);
    let result = control::run("scancel", &["--signal=TERM", &name], environment);
    tracing::debug!(?result, "asked to end the step");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_answer_shows_that_a_task_has_exited() {
        let (a, b) = ("a PID JOBID STEPID LOCALID GLOBALID\n", "b PID JOBID STEPID LOCALID GLOBALID\n");
        let first_node = format!("{a}a 70 17 0 0 0\na 71 17 0 1 1\na 72 17 0 - -\n");
        for (listing, task, ranked_by_node, expected) in [
            (format!("{first_node}{b}b 80 17 0 0 2\nb 81 17 0 1 3"), 0, true, ""),
            (format!("{first_node}{b}b 80 17 0 0 2"), 0, true, "b:3"),
            (format!("{first_node}{b}"), 0, true, "b:2 b:3"),
            (first_node.clone(), 0, true, ""),
            (format!("{a}{b}"), 0, true, ""),
            (format!("{a}a 70 17 0 0 0\na 71 17 0 1 2\n{b}b 81 17 0 1 3"), 0, false, "b:1"),
            (format!("{a}a 70 17 0 0 0"), 0, false, ""),
            (format!("{a}{b}b 80 17 0 0 2"), 2, true, "a:0"),
            (format!("{a}a 70 17 0 0 0\n{b}b 80 17 0 0 2"), 2, true, ""),
        ] {
            let (hosts, tasks) = (vec!["a".into(), "b".into()], vec![2, 2]);
            let step = SlurmStep { hosts, tasks, task, node: task as usize / 2, ..SlurmStep::default() };
            let exited = missing_from(&running(&listing), &step, ranked_by_node);
            let found: Vec<_> = exited.iter().map(|(rank, host)| format!("{host}:{rank}")).collect();
            assert_eq!(found.join(" "), expected, "{listing}");
        }
    }
}
