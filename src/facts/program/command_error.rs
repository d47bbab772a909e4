//! The reasons why a command cannot start.

use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CommandError {
    /// `instead` is a command that is there and may have been meant.
    NoCommand {
        name: PathBuf,
        instead: Option<PathBuf>,
    },
    NoPython,
    /// `PYTHON_EXEC` names nothing that runs.
    NoPythonExec(PathBuf),
    Directory(PathBuf),
    NoPermission(PathBuf),
    /// The `#!` line of `script` names an interpreter that is not there.
    NoInterpreter {
        script: PathBuf,
        interpreter: String,
    },
    /// `instead` is a file with a similar name.
    NoScript {
        path: PathBuf,
        instead: Option<PathBuf>,
    },
    Notebook(PathBuf),
    /// `-m` was given a file's name.
    FileAsModule(String),
}
