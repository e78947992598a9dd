//! One connection: its handshake, and then its session. Nothing here blocks.

use std::{
    fmt::Display,
    io::{self, IoSlice, Read, Write},
    net::SocketAddr,
    sync::Arc,
    time::Instant,
};

use comm_core::{
    Cause, CommError,
    wire::{Fault, Session, control},
};
use mio::net::TcpStream;

use crate::{
    fork::NotInherited,
    protocol::Control,
    reactor::{Readiness, Registrar},
    secure::{Secure, Security},
};

/// The bytes that a link moves in one direction before it pauses. The limit keeps it from starving
/// the other direction and other links, and what it writes is still in the cache when a peer on the
/// same host reads it.
const TURN: usize = 256 << 10;

pub(crate) struct Link {
    /// Messages that are queued here wait until the handshake is done.
    pub(crate) session: Session,
    stream: Secure<Socket>,
}

/// The addresses of the two ends of a connection.
pub(crate) struct Ends {
    pub(crate) own: SocketAddr,
    pub(crate) peer: SocketAddr,
}

impl Link {
    pub(crate) fn dialled(
        stream: TcpStream,
        security: Security,
        registrar: &Registrar,
    ) -> io::Result<Self> {
        Secure::dialler(Socket::new(stream, registrar)?, security).map(Self::new)
    }

    pub(crate) fn accepted(
        stream: TcpStream,
        security: Security,
        registrar: &Registrar,
    ) -> io::Result<Self> {
        Secure::listener(Socket::new(stream, registrar)?, security).map(Self::new)
    }

    fn new(stream: Secure<Socket>) -> Self {
        let mut session = Session::default();
        // The session can trust the peer at once, since it sees no byte before the handshake has
        // passed.
        session.trust();
        Self { session, stream }
    }

    pub(crate) fn ends(&self) -> io::Result<Ends> {
        let stream = &self.stream.socket.stream;
        Ok(Ends { own: stream.local_addr()?, peer: stream.peer_addr()? })
    }

    /// Takes the handshake as far as it can go for now. Returns whether it is done.
    pub(crate) fn establish(&mut self) -> Result<bool, Fault> {
        self.stream.socket.turn_bytes = 0;
        self.stream.establish()
    }

    pub(crate) fn speaks_the_protocol(&self) -> bool {
        self.stream.speaks_the_protocol()
    }

    /// Whether any byte has come since it was last asked.
    pub(crate) fn has_received(&mut self) -> bool {
        std::mem::take(&mut self.stream.socket.received)
    }

    pub(crate) fn last_sent(&self) -> Instant {
        self.stream.socket.last_sent
    }

    /// Queues a control message.
    pub(crate) fn say(&mut self, control: &Control) {
        if let Err(error) = self.session.say(control) {
            // Only an `Abort` with a huge text can be too long. The short error which says so is
            // sent in its place.
            self.say(&Control::Abort(error));
        }
    }

    /// Closes the connection, after a last message if that can be sent at once.
    pub(crate) fn close_with(mut self, last: &Control) {
        self.say(last);
        self.flush().ok();
    }

    /// Whether there is work that no event will announce.
    pub(crate) fn is_busy(&self) -> bool {
        let Readiness { read, write } = &*self.stream.socket.ready;
        let may_write = self.stream.is_established() && !self.session.is_flushed();
        read.is_set() || (write.is_set() && (may_write || !self.stream.is_flushed()))
    }

    /// Makes the next read and write try the socket, though the reactor has not said that they may.
    pub(crate) fn presume_ready(&self) {
        self.stream.socket.ready.read.set();
        self.stream.socket.ready.write.set();
    }

    /// Whether any byte has moved since it was last asked.
    pub(crate) fn has_moved(&mut self) -> bool {
        std::mem::take(&mut self.stream.socket.moved)
    }

    /// Writes as much as the socket and the turn allow.
    pub(crate) fn flush(&mut self) -> Result<(), Fault> {
        self.stream.socket.turn_bytes = 0;
        self.session.write(&mut self.stream)
    }

    /// Takes a turn at the handshake, and then at reading, up to the next control message.
    pub(crate) fn read_control(&mut self) -> Result<Option<Control>, Fault> {
        self.read_control_by(Session::read)
    }

    /// Like [`read_control`](Self::read_control), but it stops when no transfer waits any more.
    pub(crate) fn read_control_needed(&mut self) -> Result<Option<Control>, Fault> {
        self.read_control_by(Session::read_needed)
    }

    fn read_control_by(
        &mut self,
        read: impl Fn(&mut Session, &mut Secure<Socket>) -> Result<Option<Vec<u8>>, Fault>,
    ) -> Result<Option<Control>, Fault> {
        if !self.establish()? {
            return Ok(None);
        }
        let Some(bytes) = read(&mut self.session, &mut self.stream)? else { return Ok(None) };
        control::decode(&bytes).map(Some).map_err(|error| Fault::Protocol(error.to_string()))
    }

    /// The connection alone. Its transfers are dropped.
    pub(crate) fn into_stream(self) -> NotInherited<TcpStream> {
        self.stream.socket.stream
    }
}

/// The error for bytes that were changed on their way to `receiver` from `sender`, who listens at
/// `address`.
pub(crate) fn tampered(sender: usize, address: impl Display, receiver: usize) -> CommError {
    let text = format!(
        "bytes were changed, replayed or reordered on the link from rank {sender} ({address}) to \
         rank {receiver}"
    );
    CommError::RecvFailed { peer: sender, source: Cause::new(text) }
}

/// A TCP stream that reports `WouldBlock` once it has moved [`TURN`] bytes, and that records its
/// activity for the heartbeats.
struct Socket {
    stream: NotInherited<TcpStream>,
    ready: Arc<Readiness>,
    turn_bytes: usize,
    received: bool,
    last_sent: Instant,
    moved: bool,
}

impl Socket {
    fn new(mut stream: TcpStream, registrar: &Registrar) -> io::Result<Self> {
        let ready = registrar.watch(&mut stream)?;
        // This fails only on a connection that is already broken, which its first use reports.
        stream.set_nodelay(true).ok();
        Ok(Self {
            stream: NotInherited::new(stream),
            ready,
            turn_bytes: 0,
            received: false,
            last_sent: Instant::now(),
            moved: false,
        })
    }

    fn check_turn(&self) -> io::Result<()> {
        if self.turn_bytes < TURN { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
    }

    fn count(&mut self, bytes: usize) {
        (self.turn_bytes, self.moved) = (self.turn_bytes + bytes, true);
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.check_turn()?;
        let bytes = self.ready.read.attempt(|| self.stream.read(buffer))?;
        self.count(bytes);
        self.received = true;
        Ok(bytes)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check_turn()?;
        let bytes = self.ready.write.attempt(|| self.stream.write(bytes))?;
        self.count(bytes);
        self.last_sent = Instant::now();
        Ok(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        if let [only] = slices {
            return self.write(only);
        }
        self.check_turn()?;
        let socket = socket2::SockRef::from(&*self.stream);
        let bytes =
            self.ready.write.attempt(|| socket.send_vectored_with_flags(slices, NO_SIGNAL))?;
        self.count(bytes);
        self.last_sent = Instant::now();
        Ok(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Without this flag, writing to a dead peer kills a program that has not ignored SIGPIPE.
#[cfg(target_os = "linux")]
const NO_SIGNAL: i32 = rustix::net::SendFlags::NOSIGNAL.bits() as i32;
#[cfg(not(target_os = "linux"))]
const NO_SIGNAL: i32 = 0;
