//! Writes `--report` exactly once: at the end, or from the latest draft if a signal ends the launcher.
//!
//! Outside an attempt a signal ends the process at once, because pre-flight, the examination of a failure
//! and the check before a restart can each wait a minute for a driver that hangs.

pub mod step;

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::model::source::Sourced;
use crate::report::json::{self, Draft, Run};
use crate::report::{self, Record, Reporter};
use crate::request::Request;
use crate::sys::signals;

type PendingReport = Option<(Sourced<PathBuf>, Draft)>;

/// The thread that writes the report holds this lock meanwhile.
static PENDING: Mutex<PendingReport> = Mutex::new(None);

/// From now on, a signal that ends the process first writes the latest draft.
pub fn write_on_signal(request: &Request) {
    if request.reporting.file.is_none() {
        return;
    }
    // The new thread inherits this mask. It must not take a signal that the main thread blocks to wait for it.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    if let Err(error) = signals::before_exit(write_draft) {
        tracing::debug!(%error, "a signal outside an attempt will leave no report");
    }
    let _ = mask.and_then(|mask| mask.thread_set_mask());
}

/// Replaces the draft. It gets the signal's exit code, not the record's.
pub fn draft(request: &Request, record: Record<'_>, run: Option<Run<'_>>) {
    if let Some(file) = &request.reporting.file {
        *lock() = Some((file.clone(), json::launch(record, run)));
    }
}

/// For when another launcher writes the report.
pub fn cancel_draft() {
    *lock() = None;
}

/// Writes the final report. A signal that arrives meanwhile waits for it.
pub fn write(request: &Request, reporter: &Reporter, record: Record<'_>, run: Option<Run<'_>>) {
    let mut pending = lock();
    *pending = None;
    if let Some(file) = &request.reporting.file
        && let Err(error) =
            report::file::write(file, &json::launch(record, run).with_exit_code(record.exit_code))
        && !record.findings.contains(&error)
    {
        reporter.findings([&error]);
    }
}

fn write_draft(exit_code: u8) {
    let mut pending = lock();
    if let Some((file, draft)) = pending.take()
        && let Err(error) = report::file::write(&file, &draft.with_exit_code(exit_code))
    {
        // The job's reporter may queue its text, and the process is about to exit.
        Reporter::default().findings([&error]);
    }
    // Keep the lock, so that the main thread blocks at its next update.
    std::mem::forget(pending);
}

fn lock() -> MutexGuard<'static, PendingReport> {
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
}
