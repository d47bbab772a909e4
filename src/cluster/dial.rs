//! Reaching the host, and being it where the endpoint is ours. All that may block is here.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::findings::{self, CANNOT_HOST};
use super::host::Terms;
use super::serve::Server;
use super::token::{self, Challenge, Side, Token};
use super::wire::{self, Answer, Denial, Greeting, Hello};
use crate::model::finding::Finding;
use crate::placer::is_loopback;

const CONNECT_WAIT: Duration = Duration::from_secs(3);
const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// How long the endpoint's port may be another's before we conclude that it is no launcher's.
const TAKEN_FOR: Duration = Duration::from_secs(3);

/// Why there is no connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// It may pass.
    Unreachable(String),
    Final(Box<Finding>),
    /// We are to host, and something else has the port.
    PortTaken,
}

impl From<Finding> for Trouble {
    fn from(finding: Finding) -> Self {
        Self::Final(Box::new(finding))
    }
}

pub struct Dialler {
    pub terms: Terms,
    pub token: Token,
    pub server: Arc<Mutex<Option<Server>>>,
    pub taken_since: Option<Instant>,
}

impl Dialler {
    /// Before the start there is no `address`, and the endpoint is looked up.
    pub fn dial(&mut self, address: Option<SocketAddr>) -> Result<TcpStream, Trouble> {
        if let Some(address) = address {
            return self.call(address, true);
        }
        let meeting = &self.terms.meeting;
        let found = (meeting.host.value.as_str(), 0).to_socket_addrs();
        let addresses: Vec<_> = found.into_iter().flatten().collect();
        let all_ports = [&[meeting.port.value], meeting.spare_ports.as_slice()].concat();
        let should_host = meeting.is_coordinator.unwrap_or_else(|| addresses.iter().any(is_ours));
        let own_port = if should_host { self.host()? } else { None };

        let answer = self.call_each(&addresses, &own_port.map_or(all_ports, |port| vec![port]));
        if !matches!(answer, Err(Trouble::Unreachable(_))) {
            self.taken_since = None;
        }
        let is_taken = self.taken_since.is_some_and(|since| since.elapsed() >= TAKEN_FOR);
        if is_taken { Err(Trouble::PortTaken) } else { answer }
    }

    /// The first that answers, or else what was wrong with the first.
    fn call_each(&self, addresses: &[SocketAddr], ports: &[u16]) -> Result<TcpStream, Trouble> {
        let mut first = None;
        for &port in ports {
            for mut address in addresses.iter().copied() {
                address.set_port(port);
                let is_surprise = address.ip().is_loopback() && !is_loopback(&self.terms.meeting.host.value);
                let why = match self.call(address, false) {
                    Err(Trouble::Unreachable(why)) if is_surprise => {
                        format!("on this node it is the loopback address {}, and {why}", address.ip())
                    }
                    Err(Trouble::Unreachable(why)) => why,
                    // Our own host may have found this port taken, and moved on.
                    Err(Trouble::Final(denial)) if ports.len() > 1 => denial.message,
                    settled => return settled,
                };
                first.get_or_insert(why);
            }
        }
        Err(Trouble::Unreachable(first.unwrap_or_else(|| "the name does not resolve".to_owned())))
    }

    /// The port that we host on. One in use is no fault yet: another launcher of this job may be
    /// hosting on this machine.
    fn host(&mut self) -> Result<Option<u16>, Trouble> {
        let Ok(mut server) = self.server.lock() else { return Ok(None) };
        if server.is_none() {
            match Server::start(self.terms.clone(), self.token.clone()) {
                Ok(started) => (*server, self.taken_since) = (Some(started), None),
                Err(error) if error.kind() == ErrorKind::AddrInUse => {
                    self.taken_since.get_or_insert_with(Instant::now);
                }
                Err(error) => return Err(cannot_host(self.terms.meeting.port.value, &error).into()),
            }
        }
        Ok(server.as_ref().map(|server| server.port))
    }

    fn call(&self, address: SocketAddr, returning: bool) -> Result<TcpStream, Trouble> {
        let meeting = &self.terms.meeting;
        let mut stream = connect(address).map_err(|error| Trouble::Unreachable(describe(&error)))?;
        let stranger =
            |_| Trouble::Unreachable("what listens there does not answer as gpulaunch does".to_owned());
        // Where some other service may well have the port, its silence is not worth a long wait.
        let is_doubtful = !meeting.spare_ports.is_empty()
            || (self.taken_since.is_some() && meeting.is_coordinator.is_some());
        let greeting: Greeting =
            read(&mut stream, if is_doubtful { TAKEN_FOR } else { ANSWER_WAIT }).map_err(stranger)?;
        if greeting.version != wire::VERSION {
            return Err(findings::other_version(meeting, greeting.version).into());
        }
        let nonce = token::nonce();
        let challenge = Challenge { host: &greeting.nonce, guest: &nonce, job_key: &meeting.job_key };
        let hello = Hello {
            job_key: meeting.job_key.clone(),
            launchers: (meeting.min_launchers, meeting.max_launchers),
            id: self.terms.own,
            returning,
            nonce,
            proof: self.token.prove(Side::Guest, &challenge),
        };
        stream.write_all(&wire::encode(&hello)).map_err(stranger)?;
        match read(&mut stream, ANSWER_WAIT).map_err(stranger)? {
            Answer::Welcome { proof } if self.token.accepts(Side::Host, &challenge, &proof) => Ok(stream),
            Answer::Welcome { .. } => Err(findings::denied(meeting, Denial::WrongToken).into()),
            Answer::Denied(denial) => Err(findings::denied(meeting, denial).into()),
        }
    }
}

pub fn cannot_host(port: u16, error: &io::Error) -> Finding {
    let hint = match error.kind() {
        ErrorKind::PermissionDenied => "choose a port above 1023",
        _ => "raise the limit on open files (`ulimit -n`), or start the job on another node",
    };
    CANNOT_HOST.error(format!("cannot hold the roll call on port {port}: {error}"), hint)
}

/// Only an address of this machine can be bound, whatever the machine calls itself.
fn is_ours(address: &SocketAddr) -> bool {
    UdpSocket::bind(address).is_ok()
}

fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::STREAM, None)?;
    // The kernel may give us the endpoint's own port as ours, and the host must still get it.
    socket.set_reuse_address(true)?;
    socket.connect_timeout(&address.into(), CONNECT_WAIT)?;
    let stream = TcpStream::from(socket);
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

fn describe(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::ConnectionRefused => "nothing listens there".to_owned(),
        ErrorKind::TimedOut => "no answer, as from a firewall or a machine that is off".to_owned(),
        kind => kind.to_string(),
    }
}

/// Reads one frame and not a byte more.
fn read<T: DeserializeOwned>(stream: &mut TcpStream, wait: Duration) -> io::Result<T> {
    stream.set_read_timeout(Some(wait))?;
    let mut header = [0; wire::HEADER];
    stream.read_exact(&mut header)?;
    let mut body =
        vec![0; wire::body_length(header, wire::HANDSHAKE_LIMIT).map_err(|_| ErrorKind::InvalidData)?];
    stream.read_exact(&mut body)?;
    Ok(serde_json::from_slice(&body)?)
}
