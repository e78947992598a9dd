//! Global memory as one launch sees it, with a note of each byte that the launch uses.
#![allow(unsafe_code)]

use std::{ops::Range, slice, sync::Arc};

use super::{Access, Manner, history::History};
use crate::{
    Result,
    memory::{self, Allocation},
    streams::Operation,
};

pub(crate) struct Global {
    operation: Arc<Operation>,
    views: Vec<View>,
    /// The view that was used last.
    recent: usize,
    pub(super) unordered_sums: u64,
}

struct View {
    allocation: Arc<Allocation>,
    /// A bit for each byte that was read, and for each that was written.
    used: [Vec<u64>; 2],
    history: History,
}

impl View {
    #[inline]
    fn holds(&self, address: u64, size: usize) -> bool {
        let offset = address.wrapping_sub(self.allocation.start);
        offset.saturating_add(size as u64) <= self.allocation.size as u64
    }
}

impl Global {
    pub(super) fn new(operation: Arc<Operation>) -> Self {
        Self { operation, views: Vec::new(), recent: 0, unordered_sums: 0 }
    }

    /// At most 64 bytes, which do not cross a multiple of 64. This looks for no race.
    #[inline(always)]
    pub(super) fn bytes(&mut self, address: u64, size: usize, writes: bool) -> Result<&mut [u8]> {
        if !self.views.get(self.recent).is_some_and(|view| view.holds(address, size)) {
            self.recent = self.find(address, size)?;
        }
        let view = &mut self.views[self.recent];
        let offset = (address - view.allocation.start) as usize;
        view.used[usize::from(writes)][offset / 64] |= u64::MAX >> (64 - size) << (offset % 64);
        // SAFETY: the bytes lie in the allocation, which the view keeps alive. `finish` ends the process
        // if another stream has used them meanwhile.
        Ok(unsafe { slice::from_raw_parts_mut(view.allocation.data.add(offset), size) })
    }

    #[inline(always)]
    pub(super) fn read(
        &mut self,
        address: u64,
        size: usize,
        manner: Manner,
        access: Access,
    ) -> Result<&[u8]> {
        self.bytes(address, size, false)?;
        self.note(address, size, None, manner, access)?;
        Ok(self.bytes(address, size, false)?)
    }

    /// The bytes for a write. With `data`, it is no race with a write that has left the same.
    #[inline(always)]
    pub(super) fn claim(
        &mut self,
        address: u64,
        size: usize,
        data: Option<&[u8]>,
        manner: Manner,
        access: Access,
    ) -> Result<&mut [u8]> {
        let changes = Some(&*self.bytes(address, size, true)?) != data;
        self.note(address, size, Some(changes), manner, access)?;
        self.bytes(address, size, true)
    }

    #[inline(always)]
    fn note(
        &mut self,
        address: u64,
        size: usize,
        writes: Option<bool>,
        manner: Manner,
        access: Access,
    ) -> Result<()> {
        let view = &mut self.views[self.recent];
        let offset = (address - view.allocation.start) as usize;
        self.unordered_sums += u64::from(view.history.note(offset, size, writes, manner, access)?);
        Ok(())
    }

    #[inline(never)]
    fn find(&mut self, address: u64, size: usize) -> Result<usize> {
        if let Some(known) = self.views.iter().position(|view| view.holds(address, size)) {
            return Ok(known);
        }
        let allocation = memory::find(self.operation.device, address, size).ok_or_else(|| {
            let near = self.views.iter().map(|view| &view.allocation);
            let near = near.min_by_key(|near| near.start.abs_diff(address)).map(|near| {
                format!(": the nearest allocation in use has {} at {:#x}", near.size, near.start)
            });
            format!("{size} bytes at {address:#x} are out of bounds{}", near.unwrap_or_default())
        })?;
        let used = [0, 1].map(|_| vec![0; allocation.size.div_ceil(64)]);
        self.views.push(View { history: History::new(allocation.size), allocation, used });
        Ok(self.views.len() - 1)
    }

    /// Compares what the launch has used with what other streams have.
    pub(super) fn finish(&self) {
        for View { allocation, used, .. } in &self.views {
            for writes in [false, true] {
                allocation.note(&self.operation, writes, ranges(&used[usize::from(writes)]));
            }
        }
    }
}

fn ranges(bits: &[u64]) -> Vec<Range<usize>> {
    let mut ranges: Vec<Range<usize>> = Vec::new();
    for (index, &(mut word)) in bits.iter().enumerate() {
        while word != 0 {
            let skipped = word.trailing_zeros();
            let length = (word >> skipped).trailing_ones();
            word &= u64::MAX.unbounded_shl(skipped + length);
            let start = 64 * index + skipped as usize;
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end += length as usize,
                _ => ranges.push(start..start + length as usize),
            }
        }
    }
    ranges
}
