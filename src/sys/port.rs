//! Keeps a TCP port for rank 0, from the moment we choose it until the job ends.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

/// A bound socket that never listens. Nobody is handed its port as a free one, yet torch's store,
/// which sets `SO_REUSEADDR`, can bind over it.
#[derive(Debug)]
pub struct Held {
    socket: Socket,
    number: u16,
}

impl Held {
    pub fn any() -> io::Result<Self> {
        Self::bind(0, false)
    }

    pub fn exactly(port: u16) -> io::Result<Self> {
        Self::bind(port, false)
    }

    /// As [`Self::exactly`], for a port that only closing connections still occupy. It does not
    /// notice another holder, but it does notice a listener.
    pub fn sharing(port: u16) -> io::Result<Self> {
        Self::bind(port, true)
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// Connections inherit `SO_REUSEADDR`, so the store can bind while they last.
    pub fn listen(self) -> io::Result<TcpListener> {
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
        // Set before `bind`, the option would let two launchers hold the same port.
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
    fn a_held_port_keeps_out_another_holder_but_not_the_store() {
        let held = Held::any().unwrap();
        assert_eq!(Held::exactly(held.number()).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        let _store = TcpListener::bind(("0.0.0.0", held.number())).unwrap();
        assert_eq!(Held::sharing(held.number()).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }
}
