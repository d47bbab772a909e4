//! Requeues our own job, and excludes its bad nodes.
//!
//! Only a pending job can be updated, so the exclusion must be sent after the requeue, while SLURM is already ending
//! the job. SLURM can then kill this launcher and its children immediately, but the task of a step gets `KillWait`
//! after SIGTERM. So a step sends both requests.

use super::bad_nodes::BAD_NODE;
use super::control::{self, ControlRecord};
use super::{srun, tasks};
use crate::model::environment::Environment;
use crate::model::finding::Finding;
use crate::placer::interface::Requeue;
use crate::placer::slurm::job::SlurmJob;

/// `Incomplete` leaves a job alone that the user has just cancelled.
///
/// The wait for the update's reply is limited. If a cluster without accounting has lost a node of the job, the
/// controller accepts an update only after the job has ended, and it keeps a request for 5 s. A step can take 4 s
/// to end after its task, so the last request is sent just before the exit.
const SCRIPT: &str = r#"
trap '' TERM
scontrol requeue Incomplete "$1" || exit
for seconds in 1.5 1 0.3; do
    timeout -s KILL $seconds scontrol update JobId="$1" ExcNodeList="$2" && break
done
exit 0
"#;

pub fn requeue(slurm: &SlurmJob, requeue: Requeue, environment: &Environment) -> Result<(), Finding> {
    // A requeue also ends `srun`.
    tasks::wait_for_output();
    let script = ["-c", SCRIPT, "sh", &requeue.job_id, &requeue.exclude];
    if let Some(node) = &slurm.node {
        let options = srun::side_step_on(node, &slurm.job_id, "gpulaunch-requeue");
        let options = options.iter().map(String::as_str);
        let arguments: Vec<_> = options.chain(["--input=none", "/bin/sh"]).chain(script).collect();
        let result = control::run("srun", &arguments, environment);
        tracing::debug!(?result, "asked for the requeue in a step");
    }
    // The job's state tells whether the step has worked. The exit code of an aborted `srun` does not.
    if control::is_running(&slurm.job_id, environment) != Ok(false) {
        control::run("/bin/sh", &script, environment).map_err(|reason| not_requeued(&requeue, &reason))?;
    }
    // SLURM's SIGTERM can end the first query.
    let query = || control::job(&slurm.job_id, environment);
    confirm(&requeue, slurm.restarts, &query().or_else(|_| query()).unwrap_or_default())
}

fn confirm(requeue: &Requeue, restarts_before: u32, job: &ControlRecord) -> Result<(), Finding> {
    if job.get("Restarts") == Some(&restarts_before.to_string()) {
        return Err(not_requeued(requeue, "it was already ending"));
    }
    let Requeue { job_id, exclude } = requeue;
    let excluded = job.hosts("ExcNodeList");
    if exclude.split(',').all(|node| excluded.iter().any(|host| host == node)) {
        return Ok(());
    }
    let hint = format!(
        "when the job is pending, check `ExcNodeList` in `scontrol show job {job_id}`; if a node is missing, run \
         `scontrol update JobId={job_id} ExcNodeList={exclude}`"
    );
    Err(BAD_NODE.warning(format!("SLURM has not yet confirmed that job {job_id} excludes {exclude}"), hint))
}

fn not_requeued(Requeue { job_id, exclude }: &Requeue, reason: &str) -> Finding {
    let hint = format!("submit again with `--exclude={exclude}`");
    BAD_NODE.warning(format!("job {job_id} was not requeued: {reason}"), hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_restart_with_every_exclusion_is_a_success() {
        let requeue = Requeue { job_id: "17".into(), exclude: "node2,node3".into() };
        let unconfirmed = Some("SLURM has not yet confirmed that job 17 excludes node2,node3");
        for (job, expected) in [
            ("Restarts=2 ExcNodeList=node[2-3]", None),
            ("Restarts=2 ExcNodeList=node3", unconfirmed),
            ("", unconfirmed),
            ("Restarts=1 ExcNodeList=(null)", Some("job 17 was not requeued: it was already ending")),
        ] {
            let warning = confirm(&requeue, 1, &ControlRecord(job.into())).err();
            assert_eq!(warning.as_ref().map(|warning| warning.message.as_str()), expected, "{job}");
        }
    }
}
