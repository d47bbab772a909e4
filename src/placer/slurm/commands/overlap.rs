//! Runs a command beside a SLURM job's own steps, from any host of the cluster.

use std::process::Command;

use nix::unistd::geteuid;

use super::control::{self, ControlRecord};
use super::srun::side_step_on;
use crate::model::environment::Environment;
use crate::text::printable;

/// A running job of this user.
#[derive(Debug, PartialEq, Eq)]
pub struct RunningSlurmJob {
    /// As in `SLURM_JOB_ID`, also for a task of an array.
    pub id: String,
    /// The nodes of each of its steps.
    pub steps: Vec<Vec<String>>,
}

impl RunningSlurmJob {
    /// `name` is a job's id, or an array's task such as `17_3`. `Ok(None)` if SLURM does not know it.
    pub fn find(name: &str, environment: &Environment) -> Result<Option<Self>, String> {
        let is_id = name.split('_').all(|part| part.parse::<u32>().is_ok());
        if !is_id || which::which("scontrol").is_err() {
            return Ok(None);
        }
        let jobs = match control::show("job", name, environment) {
            Err(problem) if problem.contains("Invalid job id") => return Ok(None),
            jobs => jobs?,
        };
        let Some(id) = running_id(&jobs, name, geteuid().as_raw())? else { return Ok(None) };
        let steps = control::show("step", &id, environment)?;
        let steps = steps.iter().map(|step| step.hosts("NodeList")).filter(|hosts| !hosts.is_empty());
        Ok(Some(Self { id, steps: steps.collect() }))
    }

    /// An `srun` that lacks only the command to run on this node.
    pub fn srun(&self, node: &str, step_name: &str, environment: &Environment) -> Command {
        let mut srun = control::command("srun", environment);
        srun.args(side_step_on(node, &self.id, step_name));
        srun
    }
}

fn running_id(jobs: &[ControlRecord], name: &str, user: u32) -> Result<Option<String>, String> {
    let is_named =
        |job: &&ControlRecord| job.get("JobId") == Some(name) || job.array_task().as_deref() == Some(name);
    let Some(job) = jobs.iter().find(is_named) else { return Ok(None) };
    match (job.get("UserId"), job.get("JobState")) {
        (Some(owner), _) if !owner.ends_with(&format!("({user})")) => {
            Err(format!("SLURM job {name} belongs to another user"))
        }
        (_, Some(state)) if state != "RUNNING" => {
            Err(format!("SLURM job {name} is not running: its state is {}", printable(state)))
        }
        _ => Ok(job.get("JobId").map(str::to_owned)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_running_job_of_this_user_is_found() {
        let jobs = [
            "JobId=18 ArrayJobId=17 ArrayTaskId=0 UserId=ada(1000) JobState=RUNNING",
            "JobId=17 ArrayJobId=17 ArrayTaskId=1 UserId=ada(1000) JobState=PENDING",
        ]
        .map(|line| ControlRecord(line.to_owned()));
        assert_eq!(running_id(&jobs, "17_0", 1000), Ok(Some("18".to_owned())));
        assert_eq!(running_id(&jobs, "17_2", 1000), Ok(None));
        assert!(running_id(&jobs, "17", 1000).unwrap_err().contains("PENDING"));
        assert!(running_id(&jobs, "18", 100).unwrap_err().contains("another user"));
    }
}
