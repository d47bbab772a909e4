//! The launcher's own signals.
//!
//! These are handlers and not a blocked mask, for two reasons: every child would inherit a mask, and
//! a handler can end the process whatever its threads are waiting for.

use std::ffi::{c_int, c_void};
use std::io::{self, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, raise, sigaction};
use nix::sys::time::TimeValLike;
use nix::time::{ClockId, clock_gettime};
use nix::unistd;

use crate::model::exit;

/// These end the job, as do those of `--signals-to-handle`.
pub const ENDING: [Signal; 4] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT];
/// These are passed on to the workers, and the job continues.
pub const FORWARDED: [Signal; 2] = [SIGUSR1, SIGUSR2];
pub const JOB_CONTROL: [Signal; 3] = [SIGTSTP, SIGCONT, SIGWINCH];
/// A handler that returns from one of these causes the same fault again.
const FAULTS: [Signal; 4] = [SIGSEGV, SIGBUS, SIGFPE, SIGILL];

/// SLURM sends SIGTERM twice. The second must not interrupt the report of a job that the first ended.
const DUPLICATE_WINDOW_MILLISECONDS: i64 = 1000;
/// A file system that hangs must not prevent the exit.
const EXIT_HOOK_TIMEOUT: Duration = Duration::from_secs(5);

/// The read end and the write end of the channel from the signal handler to the listener.
static PIPE: OnceLock<(OwnedFd, OwnedFd)> = OnceLock::new();
static LISTENING: AtomicBool = AtomicBool::new(false);
static DEFERRING: AtomicBool = AtomicBool::new(false);
/// One bit for each signal that ends the process while there is no listener.
static ENDS: AtomicU64 = AtomicU64::new(0);
static DUPLICATE_UNTIL: AtomicI64 = AtomicI64::new(0);
/// From the handler to the thread of [`before_exit`].
static EXIT_HOOK: OnceLock<PipeWriter> = OnceLock::new();
static IS_EXITING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceivedSignal {
    pub signal: Signal,
    pub source: SignalSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalSource {
    /// A key such as Ctrl-C, or a hang-up.
    Terminal,
    Process,
    /// Another launcher of the job got it.
    OtherLauncher,
}

pub fn prepare() {
    // With SIGCHLD ignored, as a parent may leave it, the kernel discards our children's statuses.
    set(SIGCHLD, SigHandler::SigDfl);
    // SIGXFSZ comes with a log that outgrows `ulimit -f`, which we treat like a full disk.
    for signal in FORWARDED.into_iter().chain([SIGXFSZ]) {
        set(signal, SigHandler::SigIgn);
    }
    end_on(ENDING);
    let _ = SigSet::empty().thread_set_mask();
}

pub fn end_on(signals: impl IntoIterator<Item = Signal>) {
    for signal in signals {
        let under_nohup = signal == SIGHUP && is_ignored(signal);
        if !under_nohup && !FAULTS.contains(&signal) {
            ENDS.fetch_or(1 << signal as i32, SeqCst);
            set(signal, SigHandler::SigAction(on_signal));
        }
    }
}

/// Adds `chosen` to the signals that end the job, and returns all signals that end it or are forwarded.
/// Code that blocks signals to wait for them must use this set: a blocked signal is queued even if it
/// is ignored, so a blocked SIGHUP would defeat `nohup`.
pub fn job_signals(chosen: impl IntoIterator<Item = Signal>) -> SigSet {
    end_on(chosen);
    Signal::iterator().filter(|signal| ends(*signal)).chain(FORWARDED).collect()
}

pub fn ends(signal: Signal) -> bool {
    ENDS.load(SeqCst) & (1 << signal as i32) != 0
}

/// Before a signal ends the process, `act` is called with the exit code, on its own thread. A further
/// signal ends the process without waiting for it. Only the first call of this function has an effect.
pub fn before_exit(act: fn(u8)) -> io::Result<()> {
    let (mut reader, writer) = io::pipe()?;
    thread::Builder::new().spawn(move || {
        let mut exit_code = [0];
        if reader.read_exact(&mut exit_code).is_ok() {
            let _ = thread::Builder::new().spawn(move || {
                thread::sleep(EXIT_HOOK_TIMEOUT);
                exit_at_once(exit_code[0]);
            });
            act(exit_code[0]);
            exit_at_once(exit_code[0]);
        }
    })?;
    let _ = EXIT_HOOK.set(writer);
    Ok(())
}

/// While this is on, a signal that arrives between two listeners is kept for the second, and does not end the
/// process. Nothing may block without a deadline meanwhile.
pub fn defer_between_listeners(is_on: bool) {
    DEFERRING.store(is_on, SeqCst);
}

/// For the last seconds of a launcher under a scheduler, which follows its SIGTERM with SIGKILL. A signal must not
/// interrupt them, or replace the job's exit code.
pub fn ignore_ending_signals() {
    ENDS.store(0, SeqCst);
}

fn exit_at_once(exit_code: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(exit_code.into()) }
}

/// While it exists, signals are queued for it and none ends the process. Only one may exist at a time.
pub struct SignalListener {
    queue: BorrowedFd<'static>,
    replaced: Vec<(Signal, SigHandler)>,
}

impl SignalListener {
    pub fn start() -> io::Result<Self> {
        let (queue, _) = match PIPE.get() {
            Some(pipe) => pipe,
            None => {
                let pipe = unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
                PIPE.get_or_init(|| pipe)
            }
        };
        LISTENING.store(true, SeqCst);
        let replaced = FORWARDED.into_iter().chain(JOB_CONTROL);
        let replaced = replaced.map(|signal| (signal, set(signal, SigHandler::SigAction(on_signal))));
        Ok(Self { queue: queue.as_fd(), replaced: replaced.collect() })
    }

    /// The signals since the last call. Never blocks.
    pub fn take(&self) -> Vec<ReceivedSignal> {
        let mut records = [0; 512];
        let length = unistd::read(self.queue, &mut records).unwrap_or(0);
        decode(&records[..length])
    }

    /// Stops listening, and returns the signals that came too late for [`Self::take`].
    pub fn finish(&self) -> Vec<ReceivedSignal> {
        LISTENING.store(false, SeqCst);
        self.take()
    }

    /// Stops this process as Ctrl-Z would have, and returns when it continues. It uses SIGTSTP and
    /// not SIGSTOP, because the kernel discards SIGTSTP if there is no shell that could resume us.
    pub fn suspend(&self) {
        let handler = set(SIGTSTP, SigHandler::SigDfl);
        let _ = raise(SIGTSTP);
        set(SIGTSTP, handler);
    }
}

impl AsFd for SignalListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue
    }
}

impl Drop for SignalListener {
    fn drop(&mut self) {
        LISTENING.store(false, SeqCst);
        for &(signal, handler) in &self.replaced {
            set(signal, handler);
        }
    }
}

/// `timeout` sends its signal twice in a row. The kernel merges the two unless we handle the first
/// quickly. In that case the second must not count as a second Ctrl-C.
fn decode(records: &[u8]) -> Vec<ReceivedSignal> {
    let one = |record: &[u8]| {
        let source = if record[1] == 0 { SignalSource::Process } else { SignalSource::Terminal };
        Some(ReceivedSignal { signal: Signal::try_from(c_int::from(record[0])).ok()?, source })
    };
    let mut received: Vec<_> = records.chunks_exact(2).filter_map(one).collect();
    received.dedup_by(|later, earlier| later == earlier && later.source == SignalSource::Process);
    received
}

/// Uses only atomics, `clock_gettime`, `write` and `_exit`, which are async-signal-safe.
extern "C" fn on_signal(number: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    let errno = Errno::last_raw();
    let ends = Signal::try_from(number).is_ok_and(ends);
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |time| time.num_milliseconds());
    // SAFETY: the kernel passes a valid `siginfo_t` to a handler installed with SA_SIGINFO.
    let from_terminal = unsafe { (*info).si_code } == libc::SI_KERNEL;
    let is_ctrl_c = from_terminal && number == libc::SIGINT;
    if let Some((_, queue)) = PIPE.get().filter(|_| LISTENING.load(SeqCst) || DEFERRING.load(SeqCst)) {
        if ends {
            DUPLICATE_UNTIL.store(now + DUPLICATE_WINDOW_MILLISECONDS, SeqCst);
        }
        let _ = unistd::write(queue, &[number as u8, from_terminal.into()]);
    } else if ends && (is_ctrl_c || now >= DUPLICATE_UNTIL.load(SeqCst)) {
        let exit_code = exit::for_signal(number);
        let exit_hook = EXIT_HOOK.get().filter(|_| !IS_EXITING.swap(true, SeqCst));
        if exit_hook.is_none_or(|pipe| unistd::write(pipe, &[exit_code]).is_err()) {
            exit_at_once(exit_code);
        }
        DUPLICATE_UNTIL.store(now + DUPLICATE_WINDOW_MILLISECONDS, SeqCst);
    }
    Errno::set_raw(errno);
}

/// Returns the handler that it replaces.
fn set(signal: Signal, handler: SigHandler) -> SigHandler {
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the only function ever installed for these signals is `on_signal`, which is async-signal-safe.
    unsafe { sigaction(signal, &action) }.map_or(SigHandler::SigDfl, |old| old.handler())
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as c_int, std::ptr::null(), &mut current);
        current.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_sent_twice_at_once_counts_once_unless_it_was_typed() {
        let interrupt = SIGINT as u8;
        assert_eq!(
            decode(&[interrupt, 0, interrupt, 0]),
            [ReceivedSignal { signal: SIGINT, source: SignalSource::Process }]
        );
        assert_eq!(decode(&[interrupt, 1, interrupt, 1]).len(), 2);
    }
}
