use std::{
    io::{self, Write},
    ops::{Deref, Range},
};

/// A queue of bytes in one piece. It grows on demand, so a link that carries little holds little.
#[derive(Default)]
pub(super) struct Buffer {
    bytes: Vec<u8>,
    filled: Range<usize>,
}

impl Buffer {
    /// Lets `fill` write up to `most` bytes at the end, and keeps as many as it says.
    pub(super) fn append<E>(
        &mut self,
        most: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let length = self.filled.len();
        if length + most > self.bytes.len() {
            let mut larger = vec![0; (length + most).next_power_of_two()];
            larger[..length].copy_from_slice(self);
            *self = Self { bytes: larger, filled: 0..length };
        } else if length == 0 || self.filled.end + most > self.bytes.len() {
            self.bytes.copy_within(self.filled.clone(), 0);
            self.filled = 0..length;
        }
        let added = fill(&mut self.bytes[self.filled.end..][..most])?;
        self.filled.end += added;
        Ok(added)
    }

    pub(super) fn extend(&mut self, bytes: &[u8]) {
        let Ok(_) = self.append(bytes.len(), |room| {
            room.copy_from_slice(bytes);
            Ok::<_, std::convert::Infallible>(bytes.len())
        });
    }

    pub(super) fn consume(&mut self, bytes: usize) {
        self.filled.start += bytes;
    }

    /// Writes everything, unless there is an error, which may be `WouldBlock`.
    pub(super) fn drain_into(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while !self.is_empty() {
            match socket.write(self)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                bytes => self.consume(bytes),
            }
        }
        Ok(())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.filled.clone()]
    }
}
