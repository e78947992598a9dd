//! Loads and stores. Every address is first made generic, and then says which space it is in.

use super::{Access, Agent, Context, LANES, Lanes, Manner, each, shared::conflicts};
use crate::Result;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Space {
    /// Its addresses are generic as they are.
    Global = 0,
    Shared,
    Local,
    Parameters,
    Constants,
}

const WINDOW: u32 = 56;

impl Space {
    /// The generic address of its first byte.
    pub(crate) const fn base(self) -> u64 {
        (self as u64) << WINDOW
    }

    /// The space of a generic address, and the offset in it.
    #[inline(always)]
    pub(crate) fn of(address: u64) -> (Self, usize) {
        let space = match address >> WINDOW {
            1 => Self::Shared,
            2 => Self::Local,
            3 => Self::Parameters,
            4 => Self::Constants,
            _ => Self::Global,
        };
        (space, (address - space.base()) as usize)
    }

    /// The offset of a generic address that must be in shared memory.
    pub(crate) fn shared(address: u64) -> Result<usize> {
        let (space, offset) = Self::of(address);
        ensure!(space == Self::Shared, "{address:#x} is not in shared memory");
        Ok(offset)
    }
}

#[inline(always)]
pub(super) fn check_alignment(address: u64, size: usize) -> Result<()> {
    ensure!(address & (size as u64 - 1) == 0, "{size} bytes at {address:#x} are misaligned");
    Ok(())
}

fn beyond(offset: usize, size: usize, space: &str) -> String {
    format!("{size} bytes at {offset} are out of bounds in {space}")
}

impl Context<'_> {
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        lane: usize,
        address: u64,
        size: usize,
        manner: Manner,
    ) -> Result<&[u8]> {
        check_alignment(address, size)?;
        let access = self.block.clocks[self.warp.index].now_in(self.warp.index, lane);
        let (table, offset) = match Space::of(address) {
            (Space::Global, _) => return self.grid.global.read(address, size, manner, access),
            (Space::Shared, offset) => return self.block.shared.read(offset, size, access),
            (Space::Local, offset) => return Ok(self.local(lane, offset, size)?),
            (Space::Parameters, offset) => (&self.grid.launch.parameters, offset),
            (Space::Constants, offset) => (&self.grid.kernel.constants, offset),
        };
        table
            .get(offset..offset + size)
            .ok_or_else(|| beyond(offset, size, "parameters or constants"))
    }

    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        lane: usize,
        address: u64,
        data: &[u8],
        manner: Manner,
    ) -> Result<()> {
        check_alignment(address, data.len())?;
        let access = self.block.clocks[self.warp.index].now_in(self.warp.index, lane);
        let bytes = match Space::of(address) {
            (Space::Global, _) => {
                self.grid.global.claim(address, data.len(), Some(data), manner, access)?
            }
            (Space::Shared, offset) => return self.block.shared.write(offset, data, access),
            (Space::Local, offset) => self.local(lane, offset, data.len())?,
            _ => return Err("a write to a parameter or to a module's variable".into()),
        };
        bytes.copy_from_slice(data);
        Ok(())
    }

    /// The bytes for an atomic operation.
    pub(crate) fn update(
        &mut self,
        address: u64,
        size: usize,
        manner: Manner,
    ) -> Result<&mut [u8]> {
        check_alignment(address, size)?;
        let access = self.block.clocks[self.warp.index].now(self.warp.index);
        match Space::of(address) {
            (Space::Global, _) => self.grid.global.claim(address, size, None, manner, access),
            (Space::Shared, offset) => self.block.shared.update(offset, size, access),
            _ => Err("an atomic is neither in global nor in shared memory".into()),
        }
    }

    fn local(&mut self, lane: usize, offset: usize, size: usize) -> Result<&mut [u8]> {
        let length = self.grid.kernel.local;
        let own = &mut self.warp.local[lane * length..][..length];
        own.get_mut(offset..offset + size).ok_or_else(|| beyond(offset, size, "local memory"))
    }

    /// Eight rows of 16 bytes in shared memory, each in four lanes. `by` is the reader and its time, if
    /// that is not the warp itself.
    #[inline(always)]
    pub(crate) fn read_matrix(
        &mut self,
        rows: &[usize; 8],
        by: Option<(Agent, u32)>,
    ) -> Result<Lanes> {
        let own = self.block.clocks[self.warp.index].now(self.warp.index);
        let access = by.map_or(own, |(agent, time)| Access { agent, time, ..own });
        let mut matrix = [0; LANES];
        for (words, &row) in matrix.as_chunks_mut::<4>().0.iter_mut().zip(rows) {
            let bytes = self.block.shared.read(row, 16, access)?.as_chunks().0;
            *words = [0, 1, 2, 3].map(|word| u32::from_le_bytes(bytes[word]));
        }
        Ok(matrix)
    }

    /// The converse, by the warp itself.
    pub(crate) fn write_matrix(&mut self, rows: &[usize; 8], matrix: Lanes) -> Result<()> {
        let (access, words) =
            (self.block.clocks[self.warp.index].now(self.warp.index), matrix.map(u32::to_le_bytes));
        let mut rows = rows.iter().zip(words.as_chunks::<4>().0);
        rows.try_for_each(|(&row, words)| {
            self.block.shared.write(row, words.as_flattened(), access)
        })
    }

    /// Counts the bank conflicts of the lanes in `mask`, which are served 128 bytes at a time.
    #[inline(always)]
    pub(crate) fn count_conflicts(&mut self, addresses: &[u64; LANES], mask: u32, size: usize) {
        if Space::of(addresses[mask.trailing_zeros() as usize % LANES]).0 != Space::Shared {
            return;
        }
        let together = LANES / size.div_ceil(4);
        for first in (0..LANES).step_by(together) {
            let (mut served, mut count) = ([0; LANES], 0);
            for lane in each(mask >> first & u32::MAX >> (LANES - together)) {
                served[count % LANES] = addresses[(first + lane) % LANES] as u32 as usize;
                count += 1;
            }
            self.grid.counts.conflicts[self.step] += conflicts(&served[..count], size);
        }
    }
}
