//! Authentication and encryption of a stream, by the Noise protocol framework.
//!
//! Both ends must hold the same [`Key`]. After the [handshake], bytes travel in [records], or bare
//! if both ends have turned encryption off. Nothing here blocks, or knows what the bytes mean.

mod buffer;
mod handshake;
mod key;
mod records;
mod suite;
#[cfg(test)]
mod tests;

use std::io::{self, IoSlice, Read, Write};

use buffer::Buffer;
use comm_core::wire::Fault;
use handshake::Handshake;
pub(crate) use key::{Key, Origin};
use records::Records;
pub(crate) use records::is_tampering;

/// What the two ends of a connection must have in common.
#[derive(Clone, Copy)]
pub(crate) struct Security {
    pub(crate) key: Key,
    pub(crate) encrypted: bool,
}

/// A non-blocking stream that carries nothing until its handshake is done.
///
/// A write counts as done only when its records are in the socket. So after `WouldBlock`, the next
/// write must start with the same bytes, as those of a `Session` do.
pub(crate) struct Secure<S> {
    pub(crate) socket: S,
    stage: Stage,
    unsent: Buffer,
    /// How many of the caller's bytes are sealed in `unsent`.
    sealed: usize,
}

enum Stage {
    Handshake(Box<Handshake>),
    Encrypted(Box<Records>),
    Plaintext,
}

impl<S: Read + Write> Secure<S> {
    pub(crate) fn dialler(socket: S, security: Security) -> io::Result<Self> {
        Self::new(socket, |unsent| Handshake::dialler(security, unsent))
    }

    pub(crate) fn listener(socket: S, security: Security) -> io::Result<Self> {
        Self::new(socket, |unsent| Handshake::listener(security, unsent))
    }

    fn new(
        socket: S,
        start: impl FnOnce(&mut Buffer) -> Result<Handshake, snow::Error>,
    ) -> io::Result<Self> {
        let mut unsent = Buffer::default();
        let handshake = start(&mut unsent).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self { socket, stage: Stage::Handshake(Box::new(handshake)), unsent, sealed: 0 })
    }

    pub(crate) fn is_established(&self) -> bool {
        !matches!(self.stage, Stage::Handshake(_))
    }

    /// Whether the other end is a rank of any job or release, and not, say, a health check.
    pub(crate) fn speaks_the_protocol(&self) -> bool {
        !matches!(&self.stage, Stage::Handshake(handshake) if !handshake.has_seen_the_magic_number())
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Takes the handshake as far as the socket allows. Returns whether it is done.
    pub(crate) fn establish(&mut self) -> Result<bool, Fault> {
        if self.is_established() {
            return Ok(true);
        }
        match self.shake_hands() {
            Err(Fault::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn shake_hands(&mut self) -> Result<(), Fault> {
        while let Stage::Handshake(handshake) = &mut self.stage {
            // What a refusal has to say goes out before the refusal is reported.
            self.unsent.drain_into(&mut self.socket)?;
            if let Some(stage) = handshake.step(&mut self.socket, &mut self.unsent)? {
                self.stage = stage;
            }
        }
        Ok(())
    }
}

impl<S: Read> Read for Secure<S> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        match &mut self.stage {
            Stage::Handshake(_) => Err(io::ErrorKind::WouldBlock.into()),
            Stage::Encrypted(records) => records.open(&mut self.socket, target),
            Stage::Plaintext => self.socket.read(target),
        }
    }
}

impl<S: Write> Write for Secure<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        match &mut self.stage {
            Stage::Handshake(_) => Err(io::ErrorKind::WouldBlock.into()),
            Stage::Encrypted(records) => {
                if self.sealed == 0 {
                    self.sealed = records.seal(slices, &mut self.unsent)?;
                }
                self.unsent.drain_into(&mut self.socket)?;
                Ok(std::mem::take(&mut self.sealed))
            }
            Stage::Plaintext => self.socket.write_vectored(slices),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.unsent.drain_into(&mut self.socket)
    }
}
