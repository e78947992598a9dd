//! Host memory that the engine can borrow.

use std::{
    borrow::{Borrow, BorrowMut},
    ops::{Deref, DerefMut},
};

/// Bytes that are aligned for every dtype that the engine takes, which a `Vec<u8>` need not be.
#[derive(Clone)]
pub(crate) struct Bytes {
    words: Vec<u32>,
    len: usize,
}

impl Bytes {
    /// `None` if there is no memory for them.
    pub(crate) fn zeros(len: usize) -> Option<Self> {
        let words = bytemuck::try_zeroed_vec(len.div_ceil(size_of::<u32>())).ok()?;
        Some(Self { words, len })
    }

    /// Its memory, in which the last word may be only partly used.
    pub(crate) fn into_words(self) -> Vec<u32> {
        self.words
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

impl DerefMut for Bytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }
}

impl Borrow<[u8]> for Bytes {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl BorrowMut<[u8]> for Bytes {
    fn borrow_mut(&mut self) -> &mut [u8] {
        self
    }
}
