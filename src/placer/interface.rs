//! The interfaces of a placer and of a scheduler.

use super::assignment::{Assignment, Dispatch, Grant, RendezvousPlan};
use crate::facts::gpu::{Driver, Gpus};
use crate::facts::slurm::SlurmAllocation;
use crate::model::environment::Environment;
use crate::model::finding::Finding;
use crate::model::source::Sourced;
use crate::request::Request;

/// The program or person that started this launcher and the others of its job.
pub trait Placer {
    /// Decides this launcher's role, before any GPU is examined.
    fn assign(&self, request: &Request, host_name: &str) -> Assignment;

    /// Present if this placer also owns the nodes.
    fn scheduler(&self) -> Option<&dyn Scheduler> {
        None
    }
}

pub trait Scheduler {
    fn allocation(&self) -> SlurmAllocation;

    /// A mask that selects exactly the granted GPUs, if `mask` does not. `gpus` were probed with `mask`
    /// set.
    fn correct_mask(
        &self,
        grant: &Grant,
        mask: Option<&Sourced<String>>,
        gpus: &Gpus,
    ) -> Option<MaskCorrection>;

    /// Runs our own command line on each node, waits for it, and returns the job's exit code. Call this from the
    /// main thread: the launchers are ended when the calling thread ends.
    fn start_launchers(
        &self,
        dispatch: &Dispatch,
        request: &Request,
        notify: &mut dyn FnMut(StepEvent),
    ) -> Result<u8, Finding>;

    /// Call this before sending the job's last event. False if the launcher that has called
    /// [`Self::start_launchers`] has already sent it.
    fn claim_end(&self, exit_code: u8) -> bool;

    /// The coordinator's launcher sends the job's exit code to that launcher, if there is one.
    fn send_exit_code(&self, exit_code: u8);

    /// What would keep the job from continuing after the loss of a node.
    fn check_recovery(&self, request: &Request, plan: &RendezvousPlan) -> Option<Finding>;

    /// The rank and host of the launchers that are known to have exited. Only the first launcher learns
    /// about all others, and they learn only about the first. This takes seconds.
    fn exited_launchers(&self, plan: &RendezvousPlan, environment: &Environment) -> Vec<(u32, String)>;

    /// Gives this launcher's latest output a short, fixed time to reach the job's log. Once any task was killed
    /// by a signal, `srun` drops the output that has not arrived when the last task exits.
    fn wait_for_output(&self);

    /// Sends SIGTERM to all launchers of the job, including this one.
    fn end_launchers(&self, environment: &Environment);

    /// How to avoid these nodes, and the requeue to request after all output has been printed.
    fn advise_on_bad_nodes(&self, request: &Request, nodes: &[String]) -> (Finding, Option<Requeue>);

    /// The scheduler ends the job, and can kill this process before the call returns.
    fn requeue(&self, requeue: Requeue, environment: &Environment) -> Result<(), Finding>;
}

/// What happens while [`Scheduler::start_launchers`] waits.
pub enum StepEvent {
    Warning(Finding),
    /// This signal ends the job, and is about to be passed on.
    Ending(i32),
    /// No launcher had been started when the signal came.
    CancelledBeforeStart,
    /// The job ends with this exit code, and the launchers will not send their event about that.
    EndNotReported(u8),
}

pub struct MaskCorrection {
    pub mask: Sourced<String>,
    /// What the driver shows under the new mask.
    pub visible: Driver,
    pub finding: Finding,
}

#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub struct Requeue {
    pub(super) job_id: String,
    /// The nodes to avoid, separated by commas.
    pub(super) exclude: String,
}
