//! The files of one attempt, in torchrun's layout:
//! `<log dir>/<run id>_<random>/attempt_<n>/<local rank>/{stdout.log,stderr.log,error.json}`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memchr::memmem::Finder;

use super::lines;
use super::route::Side;
use super::writer::{Sink, Writer};
use crate::model::finding::Finding;
use crate::supervise::trouble;
use crate::sys::descriptors;

const LARGEST_ERROR_FILE: u64 = 1024 * 1024;

/// Creates files and directories. A full disk yields `None` and a warning: it must not end a job.
pub struct Logs {
    writer: Writer,
    /// `attempt_<n>`, if this job keeps files.
    directory: Option<PathBuf>,
}

impl Logs {
    pub fn none(writer: &Writer) -> Self {
        Self { writer: writer.clone(), directory: None }
    }

    /// Creates `<run id>_<random>` under `root`, or else under a new directory in TMPDIR.
    pub fn create_run(&self, root: Option<&Path>, run_id: &str) -> Result<Option<PathBuf>, Finding> {
        let unique = |prefix: &str, parent: &Path| -> io::Result<PathBuf> {
            Ok(tempfile::Builder::new().prefix(prefix).rand_bytes(8).tempdir_in(parent)?.keep())
        };
        let parent = root.map_or_else(std::env::temp_dir, Path::to_owned);
        let created = match root {
            Some(root) => fs::create_dir_all(root).map(|()| root.to_owned()),
            None => unique("torchelastic_", &parent),
        };
        let prefix = format!("{}_", run_id.replace('/', "_"));
        self.tolerate(&parent, created.and_then(|root| unique(&prefix, &root)))
    }

    pub fn enter(&mut self, run: &Path, attempt: u32) -> Result<(), Finding> {
        self.directory = self.create_directory(run.join(format!("attempt_{attempt}")))?;
        Ok(())
    }

    pub fn rank_directory(&self, local_rank: u32) -> Result<Option<PathBuf>, Finding> {
        let Some(attempt) = &self.directory else { return Ok(None) };
        self.create_directory(attempt.join(local_rank.to_string()))
    }

    pub fn stream_file(
        &self,
        rank_directory: Option<&Path>,
        side: Side,
    ) -> Result<Option<Arc<Sink>>, Finding> {
        self.create_file(rank_directory, &format!("{}.log", side.name()))
    }

    pub fn duplicate(&self, side: Side, needles: &[String]) -> Result<Option<Duplicate>, Finding> {
        let directory = self.directory.as_deref().filter(|_| !needles.is_empty());
        let sink = self.create_file(directory, &format!("filtered_{}.log", side.name()))?;
        let needles = needles.iter().map(|needle| Finder::new(needle).into_owned());
        Ok(sink.map(|sink| Duplicate { sink, needles: needles.collect() }))
    }

    fn create_directory(&self, path: PathBuf) -> Result<Option<PathBuf>, Finding> {
        Ok(self.tolerate(&path, fs::create_dir_all(&path))?.map(|()| path))
    }

    fn create_file(&self, directory: Option<&Path>, name: &str) -> Result<Option<Arc<Sink>>, Finding> {
        let Some(path) = directory.map(|directory| directory.join(name)) else { return Ok(None) };
        let file = self.tolerate(&path, File::create(&path))?;
        file.map(|file| self.writer.sink(file, path).map_err(trouble::no_resources)).transpose()
    }

    fn tolerate<T>(&self, path: &Path, result: io::Result<T>) -> Result<Option<T>, Finding> {
        result.map(Some).or_else(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                self.writer.warn_once(path, &error);
                Ok(None)
            }
            _ if error.raw_os_error() == Some(libc::EMFILE) => Err(trouble::no_resources(error)),
            _ => Err(trouble::logs_unwritable(path, &error)),
        })
    }
}

/// `--duplicate-stdout-filters` or its twin: one file for the matching lines of all teed ranks.
#[derive(Clone)]
pub struct Duplicate {
    sink: Arc<Sink>,
    needles: Arc<[Finder<'static>]>,
}

impl Duplicate {
    pub fn offer(&self, prefix: &[u8], piece: &[u8]) {
        for line in lines::split(piece) {
            if self.needles.iter().any(|needle| needle.find(line).is_some()) {
                self.sink.send(&[prefix, line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat());
            }
        }
    }
}

/// Where torch's `@record` writes a rank's exception.
#[derive(Default)]
pub struct ErrorFile {
    /// Empty where there is none, which torch understands.
    path: PathBuf,
    _nameless: Option<File>,
}

impl ErrorFile {
    pub fn in_directory(rank_directory: &Path) -> Self {
        Self { path: rank_directory.join("error.json"), _nameless: None }
    }

    pub fn nameless() -> Self {
        descriptors::nameless_file()
            .map(|(file, path)| Self { path, _nameless: Some(file) })
            .unwrap_or_default()
    }

    pub fn path(&self) -> OsString {
        self.path.clone().into()
    }

    pub fn read(&self) -> Option<String> {
        let mut bytes = Vec::new();
        File::open(&self.path).ok()?.take(LARGEST_ERROR_FILE).read_to_end(&mut bytes).ok()?;
        (!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }
}
