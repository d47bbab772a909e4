//! Arms the workers with the guard, and turns silence and SIGQUIT into a report of their stacks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;

use crate::cluster::{ClientSender, ToCoordinator};
use crate::guard::Guard;
use crate::model::environment::Environment;
use crate::model::finding::Finding;
use crate::model::stacks::{RankStack, RankState, StackReason};
use crate::monitor::stacks::Stacks;
use crate::plan::Worker;
use crate::report;
use crate::request::{OnHang, Request, Supervision};
use crate::supervise::{Handle, Notice};

/// Usable from any thread. No method blocks: collecting takes seconds, and has a thread of its own.
#[derive(Clone)]
pub struct Watch {
    guard: Option<Arc<Guard>>,
    orders: Sender<(u32, Order)>,
    /// Rises when an attempt starts or begins to end, which voids the orders given before.
    epoch: Arc<AtomicU32>,
}

enum Order {
    Join(ClientSender),
    Attempt { ranks: Vec<u32> },
    Quiet(bool),
    Want(StackReason),
    Collect(StackReason),
    Report(StackReason, Vec<RankStack>),
}

impl Watch {
    /// A job runs as well without a guard or a watch, so failing to set them up is no error.
    pub fn start(request: &Request, handle: Handle) -> Self {
        let (warner, allowed) = (handle.clone(), request.preflight.policy.allow.clone());
        let warn = move |finding: Finding| {
            if !allowed.contains(&finding.code) {
                warner.warn(finding);
            }
        };
        let prepared = request.supervision.guard.then(|| Guard::prepare(warn)).transpose();
        let guard = prepared.inspect_err(|error| tracing::warn!(%error, "no guard")).ok().flatten();
        let (orders, inbox) = mpsc::channel();
        let watch = Self { guard: guard.map(Arc::new), orders, epoch: Arc::default() };
        let mut watcher = Watcher {
            guard: watch.guard.clone(),
            epoch: Arc::clone(&watch.epoch),
            handle,
            supervision: request.supervision.clone(),
            nodes: None,
            ranks: Vec::new(),
            last_report: None,
        };
        let obey = move || inbox.into_iter().for_each(|(epoch, order)| watcher.obey(epoch, order));
        if let Err(error) = thread::Builder::new().name("watch".into()).spawn(obey) {
            tracing::warn!(%error, "no watch for hangs");
        }
        watch
    }

    /// Makes silence and stacks those of a job of several launchers.
    pub fn join(&self, nodes: ClientSender) {
        self.order(Order::Join(nodes));
    }

    /// The workers of the next attempt, each with the guard.
    pub fn arm(&self, workers: &[Worker], inherited: &Environment) -> Vec<Worker> {
        self.void_orders();
        self.order(Order::Attempt { ranks: workers.iter().map(|worker| worker.rank).collect() });
        let mut workers = workers.to_vec();
        if let Some(guard) = &self.guard {
            workers.iter_mut().for_each(|worker| guard.arm(worker, inherited));
        }
        workers
    }

    pub fn notice(&self, notice: &Notice) {
        match notice {
            Notice::Silent => self.order(Order::Quiet(true)),
            Notice::Writing => self.order(Order::Quiet(false)),
            Notice::StacksWanted { ending: true } => self.order(Order::Want(StackReason::Quit)),
            Notice::StacksWanted { ending: false } => self.order(Order::Want(StackReason::Requested)),
            Notice::Failing { .. } | Notice::Signalled(_) => self.void_orders(),
            _ => {}
        }
    }

    /// Sends this launcher's stacks to the host of the roll call.
    pub fn collect(&self, reason: StackReason) {
        self.order(Order::Collect(reason));
    }

    /// Takes the stacks of the whole job.
    pub fn report(&self, reason: StackReason, stacks: Vec<RankStack>) {
        self.order(Order::Report(reason, stacks));
    }

    fn order(&self, order: Order) {
        // It fails only where the thread could not start.
        let _ = self.orders.send((self.epoch.load(Ordering::Relaxed), order));
    }

    fn void_orders(&self) {
        self.epoch.fetch_add(1, Ordering::Relaxed);
    }
}

struct Watcher {
    guard: Option<Arc<Guard>>,
    epoch: Arc<AtomicU32>,
    handle: Handle,
    supervision: Supervision,
    nodes: Option<ClientSender>,
    ranks: Vec<u32>,
    last_report: Option<Stacks>,
}

impl Watcher {
    fn obey(&mut self, epoch: u32, order: Order) {
        match (order, &self.nodes) {
            (Order::Join(nodes), _) => self.nodes = Some(nodes),
            (Order::Attempt { ranks }, _) => (self.ranks, self.last_report) = (ranks, None),
            _ if self.is_void(epoch) => {}
            (Order::Quiet(is_quiet), Some(nodes)) => nodes.say(ToCoordinator::Quiet(is_quiet)),
            (Order::Want(reason), Some(nodes)) => nodes.say(ToCoordinator::WantStacks(reason)),
            (Order::Collect(reason), Some(nodes)) => nodes.say(ToCoordinator::Stacks(self.collect(reason))),
            (Order::Quiet(false) | Order::Collect(_), None) => {}
            (Order::Quiet(true), None) => self.obey(epoch, Order::Want(StackReason::Silence)),
            (Order::Want(reason), None) => self.obey(epoch, Order::Report(reason, self.collect(reason))),
            (Order::Report(reason, stacks), _) => self.report(reason, Stacks::group(stacks)),
        }
    }

    fn is_void(&self, epoch: u32) -> bool {
        epoch != self.epoch.load(Ordering::Relaxed)
    }

    fn ends_job(&self, reason: StackReason) -> bool {
        reason == StackReason::Quit
            || (reason == StackReason::Silence && self.supervision.on_hang == OnHang::Kill)
    }

    fn collect(&self, reason: StackReason) -> Vec<RankStack> {
        match &self.guard {
            Some(guard) => guard.collect(&self.ranks, self.ends_job(reason)),
            None => self.ranks.iter().map(|&rank| RankStack { rank, state: RankState::Unguarded }).collect(),
        }
    }

    fn report(&mut self, reason: StackReason, stacks: Stacks) {
        let (is_silence, ends_job) = (reason == StackReason::Silence, self.ends_job(reason));
        if is_silence && !ends_job && self.last_report.as_ref().is_some_and(|last| last.is_like(&stacks)) {
            return;
        }
        let silence = self.supervision.hang_timeout.filter(|_| is_silence);
        self.handle.say(&report::for_stderr(&report::stacks::text(&stacks, silence, ends_job)));
        match reason {
            StackReason::Silence if ends_job => match &self.nodes {
                // This launcher may have no workers left to end.
                Some(nodes) => nodes.say(ToCoordinator::Failing { hung: true }),
                None => self.handle.end_hung(),
            },
            StackReason::Silence => self.last_report = Some(stacks),
            StackReason::Quit => self.handle.stacks_done(),
            StackReason::Requested => {}
        }
    }
}
