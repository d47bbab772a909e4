//! Symbolic links that start gpulaunch under the names of torchrun and accelerate.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::facts::program;
use crate::model::environment::Environment;
use crate::model::exit;
use crate::report::Reporter;
use crate::request::Request;
use crate::text::shell_word;

const NAMES: [&str; 3] = ["torchrun", "accelerate", "accelerate-launch"];

/// Never replaces a file that is not a shim: in an environment's `bin`, that file would be the real tool.
pub fn make(directory: &Path) -> Result<String, String> {
    let failed = |error| format!("cannot make links in `{}`: {error}", directory.display());
    let binary = env::current_exe().map_err(failed)?;
    fs::create_dir_all(directory).map_err(failed)?;
    let links = NAMES.map(|name| directory.join(name));
    if let Some(other) = links.iter().find(|link| link.symlink_metadata().is_ok() && !is_a_shim(link)) {
        return Err(format!(
            "`{}` already exists: choose a separate directory for the links",
            other.display()
        ));
    }
    for link in &links {
        let _ = fs::remove_file(link);
        symlink(&binary, link).map_err(failed)?;
    }
    let directory = shell_word(std::path::absolute(directory).map_err(failed)?);
    Ok(format!("# Put the links before the real tools:\nexport PATH={directory}:\"$PATH\"\n"))
}

/// Whether the path is a link to any copy of gpulaunch, including a copy that has been removed.
fn is_a_shim(path: &Path) -> bool {
    let is_named_gpulaunch = |target: std::path::PathBuf| target.ends_with("gpulaunch");
    fs::read_link(path).is_ok_and(is_named_gpulaunch)
        || fs::canonicalize(path).ok() == env::current_exe().ok()
}

/// Replaces this process with the real `accelerate`. Returns only if that is missing or cannot be run.
pub fn run_real_accelerate(arguments: &[OsString], environment: &Environment) -> u8 {
    let request = Request { environment: environment.clone(), ..Request::default() };
    let beside_python =
        program::default_python(&request).map(|python| python.path.with_file_name("accelerate"));
    let on_path = which::which_in_global("accelerate", environment.get_os("PATH")).into_iter().flatten();
    let (problem, code) = match on_path.chain(beside_python).find(|path| path.is_file() && !is_a_shim(path)) {
        Some(real) => {
            let error = Command::new(&real).args(arguments).exec();
            (format!("cannot run `{}`: {error}", real.display()), exit::NOT_EXECUTABLE)
        }
        None => {
            let problem =
                "this link replaces only `accelerate launch`, and the real `accelerate` is not on PATH";
            (problem.to_owned(), exit::NOT_FOUND)
        }
    };
    Reporter::default().error(&problem);
    code
}
