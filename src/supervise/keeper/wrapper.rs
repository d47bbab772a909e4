//! Decides which processes get a rank's signal if the rank is a shell script around the real program.
//!
//! A shell forwards a signal only if its script has a trap for it. We cannot signal the whole process
//! group either: the DataLoader's children would die, which aborts a checkpoint.

use nix::sys::signal::Signal;

/// These run another program and wait for it, without passing signals on.
const WRAPPERS: &[&str] =
    &["sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "busybox", "csh", "tcsh", "time", "conda"];
/// These relay a program's output, as in `| tee log`. They end by themselves, after the program.
const FILTERS: &[&str] =
    &["tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "tr", "cut", "ts", "gzip", "xz", "zstd", "logger"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessKind {
    Wrapper,
    Filter,
    Program,
}

impl ProcessKind {
    pub fn of(name: &str, executable: &str) -> Self {
        if FILTERS.contains(&name) {
            Self::Filter
        } else if WRAPPERS.contains(&name) || WRAPPERS.contains(&executable) {
            Self::Wrapper
        } else {
            Self::Program
        }
    }
}

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: i32,
    pub kind: ProcessKind,
    /// The kernel's masks of the signals that have a handler, and that are ignored.
    pub caught: u64,
    pub ignored: u64,
    /// Listed only for a wrapper.
    pub children: Vec<Process>,
}

/// A process that a wrapper runs. If the wrapper ends first, the rank ends only when this process does.
#[derive(Debug, PartialEq, Eq)]
pub struct WrappedProcess {
    pub pid: i32,
    /// The signal that we send it if the wrapper ends without waiting for it.
    pub pending_signal: Option<Signal>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct StopPlan {
    pub recipients: Vec<i32>,
    pub wrapped: Vec<WrappedProcess>,
}

/// For a signal that ends the job. Wrappers get it too, or a script would continue with its next command.
pub fn stop_plan(rank: &Process, signal: Signal) -> StopPlan {
    let mut all = StopPlan { recipients: vec![rank.pid], wrapped: Vec::new() };
    for child in rank.programs() {
        let below = stop_plan(child, signal);
        let wrapped =
            [WrappedProcess { pid: child.pid, pending_signal: None }].into_iter().chain(below.wrapped);
        // A background command ignores SIGINT, and under `nohup` also SIGHUP.
        let ignores_signal = child.is_in_background() && has(child.ignored, signal);
        if ignores_signal || rank.passes_on(signal, child) {
            let pending_signal = Some(if ignores_signal { Signal::SIGTERM } else { signal });
            all.wrapped.extend(wrapped.map(|process| WrappedProcess { pending_signal, ..process }));
        } else {
            all.recipients.extend(below.recipients);
            all.wrapped.extend(wrapped);
        }
    }
    all
}

/// For a signal after which the job continues. It must not kill a wrapper or a helper such as `sleep`.
pub fn recipients(rank: &Process, signal: Signal) -> Vec<i32> {
    let reached = rank.reached_by(signal);
    let pids = |keep: &dyn Fn(&Process) -> bool| -> Vec<i32> {
        reached.iter().filter(|process| keep(process)).map(|process| process.pid).collect()
    };
    let with_handler = pids(&|process| process.handles(signal));
    // If no process has a handler, the innermost programs get the signal, as they would without a wrapper.
    if with_handler.is_empty() { pids(&|process| process.programs().next().is_none()) } else { with_handler }
}

impl Process {
    fn programs(&self) -> impl Iterator<Item = &Self> {
        self.children.iter().filter(|child| child.kind != ProcessKind::Filter)
    }

    fn reached_by(&self, signal: Signal) -> Vec<&Self> {
        let direct = self.programs().filter(|child| !self.passes_on(signal, child));
        [self].into_iter().chain(direct.flat_map(|child| child.reached_by(signal))).collect()
    }

    /// Bash catches every fatal signal, even SIGVTALRM, once it has an EXIT trap, and still dies of it.
    fn handles(&self, signal: Signal) -> bool {
        has(self.caught, signal)
            && !(self.kind == ProcessKind::Wrapper && has(self.caught, Signal::SIGVTALRM))
    }

    /// The pattern `trap 'kill $pid' TERM; program & wait`. If the shell is itself in the background, all
    /// its commands seem to be, so the pattern cannot be recognised.
    fn passes_on(&self, signal: Signal, child: &Self) -> bool {
        self.handles(signal) && child.is_in_background() && !has(self.ignored, Signal::SIGINT)
    }

    /// A shell makes background commands ignore SIGINT and SIGQUIT, and few programs change that for SIGQUIT.
    fn is_in_background(&self) -> bool {
        has(self.ignored, Signal::SIGQUIT)
    }
}

fn has(mask: u64, signal: Signal) -> bool {
    mask >> (signal as i32 - 1) & 1 == 1
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal::*;

    use super::ProcessKind::{Filter, Program, Wrapper};
    use super::*;

    fn mask(signals: &[Signal]) -> u64 {
        signals.iter().map(|&signal| 1 << (signal as i32 - 1)).sum()
    }

    fn process(pid: i32, kind: ProcessKind, caught: &[Signal], children: Vec<Process>) -> Process {
        Process { pid, kind, caught: mask(caught), ignored: 0, children }
    }

    fn python(caught: &[Signal]) -> Process {
        process(2, Program, caught, vec![])
    }

    fn background(process: Process) -> Process {
        Process { ignored: mask(&[SIGINT, SIGQUIT]), ..process }
    }

    #[test]
    fn each_signal_goes_to_the_right_processes() {
        const BOTH: &[Signal] = &[SIGTERM, SIGUSR1];
        let shell = |caught, children| process(1, Wrapper, caught, children);
        let tee = process(3, Filter, &[], vec![]);
        let inner = process(3, Wrapper, &[], vec![python(BOTH)]);
        let cases: [(_, _, &[i32], &[i32]); 9] = [
            ("python", python(&[]), &[2], &[2]),
            ("python; next", shell(&[], vec![python(BOTH)]), &[1, 2], &[2]),
            ("python with no handler", shell(&[], vec![python(&[])]), &[1, 2], &[2]),
            ("python | tee", shell(&[], vec![python(BOTH), tee]), &[1, 2], &[2]),
            ("a script in a script", shell(&[], vec![inner]), &[1, 3, 2], &[2]),
            ("trap; sleep", shell(BOTH, vec![python(&[])]), &[1, 2], &[1]),
            ("python & wait", shell(&[], vec![background(python(BOTH))]), &[1, 2], &[2]),
            ("trap; python & wait", shell(BOTH, vec![background(python(BOTH))]), &[1], &[1]),
            (
                "EXIT trap",
                shell(&[SIGTERM, SIGUSR1, SIGVTALRM], vec![background(python(BOTH))]),
                &[1, 2],
                &[2],
            ),
        ];
        for (name, rank, terminated, forwarded_to) in cases {
            assert_eq!(stop_plan(&rank, SIGTERM).recipients, terminated, "{name}");
            assert_eq!(recipients(&rank, SIGUSR1), forwarded_to, "{name}");
        }
    }

    #[test]
    fn if_the_wrapper_should_forward_a_signal_the_pending_signal_is_not_an_ignored_one() {
        let rank = process(1, Wrapper, &[SIGINT, SIGHUP], vec![background(python(&[]))]);
        for (signal, pending_signal) in [(SIGHUP, Some(SIGHUP)), (SIGINT, Some(SIGTERM)), (SIGTERM, None)] {
            assert_eq!(stop_plan(&rank, signal).wrapped, [WrappedProcess { pid: 2, pending_signal }]);
        }
    }

    #[test]
    fn a_background_command_that_ignores_ctrl_c_has_sigterm_pending_under_any_shell() {
        let rank = process(1, Wrapper, &[], vec![background(python(&[]))]);
        assert_eq!(
            stop_plan(&rank, SIGINT).wrapped,
            [WrappedProcess { pid: 2, pending_signal: Some(SIGTERM) }]
        );
    }

    #[test]
    fn a_script_is_recognised_by_its_shell() {
        assert_eq!(ProcessKind::of("train.sh", "bash"), Wrapper);
        assert_eq!(ProcessKind::of("conda", "python3.11"), Wrapper);
        assert_eq!(ProcessKind::of("tee", "busybox"), Filter);
        assert_eq!(ProcessKind::of("train.py", "python3.11"), Program);
    }
}
