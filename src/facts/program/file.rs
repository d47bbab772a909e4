//! Detects the format of a file from its first bytes.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use crate::text;

/// As much of a `#!` line as the kernel reads, and the line after it.
const HEAD_BYTES: u64 = 1024;
const TEXT_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileFormat {
    Binary,
    /// `argument` is the rest of the `#!` line. A carriage return stays, as it does for the kernel.
    Shebang {
        interpreter: String,
        argument: String,
    },
    /// pip and uv start Python through `sh` if its path does not fit a `#!` line.
    PythonThroughShell,
    Other,
}

impl FileFormat {
    pub fn of(path: &Path) -> Self {
        let head = read_at_most(path, HEAD_BYTES).unwrap_or_default();
        if head.starts_with("\x7fELF") {
            return Self::Binary;
        }
        let Some((line, rest)) = head.strip_prefix("#!").and_then(|text| text.split_once('\n')) else {
            return Self::Other;
        };
        if rest.starts_with("'''exec'") {
            return Self::PythonThroughShell;
        }
        let blank = [' ', '\t'];
        let line = line.trim_matches(blank);
        let (interpreter, argument) = line.split_once(blank).unwrap_or((line, ""));
        Self::Shebang { interpreter: interpreter.into(), argument: argument.trim_matches(blank).into() }
    }

    /// The program that a `#!` line starts. For a plain `env NAME`, that is `NAME`.
    pub fn interpreter(&self) -> Option<&str> {
        let Self::Shebang { interpreter, argument } = self else { return None };
        let through_env = interpreter.ends_with("/env") && !argument.contains([' ', '=']);
        Some(if through_env { argument } else { interpreter })
    }

    /// Whether it is a binary, or a script for an interpreter other than Python.
    pub fn is_not_python(&self) -> bool {
        match self {
            Self::Binary => true,
            Self::Shebang { interpreter, argument } => {
                let mut words = argument.split_whitespace().chain([interpreter.as_str()]);
                !words.any(|word| word.contains("python") || word == "uv")
            }
            Self::PythonThroughShell | Self::Other => false,
        }
    }
}

/// The start of a regular file. A pipe is not read, because that would consume the workers' input.
fn read_at_most(path: &Path, limit: u64) -> Option<String> {
    let mut bytes = Vec::new();
    path.is_file().then(|| File::open(path))?.ok()?.take(limit).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn read_text(path: &Path) -> Option<String> {
    read_at_most(path, TEXT_BYTES)
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|wanted| found == *wanted))
}

/// Whether a shell would look for it on `PATH`.
pub fn is_bare(path: &Path) -> bool {
    !path.as_os_str().as_encoded_bytes().contains(&b'/')
}

/// `python`, `python3.12`, `python3.13t` and similar names.
pub fn is_named_python(path: &Path) -> bool {
    let version = path.file_name().and_then(|name| name.to_str()?.strip_prefix("python"));
    version
        .is_some_and(|version| version.trim_end_matches('t').chars().all(|c| c.is_ascii_digit() || c == '.'))
}

/// The names in a directory, sorted.
pub fn names_in(directory: &Path) -> Vec<String> {
    // The directory may hold a data set with a very large number of files.
    const MOST: usize = 20_000;
    let entries = fs::read_dir(directory).into_iter().flatten().flatten().take(MOST);
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_unstable();
    names
}

/// A file beside the missing `path`, whose name is close to it.
pub fn similar_to(path: &Path, working_directory: &Path) -> Option<PathBuf> {
    let names = names_in(&working_directory.join(path.parent()?));
    let typed = path.file_name()?.to_str()?;
    let others = names.iter().map(String::as_str).filter(|name| *name != typed);
    text::nearest(typed, others).map(|name| path.with_file_name(name))
}
