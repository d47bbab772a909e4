//! The `--report` of a launch that a signal ends outside an attempt: in pre-flight, while a failure is
//! looked into, or between restarts. Each can wait a minute for a sick driver.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::model::source::Sourced;
use crate::report::json::{self, Draft, Run};
use crate::report::{self, Record};
use crate::request::Request;
use crate::supervise::signals;

type Pending = Option<(Sourced<PathBuf>, Draft)>;

/// Whoever writes the report holds this meanwhile.
static PENDING: Mutex<Pending> = Mutex::new(None);

pub fn prepare(request: &Request) {
    if request.reporting.file.is_some()
        && let Err(error) = signals::before_exit(write)
    {
        tracing::debug!(%error, "a signal outside an attempt will leave no report");
    }
}

/// Notes how things stand. The record's exit code gives way to the signal's.
pub fn keep(request: &Request, record: Record<'_>, run: Option<Run<'_>>) {
    if let Some(file) = &request.reporting.file {
        *lock() = Some((file.clone(), json::launch(record, run)));
    }
}

/// The report is no longer a signal's to write. Its exit waits for as long as the result is held.
pub fn withdraw() -> impl Sized {
    let mut pending = lock();
    *pending = None;
    pending
}

fn write(exit_code: u8) {
    let mut pending = lock();
    if let Some((file, draft)) = pending.take()
        && let Err(failure) = report::file::write(&file, &draft.with_exit_code(exit_code))
    {
        report::to_stderr(&report::findings::in_launch([&failure], false));
    }
    // The launch goes on until the exit, and must get no further than its next word with us.
    std::mem::forget(pending);
}

fn lock() -> MutexGuard<'static, Pending> {
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
}
