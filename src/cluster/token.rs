//! Proving that we know `GPULAUNCH_TOKEN` without sending it.

use std::fmt;
use std::os::unix::ffi::OsStrExt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use uuid::Uuid;

use crate::model::environment::{Environment, TOKEN_VARIABLE};

/// A number that nobody can guess: a challenge, or a launcher's name for itself.
pub type Nonce = [u8; 16];

pub fn nonce() -> Nonce {
    Uuid::new_v4().into_bytes()
}

/// The job's shared secret. Without one it is empty, which all who have none agree on.
#[derive(Clone, Default)]
pub struct Token(Vec<u8>);

#[derive(Clone, Copy)]
pub enum Side {
    Host,
    Guest,
}

/// What a proof is good for: one connection of one job.
pub struct Challenge<'a> {
    pub host: &'a Nonce,
    pub guest: &'a Nonce,
    pub job_key: &'a str,
}

impl Token {
    pub fn of(environment: &Environment) -> Self {
        Self(environment.get_os(TOKEN_VARIABLE).unwrap_or_default().as_bytes().to_vec())
    }

    pub(super) fn prove(&self, side: Side, challenge: &Challenge<'_>) -> String {
        hex::encode(self.mac(side, challenge).finalize().into_bytes())
    }

    pub(super) fn accepts(&self, side: Side, challenge: &Challenge<'_>, proof: &str) -> bool {
        hex::decode(proof).is_ok_and(|proof| self.mac(side, challenge).verify_slice(&proof).is_ok())
    }

    fn mac(&self, side: Side, challenge: &Challenge<'_>) -> Hmac<Sha256> {
        Hmac::new_from_slice(&self.0)
            .map(|mac: Hmac<Sha256>| mac.chain_update([side as u8]))
            .expect("HMAC takes a key of any length")
            .chain_update(challenge.host)
            .chain_update(challenge.guest)
            .chain_update(challenge.job_key)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_token_side_connection_and_job() {
        let token = Token(b"secret".to_vec());
        let challenge = Challenge { host: &[1; 16], guest: &[2; 16], job_key: "job" };
        let proof = token.prove(Side::Guest, &challenge);
        assert!(token.accepts(Side::Guest, &challenge, &proof));
        assert!(!token.accepts(Side::Host, &challenge, &proof));
        assert!(!Token::default().accepts(Side::Guest, &challenge, &proof));
        assert!(!token.accepts(Side::Guest, &challenge, ""));
        for other in [
            Challenge { host: &[3; 16], ..challenge },
            Challenge { guest: &[3; 16], ..challenge },
            Challenge { job_key: "other", ..challenge },
        ] {
            assert!(!token.accepts(Side::Guest, &other, &proof));
        }
    }
}
