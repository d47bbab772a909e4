//! The thread that hosts the meeting: sockets in, the switchboard's orders out.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};

use super::host::Terms;
use super::net::{Activity, Connection, Net, TICK, Waker};
use super::switchboard::{Order, SPARE_CALLERS, Switchboard};
use super::token::{self, Token};
use crate::sys::port::Held;

/// How long the last word may take to reach the others, once our own launcher is done.
const LINGER: Duration = Duration::from_secs(2);

/// Hosts until it is dropped.
#[derive(Debug)]
pub struct Server {
    thread: Option<JoinHandle<()>>,
    is_dismissed: Arc<AtomicBool>,
    waker: Waker,
    pub port: u16,
}

impl Server {
    pub fn start(mut terms: Terms, token: Token) -> io::Result<Self> {
        let is_taken =
            |tried: &io::Result<_>| tried.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
        let first = open(terms.meeting.port.value);
        let spares = terms.meeting.spare_ports.iter();
        let (front, claim) =
            spares.fold(first, |tried, spare| if is_taken(&tried) { open(*spare) } else { tried })?;
        let port = front.local_addr()?.port();
        terms.meeting.port.value = port;
        have_files_for(terms.meeting.max_launchers)?;
        let mut net = Net::new()?;
        let mut listeners = vec![net.listen(front)?];
        if terms.meeting.store_takes_port {
            let door = Held::any()?.listen()?;
            terms.door = Some(door.local_addr()?.port());
            listeners.push(net.listen(door)?);
        }
        let (waker, is_dismissed) = (net.waker(), Arc::new(AtomicBool::new(false)));
        let serving =
            Serving { net, board: Switchboard::new(terms, token), listeners, port, claim, held: None };
        let flag = Arc::clone(&is_dismissed);
        let thread =
            thread::Builder::new().name("roll call host".into()).spawn(move || serving.run(&flag))?;
        Ok(Self { thread: Some(thread), is_dismissed, waker, port })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.is_dismissed.store(true, Ordering::Release);
        self.waker.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Listens on every interface: the endpoint's name may mean a loopback address here and a real one
/// elsewhere.
///
/// A port that has been handed over is free to any listener until rank 0 has loaded torch. The second
/// socket only has a name, by which other launchers see that the port is spoken for.
fn open(port: u16) -> io::Result<(TcpListener, Option<UnixDatagram>)> {
    let name = SocketAddr::from_abstract_name(format!("gpulaunch-port-{port}"))?;
    match UnixDatagram::bind_addr(&name) {
        Err(taken) if taken.kind() == ErrorKind::AddrInUse => Err(taken),
        claim => Ok((Held::sharing(port)?.listen()?, claim.ok())),
    }
}

/// The soft limit was raised to the hard one when we started.
fn have_files_for(launchers: u32) -> io::Result<()> {
    let needed = u64::from(launchers) + 2 * SPARE_CALLERS as u64;
    match getrlimit(Resource::RLIMIT_NOFILE)? {
        (limit, _) if limit < needed => {
            Err(io::Error::other(format!("it needs {needed} open files, and `ulimit -Hn` allows {limit}")))
        }
        _ => Ok(()),
    }
}

struct Serving {
    net: Net,
    board: Switchboard,
    /// The endpoint's comes first.
    listeners: Vec<Connection>,
    port: u16,
    claim: Option<UnixDatagram>,
    held: Option<Held>,
}

impl Serving {
    fn run(mut self, is_dismissed: &AtomicBool) {
        let mut dismissed = None;
        loop {
            let activity = self.net.wait(TICK);
            let now = self.net.now();
            for one in activity {
                match one {
                    Activity::Accepted(connection, origin) => {
                        self.board.accepted(connection, origin, token::nonce(), now)
                    }
                    Activity::Received(connection, bytes) => self.board.received(connection, &bytes, now),
                    Activity::Closed(connection) => self.board.closed(connection, now),
                }
            }
            if self.net.is_tick_due() {
                self.board.tick(now);
            }
            for order in std::mem::take(&mut self.board.orders) {
                self.obey(order);
            }
            if is_dismissed.load(Ordering::Acquire)
                && (!self.board.is_delivering() || now.ran >= *dismissed.get_or_insert(now.ran) + LINGER)
            {
                return;
            }
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Send(connection, bytes) => self.net.send(connection, &bytes),
            Order::Close(connection) => self.net.close(connection),
            Order::HandOver => {
                self.net.close(self.listeners[0]);
                self.held = Held::sharing(self.port).ok();
            }
            Order::StopListening => {
                self.listeners.iter().for_each(|listener| self.net.close(*listener));
                (self.claim, self.held) = (None, None);
            }
        }
    }
}
