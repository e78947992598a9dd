//! How every connection starts: each end proves that it knows the secret, if there is one.
//!
//! The listener sends a random challenge. The dialler answers with its own, and an HMAC-SHA256 of
//! both. Only then does the listener prove itself, so a stranger who dials learns nothing that
//! depends on the secret. Each proof names its side, so that it cannot be played back to its maker.

use std::{fmt, sync::Arc};

use comm_core::wire::control;
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

type Nonce = [u8; 16];
type Proof = Option<[u8; 32]>;

const DIALLER: &[u8] = b"comm-tcp dialler";
const LISTENER: &[u8] = b"comm-tcp listener";

/// What the ranks of a job share, if anything.
#[derive(Clone, Default)]
pub(crate) struct Secret(pub(crate) Option<Arc<[u8]>>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "set" } else { "unset" })
    }
}

/// Their encoding is part of the wire format.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Greeting {
    Challenge(Nonce),
    Answer(Nonce, Proof),
    Accepted(Proof),
    Refused(String),
}

/// What one end waits for next.
enum Stage {
    Challenge,
    Answer,
    Accepted { challenge: Nonce },
    Done,
}

pub(crate) struct Handshake {
    secret: Secret,
    own: Nonce,
    stage: Stage,
}

impl Handshake {
    pub(crate) fn dialler(secret: Secret, own: Nonce) -> Self {
        Self { secret, own, stage: Stage::Challenge }
    }

    /// Also returns what to say first.
    pub(crate) fn listener(secret: Secret, own: Nonce) -> (Self, Greeting) {
        (Self { secret, own, stage: Stage::Answer }, Greeting::Challenge(own))
    }

    pub(crate) fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done)
    }

    /// Takes the peer's next message, and returns the reply, or why the peer must go.
    pub(crate) fn hear(&mut self, bytes: &[u8]) -> Result<Option<Greeting>, String> {
        let greeting = control::decode(bytes).map_err(|error| error.to_string())?;
        let (reply, stage) = match (greeting, &self.stage) {
            (Greeting::Challenge(challenge), Stage::Challenge) => {
                let proof = self.prove(DIALLER, [challenge, self.own]);
                (Some(Greeting::Answer(self.own, proof)), Stage::Accepted { challenge })
            }
            (Greeting::Answer(theirs, proof), Stage::Answer) => {
                self.verify(DIALLER, [self.own, theirs], proof)?;
                (Some(Greeting::Accepted(self.prove(LISTENER, [self.own, theirs]))), Stage::Done)
            }
            (Greeting::Accepted(proof), &Stage::Accepted { challenge }) => {
                self.verify(LISTENER, [challenge, self.own], proof)?;
                (None, Stage::Done)
            }
            (Greeting::Refused(reason), _) => return Err(reason.escape_debug().to_string()),
            _ => return Err("the peer sent a greeting out of turn".into()),
        };
        self.stage = stage;
        Ok(reply)
    }

    fn mac(&self, side: &[u8], nonces: [Nonce; 2]) -> Option<Hmac<Sha256>> {
        // HMAC takes a key of any length.
        let mac = Hmac::<Sha256>::new_from_slice(self.secret.0.as_ref()?).ok()?;
        Some(mac.chain_update(side).chain_update(nonces.as_flattened()))
    }

    fn prove(&self, side: &[u8], nonces: [Nonce; 2]) -> Proof {
        Some(self.mac(side, nonces)?.finalize().into_bytes().into())
    }

    fn verify(&self, side: &[u8], nonces: [Nonce; 2], proof: Proof) -> Result<(), String> {
        match (self.mac(side, nonces), proof) {
            (None, None) => Ok(()),
            (Some(mac), Some(proof)) => {
                mac.verify_slice(&proof).map_err(|_| "the two ends differ in COMM_SECRET".into())
            }
            _ => Err("only one of the two ends has a COMM_SECRET".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(text: &str) -> Secret {
        Secret((!text.is_empty()).then(|| text.as_bytes().into()))
    }

    fn tell(end: &mut Handshake, greeting: &Greeting) -> Result<Option<Greeting>, String> {
        end.hear(&control::encode(greeting).unwrap())
    }

    /// The dialler's answer to a challenge of ones, and the dialler.
    fn answer(key: &str) -> (Greeting, Handshake) {
        let mut dialler = Handshake::dialler(secret(key), [2; 16]);
        (tell(&mut dialler, &Greeting::Challenge([1; 16])).unwrap().unwrap(), dialler)
    }

    #[test]
    fn both_ends_finish_exactly_when_their_secrets_are_the_same() {
        for (dials, listens) in ["", "a", "b"].into_iter().flat_map(|d| [(d, ""), (d, "a")]) {
            let (mut listener, _) = Handshake::listener(secret(listens), [1; 16]);
            let (answer, mut dialler) = answer(dials);
            match tell(&mut listener, &answer) {
                Ok(accepted) => assert!(tell(&mut dialler, &accepted.unwrap()).unwrap().is_none()),
                Err(reason) => assert!(reason.contains("COMM_SECRET"), "{reason}"),
            }
            assert_eq!([listener.is_done(), dialler.is_done()], [dials == listens; 2]);
        }
    }

    #[test]
    fn an_answer_is_good_for_one_challenge_and_one_side() {
        let (answer, mut dialler) = answer("a");
        let (mut later, _) = Handshake::listener(secret("a"), [3; 16]);
        assert!(tell(&mut later, &answer).is_err());

        let Greeting::Answer(_, proof) = answer else { panic!("{answer:?}") };
        for played_back in [proof, None] {
            assert!(tell(&mut dialler, &Greeting::Accepted(played_back)).is_err());
        }
        assert!(!dialler.is_done());
    }
}
