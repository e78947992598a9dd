//! Device memory and pinned memory, and the check that streams take turns with their bytes.

use std::{
    alloc::{self, Layout},
    collections::{BTreeMap, VecDeque},
    ops::Range,
    ptr, slice,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use crate::{
    breach,
    cuda::current_device,
    streams::{self, Operation, stream},
};

const INVALID_VALUE: i32 = 1;
const OUT_OF_MEMORY: i32 = 2;
/// Allocations start this far apart, which is also the size of the largest.
const SPACING: u64 = 1 << 36;
/// How many of its latest uses an allocation remembers.
const HISTORY: usize = 256;
/// Bytes of this value are NaN in every type of float.
pub(crate) const POISON: u8 = 0xFF;

pub(crate) struct Allocation {
    pub(crate) start: u64,
    pub(crate) size: usize,
    /// Where the bytes really are.
    pub(crate) data: *mut u8,
    /// Pinned memory has none.
    device: Option<i32>,
    /// Memory that the host has only registered has none.
    layout: Option<Layout>,
    uses: Mutex<VecDeque<Use>>,
}

// SAFETY: the bytes live as long as the allocation. Operations on two threads that touch the same ones
// without an order between them end the process.
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

struct Use {
    operation: Arc<Operation>,
    writes: bool,
    /// In order, and apart.
    ranges: Vec<Range<usize>>,
}

static MEMORY: Mutex<BTreeMap<u64, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

impl Allocation {
    /// Notes a use, which must come after all the earlier ones that it conflicts with.
    pub(crate) fn note(&self, operation: &Arc<Operation>, writes: bool, ranges: Vec<Range<usize>>) {
        let mut uses = self.uses.lock().unwrap();
        let rivals = uses.iter().filter(|old| writes || old.writes);
        for old in rivals.filter(|old| !operation.follows(&old.operation)) {
            let overlaps = |new: &&Range<usize>| {
                let next = old.ranges.partition_point(|old| old.end <= new.start);
                old.ranges.get(next).is_some_and(|old| old.start < new.end)
            };
            if let Some(range) = ranges.iter().find(overlaps) {
                let tell = |operation: &Operation, writes| {
                    let verb = if writes { "writes" } else { "reads" };
                    format!("{} on stream {} {verb}", operation.name, operation.stream)
                };
                breach(&format!(
                    "no event orders two streams: {} bytes {range:?} of the {} at {:#x}, which {}",
                    tell(operation, writes),
                    self.size,
                    self.start,
                    tell(&old.operation, old.writes)
                ));
            }
        }
        uses.truncate(HISTORY);
        uses.push_front(Use { operation: operation.clone(), writes, ranges });
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(layout) = self.layout {
            // SAFETY: `allocate` got this pointer with this layout.
            unsafe { alloc::dealloc(self.data, layout) };
        }
    }
}

impl Operation {
    pub(crate) fn read(self: &Arc<Self>, address: u64, bytes: usize) -> Vec<u8> {
        // SAFETY: the pointer is valid for so many bytes.
        let copy = |data: *mut u8| unsafe { slice::from_raw_parts(data, bytes) }.to_vec();
        self.touch(address, bytes, false, copy)
    }

    pub(crate) fn write(self: &Arc<Self>, address: u64, bytes: &[u8]) {
        // SAFETY: the pointer is valid for so many bytes.
        let copy = |data| unsafe { ptr::copy(bytes.as_ptr(), data, bytes.len()) };
        self.touch(address, bytes.len(), true, copy);
    }

    fn touch<T>(
        self: &Arc<Self>,
        address: u64,
        bytes: usize,
        writes: bool,
        work: impl FnOnce(*mut u8) -> T,
    ) -> T {
        let allocation = locate(self.device, address, bytes);
        let offset = (address - allocation.start) as usize;
        allocation.note(
            self,
            writes,
            Vec::from_iter((bytes > 0).then_some(offset..offset + bytes)),
        );
        work(allocation.data.wrapping_add(offset))
    }
}

/// The allocation that has all these bytes, if `device` may use it.
pub(crate) fn find(device: i32, address: u64, bytes: usize) -> Option<Arc<Allocation>> {
    let memory = MEMORY.lock().unwrap();
    let (start, found) = memory.range(..=address).next_back()?;
    let fits = (address - start).checked_add(bytes as u64)? <= found.size as u64;
    (fits && found.device.is_none_or(|owner| owner == device)).then(|| found.clone())
}

pub(crate) fn locate(device: i32, address: u64, bytes: usize) -> Arc<Allocation> {
    find(device, address, bytes).unwrap_or_else(|| {
        breach(&format!("{bytes} bytes at {address:#x} are not allocated on device {device}"))
    })
}

fn allocate(device: Option<i32>, size: usize) -> Option<u64> {
    // Beyond any address that a process can map, and never used twice.
    static NEXT: AtomicU64 = AtomicU64::new(1 << 62);
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    if size as u64 >= SPACING || device.is_some() && crate::overdue("allocation", &COUNT).is_some()
    {
        return None;
    }
    let layout = Layout::from_size_align(size.max(1), 256).ok()?;
    // SAFETY: the size is not zero.
    let data = ptr::NonNull::new(unsafe { alloc::alloc(layout) })?.as_ptr();
    // SAFETY: these bytes have just been allocated.
    unsafe { data.write_bytes(POISON, size) };
    let start = if device.is_some() { NEXT.fetch_add(SPACING, Relaxed) } else { data as u64 };
    insert(Allocation { start, size, data, device, layout: Some(layout), uses: Mutex::default() });
    Some(start)
}

fn insert(allocation: Allocation) {
    MEMORY.lock().unwrap().insert(allocation.start, Arc::new(allocation));
}

fn remove(address: u64) -> Arc<Allocation> {
    MEMORY.lock().unwrap().remove(&address).unwrap_or_else(|| breach("a double free"))
}

export! {
    fn cuMemAlloc_v2(address: *mut u64, bytes: usize) {
        let Some(start) = allocate(Some(current_device()), bytes) else { return OUT_OF_MEMORY };
        *address = start;
    }
    fn cuMemFree_v2(address: u64) {
        streams::synchronize();
        remove(address);
    }
    // To a stream, both ends of an allocation's life are like writes to all of it.
    fn cuMemAllocAsync(address: *mut u64, bytes: usize, handle: usize) {
        let stream = stream(handle);
        let Some(start) = allocate(Some(stream.device), bytes) else { return OUT_OF_MEMORY };
        stream.enqueue("the allocation", move |operation| operation.touch(start, bytes, true, drop));
        *address = start;
    }
    fn cuMemFreeAsync(address: u64, handle: usize) {
        stream(handle).enqueue("the release", move |operation| {
            operation.touch(address, locate(operation.device, address, 0).size, true, drop);
            remove(address);
        });
    }
    fn cuMemPoolCreate(pool: *mut usize, _properties: usize) { *pool = 1 }
    fn cuMemPoolSetAttribute(_pool: usize, _attribute: i32, _value: usize) {}
    fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, _pool: usize, handle: usize) {
        return cuMemAllocAsync(address, bytes, handle);
    }
    fn cuMemHostAlloc(address: *mut u64, bytes: usize, _flags: u32) {
        let Some(start) = allocate(None, bytes) else { return OUT_OF_MEMORY };
        *address = start;
    }
    fn cuMemFreeHost(address: u64) { cuMemFree_v2(address); }
    fn cuMemHostRegister_v2(data: *mut u8, size: usize, _flags: u32) {
        insert(Allocation { start: data as u64, size, data, device: None, layout: None, uses: Mutex::default() });
    }
    fn cuMemHostUnregister(address: u64) { cuMemFree_v2(address); }

    fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, handle: usize) {
        stream(handle).enqueue("a memset", move |operation| {
            operation.touch(address, bytes, true, |data| data.write_bytes(value, bytes));
        });
    }
    fn cuMemcpyAsync(target: u64, source: u64, bytes: usize, handle: usize) {
        if target.abs_diff(source) < bytes as u64 {
            return INVALID_VALUE;
        }
        stream(handle).enqueue("a copy", move |operation| operation.write(target, &operation.read(source, bytes)));
    }
    fn cuMemcpyDtoDAsync_v2(target: u64, source: u64, bytes: usize, handle: usize) {
        return cuMemcpyAsync(target, source, bytes, handle);
    }
    // Pageable memory is read at once.
    fn cuMemcpyHtoDAsync_v2(target: u64, source: *const u8, bytes: usize, handle: usize) {
        let stream = stream(handle);
        if find(stream.device, source as u64, bytes).is_some() {
            return cuMemcpyAsync(target, source as u64, bytes, handle);
        }
        let staged = slice::from_raw_parts(source, bytes).to_vec();
        stream.enqueue("an upload", move |operation| operation.write(target, &staged));
    }
    // Into pageable memory, this returns only when it is done.
    fn cuMemcpyDtoHAsync_v2(target: u64, source: u64, bytes: usize, handle: usize) {
        let stream = stream(handle);
        if find(stream.device, target, bytes).is_some() {
            return cuMemcpyAsync(target, source, bytes, handle);
        }
        stream.enqueue("a download", move |operation| {
            operation.touch(source, bytes, false, |data| ptr::copy(data, target as *mut u8, bytes));
        });
        return stream.mark().synchronize();
    }
}
