//! One launcher's side of the cluster.

mod connector;
pub mod event;
pub mod handle;
pub mod machine;
mod rendezvous;
mod skew;
