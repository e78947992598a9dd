//! One connection: its handshake, and then its session. Nothing here blocks.

use std::{
    io::{self, IoSlice, Read, Write},
    net::SocketAddr,
    sync::Arc,
    time::Instant,
};

use comm_core::wire::{Fault, Session, control};
use mio::net::TcpStream;

use crate::{
    handshake::{Greeting, Handshake, Secret},
    protocol::Control,
    reactor::{Readiness, Registrar},
};

/// Bytes that a link moves one way in a turn, so that it keeps neither the other way nor other links
/// waiting, and what it writes is still in the cache when a peer on the same host reads it.
const TURN: usize = 256 << 10;

pub(crate) struct Link {
    pub(crate) session: Session,
    socket: Socket,
    /// Until it is done, with what is to be said after it.
    handshake: Option<(Handshake, Vec<Control>)>,
}

impl Link {
    pub(crate) fn dialled(stream: TcpStream, secret: &Secret, to: &Registrar) -> io::Result<Self> {
        Self::new(stream, Handshake::dialler(secret.clone(), random()?), to)
    }

    pub(crate) fn accepted(stream: TcpStream, secret: &Secret, to: &Registrar) -> io::Result<Self> {
        let (handshake, challenge) = Handshake::listener(secret.clone(), random()?);
        let mut link = Self::new(stream, handshake, to)?;
        link.session.say(&challenge).map_err(io::Error::other)?;
        Ok(link)
    }

    fn new(mut stream: TcpStream, handshake: Handshake, to: &Registrar) -> io::Result<Self> {
        let ready = to.watch(&mut stream)?;
        // This fails only on a connection that is already broken, which the first read reports.
        stream.set_nodelay(true).ok();
        let now = Instant::now();
        let socket = Socket { stream, ready, turn: 0, heard: now, spoke: now, moved: false };
        Ok(Self { session: Session::default(), socket, handshake: Some((handshake, Vec::new())) })
    }

    /// This end's address and the other's.
    pub(crate) fn ends(&self) -> io::Result<[SocketAddr; 2]> {
        Ok([self.socket.stream.local_addr()?, self.socket.stream.peer_addr()?])
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.handshake.is_none()
    }

    pub(crate) fn last_heard(&mut self) -> &mut Instant {
        &mut self.socket.heard
    }

    pub(crate) fn last_spoke(&self) -> Instant {
        self.socket.spoke
    }

    /// Queues a control message.
    pub(crate) fn say(&mut self, control: &Control) {
        if let Some((_, later)) = &mut self.handshake {
            later.push(control.clone());
        } else if let Err(error) = self.session.say(control) {
            // Only an error with a huge text can be too long, and a short one says so instead.
            self.say(&Control::Abort(error));
        }
    }

    /// Closes the connection, and tells it why if that can be done at once.
    pub(crate) fn refuse(mut self, reason: String) {
        tracing::warn!(from = ?self.socket.stream.peer_addr().ok(), reason, "refused a connection");
        match self.handshake {
            Some(_) => drop(self.session.say(&Greeting::Refused(reason))),
            None => self.say(&Control::Refused(reason)),
        }
        self.flush().ok();
    }

    /// Whether there is work that no event will announce.
    pub(crate) fn is_busy(&self) -> bool {
        let Readiness { read, write } = &*self.socket.ready;
        read.is_set() || (write.is_set() && !self.session.is_flushed())
    }

    /// Makes the next read and write try the socket, though the reactor has not said that they may.
    pub(crate) fn presume_ready(&self) {
        self.socket.ready.read.set();
        self.socket.ready.write.set();
    }

    /// Whether any byte has moved since it was last asked.
    pub(crate) fn has_moved(&mut self) -> bool {
        std::mem::take(&mut self.socket.moved)
    }

    /// Writes as much as the socket and the turn allow.
    pub(crate) fn flush(&mut self) -> Result<(), Fault> {
        self.socket.turn = 0;
        self.session.write(&mut self.socket)
    }

    /// Takes a turn at reading, up to the next control message.
    pub(crate) fn hear(&mut self) -> Result<Option<Control>, Fault> {
        self.hear_by(Session::read)
    }

    /// Like [`hear`](Self::hear), but it stops when no transfer waits any more.
    pub(crate) fn hear_needed(&mut self) -> Result<Option<Control>, Fault> {
        self.hear_by(Session::read_needed)
    }

    fn hear_by(
        &mut self,
        read: impl Fn(&mut Session, &mut Socket) -> Result<Option<Vec<u8>>, Fault>,
    ) -> Result<Option<Control>, Fault> {
        let garbled = |error: comm_core::CommError| Fault::Protocol(error.to_string());
        self.socket.turn = 0;
        while let Some(bytes) = read(&mut self.session, &mut self.socket)? {
            let Some((handshake, _)) = &mut self.handshake else {
                return control::decode(&bytes).map(Some).map_err(garbled);
            };
            if let Some(reply) = handshake.hear(&bytes).map_err(Fault::Protocol)? {
                self.session.say(&reply).map_err(garbled)?;
            }
            if let Some((_, later)) = self.handshake.take_if(|(handshake, _)| handshake.is_done()) {
                self.session.trust();
                later.iter().for_each(|control| self.say(control));
            }
        }
        Ok(None)
    }

    /// The connection alone. Its transfers are dropped.
    pub(crate) fn into_stream(self) -> TcpStream {
        self.socket.stream
    }
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// A stream that would block once it has had its turn, and that remembers when it last moved.
struct Socket {
    stream: TcpStream,
    ready: Arc<Readiness>,
    turn: usize,
    heard: Instant,
    spoke: Instant,
    moved: bool,
}

impl Socket {
    fn check_turn(&self) -> io::Result<()> {
        if self.turn < TURN { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
    }

    fn count(&mut self, bytes: usize) -> Instant {
        (self.turn, self.moved) = (self.turn + bytes, true);
        Instant::now()
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.check_turn()?;
        let bytes = self.ready.read.attempt(|| self.stream.read(buffer))?;
        self.heard = self.count(bytes);
        Ok(bytes)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check_turn()?;
        let bytes = self.ready.write.attempt(|| self.stream.write(bytes))?;
        self.spoke = self.count(bytes);
        Ok(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        self.check_turn()?;
        let socket = socket2::SockRef::from(&self.stream);
        let bytes =
            self.ready.write.attempt(|| socket.send_vectored_with_flags(slices, NO_SIGNAL))?;
        self.spoke = self.count(bytes);
        Ok(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Without it, writing to a dead peer kills a host program that has not ignored SIGPIPE.
#[cfg(target_os = "linux")]
const NO_SIGNAL: i32 = rustix::net::SendFlags::NOSIGNAL.bits() as i32;
#[cfg(not(target_os = "linux"))]
const NO_SIGNAL: i32 = 0;
