//! Which Python a script gets, and where commands are found.

use std::env;
use std::path::{Path, PathBuf};

use super::command_error::CommandError;
use super::file::{self, FileFormat};
use crate::model::environment::Environment;

/// What `execvp` searches when `PATH` is not set.
const DEFAULT_PATH: &str = "/bin:/usr/bin";
const PYTHON_NAMES: [&str; 2] = ["python", "python3"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ActiveEnvironment {
    /// The variable that names it.
    pub variable: &'static str,
    pub python: PathBuf,
}

/// Everything outside the command line that decides what a name means.
pub struct LookupContext<'a> {
    pub environment: &'a Environment,
    pub working_directory: PathBuf,
    /// The link through which gpulaunch was started, then its real executable.
    pub own_paths: Vec<PathBuf>,
}

impl<'a> LookupContext<'a> {
    pub fn of_launcher(environment: &'a Environment) -> Self {
        let working_directory = env::current_dir().unwrap_or_else(|_| ".".into());
        let mut context = Self { environment, working_directory, own_paths: Vec::new() };
        let named = env::args_os().next().and_then(|name| context.find(name.as_ref()));
        context.own_paths.extend(named.into_iter().chain(env::current_exe().ok()));
        context
    }

    pub fn absolute(&self, path: &Path) -> PathBuf {
        self.working_directory.join(path).components().collect()
    }

    /// The directory that a variable names.
    pub fn directory(&self, variable: &str) -> Option<PathBuf> {
        let value = self.environment.get_os(variable).filter(|value| !value.is_empty())?;
        Some(self.absolute(value.as_ref()))
    }

    /// The file that a shell would execute for this name.
    pub fn find(&self, name: &Path) -> Option<PathBuf> {
        if !file::is_bare(name) {
            return Some(self.absolute(name)).filter(|path| file::is_executable(path));
        }
        let path = self.environment.get_os("PATH").unwrap_or(DEFAULT_PATH.as_ref());
        which::which_in(name, Some(path), &self.working_directory).ok().map(|found| self.absolute(&found))
    }

    pub fn path_directories(&self) -> impl Iterator<Item = PathBuf> {
        let path = self.environment.get_os("PATH").unwrap_or(DEFAULT_PATH.as_ref());
        env::split_paths(path).map(|directory| self.absolute(&directory))
    }

    /// The interpreter for a script or a module.
    pub fn python(&self) -> Result<PathBuf, CommandError> {
        if let Some(named) = self.environment.get_os("PYTHON_EXEC").filter(|name| !name.is_empty()) {
            return self.find(named.as_ref()).ok_or_else(|| CommandError::NoPythonExec(named.into()));
        }
        let on_path = PYTHON_NAMES.iter().find_map(|name| self.find(name.as_ref()));
        let preferred = self.active().map(|active| active.python).or_else(|| self.python_beside_launcher());
        match (preferred, on_path) {
            (Some(preferred), Some(first)) if self.takes_precedence(&first, &preferred) => Ok(first),
            (preferred, on_path) => preferred.or(on_path).ok_or(CommandError::NoPython),
        }
    }

    /// Batch scripts and images often activate an environment only by putting it first on `PATH`.
    fn takes_precedence(&self, first_on_path: &Path, other: &Path) -> bool {
        environment_of(first_on_path).is_some() && self.position_on_path(other).is_some()
    }

    fn position_on_path(&self, program: &Path) -> Option<usize> {
        self.path_directories().position(|directory| Some(directory.as_path()) == program.parent())
    }

    /// The active environment. If both a virtual and a conda environment are active, the earlier on `PATH`.
    fn active(&self) -> Option<ActiveEnvironment> {
        let named = |variable| {
            let python = python_in(&self.directory(variable)?.join("bin"))?;
            Some(ActiveEnvironment { variable, python })
        };
        let both = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(named);
        both.min_by_key(|active| self.position_on_path(&active.python).unwrap_or(usize::MAX))
    }

    fn python_beside_launcher(&self) -> Option<PathBuf> {
        // pipx and `uv tool` give gpulaunch a private environment, without the user's packages.
        let is_private = |bin: &Path| {
            ["pipx_metadata.json", "uv-receipt.toml"].iter().any(|name| bin.with_file_name(name).exists())
        };
        let directories = self.own_paths.iter().filter_map(|path| path.parent());
        directories.filter(|bin| !is_private(bin)).find_map(python_in)
    }

    /// The active environment, if `python` is not part of it.
    pub fn environment_without(&self, python: &Path) -> Option<ActiveEnvironment> {
        let active = self.active()?;
        // conda activates its base in every shell, so that does not show what the user wants.
        let by_default = active.variable == "CONDA_PREFIX"
            && self.environment.get("CONDA_DEFAULT_ENV").as_deref() == Some("base");
        let root = |python: &Path| match environment_of(python) {
            Some(root) => root.canonicalize().ok(),
            None => Some(python.canonicalize().ok()?.parent()?.parent()?.to_owned()),
        };
        (!by_default && root(python) != root(&active.python)).then_some(active)
    }

    /// The interpreter that `path` finally runs. `None` for a wrapper script other than a pyenv shim.
    pub fn resolve_shim(&self, path: &Path) -> Option<PathBuf> {
        if environment_of(path).is_some() || FileFormat::of(path) == FileFormat::Binary {
            return Some(path.to_owned());
        }
        let pyenv = path.parent().filter(|directory| directory.ends_with("shims"))?.parent()?;
        let local = || {
            let start = self.directory("PYENV_DIR").unwrap_or_else(|| self.working_directory.clone());
            start.ancestors().find_map(|directory| file::read_text(&directory.join(".python-version")))
        };
        let global = || file::read_text(&pyenv.join("version"));
        let versions = self.environment.non_empty("PYENV_VERSION").or_else(local).or_else(global)?;
        let version = versions.trim_start().split([':', ' ', '\r', '\n']).next()?;
        let real = pyenv.join("versions").join(version).join("bin").join(path.file_name()?);
        file::is_executable(&real).then_some(real)
    }
}

fn python_in(directory: &Path) -> Option<PathBuf> {
    PYTHON_NAMES.iter().map(|name| directory.join(name)).find(|path| file::is_executable(path))
}

/// The root of the virtual or conda environment whose `bin` holds this interpreter.
pub fn environment_of(python: &Path) -> Option<&Path> {
    let root = python.parent()?.parent()?;
    ["pyvenv.cfg", "conda-meta"].iter().any(|marker| root.join(marker).exists()).then_some(root)
}
