//! Requeues our own job, and excludes its bad nodes.
//!
//! Only a pending job can be updated, so the exclusion must be sent after the requeue, while SLURM is already ending
//! the job. SLURM can then kill this launcher and its children immediately, but the task of a step gets `KillWait`
//! after SIGTERM. So a step sends both requests.

use super::bad_nodes::BAD_NODE;
use super::{control, srun, tasks};
use crate::model::environment::Environment;
use crate::model::finding::Finding;
use crate::placer::interface::Requeue;
use crate::placer::slurm::job::SlurmJob;

/// It does not wait for the reply to the update. If a cluster without accounting has lost a node of the job, the
/// controller accepts the update only after the job has ended, and it keeps the request for 5 s.
const SCRIPT: &str = r#"
trap '' TERM
scontrol requeue "$1" || exit
scontrol update JobId="$1" ExcNodeList="$2" >/dev/null 2>&1 &
sleep 2
"#;

pub fn requeue(slurm: &SlurmJob, requeue: Requeue, environment: &Environment) -> Result<(), Finding> {
    // A requeue also ends `srun`.
    tasks::wait_for_output();
    let Requeue { job_id, exclude } = requeue;
    let script = ["-c", SCRIPT, "sh", &job_id, &exclude];
    if let Some(node) = &slurm.node {
        let options = srun::side_step_on(node, &slurm.job_id, "gpulaunch-requeue");
        let options = options.iter().map(String::as_str);
        let arguments: Vec<_> = options.chain(["--input=none", "/bin/sh"]).chain(script).collect();
        let result = control::run("srun", &arguments, environment);
        tracing::debug!(?result, "asked for the requeue in a step");
    }
    // The job's state tells whether the step has worked. The exit code of an aborted `srun` does not.
    if control::is_running(&slurm.job_id, environment) != Ok(false) {
        control::run("/bin/sh", &script, environment).map_err(|reason| {
            let message = format!("job {job_id} was not requeued: {reason}");
            BAD_NODE.warning(message, format!("submit again with `--exclude={exclude}`"))
        })?;
    }
    let excluded = control::job(&slurm.job_id, environment).unwrap_or_default().hosts("ExcNodeList");
    if exclude.split(',').all(|node| excluded.iter().any(|host| host == node)) {
        return Ok(());
    }
    Err(BAD_NODE.warning(
        format!("SLURM has not confirmed that job {job_id} now excludes {exclude}"),
        format!("while the job is pending, run `scontrol update JobId={job_id} ExcNodeList={exclude}`"),
    ))
}
