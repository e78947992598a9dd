//! Reading the memory of another process.
#![allow(unsafe_code)]

use std::{io, ops::Range, ptr};

/// The most ranges in one read.
pub(super) const MAX_RANGES: usize = 64;

/// A process, and a random word that it keeps at a known address. The number alone may name another
/// process: in another namespace, or once the first has died.
#[derive(Clone, Copy)]
pub(super) struct Process {
    pub(super) id: u64,
    pub(super) token_address: u64,
    pub(super) token: u64,
}

impl Process {
    /// Fills `buffer` from the `ranges` of addresses, which must be as long in all. After an error it
    /// may hold anything.
    pub(super) fn read(
        self,
        ranges: impl Iterator<Item = Range<usize>>,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let vector = |base: *mut u8, length| libc::iovec { iov_base: base.cast(), iov_len: length };
        let far = |address, length| vector(ptr::without_provenance_mut(address), length);
        let (mut remote, mut count) = ([far(self.token_address as usize, 8); 1 + MAX_RANGES], 1);
        for (entry, range) in remote[1..].iter_mut().zip(ranges) {
            *entry = far(range.start, range.len());
            count += 1;
        }
        let mut token = [0; 8];
        let local = [vector(token.as_mut_ptr(), 8), vector(buffer.as_mut_ptr(), buffer.len())];
        // SAFETY: the kernel writes only to `token` and `buffer`, which are borrowed whole, and reads
        // `count` entries of `remote`, which has as many. It checks the other process's addresses.
        let bytes = unsafe {
            libc::process_vm_readv(self.id as _, local.as_ptr(), 2, remote.as_ptr(), count, 0)
        };
        match usize::try_from(bytes) {
            Err(_) => Err(io::Error::last_os_error()),
            Ok(bytes) if bytes != 8 + buffer.len() => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) if u64::from_ne_bytes(token) != self.token => Err(io::ErrorKind::NotFound.into()),
            Ok(_) => Ok(()),
        }
    }
}
