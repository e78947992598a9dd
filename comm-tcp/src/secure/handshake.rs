//! How every connection starts: the Noise pattern `NNpsk2`, with the listener as its initiator.
//!
//! ```text
//! listener -> dialler   greeting: e
//! dialler  -> listener  greeting: e, ee, psk
//! listener -> dialler   verdict: an empty transport message, or zeros for a refusal
//! ```
//!
//! So the dialler proves itself first, against a fresh key. A stranger who dials learns nothing that
//! depends on the secret, and one who only watches cannot test guesses at it.
//!
//! A greeting is the preamble, that end's settings, and the Noise message, whose payload repeats the
//! settings. The first copy can explain a refusal, and the second keeps anyone from changing them.
//! Every message has a fixed size and is read exactly, so a stranger can make us allocate nothing,
//! and no byte that came before the verdict is taken for data.

use std::io::{self, Read};

use comm_core::wire::{Fault, Header, VERSION};
use snow::{Builder, HandshakeState, TransportState};

use super::{
    Stage, Terms,
    buffer::Buffer,
    records::{Records, TAG},
    x25519::{KEY_BYTES, Resolver},
};

const PROTOCOL: &str = "Noise_NNpsk2_25519_AESGCM_SHA256";
const MAGIC: &[u8] = b"COMM";
/// The magic number and the version, which mean the same in every version.
const PREAMBLE: [u8; 6] = {
    let [low, high] = VERSION.to_le_bytes();
    [MAGIC[0], MAGIC[1], MAGIC[2], MAGIC[3], low, high]
};
const NOISE_MESSAGE: usize = KEY_BYTES + size_of::<Settings>() + TAG;
const GREETING: usize = PREAMBLE.len() + size_of::<Settings>() + NOISE_MESSAGE;

/// The origin of the key, and whether to encrypt.
type Settings = [u8; 2];

pub(super) struct Handshake {
    terms: Terms,
    state: State,
    /// All that the peer has sent: its greeting and, to a dialler, the verdict.
    heard: Buffer,
}

enum State {
    AwaitsGreeting(Box<HandshakeState>),
    AwaitsVerdict(Box<TransportState>),
    Proven(Box<TransportState>),
    Refused(String),
}

impl Handshake {
    pub(super) fn dialler(terms: Terms, unsent: &mut Buffer) -> Result<Self, snow::Error> {
        // Sent ahead, so that a listener of another version can say what it has refused.
        unsent.extend(&PREAMBLE);
        Ok(Self::new(terms, builder(&terms)?.build_responder()?))
    }

    pub(super) fn listener(terms: Terms, unsent: &mut Buffer) -> Result<Self, snow::Error> {
        let mut noise = builder(&terms)?.build_initiator()?;
        unsent.extend(&PREAMBLE);
        greet(&mut noise, &terms, unsent)?;
        Ok(Self::new(terms, noise))
    }

    fn new(terms: Terms, noise: HandshakeState) -> Self {
        Self { terms, state: State::AwaitsGreeting(Box::new(noise)), heard: Buffer::default() }
    }

    pub(super) fn has_seen_the_magic_number(&self) -> bool {
        self.heard.starts_with(MAGIC)
    }

    /// Takes one step, which may leave something in `unsent`. The last gives the stream's next stage.
    pub(super) fn step(
        &mut self,
        socket: &mut impl Read,
        unsent: &mut Buffer,
    ) -> Result<Option<Stage>, Fault> {
        match &self.state {
            State::AwaitsGreeting(_) => self.read_up_to(GREETING, socket)?,
            State::AwaitsVerdict(_) => self.read_up_to(GREETING + TAG, socket)?,
            State::Proven(_) => {}
            State::Refused(reason) => return Err(Fault::Protocol(reason.clone())),
        }
        let [their_origin, they_encrypt] = self.their_settings();
        // A refusal, until this step has put something else in its place.
        let mismatch = State::Refused(self.terms.key.explain_mismatch(their_origin));
        match std::mem::replace(&mut self.state, mismatch) {
            State::AwaitsGreeting(noise) if noise.is_initiator() => {
                match self.judge(*noise, unsent) {
                    Ok(noise) => self.state = State::Proven(Box::new(noise)),
                    Err(_) => unsent.extend(&[0; TAG]),
                }
            }
            State::AwaitsGreeting(noise) => {
                self.state = match self.answer(*noise, unsent) {
                    Ok(noise) => State::AwaitsVerdict(Box::new(noise)),
                    Err(_) => State::Refused("the handshake was changed on its way".into()),
                };
            }
            State::AwaitsVerdict(mut noise) => {
                if noise.read_message(&self.heard[GREETING..], &mut [0; TAG]).is_ok() {
                    self.state = State::Proven(noise);
                }
            }
            // Neither end gives way, so nobody can talk a rank out of encrypting.
            State::Proven(_) if they_encrypt != u8::from(self.terms.encrypted) => {
                let reason = "only one of the two ends has turned encryption off: set \
                              COMM_PLAINTEXT=1 on every rank, or on none";
                self.state = State::Refused(reason.into());
            }
            State::Proven(noise) if self.terms.encrypted => {
                return Ok(Some(Stage::Encrypted(Box::new(Records::new(*noise)))));
            }
            State::Proven(_) => return Ok(Some(Stage::Plaintext)),
            refused @ State::Refused(_) => self.state = refused,
        }
        Ok(None)
    }

    fn read_up_to(&mut self, total: usize, socket: &mut impl Read) -> Result<(), Fault> {
        loop {
            // Checked as soon as it is there, since a peer of another version may send no more.
            let preamble = &self.heard[..self.heard.len().min(PREAMBLE.len())];
            Header::decode(preamble, 0).map_err(|error| Fault::Protocol(error.to_string()))?;
            if self.heard.len() == total {
                return Ok(());
            }
            if self.heard.append(total - self.heard.len(), |room| socket.read(room))? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed").into());
            }
        }
    }

    fn their_settings(&self) -> Settings {
        [0, 1].map(|offset| self.heard[PREAMBLE.len() + offset])
    }

    fn verify_greeting(&self, noise: &mut HandshakeState) -> Result<(), snow::Error> {
        let mut payload = [0; NOISE_MESSAGE];
        let length = noise.read_message(&self.heard[GREETING - NOISE_MESSAGE..], &mut payload)?;
        if payload[..length] == self.their_settings() { Ok(()) } else { Err(snow::Error::Decrypt) }
    }

    /// The dialler's turn.
    fn answer(
        &self,
        mut noise: HandshakeState,
        unsent: &mut Buffer,
    ) -> Result<TransportState, snow::Error> {
        self.verify_greeting(&mut noise)?;
        greet(&mut noise, &self.terms, unsent)?;
        noise.into_transport_mode()
    }

    /// The listener's turn.
    fn judge(
        &self,
        mut noise: HandshakeState,
        unsent: &mut Buffer,
    ) -> Result<TransportState, snow::Error> {
        self.verify_greeting(&mut noise)?;
        let mut noise = noise.into_transport_mode()?;
        unsent.append(TAG, |room| noise.write_message(&[], room))?;
        Ok(noise)
    }
}

fn builder(terms: &Terms) -> Result<Builder<'_>, snow::Error> {
    let builder = Builder::with_resolver(PROTOCOL.parse()?, Box::new(Resolver));
    builder.prologue(&PREAMBLE)?.psk(2, &terms.key.bytes)
}

/// Says all of a greeting that follows the preamble.
fn greet(
    noise: &mut HandshakeState,
    terms: &Terms,
    unsent: &mut Buffer,
) -> Result<(), snow::Error> {
    let settings: Settings = [terms.key.origin as u8, terms.encrypted.into()];
    unsent.extend(&settings);
    unsent.append(NOISE_MESSAGE, |room| noise.write_message(&settings, room)).map(drop)
}
