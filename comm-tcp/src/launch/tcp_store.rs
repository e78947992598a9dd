//! A client of PyTorch's `TCPStore`, for one key.
//!
//! A query is a byte for its kind and then its arguments. A text is its length, as a `u64` in the
//! host's byte order, and its bytes.

use std::{
    io::{self, Read, Write},
    net::{TcpStream, ToSocketAddrs},
    time::Duration,
};

use super::store::{LIMIT, OpenStore};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
/// The argument of `VALIDATE`, without which the store hangs up.
const MAGIC: u32 = 0x3C85_F7CE;
/// The answer to `CHECK` when the keys exist.
const READY: u8 = 0;

pub(super) struct TcpStore {
    stream: TcpStream,
    key: Vec<u8>,
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

impl TcpStore {
    /// The agent listens before it starts its workers, so one try at each address is enough.
    pub(super) fn connect(address: &str, key: &str, timeout: Duration) -> io::Result<Self> {
        let mut stream = Err(io::Error::other("the name has no address"));
        for resolved in address.to_socket_addrs()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&resolved, timeout / 2));
        }
        let mut stream = stream?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())?;
        Ok(Self { stream, key: text(key) })
    }

    fn ask<const N: usize>(&mut self, query: &[&[u8]]) -> io::Result<[u8; N]> {
        let mut answer = [0; N];
        self.stream.write_all(&query.concat())?;
        self.stream.read_exact(&mut answer)?;
        Ok(answer)
    }
}

impl OpenStore for TcpStore {
    fn set(&mut self, entry: &str) -> io::Result<()> {
        self.stream.write_all(&[&[SET][..], &self.key, &text(entry)].concat())
    }

    fn get(&mut self) -> io::Result<Option<String>> {
        let key = self.key.clone();
        if self.ask(&[&[CHECK], &1u64.to_ne_bytes(), &key])? != [READY] {
            return Ok(None);
        }
        let length = u64::from_ne_bytes(self.ask(&[&[GET], &key])?);
        if length > LIMIT as u64 {
            return Err(io::Error::other(format!(
                "it claims {length} bytes; the limit is {LIMIT}"
            )));
        }
        io::read_to_string((&self.stream).take(length)).map(Some)
    }
}
