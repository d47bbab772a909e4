//! The guard: a little Python that loads at the start of each worker, and our end of it.

mod archive;
mod channel;
mod late;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use uuid::Uuid;

use self::archive::Archive;
use self::channel::Connection;
use crate::model::environment::{Environment, Variables};
use crate::model::finding::Finding;
use crate::model::source::Source;
use crate::model::stacks::{RankStack, RankState};
use crate::plan::Worker;

const SETTINGS: &str = "GPULAUNCH_GUARD";
const PYTHONPATH: &str = "PYTHONPATH";
/// Enough for a loaded machine to give the GIL to the guard's thread.
const PATIENCE: Duration = Duration::from_secs(5);
const FORCED_PATIENCE: Duration = Duration::from_millis(500);

/// The Pythons of each rank that have called in, oldest first. A wrapper may start several.
type Callers = BTreeMap<u32, Vec<Connection>>;

pub struct Guard {
    archive: Archive,
    socket: String,
    callers: Arc<Mutex<Callers>>,
}

impl Guard {
    /// `warn` is called on another thread, once for each variable that a script sets too late.
    pub fn prepare(warn: impl Fn(Finding) + Send + 'static) -> io::Result<Self> {
        let unique = || format!("gpulaunch-{}", Uuid::new_v4().simple());
        let guard = Self { archive: Archive::new(&unique())?, socket: unique(), callers: Arc::default() };
        let callers = Arc::clone(&guard.callers);
        let arrive = move |connection: Connection| {
            let mut callers = lock(&callers);
            let of_rank = callers.entry(connection.rank).or_default();
            of_rank.retain(|earlier| !earlier.has_exited());
            of_rank.push(connection);
        };
        channel::listen(&guard.socket, arrive, warn)?;
        Ok(guard)
    }

    /// Makes the worker load the guard, and forgets the rank's earlier attempts.
    pub fn arm(&self, worker: &mut Worker, inherited: &Environment) {
        lock(&self.callers).remove(&worker.rank);
        let variables = arming(worker, inherited, &self.archive.path, &self.socket);
        worker.variables.extend(variables);
    }

    /// Asks these ranks for their stacks, and waits a few seconds at most. Nothing can come to
    /// harm unless `before_kill`, which also gets a stack from a rank that holds the GIL.
    pub fn collect(&self, ranks: &[u32], before_kill: bool) -> Vec<RankStack> {
        // Taken out, so that other guards can call in while we wait.
        let mut asked = std::mem::take(&mut *lock(&self.callers));
        asked.values_mut().flatten().for_each(Connection::ask);
        let deadline = Instant::now() + PATIENCE;
        let mut speakers: BTreeMap<_, _> = asked
            .iter_mut()
            .filter_map(|(rank, pythons)| Some((*rank, speaker(pythons, deadline)?)))
            .collect();
        if before_kill {
            force_answers(speakers.values_mut().filter(|(_, state)| *state == RankState::NoAnswer).collect());
        }
        let stack_of = |&rank| RankStack {
            rank,
            state: speakers.remove(&rank).map_or(RankState::Unguarded, |(_, state)| state),
        };
        let stacks = ranks.iter().map(stack_of).collect();
        let mut callers = lock(&self.callers);
        for (rank, connections) in asked {
            callers.entry(rank).or_default().splice(..0, connections);
        }
        stacks
    }
}

/// Of a rank's Pythons, the one that trains: it is alive, has torch, and else started last.
fn speaker(pythons: &mut [Connection], deadline: Instant) -> Option<(&mut Connection, RankState)> {
    let answers = pythons.iter_mut().map(|python| {
        let state = python.answer(deadline);
        (python, state)
    });
    answers.max_by_key(|(python, state)| (*state != RankState::Exited, python.torch))
}

fn force_answers(mute: Vec<&mut (&mut Connection, RankState)>) {
    mute.iter().for_each(|(python, _)| python.force());
    let deadline = Instant::now() + FORCED_PATIENCE;
    for (python, state) in mute {
        *state = python.forced_answer(deadline);
    }
}

fn lock(callers: &Mutex<Callers>) -> MutexGuard<'_, Callers> {
    callers.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The variables that load the guard and tell it what to restore.
fn arming(worker: &Worker, inherited: &Environment, archive: &str, socket: &str) -> Variables {
    let planned = worker.variables.get(PYTHONPATH).map(|path| path.value.as_os_str());
    let mut path = OsString::from(archive);
    let was = match planned.or_else(|| inherited.get_os(PYTHONPATH)) {
        None => "unset",
        Some(before) if before.is_empty() => "empty",
        Some(before) => {
            path.extend([":".as_ref(), before]);
            "set"
        }
    };
    let mut settings = OsString::from(format!("socket={socket} rank={} pythonpath={was}", worker.rank));
    // What nobody chose would be unset under the peers, so the script's `setdefault` may replace it.
    for name in ["CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING"] {
        if let Some(ours) = worker.variables.get(name)
            && matches!(ours.source, Source::Default | Source::Driver)
            && !inherited.contains(name)
        {
            settings.extend([format!(" {name}=").as_ref(), ours.value.as_os_str()]);
        }
    }
    [(PYTHONPATH, path), (SETTINGS, settings)]
        .map(|(name, value)| (name.to_owned(), Source::Default.gave(value)))
        .into()
}
