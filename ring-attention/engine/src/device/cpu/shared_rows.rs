//! Lets several threads write one array.
//!
//! In memory of `[batch, tokens, heads, columns]`, the rows of different threads alternate, so a
//! slice cannot be split among them.
#![allow(unsafe_code)]

use std::{marker::PhantomData, ops::Range, ptr::NonNull, slice, sync::atomic::AtomicU32};

use crate::{
    device::{Geometry, Strided, ViewMut},
    error::{Result, require},
    spec::RowType,
};

/// The rows of an array of `[batch, heads, queries, columns]`, to be claimed in rising order.
///
/// Rows are numbered as tiles take them: by K/V head, then by query, and then by the query heads
/// that share the K/V head.
pub(super) struct SharedRows<'a> {
    /// The rows that have not been claimed yet.
    rest: ClaimedRows<'a>,
}

/// A range of the rows of a [`SharedRows`], which nothing else can reach.
pub(super) struct ClaimedRows<'a> {
    memory: NonNull<u8>,
    geometry: Geometry,
    heads_per_kv: usize,
    numbers: Range<usize>,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&mut [u8]` to each of its rows, and those can be sent.
unsafe impl Send for ClaimedRows<'_> {}

impl<'a> SharedRows<'a> {
    /// Fails unless every row lies within the memory, apart from all others.
    pub(super) fn new(
        Strided { memory, geometry }: ViewMut<'a>,
        heads_per_kv: usize,
    ) -> Result<Self> {
        geometry.check("an output", memory.len())?;
        let [batch, heads, queries, _] = geometry.shape;
        require!(geometry.is_disjoint(), "the rows of an output overlap");
        require!(
            heads.is_multiple_of(heads_per_kv),
            "an output has a part of a K/V head's queries"
        );
        let numbers = 0..if geometry.is_empty() { 0 } else { batch * heads * queries };
        let memory = NonNull::from(memory).cast();
        Ok(Self {
            rest: ClaimedRows { memory, geometry, heads_per_kv, numbers, borrow: PhantomData },
        })
    }

    /// Hands out those of the `numbers` that lie in the array and after all that were claimed
    /// before.
    pub(super) fn claim(&mut self, numbers: Range<usize>) -> ClaimedRows<'a> {
        let rest = &mut self.rest.numbers;
        let start = numbers.start.clamp(rest.start, rest.end);
        rest.start = numbers.end.clamp(start, rest.end);
        ClaimedRows { numbers: start..rest.start, ..self.rest }
    }
}

impl ClaimedRows<'_> {
    pub(super) fn row_type(&self) -> RowType {
        self.geometry.row_type()
    }

    /// Calls `write` with the bytes of each of its first `count` rows in order, and removes those
    /// rows from the claim.
    #[inline(always)]
    pub(super) fn write(&mut self, count: usize, mut write: impl FnMut(&mut [u8])) {
        let (first, count) = (self.numbers.start, count.min(self.numbers.len()));
        if count == 0 {
            return;
        }
        self.numbers.start += count;
        let ([_, heads, queries, _], per_kv) = (self.geometry.shape, self.heads_per_kv);
        let (size, bytes) = (self.geometry.dtype.size(), self.row_type().bytes(1));
        let first_head = first / per_kv / queries * per_kv;
        let (mut entry, mut first_head) = (first_head / heads, first_head % heads);
        let (mut query, mut head) = (first / per_kv % queries, first % per_kv);
        for _ in 0..count {
            let start = self.geometry.start([entry, first_head + head, query]) * size;
            // SAFETY: the number is in this claim and so in the array, and the indices follow from
            // it one to one. `SharedRows::new` has checked that such a row lies in the borrowed
            // memory and overlaps no other. Each number is claimed once, and the slice does not
            // outlive `write`.
            write(unsafe { slice::from_raw_parts_mut(self.memory.as_ptr().add(start), bytes) });
            head += 1;
            if head == per_kv {
                (head, query) = (0, query + 1);
                if query == queries {
                    (query, first_head) = (0, first_head + per_kv);
                    if first_head == heads {
                        (first_head, entry) = (0, entry + 1);
                    }
                }
            }
        }
    }
}

/// Views f32 values as atomic words, so that several threads can each add to different ones.
pub(super) fn atomic(values: &mut [f32]) -> &[AtomicU32] {
    // SAFETY: `AtomicU32` has the size and alignment of `f32`, any bits are valid for both, and the
    // values stay borrowed exclusively for as long as the result lives.
    unsafe { slice::from_raw_parts(values.as_mut_ptr().cast(), values.len()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_never_overlap_and_reach_every_row_of_a_transposed_array() {
        let mut values = [-1.0f32; 2 * 3 * 4];
        let view = ViewMut::from_slice(&mut values, [2, 3, 4, 1]).transposed();
        let (mut rows, mut number) = (SharedRows::new(view, 2).unwrap(), 0.0f32);
        for claim in [0..5, 3..9, 2..4, 9..99] {
            rows.claim(claim).write(usize::MAX, |row| {
                row.copy_from_slice(&number.to_ne_bytes());
                number += 1.0;
            });
        }
        let entry = [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11];
        let expected = [0, 12].map(|first| entry.map(|number| (first + number) as f32));
        assert_eq!(values, expected.as_flattened());
    }
}
