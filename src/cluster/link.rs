//! A launcher's link to the others: the guest's thread, and the handle to it.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::dial::{self, Dialler, Trouble};
use super::findings;
use super::guest::{Action, ClusterEvent, Guest};
use super::host::Terms;
use super::message::{MOST_WORKERS, ToCoordinator, is_address};
use super::net::{Activity, Connection, Net, SLOW_TICK, TICK, Waker};
use super::serve::Server;
use super::token::{self, Token};
use crate::model::finding::{self, Finding};
use crate::model::node::NodeInfo;
use crate::placer::RendezvousPlan;
use crate::request::Request;
use crate::sys::port::Held;

const FIRST_RETRY: Duration = Duration::from_millis(10);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);

enum Input {
    Say(ToCoordinator),
    Dialled(Result<TcpStream, Trouble>),
    Leave,
}

/// Speaks to the host from any thread.
#[derive(Clone, Debug)]
pub struct ClientSender {
    inputs: Sender<Input>,
    waker: Waker,
}

impl ClientSender {
    pub fn say(&self, message: ToCoordinator) {
        self.pass(Input::Say(message));
    }

    fn pass(&self, input: Input) {
        // The thread ends only when the link does, and then there is nobody to tell.
        let _ = self.inputs.send(input);
        self.waker.wake();
    }
}

/// Dropping it leaves the job. Before [`ToCoordinator::Ended`], the others take that for a death.
#[derive(Debug)]
pub struct ClusterClient {
    meeting: RendezvousPlan,
    sender: ClientSender,
    thread: Option<JoinHandle<()>>,
    server: Arc<Mutex<Option<Server>>>,
    /// For torch's store, should rank 0 be here.
    store_port: Option<Held>,
}

impl ClusterClient {
    /// `on_event` is called on the link's own thread, and must not block.
    pub fn open(
        meeting: &RendezvousPlan,
        request: &Request,
        on_event: impl FnMut(ClusterEvent) + Send + 'static,
    ) -> Result<Self, Finding> {
        let (token, policy) = (Token::of(&request.environment), request.preflight.policy.clone());
        let terms = Terms { meeting: meeting.clone(), policy, own: token::nonce(), door: None };
        let dialler = Dialler { terms, token, server: Arc::default(), taken_since: None };
        Self::spawn(dialler, Guest::new(meeting.clone(), request.rendezvous.exit_barrier_timeout), on_event)
            .map_err(|error| dial::cannot_host(meeting.port.value, &error))
    }

    fn spawn(
        mut dialler: Dialler,
        guest: Guest,
        on_event: impl FnMut(ClusterEvent) + Send + 'static,
    ) -> io::Result<Self> {
        let (meeting, server) = (dialler.terms.meeting.clone(), Arc::clone(&dialler.server));
        // With `MIN:MAX` the launcher of rank 0 may not come, so any may turn out to be first.
        let is_never_first = meeting.min_launchers == meeting.max_launchers
            && meeting.rank.as_ref().is_some_and(|rank| rank.value > 0);
        let store_port = (!meeting.store_takes_port && !is_never_first).then(Held::any).transpose()?;

        let net = Net::new()?;
        let (inputs, inbox) = mpsc::channel();
        let sender = ClientSender { inputs, waker: net.waker() };
        let (dials, wanted) = mpsc::channel::<(Duration, Option<SocketAddr>)>();
        let results = sender.clone();
        // Nobody waits for this thread: a name lookup cannot be interrupted.
        thread::Builder::new().name("roll call dial".into()).spawn(move || {
            for (pause, address) in wanted {
                thread::sleep(pause);
                results.pass(Input::Dialled(dialler.dial(address)));
            }
        })?;
        let visit = Visit {
            net,
            guest,
            dials,
            connection: None,
            host: None,
            is_dialling: false,
            pause: Duration::ZERO,
        };
        let thread =
            thread::Builder::new().name("roll call".into()).spawn(move || visit.run(&inbox, on_event))?;
        Ok(Self { meeting, sender, thread: Some(thread), server, store_port })
    }

    /// Reports for the next attempt. [`ClusterEvent::Start`] or [`ClusterEvent::Refused`] follows.
    pub fn muster(&self, mut entry: NodeInfo) {
        let (good, bad): (Vec<_>, _) = self.meeting.advertised_addr.iter().partition(|text| is_address(text));
        entry.findings.extend(bad.into_iter().map(|text| findings::not_an_address(text)));
        if finding::refusal(&entry.findings).is_some() {
            // The count may be the reason, and the host would hang up on it before anyone had heard why.
            entry.workers = entry.workers.min(MOST_WORKERS);
        }
        let entry = NodeInfo {
            rank: self.meeting.rank.clone(),
            advertised_addr: good.first().map(ToString::to_string),
            store_port: self.store_port.as_ref().map(Held::number),
            ..entry
        };
        self.sender
            .say(ToCoordinator::Muster { entry: Box::new(entry), patience: self.meeting.join_timeout });
    }

    pub fn sender(&self) -> &ClientSender {
        &self.sender
    }
}

impl Drop for ClusterClient {
    fn drop(&mut self) {
        self.sender.pass(Input::Leave);
        let _ = self.thread.take().map(JoinHandle::join);
        drop(self.server.lock().map(|mut server| server.take()));
    }
}

struct Visit {
    net: Net,
    guest: Guest,
    dials: Sender<(Duration, Option<SocketAddr>)>,
    connection: Option<Connection>,
    /// Where the host was last found, so that a running job needs no DNS.
    host: Option<SocketAddr>,
    is_dialling: bool,
    pause: Duration,
}

impl Visit {
    fn run(mut self, inbox: &Receiver<Input>, mut on_event: impl FnMut(ClusterEvent)) {
        loop {
            let activity = self.net.wait(if self.guest.wants_connection() { TICK } else { SLOW_TICK });
            let now = self.net.now();
            for one in activity {
                match one {
                    Activity::Received(_, bytes) => self.guest.received(&bytes, now),
                    Activity::Closed(_) => self.guest.closed(now),
                    Activity::Accepted(..) => {}
                }
            }
            if self.net.is_tick_due() {
                self.guest.tick(now);
            }
            self.act(&mut on_event);
            for input in inbox.try_iter() {
                match input {
                    Input::Say(message) => self.guest.say(message, now),
                    Input::Dialled(result) => self.dialled(result),
                    Input::Leave => return,
                }
                self.act(&mut on_event);
            }
            self.dial();
        }
    }

    fn act(&mut self, on_event: &mut impl FnMut(ClusterEvent)) {
        for action in std::mem::take(&mut self.guest.actions) {
            match (action, self.connection) {
                (Action::Send(bytes), Some(connection)) => self.net.send(connection, &bytes),
                (Action::HangUp, Some(connection)) => self.net.close(connection),
                (Action::Tell(event), _) => on_event(event),
                (Action::Send(_) | Action::HangUp, None) => {}
            }
        }
    }

    fn dial(&mut self) {
        if self.is_dialling || !self.guest.wants_connection() {
            return;
        }
        let way_back = self.guest.way_back().zip(self.host).map(|(door, mut host)| {
            host.set_port(door.unwrap_or(host.port()));
            host
        });
        self.is_dialling = self.dials.send((self.pause, way_back)).is_ok();
        // The pause stays near a tenth of the time waited so far.
        self.pause = (self.pause * 9 / 8).clamp(FIRST_RETRY, SLOWEST_RETRY);
    }

    fn dialled(&mut self, result: Result<TcpStream, Trouble>) {
        self.is_dialling = false;
        let adopted = result.and_then(|stream| {
            self.host = stream.peer_addr().ok().or(self.host);
            self.net.adopt(stream).map_err(|error| Trouble::Unreachable(error.to_string()))
        });
        match adopted {
            Ok(connection) => {
                self.connection.replace(connection).into_iter().for_each(|old| self.net.close(old));
                self.pause = FIRST_RETRY;
                let now = self.net.now();
                self.guest.connected(now);
            }
            Err(trouble) => self.guest.not_connected(trouble),
        }
    }
}
