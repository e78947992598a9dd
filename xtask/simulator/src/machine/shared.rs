//! Shared memory, which remembers who last used each 16 bytes, and so finds races in any schedule.

use super::clock::{AGENTS, Access, Agent};
use crate::{Result, memory::POISON};

/// The system keeps what lies below.
pub(crate) const SHARED_START: usize = 1024;
const GRANULE: usize = 16;
const BANKS: usize = 32;

pub(crate) struct Shared {
    /// By address.
    pub(super) bytes: Vec<u8>,
    granules: Vec<Granule>,
    /// By agent and granule. They count only where the granule lists the agent.
    reads: [Vec<Read>; AGENTS],
}

/// Its masks of 16 bits have one for each byte.
#[derive(Clone, Copy, Default)]
struct Granule {
    /// A bit for each agent.
    readers: u128,
    writer: Agent,
    time: u32,
    /// The lanes that have written at that time.
    lanes: u32,
    written: u16,
    /// What an asynchronous copy may be writing.
    in_flight: u16,
    is_atomic: bool,
}

#[derive(Clone, Copy, Default)]
struct Read {
    time: u32,
    bytes: u16,
}

/// Where TMA and `wgmma` put an address, with a swizzle of so many bytes or of none.
#[inline]
pub(crate) fn swizzled(address: usize, swizzle: usize) -> usize {
    address ^ (address >> 3 & swizzle.saturating_sub(16))
}

/// How many more passes than one it takes to serve pieces of `size` bytes at these addresses, which
/// together have at most as many words as there are banks.
#[inline]
pub(super) fn conflicts(addresses: &[usize], size: usize) -> u64 {
    let width = size.max(4);
    let bank = |address: usize| address % (4 * BANKS) / width;
    let used = addresses.iter().fold(0u32, |used, &address| used | 1 << bank(address));
    if used.count_ones() as usize == addresses.len() {
        return 0;
    }
    // Lanes that want the same word are served together.
    let (mut first, mut passes, mut most) = ([usize::MAX; BANKS], [0; BANKS], 1);
    for (index, &address) in addresses.iter().enumerate() {
        let (bank, word) = (bank(address), address / width);
        if passes[bank] == 0 {
            (first[bank], passes[bank]) = (word, 1);
        } else if first[bank] != word && addresses[..index].iter().all(|old| old / width != word) {
            passes[bank] += 1;
            most = passes[bank].max(most);
        }
    }
    most - 1
}

impl Shared {
    pub(super) fn new(size: usize) -> Self {
        let (bytes, granules) = (SHARED_START + size, (SHARED_START + size).div_ceil(GRANULE));
        let reads = [const { Vec::new() }; AGENTS];
        Self { bytes: vec![POISON; bytes], granules: vec![Granule::default(); granules], reads }
    }

    pub(super) fn reset(&mut self) {
        self.bytes.fill(POISON);
        self.granules.fill(Granule::default());
    }

    /// The mask of these bytes in their granule, if they are aligned and within bounds.
    #[inline(always)]
    pub(super) fn locate(&self, address: usize, size: usize) -> Result<u16> {
        if address & (size - 1) != 0 || address < SHARED_START || address + size > self.bytes.len()
        {
            return Err(self.misplaced(address, size));
        }
        Ok((((1u32 << size) - 1) << (address % GRANULE)) as u16)
    }

    #[cold]
    fn misplaced(&self, address: usize, size: usize) -> String {
        let fault = if address.is_multiple_of(size) { "out of bounds" } else { "misaligned" };
        let bounds = SHARED_START..self.bytes.len();
        format!("{size} bytes at {address} are {fault} in shared memory, which is at {bounds:?}")
    }

    #[inline(always)]
    pub(super) fn read(&mut self, address: usize, size: usize, access: Access) -> Result<&[u8]> {
        let (bytes, index) = (self.locate(address, size)?, address / GRANULE);
        let (count, granule) = (self.granules.len(), &mut self.granules[index]);
        if !granule.is_settled(bytes, access) {
            return Err(granule.unsettled(address, bytes, access, "reads"));
        }
        let is_fresh = granule.written & bytes != 0
            && (granule.writer, granule.time) == (access.agent, access.time);
        ensure!(
            !is_fresh || granule.lanes & access.lanes != 0,
            "a race in shared memory: a lane reads {address}, which another has written since their last `__syncwarp`"
        );
        let (reads, bit) = (&mut self.reads[access.agent.index()], 1 << access.agent.index());
        if reads.is_empty() {
            reads.resize(count, Read::default());
        }
        let read = &mut reads[index];
        let continues = size < GRANULE && granule.readers & bit != 0 && read.time == access.time;
        *read = Read { time: access.time, bytes: bytes | if continues { read.bytes } else { 0 } };
        granule.readers |= bit;
        Ok(&self.bytes[address..][..size])
    }

    #[inline(always)]
    pub(super) fn write(&mut self, address: usize, data: &[u8], access: Access) -> Result<()> {
        let bytes = self.locate(address, data.len())?;
        // Several warps may store the same value, as to a flag.
        let repeats = |shared: &Self| shared.bytes[address..][..data.len()] == *data;
        self.claim(address, bytes, access, repeats)?;
        self.granules[address / GRANULE].record(bytes, access);
        self.bytes[address..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    /// The bytes for an atomic operation, which races with anything but another.
    pub(super) fn update(
        &mut self,
        address: usize,
        size: usize,
        access: Access,
    ) -> Result<&mut [u8]> {
        let (bytes, index) = (self.locate(address, size)?, address / GRANULE);
        self.claim(address, bytes, access, |shared| shared.granules[index].is_atomic)?;
        self.granules[index].record(bytes, access);
        self.granules[index].is_atomic = true;
        Ok(&mut self.bytes[address..][..size])
    }

    /// Starts an asynchronous write.
    #[inline]
    pub(super) fn begin(&mut self, address: usize, size: usize, access: Access) -> Result<()> {
        let bytes = self.locate(address, size)?;
        self.claim(address, bytes, access, |_| false)?;
        self.granules[address / GRANULE].in_flight |= bytes;
        Ok(())
    }

    #[inline]
    pub(super) fn end(&mut self, address: usize, size: usize, access: Access) -> Result<()> {
        let bytes = self.locate(address, size)?;
        let granule = &mut self.granules[address / GRANULE];
        granule.in_flight &= !bytes;
        granule.record(bytes, access);
        Ok(())
    }

    /// Checks that all who used these bytes are done. `commutes` may excuse the last writer.
    #[inline(always)]
    fn claim(
        &mut self,
        address: usize,
        bytes: u16,
        access: Access,
        commutes: impl Fn(&Self) -> bool,
    ) -> Result<()> {
        let (index, granule) = (address / GRANULE, &self.granules[address / GRANULE]);
        if !granule.is_settled(bytes, access) && (granule.in_flight & bytes != 0 || !commutes(self))
        {
            return Err(granule.unsettled(address, bytes, access, "writes"));
        }
        let mut readers = granule.readers;
        while readers != 0 {
            let reader = Agent(readers.trailing_zeros() as u8);
            let read = self.reads[reader.index()][index];
            ensure!(
                read.bytes & bytes == 0 || read.time <= access.clock.time(reader),
                "a race in shared memory: {} writes {address}, which {reader} may still be reading",
                access.agent
            );
            readers &= readers - 1;
        }
        if bytes == u16::MAX {
            self.granules[index].readers = 0;
        }
        Ok(())
    }
}

impl Granule {
    #[inline(always)]
    fn is_settled(&self, bytes: u16, access: Access) -> bool {
        self.in_flight & bytes == 0
            && (self.written & bytes == 0 || access.sees(self.writer, self.time))
    }

    #[inline(always)]
    fn record(&mut self, bytes: u16, access: Access) {
        let continues = (self.writer, self.time) == (access.agent, access.time);
        self.lanes = access.lanes | if continues { self.lanes } else { 0 };
        self.written = bytes | if continues { self.written } else { 0 };
        (self.writer, self.time, self.is_atomic) = (access.agent, access.time, false);
    }

    #[cold]
    fn unsettled(&self, address: usize, bytes: u16, access: Access, verb: &str) -> String {
        let (deed, writer) = (format!("{} {verb} {address}", access.agent), self.writer);
        if self.in_flight & bytes != 0 || !writer.is_warp() {
            format!("a use of shared memory before the wait for its copy: {deed}")
        } else if self.time <= access.clock.time(writer) {
            format!("a missing proxy fence: {deed}, which {writer} has written")
        } else {
            format!("a race in shared memory: {deed}, which {writer} may still be writing")
        }
    }
}
