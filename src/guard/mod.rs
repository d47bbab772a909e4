//! The guard: a small Python package that loads at the start of each worker, and the launcher's side of it.

mod archive;
mod channel;
mod late;
mod protocol;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use uuid::Uuid;

use self::archive::GuardArchive;
use self::channel::GuardConnection;
use self::protocol::StacksReply;
use crate::model::environment::{Environment, Variables};
use crate::model::finding::Finding;
use crate::model::source::Source;
use crate::model::stacks::{RankStack, RankState};
use crate::plan::Worker;

const SETTINGS: &str = "GPULAUNCH_GUARD";
const PYTHONPATH: &str = "PYTHONPATH";
/// Enough for a loaded machine to give the GIL to the guard's thread.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
const FORCED_STACK_TIMEOUT: Duration = Duration::from_millis(500);

/// The connected Python processes of each rank, oldest first. A wrapper may start several.
type ConnectionsByRank = BTreeMap<u32, Vec<GuardConnection>>;

pub struct Guard {
    archive: GuardArchive,
    socket: String,
    connections: Arc<Mutex<ConnectionsByRank>>,
}

impl Guard {
    /// `warn` is called on another thread, once for each variable that a script sets too late.
    pub fn prepare(warn: impl Fn(Finding) + Send + 'static) -> io::Result<Self> {
        let unique = || format!("gpulaunch-{}", Uuid::new_v4().simple());
        let guard =
            Self { archive: GuardArchive::new(&unique())?, socket: unique(), connections: Arc::default() };
        let connections = Arc::clone(&guard.connections);
        let on_connect = move |connection: GuardConnection| {
            let mut connections = lock(&connections);
            let of_rank = connections.entry(connection.identity.rank).or_default();
            of_rank.retain(|earlier| !earlier.has_exited());
            of_rank.push(connection);
        };
        channel::listen(&guard.socket, on_connect, warn)?;
        Ok(guard)
    }

    /// Makes the worker load the guard, and drops the rank's connections from earlier attempts.
    pub fn add_to_worker(&self, worker: &mut Worker, inherited: &Environment) {
        lock(&self.connections).remove(&worker.rank);
        let variables = guard_variables(worker, inherited, &self.archive.path, &self.socket);
        worker.variables.extend(variables);
    }

    /// Asks these ranks for their stacks, and waits a few seconds at most. `before_kill` also gets a
    /// stack from a rank that holds the GIL, but can crash that rank. Without it, this is always safe.
    pub fn collect(&self, ranks: &[u32], before_kill: bool) -> Vec<RankStack> {
        // Move the connections out of the lock, so that other guards can connect while we wait.
        let mut asked = std::mem::take(&mut *lock(&self.connections));
        asked.values_mut().flatten().for_each(GuardConnection::request::<StacksReply>);
        let deadline = Instant::now() + REPLY_TIMEOUT;
        let mut trainers: BTreeMap<_, _> = asked
            .iter_mut()
            .filter_map(|(rank, pythons)| Some((*rank, training_process(pythons, deadline)?)))
            .collect();
        if before_kill {
            force_stacks(trainers.values_mut().filter(|(_, state)| *state == RankState::NoAnswer).collect());
        }
        let stack_of = |&rank| RankStack {
            rank,
            state: trainers.remove(&rank).map_or(RankState::Unguarded, |(_, state)| state),
        };
        let stacks = ranks.iter().map(stack_of).collect();
        let mut connections = lock(&self.connections);
        for (rank, older) in asked {
            connections.entry(rank).or_default().splice(..0, older);
        }
        stacks
    }
}

/// Chooses the Python process of a rank that runs the training. It prefers a process that is alive,
/// then a process that has imported torch, then the newest.
fn training_process(
    pythons: &mut [GuardConnection],
    deadline: Instant,
) -> Option<(&mut GuardConnection, RankState)> {
    let replies = pythons.iter_mut().map(|python| {
        let state = python.read_stacks(deadline);
        (python, state)
    });
    replies.max_by_key(|(python, state)| (*state != RankState::Exited, python.torch))
}

fn force_stacks(unresponsive: Vec<&mut (&mut GuardConnection, RankState)>) {
    unresponsive.iter().for_each(|(python, _)| python.force_stack());
    let deadline = Instant::now() + FORCED_STACK_TIMEOUT;
    for (python, state) in unresponsive {
        *state = python.read_forced_stack(deadline);
    }
}

fn lock(connections: &Mutex<ConnectionsByRank>) -> MutexGuard<'_, ConnectionsByRank> {
    connections.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The variables that load the guard and hold its settings. `settings.py` reads them.
fn guard_variables(worker: &Worker, inherited: &Environment, archive: &str, socket: &str) -> Variables {
    let planned = worker.variables.get(PYTHONPATH).map(|path| path.value.as_os_str());
    let mut path = OsString::from(archive);
    let original = match planned.or_else(|| inherited.get_os(PYTHONPATH)) {
        None => "unset",
        Some(before) if before.is_empty() => "empty",
        Some(before) => {
            path.extend([":".as_ref(), before]);
            "set"
        }
    };
    let mut settings = OsString::from(format!("socket={socket} rank={} pythonpath={original}", worker.rank));
    if tracing::enabled!(tracing::Level::DEBUG) {
        settings.push(" verbose=1");
    }
    // torchrun and accelerate would leave these unset, so the script's `setdefault` may replace our default.
    for name in ["CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING"] {
        if let Some(planned) = worker.variables.get(name)
            && matches!(planned.source, Source::Default | Source::Driver)
            && !inherited.contains(name)
        {
            settings.extend([format!(" {name}=").as_ref(), planned.value.as_os_str()]);
        }
    }
    [(PYTHONPATH, path), (SETTINGS, settings)]
        .map(|(name, value)| (name.to_owned(), Source::Default.with_value(value)))
        .into()
}
