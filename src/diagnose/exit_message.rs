//! What launchers, schedulers and shells print about the end of a process.

use std::sync::OnceLock;

use nix::sys::signal::Signal;
use regex::{Captures, Regex};

use super::pattern::{number, pattern, text};
use crate::model::outcome::Status;

/// Partial information about a process that ended. torchrun's summary has one field on each line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExitMessage {
    pub rank: Option<u32>,
    pub local_rank: Option<u32>,
    /// srun's number for the process, which may be a launcher with several ranks.
    pub task: Option<u32>,
    /// srun names further tasks of the same node.
    pub has_more_tasks: bool,
    pub host: Option<String>,
    pub status: Option<Status>,
    /// It is one line of a summary, such as torchrun's.
    pub is_row: bool,
    /// It is the line in which a shell or faulthandler describes a fatal signal, such as "Killed".
    pub is_signal_notice: bool,
    /// It is the line that torchrun prints before it restarts its workers or gives up.
    pub may_lead_to_restart: bool,
}

/// A placeholder for any of [`SIGNAL_DESCRIPTIONS`].
const SIGNAL: &str = "SIGNAL";

/// A phrase and a pattern. The pattern is compiled only when a line contains the phrase.
const FORMS: &[(&str, &str)] = &[
    // torchrun, then its summary
    ("failed (exitcode: ", r"(?<torchrun>failed) \(exitcode: (?<code>-?\d+)\) local_rank: (?<local>\d+)"),
    ("host      : ", r"(?<row> )host {6}: (?<host>\S+)"),
    ("(local_rank: ", r"(?<row> )rank *: (?<rank>\d+) \(local_rank: (?<local>\d+)\)"),
    ("  exitcode", r"(?<row>  )exitcode *: (?<code>-?\d+)"),
    // DeepSpeed
    ("return code = ", r"exits with return code = (?<code>-?\d+)"),
    ("Main process received", r"Main process received (?<name>SIG[A-Z]+), exiting"),
    // torch.multiprocessing, Lightning, Ray Train and Horovod
    (
        "terminated with",
        r"[pP]rocess (?<local>\d+) terminated with (?:exit code (?<code>\d+)|signal (?<name>SIG[A-Z\d]+)|the following error)",
    ),
    (
        "terminated with",
        r"(?:\[rank: (?<rank>\d+)\] )?Child process with PID \d+ terminated with code (?<code>-?\d+)",
    ),
    ("] Received SIGTERM", r"\[rank: \d+\] Received (?<name>SIGTERM)"),
    ("Error Snippet", r"\[Rank (?<rank>\d+)[, \d]* Error Snippet"),
    ("exit with status code", r"^Process (?<rank>\d+) exit with status code (?<code>\d+)"),
    // accelerate and torch.distributed.launch, which pass on the exception of `subprocess`
    ("exit status", r"CalledProcessError: .*returned non-zero exit status (?<code>\d+)"),
    ("died with", r"died with <Signals\.(?<name>SIG[A-Z\d]+)"),
    (
        "srun: error",
        r"srun: error: (?<host>[^ :]+): tasks? (?<task>\d+)(?<more>[-,\d]+)?: (?:Exited with exit code (?<code>\d+)|(?<words>SIGNAL)|(?<oom>Out Of Memory))",
    ),
    // mpirun
    (
        "on signal",
        r"process rank (?<rank>\d+) with PID \d+ on node (?<host>\S+) exited on signal (?<signal>\d+)",
    ),
    ("Process name: [[", r"^(?<row>  )Process name: \[\[[\d,]+\],(?<rank>\d+)\]"),
    ("Exit code:    ", r"^  Exit code: {4}(?<code>\d+)$"),
    // the mpiexec of MPICH and Intel MPI
    (" RUNNING AT ", r"^(?<row>=) +(?:RANK (?<rank>\d+) )?PID \d+ RUNNING AT (?<host>\S+)"),
    ("=   EXIT CODE: ", r"^= +EXIT CODE: (?:(?<signal>6|9|11)$|(?<code>\d+))"),
    ("=   KILLED BY SIGNAL: ", r"^= +KILLED BY SIGNAL: (?<signal>\d+)"),
    // the crash handlers of UCX, Open MPI and Ray
    ("Caught signal", r"Caught signal (?<signal>4|7|8|11) \("),
    ("] Signal: ", r"\] Signal: [A-Za-z ]+ \((?<signal>4|6|7|8|11)\)"),
    ("*** SIG", r"\*\*\* (?<name>SIG(?:ILL|ABRT|BUS|FPE|SEGV)) received at"),
    // a shell, and Python's faulthandler
    (
        SIGNAL,
        r"(?:^|: +\d+ |^\[\d+\][+-]? +|^Fatal Python error: )(?<fatal>SIGNAL)(?:\s*\(core dumped\)|\s*$|\s{2})",
    ),
    // zsh and PyCharm
    (SIGNAL, r"^(?:zsh: |(?:\[\d+\][ +-]+)?\d+ )(?<fatal>(?i-u:SIGNAL))(?: \(core dumped\))? {2}"),
    ("(core dumped)", r"^(?<fatal>(?i-u:SIGNAL)) \(core dumped\)"),
    ("Process finished with", r"^Process finished with exit code (?<code>\d+)"),
    // gpulaunch's own report
    (
        "gpulaunch: rank ",
        r"^gpulaunch: rank (?<rank>\d+) on (?<host>\S+) .*(?:exited with code (?<code>\d+)|was killed by (?<name>SIG[A-Z\d]+))",
    ),
];

/// The descriptions that `strsignal` gives for signals.
const SIGNAL_DESCRIPTIONS: &[(&str, i32)] = &[
    ("Killed", libc::SIGKILL),
    ("Terminated", libc::SIGTERM),
    ("Hangup", libc::SIGHUP),
    ("Segmentation fault", libc::SIGSEGV),
    ("Bus error", libc::SIGBUS),
    ("Aborted", libc::SIGABRT),
    ("Illegal instruction", libc::SIGILL),
    ("Floating point exception", libc::SIGFPE),
    ("User defined signal 1", libc::SIGUSR1),
    ("User defined signal 2", libc::SIGUSR2),
];

/// A shell's "Terminated" is about the job if its command has one of these words and none of [`SERVICES`].
const JOB_COMMANDS: &[&str] =
    &["python", "torchrun", "accelerate", "deepspeed", "gpulaunch", "srun", "mpirun"];
/// Healthy batch scripts run these in the background, and end them with SIGTERM.
const SERVICES: &[&str] = &["serve", "tensorboard", "monitor", "watch", "nvidia-smi"];

static COMPILED: [OnceLock<Regex>; FORMS.len()] = [const { OnceLock::new() }; FORMS.len()];

fn signal_descriptions() -> impl Iterator<Item = &'static str> {
    SIGNAL_DESCRIPTIONS.iter().map(|(words, _)| *words)
}

/// The signal whose description is at the start of `text`.
pub fn signal_described_by(text: &str) -> Option<i32> {
    let starts = |words: &str| text.get(..words.len()).is_some_and(|start| start.eq_ignore_ascii_case(words));
    SIGNAL_DESCRIPTIONS.iter().find(|(words, _)| starts(words)).map(|(_, signal)| *signal)
}

/// Every line from which [`ExitMessage::read`] gets useful information contains one of these phrases.
pub fn openings() -> impl Iterator<Item = &'static str> {
    let phrases = FORMS.iter().map(|(phrase, _)| *phrase).chain(signal_descriptions());
    phrases.filter(|phrase| *phrase != SIGNAL)
}

impl ExitMessage {
    pub fn read(line: &str) -> Option<Self> {
        let contains = |phrase| match phrase {
            // Without the first letter, which zsh does not capitalise.
            SIGNAL => signal_descriptions().any(|words| line.contains(&words[1..])),
            phrase => line.contains(phrase),
        };
        let mut forms = FORMS.iter().zip(&COMPILED).filter(|((phrase, _), _)| contains(phrase));
        let found = forms.find_map(|((_, form), compiled)| {
            let compile = || pattern(&form.replace(SIGNAL, &crate::text::join(signal_descriptions(), "|")));
            compiled.get_or_init(compile).captures(line)
        })?;
        let is_signal_notice = found.name("fatal").is_some();
        let status = status(&found);
        let is_stop = matches!(status, Some(Status::Signal(libc::SIGTERM | libc::SIGHUP)));
        if is_signal_notice && is_stop && !may_be_the_job(&line[found.get_match().end()..]) {
            return None;
        }
        Some(Self {
            rank: number(&found, "rank"),
            local_rank: number(&found, "local"),
            host: text(&found, "host"),
            task: number(&found, "task"),
            has_more_tasks: found.name("more").is_some(),
            status,
            is_signal_notice,
            may_lead_to_restart: found.name("torchrun").is_some(),
            is_row: found.name("row").is_some(),
        })
    }

    /// The signal that ended the process, even if a shell has turned it into an exit code.
    pub fn signal(&self) -> Option<i32> {
        match self.status? {
            Status::Signal(signal) => Some(signal),
            Status::Code(code @ 129..=143) => Some(i32::from(code - 128)),
            Status::Code(_) => None,
        }
    }

    /// Fills the missing fields from `other`.
    pub fn complete(&mut self, other: Self) {
        self.rank = self.rank.or(other.rank);
        self.local_rank = self.local_rank.or(other.local_rank);
        self.host = self.host.take().or(other.host);
        self.status = self.status.or(other.status);
    }
}

fn may_be_the_job(command: &str) -> bool {
    let has_any = |words: &[&str]| words.iter().any(|word| command.contains(word));
    command.trim().is_empty() || (has_any(JOB_COMMANDS) && !has_any(SERVICES))
}

fn status(found: &Captures<'_>) -> Option<Status> {
    let text = |name| found.name(name).map(|part| part.as_str());
    if let Some(code) = text("code") {
        return match code.parse::<i32>().ok()? {
            0 => None,
            code @ ..0 => Some(Status::Signal(code.saturating_neg())),
            // Python's -9, passed on to `sys.exit`.
            code @ 245..=250 => Some(Status::Signal(256 - code)),
            code => u8::try_from(code).ok().map(Status::Code),
        };
    }
    let by_name = |name: &str| name.parse::<Signal>().ok().map(|signal| signal as i32);
    let signal = number(found, "signal").or(text("oom").map(|_| libc::SIGKILL));
    let words = text("words").or(text("fatal"));
    signal.or_else(|| by_name(text("name")?)).or_else(|| signal_described_by(words?)).map(Status::Signal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statuses_are_read_in_every_form() {
        for (line, status) in [
            ("ERROR:api:failed (exitcode: -9) local_rank: 2 (pid: 7) of binary: python", Status::Signal(9)),
            (
                "[ERROR] [launch.py:321:sigkill_handler] ['python'] exits with return code = -7",
                Status::Signal(7),
            ),
            ("ProcessExitedException: process 1 terminated with signal SIGSEGV", Status::Signal(11)),
            ("CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>.", Status::Signal(9)),
            ("srun: error: n3: tasks 2-3: Exited with exit code 3", Status::Code(3)),
            ("srun: error: n3: task 2: User defined signal 1", Status::Signal(libc::SIGUSR1)),
            ("job.sh: line 9:  812 Killed                  python train.py", Status::Signal(9)),
            ("Segmentation fault (core dumped)", Status::Signal(11)),
            ("process rank 3 with PID 0 on node n1 exited on signal 9 (Killed).", Status::Signal(9)),
            ("[1]    812 killed     python train.py", Status::Signal(9)),
            ("zsh: bus error (core dumped)  python train.py", Status::Signal(7)),
            ("segmentation fault (core dumped)", Status::Signal(11)),
            ("Process finished with exit code 137", Status::Code(137)),
            ("  Exit code:    3", Status::Code(3)),
            ("[n1:71:0] Caught signal 7 (Bus error: nonexistent physical address)", Status::Signal(7)),
            ("[n1:71] Signal: Aborted (6)", Status::Signal(6)),
            ("*** SIGSEGV received at time=17 on cpu 2 ***", Status::Signal(11)),
        ] {
            assert_eq!(
                ExitMessage::read(line).and_then(|exit_message| exit_message.status),
                Some(status),
                "{line}"
            );
            assert!(
                openings().any(|opening| line.to_lowercase().contains(&opening.to_lowercase())),
                "{line}"
            );
        }
    }

    #[test]
    fn ordinary_text_is_not_an_exit_message() {
        assert_eq!(ExitMessage::read("Killed 3 stale trials"), None);
        assert_eq!(ExitMessage::read("sample 7: Terminated early"), None);
        assert_eq!(ExitMessage::read("3 killed by the agent"), None);
        assert_eq!(ExitMessage::read("Caught signal 15 (SIGTERM), saving"), None);
        assert_eq!(ExitMessage::read("*** SIGTERM received at time=17 on cpu 2 ***"), None);
    }
}
