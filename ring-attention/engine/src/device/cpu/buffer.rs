//! The CPU's own memory.

use std::{
    borrow::{Borrow, BorrowMut},
    fmt,
    ops::Range,
};

use bytemuck::{cast_slice, cast_slice_mut};
use comm_core::Memory;

use crate::error::{Result, zeroed};

/// A buffer of at least so many bytes starts on a page of memory, so that a cache's pages do too.
const LARGE: usize = 64 << 10;
const OS_PAGE: usize = 4 << 10;

/// Host memory that is aligned for every dtype that attention takes.
#[derive(Clone)]
pub struct HostBuffer {
    words: Vec<f32>,
    used: Range<usize>,
}

impl HostBuffer {
    pub(super) fn zeroed(bytes: usize) -> Result<Self> {
        let (len, alignment) = (bytes.div_ceil(4), if bytes < LARGE { 4 } else { OS_PAGE });
        let mut words: Vec<f32> = zeroed(&[len + alignment / 4 - 1])?;
        let start = words.as_ptr().addr().wrapping_neg() % alignment / 4;
        prefer_huge_pages(&mut words[start..][..len]);
        Ok(Self { words, used: start..start + len })
    }
}

/// Reading a long cache from small pages is bound by their translation, and a fresh array by their faults.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[allow(unsafe_code)]
fn prefer_huge_pages(words: &mut [f32]) {
    const HUGE_PAGE: usize = 2 << 20;
    let bytes = size_of_val(words) / OS_PAGE * OS_PAGE;
    if bytes >= 2 * HUGE_PAGE {
        // SAFETY: these are whole pages of borrowed memory, and the advice changes none of their bytes.
        unsafe { libc::madvise(words.as_mut_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
fn prefer_huge_pages(_: &mut [f32]) {}

impl Borrow<[u8]> for HostBuffer {
    fn borrow(&self) -> &[u8] {
        cast_slice(&self.words[self.used.clone()])
    }
}

impl BorrowMut<[u8]> for HostBuffer {
    fn borrow_mut(&mut self) -> &mut [u8] {
        cast_slice_mut(&mut self.words[self.used.clone()])
    }
}

impl Memory for HostBuffer {
    fn size(&self) -> usize {
        self.used.len() * size_of::<f32>()
    }

    fn host(&self) -> Option<&[u8]> {
        Some(self.borrow())
    }

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        Some(self.borrow_mut())
    }
}

impl fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({} bytes)", self.size())
    }
}
