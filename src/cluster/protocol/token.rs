//! Proves that a launcher knows `GPULAUNCH_TOKEN`, without sending the token.

use std::fmt;
use std::os::unix::ffi::OsStrExt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use uuid::Uuid;

use crate::model::environment::{Environment, TOKEN_VARIABLE};

/// A random number, used as a challenge or as a launcher's id.
pub type Nonce = [u8; 16];

pub fn nonce() -> Nonce {
    Uuid::new_v4().into_bytes()
}

/// The job's shared secret. It is empty if the variable is not set, so launchers without a token accept
/// each other.
#[derive(Clone, Default)]
pub struct Token(Vec<u8>);

#[derive(Clone, Copy)]
pub enum ProofSide {
    Coordinator,
    Client,
}

/// A proof is valid for only one connection of one job.
pub struct Challenge<'a> {
    pub coordinator: &'a Nonce,
    pub client: &'a Nonce,
    pub job_key: &'a str,
}

impl Token {
    pub fn of(environment: &Environment) -> Self {
        Self(environment.get_os(TOKEN_VARIABLE).unwrap_or_default().as_bytes().to_vec())
    }

    pub fn prove(&self, side: ProofSide, challenge: &Challenge<'_>) -> String {
        hex::encode(self.mac(side, challenge).finalize().into_bytes())
    }

    pub fn accepts(&self, side: ProofSide, challenge: &Challenge<'_>, proof: &str) -> bool {
        hex::decode(proof).is_ok_and(|proof| self.mac(side, challenge).verify_slice(&proof).is_ok())
    }

    fn mac(&self, side: ProofSide, challenge: &Challenge<'_>) -> Hmac<Sha256> {
        Hmac::new_from_slice(&self.0)
            .map(|mac: Hmac<Sha256>| mac.chain_update([side as u8]))
            .expect("HMAC takes a key of any length")
            .chain_update(challenge.coordinator)
            .chain_update(challenge.client)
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
    fn a_proof_is_valid_for_one_token_side_connection_and_job() {
        let token = Token(b"secret".to_vec());
        let challenge = Challenge { coordinator: &[1; 16], client: &[2; 16], job_key: "job" };
        let proof = token.prove(ProofSide::Client, &challenge);
        assert!(token.accepts(ProofSide::Client, &challenge, &proof));
        assert!(!token.accepts(ProofSide::Coordinator, &challenge, &proof));
        assert!(!Token::default().accepts(ProofSide::Client, &challenge, &proof));
        assert!(!token.accepts(ProofSide::Client, &challenge, ""));
        for other in [
            Challenge { coordinator: &[3; 16], ..challenge },
            Challenge { client: &[3; 16], ..challenge },
            Challenge { job_key: "other", ..challenge },
        ] {
            assert!(!token.accepts(ProofSide::Client, &other, &proof));
        }
    }
}
