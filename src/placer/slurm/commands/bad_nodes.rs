//! Decides how the next run of the job avoids the nodes that were faulty or lost.

use std::collections::BTreeSet;

use super::control::{self, ControlRecord};
use crate::model::finding::{Finding, codes};
use crate::placer::interface::Requeue;
use crate::placer::slurm::job::SlurmJob;
use crate::request::Request;
use crate::text::{count, join};

codes! {
    /// A node failed pre-flight, was lost while the job ran, or caused a rank's failure with a hardware fault.
    /// The job is not the cause. Submit again with the `--exclude=` that is shown, which keeps the nodes that the
    /// job already excluded, and tell the cluster's administrators.
    /// With `--requeue-bad-nodes N`, a batch job is requeued without those nodes, at most N times.
    pub(super) BAD_NODE = "slurm-bad-node", Cluster, Node;
}

pub fn after_node_fault(
    request: &Request,
    slurm: &SlurmJob,
    bad_hosts: &[String],
) -> (Finding, Option<Requeue>) {
    advise(request, slurm, bad_hosts, control::job(&slurm.job_id, &request.environment))
}

fn advise(
    request: &Request,
    slurm: &SlurmJob,
    bad_hosts: &[String],
    job: Result<ControlRecord, String>,
) -> (Finding, Option<Requeue>) {
    // The host names come from other launchers, so only the names in SLURM's node list are put into a
    // command.
    let bad: BTreeSet<_> = bad_hosts.iter().filter_map(|host| slurm.name_of(host)).collect();
    if bad.is_empty() {
        return (BAD_NODE.note("the node that is at fault is not part of this SLURM job", ""), None);
    }
    let before = job.as_ref().map(|job| job.hosts("ExcNodeList")).unwrap_or_default();
    let exclude =
        join(before.iter().map(String::as_str).chain(bad.iter().copied()).collect::<BTreeSet<_>>(), ",");
    let summary =
        format!("{} {} at fault, not the job", join(&bad, ", "), if bad.len() == 1 { "is" } else { "are" });
    let hint = format!("submit again with `--exclude={exclude}`");
    let limit = request.rendezvous.requeue_bad_nodes;
    if limit == 0 {
        return (BAD_NODE.note(summary, hint), None);
    }
    // Preemption restarts a job too, but only our requeues also add to the excluded nodes.
    let used = slurm.restarts.min(u32::try_from(before.len()).unwrap_or(u32::MAX));
    let obstacle = match job {
        Err(reason) => reason,
        Ok(job) if job.get("BatchFlag") == Some("0") => "only a batch job can be requeued".to_owned(),
        Ok(job) if job.get("Requeue") == Some("0") => "it was submitted without `--requeue`".to_owned(),
        Ok(job) if job.hosts("ReqNodeList").iter().any(|host| bad.contains(host.as_str())) => {
            "its `--nodelist` asks for a node that is at fault".to_owned()
        }
        Ok(_) if used >= limit => format!("`--requeue-bad-nodes` allows {}", count(limit, "requeue")),
        Ok(job) => {
            let job_id = job.array_task().unwrap_or_else(|| slurm.job_id.clone());
            let message = format!(
                "{summary}: requeueing job {job_id} with `--exclude={exclude}` ({} of {limit})",
                used + 1
            );
            return (BAD_NODE.note(message, ""), Some(Requeue { job_id, exclude }));
        }
    };
    (BAD_NODE.note(format!("{summary}; the job is not requeued: {obstacle}"), hint), None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placer::slurm::job::samples::{self, BATCH};

    fn advice(limit: u32, restarts: u32, bad: &str, job: Result<&str, &str>) -> (Finding, Option<Requeue>) {
        let slurm = SlurmJob { restarts, ..samples::facts(&samples::environment(BATCH, "")).unwrap() };
        let mut request = Request::default();
        request.rendezvous.requeue_bad_nodes = limit;
        advise(
            &request,
            &slurm,
            &[bad.into()],
            job.map(|job| ControlRecord(job.into())).map_err(String::from),
        )
    }

    #[test]
    fn the_exclusion_keeps_earlier_ones_and_uses_slurms_names() {
        let (finding, requeue) = advice(0, 0, "node2.example", Ok("ExcNodeList=node[7-8]"));
        assert_eq!(
            (finding.hint.as_str(), requeue),
            ("submit again with `--exclude=node2,node7,node8`", None)
        );
        assert_eq!(advice(0, 0, "node2", Err("no scontrol")).0.hint, "submit again with `--exclude=node2`");
        assert_eq!(advice(1, 0, "node2\nshutdown", Ok("")).1, None);
    }

    #[test]
    fn only_our_own_requeues_count_towards_the_limit() {
        let is_requeued = |restarts, job| advice(2, restarts, "node2", Ok(job)).1.is_some();
        assert!(is_requeued(1, "ExcNodeList=node7"));
        assert!(!is_requeued(2, "ExcNodeList=node[7-8]"));
        assert!(is_requeued(5, "ExcNodeList=(null)"));
        assert!(is_requeued(0, "ExcNodeList=node[5-9]"));
    }

    #[test]
    fn a_task_of_an_array_is_requeued_without_the_others() {
        let target = |job| advice(1, 0, "node2", Ok(job)).1.unwrap().job_id;
        assert_eq!(target("JobId=17 ArrayJobId=17 ArrayTaskId=2"), "17_2");
        assert_eq!(target("JobId=17"), "17");
    }

    #[test]
    fn the_reason_is_reported_if_a_job_cannot_be_requeued() {
        for (job, reason) in [
            (Ok("BatchFlag=0"), "only a batch job"),
            (Ok("BatchFlag=1 Requeue=0"), "without `--requeue`"),
            (Ok("ReqNodeList=node[1-2]"), "`--nodelist`"),
            (Err("cannot run `scontrol`"), "cannot run `scontrol`"),
        ] {
            let (finding, requeue) = advice(1, 0, "node2", job);
            assert!(requeue.is_none() && finding.message.contains(reason), "{}", finding.message);
        }
    }
}
