//! The host's side of every connection: who is let in, and which launcher is on which line.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use super::host::{Host, Id, Terms};
use super::line::{Change, Line, Now};
use super::message::{ToClient, ToCoordinator};
use super::net::{Connection, Origin};
use super::token::{Challenge, Nonce, Side, Token};
use super::wire::{self, Answer, Decoder, Denial, Frame, Garbage, Greeting, Hello};

const HANDSHAKE_WAIT: Duration = Duration::from_secs(20);
/// How many connections may be unproven, beyond one for each launcher that is still expected.
pub const SPARE_CALLERS: usize = 128;

/// What the sockets are to do, in order.
#[derive(Debug, PartialEq, Eq)]
pub enum Order {
    Send(Connection, Vec<u8>),
    Close(Connection),
    /// Stop listening at the endpoint, so that torch's store can.
    HandOver,
    StopListening,
}

/// A connection that has proved nothing yet.
#[derive(Debug)]
struct Caller {
    decoder: Decoder,
    origin: Origin,
    nonce: Nonce,
    since: Duration,
}

#[derive(Debug)]
struct Session {
    line: Line,
    connection: Option<Connection>,
    remote: Option<IpAddr>,
    is_seated: bool,
}

#[derive(Debug)]
pub struct Switchboard {
    host: Host,
    token: Token,
    /// Oldest first, since connections are numbered as they come.
    callers: BTreeMap<Connection, Caller>,
    admitted: HashMap<Connection, (Id, Decoder)>,
    sessions: BTreeMap<Id, Session>,
    has_started: bool,
    is_over: bool,
    pub orders: Vec<Order>,
}

impl Switchboard {
    pub fn new(terms: Terms, token: Token) -> Self {
        Self {
            host: Host::new(terms),
            token,
            callers: BTreeMap::new(),
            admitted: HashMap::new(),
            sessions: BTreeMap::new(),
            has_started: false,
            is_over: false,
            orders: Vec::new(),
        }
    }

    /// Whether a launcher has yet to hang up on the last word, which closing first could destroy.
    pub fn is_delivering(&self) -> bool {
        self.is_over && self.sessions.values().any(|one| one.connection.is_some() && one.line.is_present())
    }

    pub fn accepted(&mut self, connection: Connection, origin: Origin, nonce: Nonce, now: Now) {
        let expected = (self.host.terms().meeting.max_launchers as usize).saturating_sub(self.admitted.len());
        if self.callers.len() >= expected + SPARE_CALLERS
            && let Some(&oldest) = self.callers.keys().next()
        {
            self.hang_up(oldest, now);
        }
        self.callers
            .insert(connection, Caller { decoder: Decoder::default(), origin, nonce, since: now.ran });
        self.orders.push(Order::Send(connection, wire::encode(&Greeting { version: wire::VERSION, nonce })));
    }

    pub fn received(&mut self, connection: Connection, bytes: &[u8], now: Now) {
        let understood = match self.callers.get_mut(&connection) {
            Some(caller) => {
                caller.decoder.feed(bytes);
                let hello = caller.decoder.next(wire::HANDSHAKE_LIMIT);
                hello.map(|hello| hello.into_iter().for_each(|hello| self.answer(connection, &hello, now)))
            }
            None => self.listen(connection, bytes, now),
        };
        if understood.is_err() {
            self.hang_up(connection, now);
        }
    }

    pub fn closed(&mut self, connection: Connection, now: Now) {
        self.callers.remove(&connection);
        let Some((id, _)) = self.admitted.remove(&connection) else { return };
        let Some(session) = self.sessions.get_mut(&id) else { return };
        session.connection = None;
        session.line.closed(now.ran);
        if !self.has_started {
            let change = if session.line.is_in_contact(now.ran) { Change::Died } else { Change::Silent };
            self.dismiss(id, change, now);
        }
    }

    pub fn tick(&mut self, now: Now) {
        let is_overdue = |caller: &Caller| now.ran.saturating_sub(caller.since) >= HANDSHAKE_WAIT;
        while let Some((&oldest, _)) = self.callers.first_key_value().filter(|(_, caller)| is_overdue(caller))
        {
            self.hang_up(oldest, now);
        }
        let changes = self.sessions.iter_mut().filter_map(|(id, one)| Some((*id, one.line.tick(now.ran)?)));
        let changes: Vec<_> = changes.collect();
        for kind in [Change::Back, Change::Silent, Change::Died] {
            let ids: Vec<_> =
                changes.iter().filter(|(_, change)| *change == kind).map(|(id, _)| *id).collect();
            if !self.has_started {
                ids.into_iter().for_each(|id| self.dismiss(id, kind, now));
            } else if !ids.is_empty() {
                self.host.notice(&ids, kind, now.ran);
            }
        }
        self.host.advance(now.ran);
        self.dispatch();
    }

    fn hang_up(&mut self, connection: Connection, now: Now) {
        self.orders.push(Order::Close(connection));
        self.closed(connection, now);
    }

    /// Before the start a line ends with its connection, and the launcher's place is free again.
    fn dismiss(&mut self, id: Id, change: Change, now: Now) {
        if let Some(session) = self.sessions.remove(&id) {
            self.disconnect(session.connection);
            self.host.notice(&[id], change, now.ran);
            self.dispatch();
        }
    }

    fn disconnect(&mut self, connection: Option<Connection>) {
        if let Some(connection) = connection {
            self.admitted.remove(&connection);
            self.orders.push(Order::Close(connection));
        }
    }

    fn answer(&mut self, connection: Connection, hello: &Hello, now: Now) {
        let Some(caller) = self.callers.remove(&connection) else { return };
        let challenge = Challenge { host: &caller.nonce, guest: &hello.nonce, job_key: &hello.job_key };
        if let Some(denial) = self.objection(hello, &challenge) {
            self.host.turned_away(caller.origin.address, denial);
            let answer = wire::encode(&Answer::Denied(denial));
            return self.orders.extend([Order::Send(connection, answer), Order::Close(connection)]);
        }
        if !self.has_started {
            self.dismiss(hello.id, Change::Silent, now);
        }
        let session = self.sessions.entry(hello.id).or_insert_with(|| Session {
            line: Line::new(now.ran),
            connection: None,
            remote: caller.origin.remote(),
            is_seated: false,
        });
        let mut bytes = wire::encode(&Answer::Welcome { proof: self.token.prove(Side::Host, &challenge) });
        bytes.extend(session.line.connected(now.ran));
        let replaced = session.connection.replace(connection);
        self.admitted.insert(connection, (hello.id, Decoder::default()));
        self.orders.push(Order::Send(connection, bytes));
        self.disconnect(replaced);
    }

    fn objection(&self, hello: &Hello, challenge: &Challenge<'_>) -> Option<Denial> {
        let meeting = &self.host.terms().meeting;
        let (min, max) = (meeting.min_launchers, meeting.max_launchers);
        if hello.job_key != meeting.job_key {
            Some(Denial::OtherJob)
        } else if !self.token.accepts(Side::Guest, challenge, &hello.proof) {
            Some(Denial::WrongToken)
        } else if hello.launchers != (min, max) {
            Some(Denial::OtherSize { min, max })
        } else if self.has_started {
            (!hello.returning || !self.sessions.contains_key(&hello.id)).then_some(Denial::Started)
        } else {
            hello.returning.then_some(Denial::Started)
        }
    }

    fn listen(&mut self, connection: Connection, mut bytes: &[u8], now: Now) -> Result<(), Garbage> {
        while let Some((id, decoder)) = self.admitted.get_mut(&connection)
            && let Some(session) = self.sessions.get_mut(id)
        {
            decoder.feed(std::mem::take(&mut bytes));
            let Some(frame) = decoder.next::<Frame<ToCoordinator>>(wire::UP_LIMIT)? else { break };
            if let Frame::Beat { asked, .. } = frame {
                self.orders.push(Order::Send(connection, session.line.beat(asked, now)));
            }
            match session.line.receive(frame, now.ran)? {
                Some(message) if message.is_valid() => self.host.hear(*id, session.remote, message, now.ran),
                Some(_) => return Err(Garbage),
                None => {}
            }
            self.dispatch();
        }
        Ok(())
    }

    /// Sends what the host has to say. A port is closed before anyone hears that it may be used.
    fn dispatch(&mut self) {
        let is_starting = self.host.has_started() && !std::mem::replace(&mut self.has_started, true);
        if is_starting && self.host.terms().meeting.store_takes_port {
            self.orders.push(Order::HandOver);
        }
        if self.host.is_over() && !std::mem::replace(&mut self.is_over, true) {
            self.orders.push(Order::StopListening);
        }
        for (id, message) in self.host.outbox.0.drain(..) {
            if let Some(session) = self.sessions.get_mut(&id) {
                session.is_seated |= matches!(message, ToClient::Start(_));
                let bytes = session.line.send(&message);
                self.orders.extend(session.connection.map(|connection| Order::Send(connection, bytes)));
            }
        }
        if is_starting {
            let left_out: Vec<_> = self.sessions.extract_if(.., |_, session| !session.is_seated).collect();
            left_out.into_iter().for_each(|(_, session)| self.disconnect(session.connection));
        }
    }
}
