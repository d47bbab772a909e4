//! The `srun` command line that starts one launcher on each node, with all of the job's resources there, and the
//! options for other steps.

use std::ffi::{OsStr, OsString};
use std::iter;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::model::finding::{Finding, codes};
use crate::placer::assignment::Dispatch;
use crate::placer::slurm::job::SlurmJob;
use crate::request::Request;

/// For a short step beside the job's own steps, which takes none of their resources.
pub const SIDE_STEP_OPTIONS: [&str; 7] = [
    "--overlap",
    "--gres=none",
    "--cpu-bind=none",
    "--mpi=none",
    "--export=ALL",
    // The node may not have our working directory.
    "--chdir=/",
    "--immediate=10",
];

/// The options for such a step with one task on this node.
pub fn side_step_on(node: &str, job_id: &str, step_name: &str) -> Vec<String> {
    let named =
        [format!("--jobid={job_id}"), format!("--nodelist={node}"), format!("--job-name={step_name}")];
    let fixed = SIDE_STEP_OPTIONS.into_iter().chain(["--nodes=1", "--ntasks=1", "--quiet"]);
    named.into_iter().chain(fixed.map(String::from)).collect()
}

codes! {
    /// The shell of `srun --pty` holds the job's GPUs, and a step can share them only by asking for the
    /// same number on every node. Use `salloc` or `sbatch` for an allocation whose nodes differ in size.
    UNEVEN_OVERLAP = "slurm-uneven-overlap", Shape, Job;
}

const FIXED_OPTIONS: [&str; 8] = [
    "--ntasks-per-node=1",
    "--cpu-bind=none",
    "--export=ALL",
    "--mpi=none",
    "--input=none",
    // These two override the cluster's defaults, because the launchers decide when to stop.
    "--kill-on-bad-exit=0",
    "--wait=0",
    // Another step may hold the allocation indefinitely.
    "--immediate=60",
];

/// Scripts read these variables, but `srun` would read them as options. They are removed for `srun` and set
/// again inside the step.
const RESTORED: [&str; 5] = [
    "SLURM_CPUS_PER_TASK",
    "SLURM_GPUS_PER_NODE",
    "SLURM_MEM_PER_CPU",
    "SLURM_MEM_PER_GPU",
    "SLURM_MEM_PER_NODE",
];

/// The two ways in which a step asks for GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuRequest {
    InAll(u32),
    PerNode(u32),
}

/// How to ask for the job's GPUs, given how many each of the step's nodes has.
///
/// Without an explicit request, the step of a `--gpus-per-task` job gets one GPU per node, and the step of
/// an `--exclusive` job gets none.
pub fn gpus(dispatch: &Dispatch, slurm: &SlurmJob, by_node: &[u32]) -> (Option<GpuRequest>, Option<Finding>) {
    let (Some(&least), Some(&most)) = (by_node.iter().min(), by_node.iter().max()) else {
        // `scontrol` did not answer, so assume that the other nodes have as many GPUs as this node.
        let is_whole_job = !dispatch.overlap && dispatch.hosts.len() == slurm.hosts.len();
        return (
            slurm
                .gpus_in_all
                .filter(|_| is_whole_job)
                .map(GpuRequest::InAll)
                .or(slurm.gpus_on_node.map(GpuRequest::PerNode)),
            None,
        );
    };
    if most == 0 {
        return (None, None);
    }
    if !dispatch.overlap {
        return (Some(GpuRequest::InAll(by_node.iter().copied().fold(0, u32::saturating_add))), None);
    }
    // A total together with `--overlap` silently gives the first node too few.
    let uneven = (least < most).then(|| {
        let message =
            format!("the nodes have {least} to {most} GPUs, but from this shell each can use only {least}");
        UNEVEN_OVERLAP.warning(message, "use `salloc` in place of `srun --pty`")
    });
    (Some(GpuRequest::PerNode(least)), uneven)
}

pub fn arguments(
    dispatch: &Dispatch,
    slurm: &SlurmJob,
    gpus: Option<GpuRequest>,
    launcher: &Path,
    request: &Request,
) -> Vec<OsString> {
    let nodes = dispatch.hosts.len();
    let mut words =
        vec![format!("--jobid={}", slurm.job_id), format!("--nodes={nodes}"), format!("--ntasks={nodes}")];
    words.extend((nodes < slurm.hosts.len()).then(|| format!("--nodelist={}", dispatch.hosts.join(","))));
    words.extend(dispatch.overlap.then(|| "--overlap".to_owned()));
    words.extend(dispatch.outlasts_nodes.then(|| "--no-kill".to_owned()));
    words.extend(gpus.map(|gpus| match gpus {
        GpuRequest::InAll(total) => format!("--gpus={total}"),
        GpuRequest::PerNode(each) => format!("--gres=gpu:{each}"),
    }));
    words.extend(FIXED_OPTIONS.map(String::from));
    let restore = |name: &&str| Some(format!("{name}={}", request.environment.non_empty(name)?));
    let mut variables: Vec<_> = RESTORED.iter().filter_map(restore).collect();
    // This variable is a launcher's only information about the number of GPUs on the other nodes.
    if let Some(GpuRequest::InAll(total)) = gpus {
        variables.push(format!("SLURM_GPUS={total}"));
    }
    // `env` would read a path that contains `=` as another variable.
    if !variables.is_empty() && !launcher.as_os_str().as_bytes().contains(&b'=') {
        words.push("/usr/bin/env".to_owned());
        words.append(&mut variables);
    }
    let command = iter::once(launcher.into()).chain(request.arguments.iter().cloned()).collect();
    words.into_iter().map(OsString::from).chain(escape_colon_arguments(command)).collect()
}

/// `srun` reads the argument `:` as the start of another command, in any position. So every argument gets
/// the prefix `_`, and a shell inside the step removes it.
fn escape_colon_arguments(command: Vec<OsString>) -> Vec<OsString> {
    if command.iter().all(|word| word != ":") {
        return command;
    }
    let script = r#"for word do shift; set -- "$@" "${word#_}"; done; exec "$@""#;
    let marked = command.into_iter().map(|word| [OsString::from("_"), word].join(OsStr::new("")));
    ["/bin/sh", "-c", script, "sh"].map(OsString::from).into_iter().chain(marked).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placer::slurm::job::samples::{self, BATCH};
    use crate::text::shell_line;

    fn job(changes: &str, overlap: bool) -> (Dispatch, SlurmJob, Request) {
        let environment = samples::environment(BATCH, changes);
        let dispatch =
            Dispatch { hosts: vec!["node1".into(), "node2".into()], overlap, outlasts_nodes: false };
        let arguments = ["check", "--", "echo", "a b"].map(OsString::from).into();
        (
            dispatch,
            samples::facts(&environment).unwrap(),
            Request { environment, arguments, ..Request::default() },
        )
    }

    #[test]
    fn the_step_asks_for_every_gpu_of_the_job() {
        for (changes, overlap, by_node, option, warns) in [
            ("", false, &[4, 2][..], Some(GpuRequest::InAll(6)), false),
            ("", false, &[0, 0], None, false),
            ("", true, &[4, 4], Some(GpuRequest::PerNode(4)), false),
            ("", true, &[4, 2], Some(GpuRequest::PerNode(2)), true),
            ("", false, &[], Some(GpuRequest::PerNode(4)), false),
            ("SLURM_GPUS=6", false, &[], Some(GpuRequest::InAll(6)), false),
        ] {
            let (dispatch, slurm, _) = job(changes, overlap);
            let (found, warning) = gpus(&dispatch, &slurm, by_node);
            assert_eq!((found, warning.is_some()), (option, warns), "{by_node:?}");
        }
    }

    #[test]
    fn our_own_arguments_are_repeated_on_the_chosen_nodes() {
        let (dispatch, slurm, request) = job("SLURM_JOB_NODELIST=node[1-3] SLURM_CPUS_PER_TASK=8", false);
        let line = shell_line(arguments(&dispatch, &slurm, None, Path::new("/bin/gpulaunch"), &request));
        assert!(
            line.starts_with("--jobid=17 --nodes=2 --ntasks=2 --nodelist=node1,node2 --ntasks-per-node=1")
        );
        assert!(
            line.ends_with("/usr/bin/env SLURM_CPUS_PER_TASK=8 /bin/gpulaunch check -- echo 'a b'"),
            "{line}"
        );
    }
}
