//! Runs SLURM's commands, and parses the output of `scontrol` for jobs, steps and nodes.

use std::process::Command;
use std::time::Duration;

use crate::model::environment::Environment;
use crate::placer::slurm::job::lists;
use crate::text::printable;

/// SLURM's commands take variables with these prefixes as options.
const OPTION_PREFIXES: [&str; 5] = ["SLURM_", "SLURMD_", "SRUN_", "SCANCEL_", "SCONTROL_"];

/// Prefixes, after `SLURM_`, of the variables that only locate the cluster or describe the job.
const KEPT_PREFIXES: [&str; 22] = [
    "ARRAY_",
    "CLUSTER_NAME",
    "CONF",
    "HET_SIZE",
    "JOBID",
    "JOB_ACCOUNT",
    "JOB_END_TIME",
    "JOB_GID",
    "JOB_ID",
    "JOB_NAME",
    "JOB_PARTITION",
    "JOB_QOS",
    "JOB_START_TIME",
    "JOB_UID",
    "JOB_USER",
    "JWT",
    "RESTART_COUNT",
    "SACK_SOCKET",
    "SCRATCH",
    "SUBMIT_",
    "TMPDIR",
    "WORKING_CLUSTER",
];

/// One of SLURM's commands, without the inherited variables that it would read as options.
pub fn command(name: &str, environment: &Environment) -> Command {
    let mut command = Command::new(name);
    for variable in environment.names().filter(|name| acts_as_option(name)) {
        command.env_remove(variable);
    }
    // `srun` reads `SLURM_WORKING_CLUSTER` itself.
    command.args(
        remote_cluster(environment).filter(|_| name != "srun").map(|name| format!("--clusters={name}")),
    );
    command
}

/// The cluster of a `salloc --clusters` shell. Before 23.11 SLURM also sets the variable on a job's nodes. The job is
/// local there, and `--clusters` would need an accounting database, which not every cluster has.
fn remote_cluster(environment: &Environment) -> Option<String> {
    let is_on_node = environment.contains("SLURMD_NODENAME") || environment.contains("SLURM_PROCID");
    let address = environment.non_empty("SLURM_WORKING_CLUSTER").filter(|_| !is_on_node)?;
    Some(address.split_once(':')?.0.to_owned())
}

fn acts_as_option(variable: &str) -> bool {
    let is_kept = |rest: &str| KEPT_PREFIXES.iter().any(|start| rest.starts_with(start));
    OPTION_PREFIXES.iter().any(|prefix| variable.starts_with(prefix))
        && !variable.strip_prefix("SLURM_").is_some_and(is_kept)
}

/// Runs a command and waits for it. The error text is written to follow a colon in a message.
pub fn run(name: &str, arguments: &[&str], environment: &Environment) -> Result<String, String> {
    let output = command(name, environment).args(arguments).output();
    let output = output.map_err(|error| format!("cannot run `{name}`: {error}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    Err(format!("`{name}` failed: {}", printable(stderr.lines().next().unwrap_or("no reason given"))))
}

/// One job, step or node, as a line of `Key=value` words.
#[derive(Debug, Default)]
pub struct ControlRecord(pub String);

/// `scontrol show KIND NAME`
pub fn show(kind: &str, name: &str, environment: &Environment) -> Result<Vec<ControlRecord>, String> {
    let text = run("scontrol", &["--oneliner", "--details", "show", kind, name], environment)?;
    Ok(text.lines().map(|line| ControlRecord(line.to_owned())).collect())
}

/// The record of only this job. For the id of an array's last task, `scontrol` also lists all other tasks.
pub fn job(id: &str, environment: &Environment) -> Result<ControlRecord, String> {
    let found = show("job", id, environment)?.into_iter().find(|job| job.get("JobId") == Some(id));
    found.ok_or_else(|| format!("`scontrol` does not know job {id}"))
}

pub fn is_running(id: &str, environment: &Environment) -> Result<bool, String> {
    job(id, environment).map(|job| job.get("JobState") == Some("RUNNING"))
}

/// `None` if the job has no batch script.
pub fn batch_script(id: &str, environment: &Environment) -> Result<Option<String>, String> {
    if job(id, environment)?.get("BatchFlag") == Some("0") {
        return Ok(None);
    }
    run("scontrol", &["write", "batch_script", id, "-"], environment).map(Some)
}

/// The time between SIGTERM and SIGKILL, when SLURM ends a job.
pub fn kill_wait(environment: &Environment) -> Option<Duration> {
    let config = run("scontrol", &["show", "config"], environment).ok()?;
    let value = config.lines().find_map(|line| line.strip_prefix("KillWait"))?;
    value.split_whitespace().find_map(|word| word.parse().ok()).map(Duration::from_secs)
}

impl ControlRecord {
    fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split_whitespace().filter_map(|word| word.split_once('='))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.fields()
            .find(|(name, _)| *name == key)
            .map(|(_, value)| value)
            .filter(|value| *value != "(null)")
    }

    /// The name of only this job, if it is a task of an array. Its job id may refer to the whole array.
    pub fn array_task(&self) -> Option<String> {
        Some(format!("{}_{}", self.get("ArrayJobId")?, self.get("ArrayTaskId")?))
    }

    pub fn hosts(&self, key: &str) -> Vec<String> {
        self.get(key).and_then(|list| lists::hosts(list).ok()).unwrap_or_default()
    }

    /// A job's GPUs on each of its nodes.
    pub fn gpus_by_host(&self) -> Vec<(String, u32)> {
        let (mut found, mut group) = (Vec::new(), Vec::new());
        for (key, value) in self.fields() {
            match key {
                "Nodes" => group = lists::hosts(value).unwrap_or_default(),
                "GRES" => found.extend(group.drain(..).map(|host| (host, gpus_among(value)))),
                _ => {}
            }
        }
        found
    }
}

/// Counts the GPUs in `gpu:a100:2(IDX:0,2),gpu:v100:1(IDX:3),nic:1`.
fn gpus_among(resources: &str) -> u32 {
    let gpus = resources.split(',').filter_map(|resource| resource.strip_prefix("gpu:"));
    let counts = gpus.filter_map(|gpu| gpu.split('(').next()?.rsplit(':').next()?.parse().ok());
    counts.fold(0, u32::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_lists_its_gpus_node_by_node() {
        let job = ControlRecord(
            "JobId=2 ExcNodeList=(null) NumNodes=4 JOB_GRES=gpu:11   Nodes=n[1-2] CPU_IDs=0 GRES=gpu:4(IDX:0-3) \
             Nodes=n3 Mem=0 GRES=gpu:a100:2(IDX:0,2),gpu:v100:1(IDX:3),nic:1 Nodes=n4 GRES= MinCPUsNode=1"
                .into(),
        );
        let expected =
            [("n1", 4), ("n2", 4), ("n3", 3), ("n4", 0)].map(|(host, gpus)| (host.to_owned(), gpus));
        assert_eq!(job.gpus_by_host(), expected);
        assert_eq!((job.get("JobId"), job.get("ExcNodeList")), (Some("2"), None));
    }

    #[test]
    fn options_are_removed_and_descriptions_kept() {
        let removed =
            ["SLURM_NTASKS", "SLURM_EXPORT_ENV", "SLURM_JOB_NUM_NODES", "SLURMD_NODENAME", "SRUN_DEBUG"];
        assert!(removed.into_iter().all(acts_as_option));
        assert!(
            !["SLURM_CONF", "SLURM_ARRAY_TASK_ID", "SLURM_TMPDIR", "PATH"].into_iter().any(acts_as_option)
        );
    }
}
