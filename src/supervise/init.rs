//! What PID 1 of a container must do: reap every orphan, such as those that `kubectl exec` leaves.
//!
//! A process cannot wait for unknown children without taking the statuses of its own. So PID 1 forks:
//! the child is the launcher, and the parent only reaps and forwards signals.

use std::mem::MaybeUninit;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus};

use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, Pid, fork, setpgid};

use crate::model::exit;

/// A terminal sends these to its whole foreground process group, so the launcher already has them.
const SENT_TO_GROUP: [i32; 6] =
    [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGWINCH];

/// Returns only in the launcher. If the fork fails, PID 1 itself is the launcher.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn fork_if_pid_1() {
    if process::id() != 1 {
        return;
    }
    let _ = SigSet::all().thread_set_mask();
    // SAFETY: the caller guarantees that this is the only thread.
    if let Ok(ForkResult::Parent { child }) = unsafe { fork() } {
        process::exit(serve(child).into());
    }
    let _ = SigSet::empty().thread_set_mask();
}

/// Returns the launcher's exit code.
fn serve(launcher: Pid) -> u8 {
    // A signal for the launcher's name or process group must not reach it a second time through us.
    let _ = prctl::set_name(c"gpu-init");
    let _ = setpgid(Pid::this(), Pid::this());
    loop {
        let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: both pointers outlive the call, and all zeroes are a valid `siginfo_t`.
        let (signal, sender) = unsafe {
            (libc::sigwaitinfo(SigSet::all().as_ref(), info.as_mut_ptr()), info.assume_init().si_code)
        };
        match signal {
            -1 => {}
            libc::SIGCHLD => {
                if let Some(exit_code) = reap(launcher) {
                    return exit_code;
                }
            }
            _ if sender == libc::SI_KERNEL && SENT_TO_GROUP.contains(&signal) => {}
            // SAFETY: `kill` has no preconditions. nix's wrapper cannot send a real-time signal.
            _ => drop(unsafe { libc::kill(launcher.as_raw(), signal) }),
        }
    }
}

/// Reaps every child that has ended. Returns the launcher's exit code if it is among them.
fn reap(launcher: Pid) -> Option<u8> {
    let mut raw = 0;
    loop {
        // SAFETY: `raw` outlives the call. nix's wrapper loses a death by a real-time signal.
        match unsafe { libc::waitpid(-1, &mut raw, libc::WNOHANG) } {
            ..=0 => return None,
            pid if pid == launcher.as_raw() => break,
            _ => {}
        }
    }
    let status = ExitStatus::from_raw(raw);
    let code = status.code().and_then(|code| code.try_into().ok());
    Some(code.or(status.signal().map(exit::for_signal)).unwrap_or(exit::FAILURE))
}
