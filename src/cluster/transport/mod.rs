//! Carries frames between a client and the coordinator.

pub mod session;
pub mod sockets;
