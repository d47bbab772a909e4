//! Carries the questions of `gpulaunch status` to all launchers, and their answers back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use crate::cluster::{ClientSender, ToCoordinator};
use crate::launch::status::{OtherLaunchers, StatusService};
use crate::model::status::{COORDINATOR_MARGIN, NodeStatus, StatusQuery};
use crate::sys::sync::lock;

#[derive(Default)]
pub struct StatusRelay {
    pub coordinator: OnceLock<ClientSender>,
    last_serial: AtomicU64,
    waiting: Mutex<HashMap<u64, Sender<Vec<NodeStatus>>>>,
}

impl StatusRelay {
    /// Answers for this launcher, on a new thread. If that cannot start, the coordinator's deadline applies.
    pub fn answer(
        self: &Arc<Self>,
        (serial, query): (u64, StatusQuery),
        assigned_attempt: Option<u32>,
        service: &StatusService,
    ) {
        let (this, service) = (Arc::clone(self), service.clone());
        let answer = move || {
            let status = NodeStatus { assigned_attempt, ..service.local(query) };
            this.send(ToCoordinator::Status { serial, status: status.into() })
        };
        let _ = thread::Builder::new().name("status".into()).spawn(answer);
    }

    pub fn deliver(&self, serial: u64, statuses: Vec<NodeStatus>) {
        if let Some(asker) = lock(&self.waiting).remove(&serial) {
            let _ = asker.send(statuses);
        }
    }

    fn send(&self, message: ToCoordinator) {
        if let Some(coordinator) = self.coordinator.get() {
            coordinator.send(message);
        }
    }
}

impl OtherLaunchers for StatusRelay {
    fn statuses(&self, query: StatusQuery) -> Vec<NodeStatus> {
        let (serial, (sender, answer)) = (self.last_serial.fetch_add(1, Ordering::Relaxed), mpsc::channel());
        lock(&self.waiting).insert(serial, sender);
        self.send(ToCoordinator::WantStatuses { serial, query });
        let statuses = answer.recv_timeout(query.time_limit() + COORDINATOR_MARGIN).unwrap_or_default();
        lock(&self.waiting).remove(&serial);
        statuses
    }
}
