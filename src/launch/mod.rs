//! The steps of a launch or a check, in order. The decisions are made elsewhere.

mod alone;
mod ending;
mod interim;
mod member;
mod preflight;
pub mod restart;
mod running;
mod smoke;
mod store;
mod watch;

use self::preflight::Preflight;
use crate::cli::Job;
use crate::facts::{self, slurm::Slurm};
use crate::model::environment::Environment;
use crate::model::exit;
use crate::model::finding::{self, Finding, Topic};
use crate::placer::{self, Dispatch, Role};
use crate::report::Record;
use crate::request::Request;
use crate::{accelerate, report, scheduler, supervise};

pub fn run(job: Job, environment: Environment) -> u8 {
    supervise::prepare_process();
    let file = job.config_file(|| accelerate::default_config(&environment));
    let config = file.as_ref().map(|file| accelerate::read(&file.path)).transpose();
    let (request, mut findings) =
        job.request(file, config.as_ref().ok().and_then(Option::as_ref), environment);

    let slurm = facts::slurm::look(&request.environment);
    let mut part = placer::decide(&request, slurm.as_ref(), &facts::host::name());
    findings.append(&mut part.findings);
    tracing::debug!(role = ?part.role, "took our part");
    // No `--allow` applies to this: the job would run without its settings.
    let unreadable = config.err();
    match (&part.role.clone(), &slurm) {
        (Role::MultiNode(meeting), _) => {
            interim::prepare(&request);
            // Under `srun` the launchers share the file.
            if !meeting.placer.merges_output || meeting.is_coordinator == Some(true) {
                interim::keep(&request, Record { findings: &findings, ..Record::default() }, None);
            }
            // The file may be missing on this node alone, and then the others must hear of it.
            let mut preflight = Preflight::run(request, slurm, part, findings);
            preflight.findings.extend(unreadable);
            member::run(preflight, meeting)
        }
        _ if unreadable.is_some() => ending::unexamined(&request, unreadable.as_slice()),
        (Role::Dispatcher(step), Some(slurm)) => dispatch(&request, step, slurm, findings),
        // The launchers that form the job say why.
        (Role::Idle, _) => exit::SUCCESS,
        _ => {
            interim::prepare(&request);
            interim::keep(&request, Record { findings: &findings, ..Record::default() }, None);
            alone::run(Preflight::run(request, slurm, part, findings))
        }
    }
}

/// Prints findings while no supervisor has the output.
fn say<'a>(request: &Request, findings: impl IntoIterator<Item = &'a Finding>) {
    report::to_stderr(&report::findings::in_launch(findings, request.reporting.quiet));
}

/// The launchers that `srun` starts check their own nodes, and write the report.
fn dispatch(request: &Request, step: &Dispatch, slurm: &Slurm, findings: Vec<Finding>) -> u8 {
    let findings = request.preflight.policy.apply(findings);
    if finding::refusal(&findings).is_some() {
        return ending::unexamined(request, &findings);
    }
    // They will repeat what there is to say of the config, but cannot see the allocation as we do.
    say(request, findings.iter().filter(|finding| finding.topic != Topic::Config));
    scheduler::dispatch(step, slurm, request, &mut |finding| say(request, [&finding]))
        .unwrap_or_else(|refusal| ending::unexamined(request, &[refusal]))
}
