//! What launchers send to each other. `golden` has an example of everything in the current version.

#[cfg(test)]
mod golden;
pub mod message;
pub mod token;
pub mod trim;
pub mod wire;
