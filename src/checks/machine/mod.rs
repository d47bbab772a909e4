//! The environment, the host, the command and its Python.

mod allocator;
mod command;
mod cpus;
mod deepspeed;
mod interfaces;
mod interpreter;
mod limits;
mod nesting;
mod port;
mod spelling;
mod torch;
mod values;

pub use self::port::port_taken;
use super::Case;
use crate::model::finding::Severity;
use crate::placer::Role;
use crate::text::{printable, shell_word};

pub const CHECKS: &[super::Check] = &[
    command::can_start,
    nesting::another_launcher,
    deepspeed::file,
    interpreter::outside_the_environment,
    torch::build,
    torch::shadowed_libraries,
    spelling::misspelt,
    values::rejected,
    allocator::settings,
    interfaces::nccl,
    interfaces::gloo,
    limits::shared_memory,
    limits::locked_memory,
    limits::open_files,
    cpus::too_few,
    cpus::binding,
];

/// Whether the workers would run on this host, so that what is seen here is about them.
fn runs_here(case: Case<'_>) -> bool {
    case.request.preflight.assume_gpus.is_none() && !matches!(case.plan.part.role, Role::Dispatcher(_))
}

fn uses_torch(case: Case<'_>) -> bool {
    case.facts.program.as_ref().is_some_and(|program| program.uses_torch)
}

fn has_several_ranks(case: Case<'_>) -> bool {
    case.plan.workers.value > 1 || case.plan.part.role != Role::SingleNode
}

/// A job is refused only where we can see that it would run into the problem.
fn error_if(is_certain: bool) -> Severity {
    if is_certain { Severity::Error } else { Severity::Warning }
}

/// What only CUDA or NCCL would trip over is no more than a note to a job on CPUs.
fn on_gpus_only(case: Case<'_>, severity: Severity) -> Severity {
    if case.plan.on_gpus { severity } else { Severity::Note }
}

/// A path or a value as it would be typed in a shell.
fn typed(word: impl AsRef<std::ffi::OsStr>) -> String {
    printable(&shell_word(word))
}
