//! Writes the file of `--report` atomically, so that a reader never sees a partial file.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::model::finding::{Finding, codes};
use crate::model::source::Sourced;

codes! {
    /// The file of `--report` cannot be written. This is tested before the job starts, so that the
    /// report of a long job is not lost at its end. Create the directory, or name another file.
    UNWRITABLE = "report-unwritable", Host, Job;
}

pub fn check_writable(file: &Sourced<PathBuf>) -> Option<Finding> {
    let error = match destination(&file.value) {
        _ if file.value.is_dir() => io::ErrorKind::IsADirectory.into(),
        Some(path) => temporary_file_beside(&path).err()?,
        None => return None,
    };
    Some(unwritable(file, &error))
}

pub fn write(file: &Sourced<PathBuf>, text: &str) -> Result<(), Finding> {
    let replace = |path: PathBuf| {
        let mut temporary = temporary_file_beside(&path)?;
        temporary.write_all(text.as_bytes())?;
        temporary.as_file().sync_all()?;
        temporary.persist(path).map(drop).map_err(|failed| failed.error)
    };
    let in_place = || fs::OpenOptions::new().append(true).open(&file.value)?.write_all(text.as_bytes());
    destination(&file.value).map_or_else(in_place, replace).map_err(|error| unwritable(file, &error))
}

/// The file to replace, after resolving symbolic links. `None` for a pipe, a device or `/dev/stdout`, which
/// is written directly.
fn destination(path: &Path) -> Option<PathBuf> {
    let is_descriptor =
        ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|dir| path.starts_with(dir));
    let is_special = is_descriptor || fs::metadata(path).is_ok_and(|found| !found.is_file());
    (!is_special).then(|| fs::canonicalize(path).unwrap_or_else(|_| path.to_owned()))
}

fn temporary_file_beside(path: &Path) -> io::Result<NamedTempFile> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // The umask still applies, as it would to any new file.
    tempfile::Builder::new()
        .prefix(".gpulaunch-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(directory)
}

fn unwritable(file: &Sourced<PathBuf>, error: &io::Error) -> Finding {
    let message = format!("cannot write `{}`, from {}: {}", file.value.display(), file.source, error.kind());
    UNWRITABLE
        .error(message, "name a file in a directory that exists and that you can write to")
        .about(&file.source)
}
