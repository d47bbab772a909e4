//! Gives the workers the guard, and turns silence and SIGQUIT into a report of their stacks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use crate::guard::Guard;
use crate::model::environment::Environment;
use crate::model::stacks::{RankStack, RankState, StackReason};
use crate::monitor::stacks::Stacks;
use crate::plan::Worker;
use crate::report::{self, Reporter};
use crate::request::{OnHang, Supervision};
use crate::supervise::{Handle, Notice};

/// What one launcher tells the whole job while its workers run. No method blocks.
pub trait WholeJob: Send + Sync {
    /// Passes on what the other launchers must know, such as a failure or a signal.
    fn notice(&self, notice: &Notice);
    /// When every launcher is silent, each gets [`Watch::collect`].
    fn set_silent(&self, is_silent: bool);
    /// Every launcher gets [`Watch::collect`].
    fn request_stacks(&self, reason: StackReason);
    /// When every launcher has sent its stacks, one gets [`Watch::report`].
    fn send_stacks(&self, reason: StackReason, stacks: Vec<RankStack>);
    fn end_as_hung(&self);
}

/// Usable from any thread. No method blocks: collecting takes seconds, so [`Watcher`] does it.
#[derive(Clone)]
pub struct Watch {
    guard: Option<Arc<Guard>>,
    supervision: Supervision,
    handle: Handle,
    commands: Sender<(u32, WatchCommand)>,
    /// Rises when an attempt starts or begins to end, which cancels the earlier commands.
    epoch: Arc<AtomicU32>,
}

pub enum WatchCommand {
    NewAttempt { ranks: Vec<u32> },
    Collect(StackReason),
    Report(StackReason, Vec<RankStack>),
}

impl Watch {
    /// A job also runs without a guard, so it is not an error if the guard cannot be set up.
    pub fn new(supervision: &Supervision, handle: Handle) -> (Self, Receiver<(u32, WatchCommand)>) {
        let warnings = handle.clone();
        let prepared = supervision.guard.then(|| Guard::prepare(move |warning| warnings.warn(warning)));
        let guard =
            prepared.transpose().inspect_err(|error| tracing::warn!(%error, "no guard")).ok().flatten();
        let (commands, receiver) = mpsc::channel();
        let supervision = supervision.clone();
        (Self { guard: guard.map(Arc::new), supervision, handle, commands, epoch: Arc::default() }, receiver)
    }

    /// The workers of the next attempt, each with the guard.
    pub fn add_guard(&self, workers: &[Worker], inherited: &Environment) -> Vec<Worker> {
        self.cancel_commands();
        self.send(WatchCommand::NewAttempt { ranks: workers.iter().map(|worker| worker.rank).collect() });
        let mut workers = workers.to_vec();
        if let Some(guard) = &self.guard {
            workers.iter_mut().for_each(|worker| guard.add_to_worker(worker, inherited));
        }
        workers
    }

    pub fn notice(&self, notice: &Notice, job: &dyn WholeJob) {
        match notice {
            Notice::Silent => job.set_silent(true),
            Notice::Writing => job.set_silent(false),
            Notice::StacksWanted { ending: true } => job.request_stacks(StackReason::Quit),
            Notice::StacksWanted { ending: false } => job.request_stacks(StackReason::Requested),
            Notice::Failing { .. } | Notice::Signalled(_) => self.cancel_commands(),
            _ => {}
        }
    }

    /// Collects the stacks of this launcher's workers, for [`WholeJob::send_stacks`].
    pub fn collect(&self, reason: StackReason) {
        self.send(WatchCommand::Collect(reason));
    }

    /// Prints the stacks of the whole job, and acts on them.
    pub fn report(&self, reason: StackReason, stacks: Vec<RankStack>) {
        self.send(WatchCommand::Report(reason, stacks));
    }

    fn send(&self, command: WatchCommand) {
        // This fails only if the thread could not start.
        let _ = self.commands.send((self.epoch.load(Ordering::Relaxed), command));
    }

    fn cancel_commands(&self) {
        self.epoch.fetch_add(1, Ordering::Relaxed);
    }

    fn is_cancelled(&self, epoch: u32) -> bool {
        epoch != self.epoch.load(Ordering::Relaxed)
    }

    fn ends_job(&self, reason: StackReason) -> bool {
        reason == StackReason::Quit
            || (reason == StackReason::Silence && self.supervision.on_hang == OnHang::Kill)
    }
}

/// The thread that carries out the commands of a [`Watch`].
pub struct Watcher {
    watch: Watch,
    job: Arc<dyn WholeJob>,
    reporter: Reporter,
    ranks: Vec<u32>,
    last_report: Option<Stacks>,
}

impl Watcher {
    /// A job also runs without this thread, so it is not an error if the thread cannot start.
    pub fn spawn(
        watch: &Watch,
        commands: Receiver<(u32, WatchCommand)>,
        job: Arc<dyn WholeJob>,
        reporter: Reporter,
    ) {
        let mut watcher = Self { watch: watch.clone(), job, reporter, ranks: Vec::new(), last_report: None };
        let run = move || commands.into_iter().for_each(|(epoch, command)| watcher.execute(epoch, command));
        if let Err(error) = thread::Builder::new().name("watch".into()).spawn(run) {
            tracing::warn!(%error, "no watch for hangs");
        }
    }

    fn execute(&mut self, epoch: u32, command: WatchCommand) {
        match command {
            WatchCommand::NewAttempt { ranks } => (self.ranks, self.last_report) = (ranks, None),
            _ if self.watch.is_cancelled(epoch) => {}
            WatchCommand::Collect(reason) => {
                let stacks = self.collect(reason);
                if !self.watch.is_cancelled(epoch) {
                    self.job.send_stacks(reason, stacks);
                }
            }
            WatchCommand::Report(reason, stacks) => self.report(reason, Stacks::group(stacks)),
        }
    }

    fn collect(&self, reason: StackReason) -> Vec<RankStack> {
        match &self.watch.guard {
            Some(guard) => guard.collect(&self.ranks, self.watch.ends_job(reason)),
            None => self.ranks.iter().map(|&rank| RankStack { rank, state: RankState::Unguarded }).collect(),
        }
    }

    fn report(&mut self, reason: StackReason, stacks: Stacks) {
        let (is_silence, ends_job) = (reason == StackReason::Silence, self.watch.ends_job(reason));
        if is_silence && !ends_job && self.last_report.as_ref().is_some_and(|last| last.is_like(&stacks)) {
            return;
        }
        let silence = self.watch.supervision.hang_timeout.filter(|_| is_silence);
        self.reporter.print(&report::stacks::text(&stacks, silence, ends_job));
        match reason {
            StackReason::Silence if ends_job => self.job.end_as_hung(),
            StackReason::Silence => self.last_report = Some(stacks),
            StackReason::Quit => self.watch.handle.stacks_done(),
            StackReason::Requested => {}
        }
    }
}
