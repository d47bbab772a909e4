//! SLURM as a placer and as a scheduler.
//!
//! [`job`] reads SLURM's description of the job. [`script`] assigns the role of the only launcher in an
//! allocation, and [`step`] assigns the role of a task of `srun`. [`commands`] runs `srun`, `scontrol` and
//! `scancel`.

mod commands;
mod grant;
pub mod job;
mod nodes;
mod script;
mod share;
mod spares;
mod step;

pub use self::commands::RunningSlurmJob;
use self::commands::job_end;
use self::job::{Place, SlurmJob, SlurmStep};
use super::assignment::{Assignment, Dispatch, Grant, RendezvousPlan, Role};
use super::flags;
use super::interface::{MaskCorrection, Placer, Requeue, Scheduler, StepEvent};
use crate::facts::gpu::Gpus;
use crate::facts::slurm::SlurmAllocation;
use crate::model::environment::Environment;
use crate::model::finding::{Finding, codes};
use crate::model::source::Sourced;
use crate::request::Request;

codes! {
    /// One of SLURM's variables is missing or malformed, so the job's nodes and tasks are not known.
    /// Usually a container or wrapper passed on only some of them. Pass on every `SLURM_*` variable, or
    /// unset `SLURM_JOB_ID` and describe the job with `--nnodes`, `--node-rank` and `--master-addr`.
    UNREADABLE = "slurm-unreadable", Cluster, Job;
}

impl Placer for SlurmJob {
    fn assign(&self, request: &Request, host_name: &str) -> Assignment {
        let assignment = match (&self.unreadable, &self.place) {
            (Some(problem), _) => flags::assign(request).with(UNREADABLE.error(
                format!("this is SLURM job {}, but {problem}", self.job_id),
                "pass on all of SLURM's variables, or `unset SLURM_JOB_ID` to launch without them",
            )),
            (None, Place::Task(step)) => step::assign(request, self, step),
            (None, _) => script::assign(request, self, host_name),
        };
        let starts_workers = matches!(assignment.role, Role::SingleNode | Role::MultiNode(_));
        Assignment { grant: Grant::of(request, self).filter(|_| starts_workers), ..assignment }
    }

    fn scheduler(&self) -> Option<&dyn Scheduler> {
        Some(self)
    }
}

impl SlurmJob {
    fn step(&self) -> Option<&SlurmStep> {
        if let Place::Task(step) = &self.place { Some(step) } else { None }
    }

    fn send_end(&self, kind: &str, exit_code: u8) -> bool {
        let address = self.step().and_then(|step| step.end_address.as_ref());
        address.is_none_or(|address| job_end::send(address, kind, exit_code))
    }
}

impl Scheduler for SlurmJob {
    fn allocation(&self) -> SlurmAllocation {
        let Self { job_id, node, gpus_on_node, gpu_ids, cpus_on_node, .. } = self.clone();
        SlurmAllocation { job_id, node, gpus_on_node, gpu_ids, cpus_on_node }
    }

    fn correct_mask(
        &self,
        grant: &Grant,
        mask: Option<&Sourced<String>>,
        gpus: &Gpus,
    ) -> Option<MaskCorrection> {
        grant::correct_mask(grant, mask, gpus)
    }

    fn start_launchers(
        &self,
        dispatch: &Dispatch,
        request: &Request,
        notify: &mut dyn FnMut(StepEvent),
    ) -> Result<u8, Finding> {
        commands::dispatch(dispatch, self, request, notify)
    }

    fn claim_end(&self, exit_code: u8) -> bool {
        self.send_end(job_end::CLAIM, exit_code)
    }

    fn send_exit_code(&self, exit_code: u8) {
        self.send_end(job_end::FINAL, exit_code);
    }

    fn check_recovery(&self, request: &Request, plan: &RendezvousPlan) -> Option<Finding> {
        let may_shrink = plan.min_launchers < plan.max_launchers && plan.recovery.max_restarts > 0;
        let step = self.step().filter(|_| may_shrink || request.rendezvous.spare_nodes.is_some())?;
        let script = commands::batch_script(&self.job_id, &request.environment).ok()?;
        spares::no_kill_missing(request, script.as_deref(), !step.dispatched)
    }

    fn exited_launchers(&self, plan: &RendezvousPlan, environment: &Environment) -> Vec<(u32, String)> {
        self.step().map(|step| commands::tasks::exited(self, step, plan, environment)).unwrap_or_default()
    }

    fn wait_for_output(&self) {
        commands::tasks::wait_for_output();
    }

    fn end_launchers(&self, environment: &Environment) {
        self.step().inspect(|step| commands::tasks::end_step(self, step, environment));
    }

    fn advise_on_bad_nodes(&self, request: &Request, nodes: &[String]) -> (Finding, Option<Requeue>) {
        commands::after_node_fault(request, self, nodes)
    }

    fn requeue(&self, requeue: Requeue, environment: &Environment) -> Result<(), Finding> {
        commands::requeue(self, requeue, environment)
    }
}
