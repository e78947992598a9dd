//! Reading the memory of another process.
#![allow(unsafe_code)]

use std::{ops::Range, ptr};

/// The most ranges in one read.
pub(super) const MAX_RANGES: usize = 64;
/// The kernel copies with `rep movsb`, which on Zen 3 is four times slower if the target lies less
/// than this far past the source within a page. Two buffers from one heap often do.
const NEAR: usize = if cfg!(target_arch = "x86_64") { 32 } else { 0 };
const PAGE: usize = 4096;

/// A random word that a process keeps at a known address, by which a reader can tell that it has
/// the right process. A process id alone may name another one: in another namespace, or after the
/// first has died.
#[derive(Clone, Copy)]
pub(super) struct Token {
    pub(super) address: u64,
    pub(super) value: u64,
}

/// Fills `buffer` from the `ranges` of addresses in `process`, which must be as long in all.
/// Returns whether it did, and found the `token` there if one is given. If not, it may hold
/// anything.
pub(super) fn read(
    process: u64,
    token: Option<Token>,
    ranges: impl Iterator<Item = Range<usize>>,
    buffer: &mut [u8],
) -> bool {
    let vector = |base: *mut u8, length| libc::iovec { iov_base: base.cast(), iov_len: length };
    let far = |address, length| vector(ptr::without_provenance_mut(address), length);
    let first = token.map_or(far(0, 0), |token| far(token.address as usize, 8));
    let (mut remote, mut count) = ([first; 1 + MAX_RANGES], 1);
    for (entry, range) in remote[1..].iter_mut().zip(ranges) {
        *entry = far(range.start, range.len());
        count += 1;
    }
    // To avoid the slow case of `NEAR`, the first `shift` bytes are read into `aside` and the rest
    // to the start of the buffer. Afterwards the rest is moved up, and the first bytes are put in
    // front.
    let distance = buffer.as_ptr().addr().wrapping_sub(remote[1].iov_base.addr()) % PAGE;
    let shift = if distance > 0 && distance < NEAR { buffer.len().min(2 * NEAR) } else { 0 };
    let (mut aside, rest) = ([0; 8 + 2 * NEAR], buffer.len() - shift);
    let aside = &mut aside[..first.iov_len + shift];
    let local = [vector(aside.as_mut_ptr(), aside.len()), vector(buffer.as_mut_ptr(), rest)];
    // The kernel is quicker with one vector than with two, even if one of those is empty.
    let local = &local[usize::from(aside.is_empty())..];
    let remote = &remote[usize::from(token.is_none())..count];
    // SAFETY: the kernel writes only within `aside` and `buffer`, which are borrowed. It checks the
    // other process's addresses.
    let bytes = unsafe {
        let [locals, remotes] = [local.len(), remote.len()].map(|count| count as _);
        libc::process_vm_readv(process as _, local.as_ptr(), locals, remote.as_ptr(), remotes, 0)
    };
    let (found, early) = aside.split_at(first.iov_len);
    if shift > 0 {
        buffer.copy_within(..rest, shift);
        buffer[..shift].copy_from_slice(early);
    }
    usize::try_from(bytes) == Ok(found.len() + buffer.len())
        && token.is_none_or(|token| found == token.value.to_ne_bytes())
}

#[cfg(test)]
mod tests {
    use std::{iter, process};

    use super::*;

    #[test]
    fn bytes_arrive_in_order_at_every_distance_within_a_page() {
        let (source, value) = (Vec::from_iter((0..5000).map(|at| (at % 251) as u8)), 7);
        let (start, mut target) = (source.as_ptr().expose_provenance(), vec![0; 3 * PAGE]);
        let token = Token { address: (&raw const value).expose_provenance() as u64, value };
        for offset in 0..PAGE {
            for (length, token) in
                [(40, None), (40, Some(token)), (5000, None), (5000, Some(token))]
            {
                let buffer = &mut target[offset..][..length];
                buffer.fill(0);
                assert!(read(
                    process::id().into(),
                    token,
                    iter::once(start..start + length),
                    buffer
                ));
                assert!(*buffer == source[..length]);
            }
        }
    }

    #[test]
    fn memory_that_is_not_there_is_not_read() {
        assert!(!read(process::id().into(), None, iter::once(8..16), &mut [0; 8]));
    }
}
