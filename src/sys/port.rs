//! Reserves a TCP port for rank 0, from the moment we choose it until the job ends.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

/// A bound socket that does not listen. The kernel does not give its port to a program that asks for
/// a free port, but torch's store, which sets `SO_REUSEADDR`, can still bind to it.
#[derive(Debug)]
pub struct ReservedPort {
    socket: Socket,
    number: u16,
}

impl ReservedPort {
    pub fn any() -> io::Result<Self> {
        Self::bind(0, false)
    }

    pub fn exactly(port: u16) -> io::Result<Self> {
        Self::bind(port, false)
    }

    /// Like [`Self::exactly`], for a port that is in use only by connections that are closing. It fails
    /// if another socket listens on the port, but not if another launcher has only reserved it.
    pub fn sharing(port: u16) -> io::Result<Self> {
        Self::bind(port, true)
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// Listens on one address, or else on all. The reservation always covers all addresses, because torch's
    /// store needs them. Connections inherit `SO_REUSEADDR`, so the store can bind while they are open.
    pub fn listen(mut self, only_on: Option<IpAddr>) -> io::Result<TcpListener> {
        if let Some(ip) = only_on {
            let address = SocketAddr::new(ip, self.number);
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            self.socket = socket;
        }
        // The kernel lowers the backlog to its own limit.
        self.socket.listen(u16::MAX.into())?;
        Ok(self.socket.into())
    }

    fn bind(port: u16, share: bool) -> io::Result<Self> {
        let (socket, address) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
            Ok(socket) => {
                socket.set_only_v6(false)?;
                (socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))
            }
            Err(_) => (Socket::new(Domain::IPV4, Type::STREAM, None)?, (Ipv4Addr::UNSPECIFIED, port).into()),
        };
        // If the option is set before `bind`, two launchers can reserve the same port.
        socket.set_reuse_address(share)?;
        socket.bind(&address.into())?;
        socket.set_reuse_address(true)?;
        let number = socket.local_addr()?.as_socket().map_or(port, |bound| bound.port());
        Ok(Self { socket, number })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserved_port_cannot_be_reserved_again_but_the_store_can_bind_it() {
        let reserved = ReservedPort::any().unwrap();
        assert_eq!(ReservedPort::exactly(reserved.number()).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        let _store = TcpListener::bind(("0.0.0.0", reserved.number())).unwrap();
        assert_eq!(ReservedPort::sharing(reserved.number()).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }
}
