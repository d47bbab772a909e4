//! Whether the command, and the script that it names, can be started at all.

use std::path::Path;

use super::{runs_here, typed};
use crate::checks::Case;
use crate::facts::program::Obstacle;
use crate::model::finding::{Finding, codes};
use crate::model::source::Source;
use crate::request::Request;
use crate::text::{nearest, printable};

const SUBCOMMANDS: [&str; 6] = ["check", "diagnose", "explain", "shims", "completions", "man"];

codes! {
    /// The command is not on `PATH`, or there is no file at the path given. As in a shell, a program
    /// in the working directory needs `./` before its name, and aliases and shell functions do not
    /// count. In a batch job, activate the environment or load the module before the launch.
    COMMAND_NOT_FOUND = "command-not-found", Python, NotFound;

    /// The command exists but cannot be executed: it is a directory, it lacks execute permission, or
    /// its `#!` line names an interpreter that is not there. The last happens when an environment is
    /// moved, and when a script is saved with Windows line endings.
    COMMAND_NOT_EXECUTABLE = "command-not-executable", Python, NotExecutable;

    /// A script or module needs Python, and none was found. gpulaunch takes `PYTHON_EXEC`, else the
    /// Python of the active virtual or conda environment, else the one beside its own binary, else
    /// `python` or `python3` on `PATH`. Activate the environment that the job needs.
    PYTHON_NOT_FOUND = "python-not-found", Python, NotFound;

    /// The script that Python is to run does not exist, or `-m` was given a file's name in place of a
    /// module's. A relative path starts at the directory that gpulaunch is started in, which under
    /// `sbatch` is where the job was submitted.
    SCRIPT_NOT_FOUND = "script-not-found", Python, Job;

    /// Python cannot run a notebook file. To train from inside the notebook, pass the training
    /// function to `notebook_launcher` (`from gpulaunch import notebook_launcher`), which works even
    /// after the kernel has used CUDA. Or make a script of it: `jupyter nbconvert --to script`.
    TARGET_IS_NOTEBOOK = "target-is-notebook", Python, Job;
}

pub fn can_start(case: Case<'_>) -> Vec<Finding> {
    let obstacle = case.facts.program.as_ref().and_then(|program| program.obstacle.as_ref());
    obstacle
        .filter(|obstacle| runs_here(case) || travels_with_the_project(obstacle))
        .map(|obstacle| match mistyped_subcommand(obstacle, case.request) {
            Some(meant) => {
                Finding { hint: format!("did you mean `gpulaunch {meant}`?"), ..finding(obstacle) }
            }
            None => finding(obstacle),
        })
        .into_iter()
        .collect()
}

fn mistyped_subcommand(obstacle: &Obstacle, request: &Request) -> Option<&'static str> {
    let Obstacle::NoCommand { name, instead: None } = obstacle else { return None };
    let is_first_word = request.arguments.first().is_some_and(|first| first == name);
    nearest(name.to_str().filter(|_| is_first_word)?, SUBCOMMANDS)
}

/// A machine that lints or submits for another shares the project's files with it, and maybe no more.
fn travels_with_the_project(obstacle: &Obstacle) -> bool {
    match obstacle {
        Obstacle::NoScript { path, .. } | Obstacle::Directory(path) | Obstacle::NoPermission(path) => {
            path.is_relative()
        }
        Obstacle::Notebook(_) | Obstacle::FileAsModule(_) => true,
        Obstacle::NoInterpreter { interpreter, .. } => interpreter.ends_with('\r'),
        Obstacle::NoCommand { .. } | Obstacle::NoPython | Obstacle::NoPythonExec(_) => false,
    }
}

fn finding(obstacle: &Obstacle) -> Finding {
    let meant = |instead: Option<&Path>, otherwise: &str| {
        instead.map_or(otherwise.to_owned(), |instead| format!("did you mean `{}`?", typed(instead)))
    };
    match obstacle {
        Obstacle::NoCommand { name, instead } => {
            let (problem, otherwise) = match name.to_string_lossy() {
                name if name.contains(' ') => {
                    ("was not found", "give the program and each argument as separate words")
                }
                name if name.contains('=') => {
                    ("was not found", "set variables before `gpulaunch`, not after `--`")
                }
                name if name.contains('/') => {
                    ("does not exist", "check the path against the working directory")
                }
                _ => ("is not on PATH", "activate the environment that has it, or give its full path"),
            };
            COMMAND_NOT_FOUND.error(
                format!("the command `{}` {problem}", typed(name)),
                meant(instead.as_deref(), otherwise),
            )
        }
        Obstacle::NoPython => PYTHON_NOT_FOUND.error(
            "no environment is active, and neither `python` nor `python3` is on PATH",
            "activate the job's environment, or name its interpreter: `gpulaunch -- /path/to/python ...`",
        ),
        Obstacle::NoPythonExec(name) => PYTHON_NOT_FOUND
            .error(
                format!("PYTHON_EXEC names `{}`, which cannot be run", typed(name)),
                "correct it, or `unset PYTHON_EXEC`",
            )
            .about(&Source::variable("PYTHON_EXEC")),
        Obstacle::Directory(path) => COMMAND_NOT_EXECUTABLE
            .error(format!("`{}` is a directory", typed(path)), "name the program or script inside it"),
        Obstacle::NoPermission(path) => COMMAND_NOT_EXECUTABLE
            .error(format!("`{}` is not executable", typed(path)), format!("run `chmod +x {}`", typed(path))),
        Obstacle::NoInterpreter { script, interpreter } if interpreter.ends_with('\r') => {
            COMMAND_NOT_EXECUTABLE.error(
                format!("`{}` has Windows line endings, which spoil its `#!` line", typed(script)),
                format!(r"run `sed -i 's/\r$//' {}`", typed(script)),
            )
        }
        Obstacle::NoInterpreter { script, interpreter } => COMMAND_NOT_EXECUTABLE.error(
            format!(
                "the `#!` line of `{}` names `{}`, which was not found",
                typed(script),
                printable(interpreter)
            ),
            "correct that line, or reinstall the package if its environment was moved",
        ),
        Obstacle::NoScript { path, instead } => SCRIPT_NOT_FOUND.error(
            format!("the script `{}` does not exist", typed(path)),
            meant(instead.as_deref(), "check the path against the working directory; a module needs `-m`"),
        ),
        Obstacle::FileAsModule(name) => SCRIPT_NOT_FOUND.error(
            format!("`-m` takes a module's name, and `{}` is a file's", typed(name)),
            format!(
                "drop `-m`, or write `-m {}`",
                typed(name.trim_start_matches("./").trim_end_matches(".py").replace('/', "."))
            ),
        ),
        Obstacle::Notebook(path) => TARGET_IS_NOTEBOOK.error(
            format!("`{}` is a notebook, which Python cannot run", typed(path)),
            "inside it, use `from gpulaunch import notebook_launcher` and `notebook_launcher(train)`",
        ),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_subcommand_can_be_suggested() {
        let whole = crate::cli::command::whole();
        assert_eq!(Vec::from_iter(whole.get_subcommands().map(clap::Command::get_name)), super::SUBCOMMANDS);
    }
}
