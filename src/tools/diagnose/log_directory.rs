//! Diagnoses the files of `--log-dir`, which gpulaunch and torchrun both write as
//! `<run id>_<random>/attempt_<n>/<local rank>/{stdout.log,stderr.log,error.json}`.
//!
//! Each node makes a run directory of its own, and so does each later job.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use regex::Regex;

use super::{LogFile, LogReader};
use crate::diagnose::{JobFiles, LogOrigin, MOST_KEPT, pattern};
use crate::model::history::Timestamp;
use crate::model::logged_job::{Diagnosis, LoggedJob, NodeRecord};

/// The nodes of a job start an attempt together, but their clocks can differ.
const SAME_START: Duration = Duration::from_secs(60);
/// After a rank has failed, its launcher ends the others within this time.
const LONGEST_STOP: Duration = Duration::from_secs(120);
/// torchrun's default, which says nothing about the job.
const NO_RUN_ID: &str = "none";
/// How much of the end of stderr is searched for torch's `[rank3]:`.
const TAIL: u64 = 16 * 1024;
const ERROR_FILE: &str = "error.json";
const LONGEST_RECORD: u64 = 1024 * 1024;

static LAYOUT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"/attempt_(?<attempt>[0-9]+)/(?:(?<rank>[0-9]+)/(?:stdout\.log|stderr\.log|error\.json)|(?<other>node\.json|filtered_std(?:out|err)\.log))(?:\.gz)?$",
    )
});
static RANK: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)^\[rank([0-9]+)\]:"));

#[derive(Default)]
pub struct RunDirectories(BTreeMap<PathBuf, Run>);

/// What one node wrote in one job.
struct Run {
    name: String,
    id: String,
    position: usize,
    attempts: BTreeMap<u32, NodeAttempt>,
}

#[derive(Default)]
struct NodeAttempt {
    /// By local rank.
    files: BTreeMap<u32, Vec<LogFile>>,
    record: Option<NodeRecord>,
    first_rank: Option<u32>,
    started: Option<Timestamp>,
    last_write: Option<Timestamp>,
}

impl RunDirectories {
    /// Gives the file back if it is not in this layout.
    pub fn add(&mut self, file: LogFile) -> Option<LogFile> {
        let path = std::path::absolute(&file.path).unwrap_or_default();
        let text = path.to_string_lossy();
        let Some(found) = LAYOUT.captures(&text) else { return Some(file) };
        let local_rank = found.name("rank").and_then(|rank| rank.as_str().parse().ok());
        let depth = if found.name("rank").is_some() { 3 } else { 2 };
        let (Ok(number), Some(directory)) = (found["attempt"].parse(), path.ancestors().nth(depth)) else {
            return Some(file);
        };
        // The filtered files repeat the lines of the others.
        if local_rank.is_none() && file.is_named {
            return Some(file);
        }
        let as_typed = file.path.ancestors().nth(depth).filter(|typed| typed.file_name().is_some());
        let run = self.0.entry(directory.to_owned()).or_insert_with(|| Run {
            name: as_typed.unwrap_or(directory).to_string_lossy().into_owned(),
            id: run_id(directory),
            position: file.position,
            attempts: BTreeMap::new(),
        });
        let attempt = run
            .attempts
            .entry(number)
            .or_insert_with(|| NodeAttempt::new(&directory.join(format!("attempt_{number}"))));
        attempt.last_write = attempt.last_write.max(file.written);
        if let Some(local_rank) = local_rank {
            attempt.first_rank = attempt.first_rank.or_else(|| rank_in(&file)?.checked_sub(local_rank));
            attempt.files.entry(local_rank).or_default().push(file);
        }
        None
    }

    /// Each diagnosis comes with the position of its first file.
    pub fn diagnose(self, reader: &mut LogReader) -> Vec<(usize, Diagnosis)> {
        let mut runs = Vec::from_iter(self.0.into_values());
        runs.sort_by_key(|run| run.attempts.values().next().map(|attempt| attempt.started));
        let mut jobs = Vec::<Vec<Run>>::new();
        for run in runs {
            let fits = |job: &&mut Vec<Run>| {
                job.iter().any(|other| run.ran_beside(other))
                    && !job.iter().any(|other| run.shares_ranks(other))
            };
            match jobs.iter_mut().rev().find(fits) {
                Some(job) => job.push(run),
                None => jobs.push(vec![run]),
            }
        }
        jobs.iter_mut().filter_map(|runs| diagnose_job(runs, reader)).collect()
    }
}

/// The random part has 8 characters, which can include `_`.
fn run_id(directory: &Path) -> String {
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    let at_fixed_length = name.len().checked_sub(8).and_then(|end| name.get(..end)?.strip_suffix('_'));
    at_fixed_length.or(name.rsplit_once('_').map(|(id, _)| id)).unwrap_or(&name).to_owned()
}

/// The global rank that torch put before the lines of an error.
fn rank_in(file: &LogFile) -> Option<u32> {
    file.written.filter(|_| file.path.ends_with("stderr.log"))?;
    let (mut opened, mut tail) = (File::open(&file.path).ok()?, Vec::new());
    opened.seek(SeekFrom::Start(opened.metadata().ok()?.len().saturating_sub(TAIL))).ok()?;
    opened.take(TAIL).read_to_end(&mut tail).ok()?;
    RANK.captures(&String::from_utf8_lossy(&tail))?[1].parse().ok()
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    let file = path.is_file().then(|| File::open(path).ok())??;
    serde_json::from_reader(BufReader::new(file.take(LONGEST_RECORD))).ok()
}

/// When torch's `@record` wrote this error.json, in whole seconds.
fn time_of_error(file: &LogFile) -> Option<Timestamp> {
    let record: serde_json::Value = file.path.ends_with(ERROR_FILE).then(|| read_json(&file.path))??;
    let seconds = record["message"]["extraInfo"]["timestamp"].as_str()?.parse().ok()?;
    std::time::UNIX_EPOCH.checked_add(Duration::from_secs(seconds)).map(Timestamp)
}

impl NodeAttempt {
    fn new(directory: &Path) -> Self {
        let record: Option<NodeRecord> = read_json(&directory.join(NodeRecord::FILE));
        // The directory changes last when the directories of the ranks are made in it.
        let made = || fs::metadata(directory).and_then(|metadata| metadata.modified()).ok().map(Timestamp);
        Self {
            first_rank: record.as_ref().and_then(|record| record.ranks.first().copied()),
            started: record.as_ref().map(|record| record.started_at).or_else(made),
            record,
            ..Self::default()
        }
    }
}

impl Run {
    /// The attempts that both nodes took part in.
    fn shared<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a NodeAttempt, &'a NodeAttempt)> {
        self.attempts.iter().filter_map(|(number, own)| Some((own, other.attempts.get(number)?)))
    }

    fn shares_ranks(&self, other: &Self) -> bool {
        self.shared(other).any(|(own, other)| own.first_rank.is_some() && own.first_rank == other.first_rank)
    }

    /// People use one run id for many jobs, so it is not enough that the ids are equal.
    fn ran_beside(&self, other: &Self) -> bool {
        let is_same_attempt = |(a, b): (&NodeAttempt, &NodeAttempt)| {
            let Some((first, second)) = a.started.zip(b.started) else { return false };
            let is_multi_node = a.first_rank.max(b.first_rank) > Some(0);
            let overlaps = Some(first.max(second)) <= a.last_write.min(b.last_write);
            first.max(second).since(first.min(second)) <= SAME_START
                && a.record.is_some() == b.record.is_some()
                && (is_multi_node || (overlaps && self.id != NO_RUN_ID))
        };
        self.id == other.id && self.shared(other).any(is_same_attempt)
    }
}

fn diagnose_job(runs: &mut [Run], reader: &mut LogReader) -> Option<(usize, Diagnosis)> {
    runs.sort_by_key(|run| run.position);
    let numbers = BTreeSet::from_iter(runs.iter().flat_map(|run| run.attempts.keys().copied()));
    let mut job: Option<LoggedJob> = None;
    for &number in numbers.iter().skip(numbers.len().saturating_sub(MOST_KEPT)) {
        let nodes = Vec::from_iter(runs.iter().filter_map(|run| run.attempts.get(&number)));
        let Some(mut next) = diagnose_attempt(&nodes, reader) else { continue };
        next.last.number = number;
        next.earlier = job.map(|job| job.earlier.into_iter().chain([job.last]).collect()).unwrap_or_default();
        job = Some(next);
    }
    let logs = runs.iter().map(|run| run.name.clone()).collect();
    Some((runs.first()?.position, Diagnosis { logs, jobs: vec![job?], lacks_launcher_output: true }))
}

fn diagnose_attempt(nodes: &[&NodeAttempt], reader: &mut LogReader) -> Option<LoggedJob> {
    let last_write = nodes.iter().filter_map(|node| node.last_write).max();
    let mut ranks = Vec::new();
    for node in nodes {
        let first_rank = node.first_rank.or((nodes.len() == 1).then_some(0));
        for (local_rank, files) in &node.files {
            let rank = match &node.record {
                Some(record) => record.rank_of(*local_rank),
                None => first_rank.and_then(|first| first.checked_add(*local_rank)),
            };
            let host = node.record.as_ref().map(|record| record.host.clone());
            let (failed, written) =
                (files.iter().find_map(time_of_error), files.iter().map(|file| file.written).max());
            let origin = LogOrigin { rank, host, ..LogOrigin::default() };
            ranks.push(((failed.is_none(), failed, written), origin, files));
        }
    }
    // The rank that failed first has usually stopped writing first.
    ranks.sort_by_key(|(order, ..)| *order);
    let mut together = JobFiles::default();
    for (_, origin, files) in &ranks {
        // In this order, a traceback is quoted from stderr and not from error.json.
        let mut files = Vec::from_iter(*files);
        files.sort_by(|a, b| b.path.cmp(&a.path));
        for file in files {
            let origin = LogOrigin {
                is_error_file: file.path.ends_with(ERROR_FILE),
                ended_early: last_write
                    .zip(file.written)
                    .is_some_and(|(last, own)| last.since(own) > LONGEST_STOP),
                ..origin.clone()
            };
            reader.read(file, origin).into_iter().for_each(|log| together.add(log, file.written));
        }
    }
    let mut job = together.diagnose().jobs.pop()?;
    job.last.started_at = nodes.iter().filter_map(|node| Some(node.record.as_ref()?.started_at)).min();
    job.last.ended_at = ranks.first().and_then(|((_, failed, _), ..)| *failed);
    Some(job)
}
