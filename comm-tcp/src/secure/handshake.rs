//! How every connection starts: the Noise pattern `NNpsk2`, with the listener as its initiator.
//!
//! ```text
//! listener -> dialler   greeting: e
//! dialler  -> listener  greeting: e, ee, psk
//! listener -> dialler   verdict: an empty transport message, or zeros for a refusal
//! ```
//!
//! So the dialler proves itself first, against a fresh key. An outsider who dials learns nothing
//! that depends on the secret, and one who only watches cannot test guesses at it.
//!
//! A greeting is the preamble, that end's settings, and the Noise message, whose payload repeats
//! the settings. The first copy can explain a refusal, and the second keeps anyone from changing
//! them. Every message has a fixed size and is read exactly, so an outsider cannot make a rank
//! allocate memory, and no byte that came before the verdict is taken for data.

use std::io::{self, Read};

use comm_core::wire::{Fault, Header, VERSION};
use snow::{Builder, HandshakeState, TransportState};

use super::{
    Security, Stage,
    buffer::Buffer,
    records::Records,
    suite::{self, PUBLIC_KEY, TAG},
};

const MAGIC: &[u8] = b"COMM";
/// The magic number and the version, which mean the same in every version.
const PREAMBLE: [u8; 6] = {
    let [low, high] = VERSION.to_le_bytes();
    [MAGIC[0], MAGIC[1], MAGIC[2], MAGIC[3], low, high]
};
const NOISE_MESSAGE: usize = PUBLIC_KEY + size_of::<WireSettings>() + TAG;
const GREETING: usize = PREAMBLE.len() + size_of::<WireSettings>() + NOISE_MESSAGE;

/// The settings as they travel: a byte for the origin of the key, and one for whether to encrypt.
type WireSettings = [u8; 2];

pub(super) struct Handshake {
    security: Security,
    state: State,
    /// All that the peer has sent: its greeting and, to a dialler, the verdict.
    received: Buffer,
}

enum State {
    AwaitsGreeting(Box<HandshakeState>),
    AwaitsVerdict(Box<TransportState>),
    Proven(Box<TransportState>),
    Refused(String),
}

impl Handshake {
    pub(super) fn dialler(security: Security, unsent: &mut Buffer) -> Result<Self, snow::Error> {
        // The preamble is sent at once, so that a listener of another version can say what it has
        // refused.
        unsent.extend(&PREAMBLE);
        Ok(Self::new(security, builder(&security)?.build_responder()?))
    }

    pub(super) fn listener(security: Security, unsent: &mut Buffer) -> Result<Self, snow::Error> {
        let mut noise = builder(&security)?.build_initiator()?;
        unsent.extend(&PREAMBLE);
        greet(&mut noise, &security, unsent)?;
        Ok(Self::new(security, noise))
    }

    fn new(security: Security, noise: HandshakeState) -> Self {
        Self {
            security,
            state: State::AwaitsGreeting(Box::new(noise)),
            received: Buffer::default(),
        }
    }

    pub(super) fn has_seen_the_magic_number(&self) -> bool {
        self.received.starts_with(MAGIC)
    }

    /// Takes one step, which may leave something in `unsent`. The last gives the stream's next
    /// stage.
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
        // The state becomes a refusal, and stays so unless this step succeeds and replaces it.
        let mismatch = State::Refused(self.security.key.explain_mismatch(their_origin));
        match std::mem::replace(&mut self.state, mismatch) {
            State::AwaitsGreeting(noise) if noise.is_initiator() => {
                match self.verify_dialler(*noise, unsent) {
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
                if noise.read_message(&self.received[GREETING..], &mut [0; TAG]).is_ok() {
                    self.state = State::Proven(noise);
                }
            }
            // Neither end gives way, so nobody can talk a rank out of encrypting.
            State::Proven(_) if they_encrypt != u8::from(self.security.encrypted) => {
                let reason = "only one of the two ends has turned encryption off: set \
                              COMM_PLAINTEXT=1 on every rank, or on none";
                self.state = State::Refused(reason.into());
            }
            State::Proven(noise) if self.security.encrypted => {
                return Ok(Some(Stage::Encrypted(Box::new(Records::new(*noise)))));
            }
            State::Proven(_) => return Ok(Some(Stage::Plaintext)),
            refused @ State::Refused(_) => self.state = refused,
        }
        Ok(None)
    }

    fn read_up_to(&mut self, total: usize, socket: &mut impl Read) -> Result<(), Fault> {
        loop {
            // The preamble is checked as soon as it is there, since a peer of another version may
            // send no more.
            let preamble = &self.received[..self.received.len().min(PREAMBLE.len())];
            Header::decode(preamble, 0).map_err(|error| Fault::Protocol(error.to_string()))?;
            if self.received.len() == total {
                return Ok(());
            }
            if self.received.append(total - self.received.len(), |room| socket.read(room))? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed").into());
            }
        }
    }

    fn their_settings(&self) -> WireSettings {
        [0, 1].map(|offset| self.received[PREAMBLE.len() + offset])
    }

    fn verify_greeting(&self, noise: &mut HandshakeState) -> Result<(), snow::Error> {
        let mut payload = [0; NOISE_MESSAGE];
        let length =
            noise.read_message(&self.received[GREETING - NOISE_MESSAGE..], &mut payload)?;
        if payload[..length] == self.their_settings() { Ok(()) } else { Err(snow::Error::Decrypt) }
    }

    /// The dialler checks the listener's greeting, and queues its own.
    fn answer(
        &self,
        mut noise: HandshakeState,
        unsent: &mut Buffer,
    ) -> Result<TransportState, snow::Error> {
        self.verify_greeting(&mut noise)?;
        greet(&mut noise, &self.security, unsent)?;
        noise.into_transport_mode()
    }

    /// The listener checks the dialler's greeting, and queues the verdict.
    fn verify_dialler(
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

fn builder(security: &Security) -> Result<Builder<'_>, snow::Error> {
    suite::builder("NNpsk2")?.prologue(&PREAMBLE)?.psk(2, &security.key.bytes)
}

/// Queues all of a greeting that follows the preamble.
fn greet(
    noise: &mut HandshakeState,
    security: &Security,
    unsent: &mut Buffer,
) -> Result<(), snow::Error> {
    let settings: WireSettings = [security.key.origin as u8, security.encrypted.into()];
    unsent.extend(&settings);
    unsent.append(NOISE_MESSAGE, |room| noise.write_message(&settings, room)).map(drop)
}
