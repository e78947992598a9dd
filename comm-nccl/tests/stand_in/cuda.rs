//! The driver: eight devices, their memory, streams and events.

use std::{
    cell::Cell,
    collections::BTreeMap,
    ffi::c_char,
    slice,
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Sender},
    },
    thread,
};

const DEVICES: i32 = 8;
const NOT_READY: i32 = 600;

type Task = Box<dyn FnOnce() + Send>;
/// Whether a stream has come to some point.
pub(crate) type Mark = Arc<(Mutex<bool>, Condvar)>;

/// By address, each allocation's device and bytes.
pub(crate) type Allocations = BTreeMap<u64, (i32, Vec<u8>)>;

pub(crate) static MEMORY: Mutex<Allocations> = Mutex::new(BTreeMap::new());
/// By handle, each stream's device and queue. A device's default stream is its context's handle.
pub(crate) static STREAMS: Mutex<BTreeMap<usize, (i32, Sender<Task>)>> =
    Mutex::new(BTreeMap::new());
static EVENTS: Mutex<BTreeMap<usize, Option<Mark>>> = Mutex::new(BTreeMap::new());
static HANDLES: AtomicUsize = AtomicUsize::new(100);

thread_local! {
    /// The device's number and one.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

pub(crate) fn current_device() -> i32 {
    rule!(CONTEXT.get() > 0, "no context is current");
    CONTEXT.get() as i32 - 1
}

pub(crate) fn allocate(device: i32, bytes: usize) -> u64 {
    // Beyond any address that a process can map, and never used twice.
    let address = 1 << 62 | (HANDLES.fetch_add(1, Relaxed) as u64) << 36;
    MEMORY.lock().unwrap().insert(address, (device, vec![0xAB; bytes]));
    address
}

pub(crate) fn free(address: u64) {
    rule!(MEMORY.lock().unwrap().remove(&address).is_some(), "a double free");
}

/// So many bytes, which must lie in one allocation on `device`.
pub(crate) fn locate(
    memory: &mut Allocations,
    device: i32,
    address: u64,
    bytes: usize,
) -> &mut [u8] {
    let found = memory.range_mut(..=address).next_back().and_then(|(start, (owner, all))| {
        all.get_mut((address - start) as usize..)?.get_mut(..bytes).filter(|_| *owner == device)
    });
    found.unwrap_or_else(|| {
        crate::breach(&format!(
            "{bytes} bytes at {address:#x} are not allocated on device {device}"
        ))
    })
}

pub(crate) fn with_memory<T>(
    device: i32,
    address: u64,
    bytes: usize,
    work: impl FnOnce(&mut [u8]) -> T,
) -> T {
    work(locate(&mut MEMORY.lock().unwrap(), device, address, bytes))
}

fn new_stream() -> (i32, Sender<Task>) {
    let (queue, tasks) = mpsc::channel::<Task>();
    thread::spawn(move || tasks.into_iter().for_each(|task| task()));
    (current_device(), queue)
}

/// A stream's device and queue.
pub(crate) fn stream(handle: usize) -> (i32, Sender<Task>) {
    let mut streams = STREAMS.lock().unwrap();
    if handle == 0 {
        return streams.entry(CONTEXT.get()).or_insert_with(new_stream).clone();
    }
    streams.get(&handle).cloned().unwrap_or_else(|| crate::breach("a stream is used after its end"))
}

pub(crate) fn enqueue(handle: usize, task: impl FnOnce(i32) + Send + 'static) {
    let (device, queue) = stream(handle);
    queue.send(Box::new(move || task(device))).unwrap();
}

pub(crate) fn mark(handle: usize) -> Mark {
    let mark = Mark::default();
    let own = mark.clone();
    enqueue(handle, move |_| {
        *own.0.lock().unwrap() = true;
        own.1.notify_all();
    });
    mark
}

pub(crate) fn reach(mark: &Mark) {
    drop(mark.1.wait_while(mark.0.lock().unwrap(), |reached| !*reached));
}

pub(crate) fn recorded(event: usize) -> Option<Mark> {
    EVENTS
        .lock()
        .unwrap()
        .get(&event)
        .cloned()
        .unwrap_or_else(|| crate::breach("an event is used after its end"))
}

export! {
    fn cuInit(_flags: u32) {}
    fn cuGetErrorString(_error: i32, text: *mut *const c_char) { *text = c"a stand-in's error".as_ptr() }
    fn cuDeviceGetCount(count: *mut i32) { *count = DEVICES }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) {
        rule!((0..DEVICES).contains(&ordinal), "there is no device {ordinal}");
        *device = ordinal;
    }
    // Those of an H100.
    fn cuDeviceGetAttribute(value: *mut i32, attribute: i32, _device: i32) {
        *value = match attribute {
            1..=3 => 1024,     // threads in a block: all, in x and in y
            4 => 64,           // and in z
            5 => i32::MAX,     // blocks in x
            6 | 7 => 65535,    // and in y and z
            10 => 32,          // threads in a warp
            16 => 132,         // multiprocessors
            75 => 9,           // the compute capability
            76 => 0,           // and its minor number
            97 => 227 << 10,   // bytes of shared memory for a block
            115 => 1,          // whether there are memory pools
            _ => crate::breach(&format!("attribute {attribute} is unknown")),
        }
    }
    fn cuDeviceGetUuid(uuid: *mut [u8; 16], device: i32) { *uuid = [device as u8; 16] }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32) { cuDeviceGetUuid(uuid, device); }
    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) { *context = device as usize + 1 }
    fn cuDevicePrimaryCtxRelease_v2(_device: i32) {}
    fn cuCtxGetCurrent(context: *mut usize) { *context = CONTEXT.get() }
    fn cuCtxSetCurrent(context: usize) { CONTEXT.set(context) }
    // Tests share devices, so this leaves out the streams of other tests' communicators.
    fn cuCtxSynchronize() { reach(&mark(0)) }

    fn cuStreamCreate(handle: *mut usize, _flags: u32) {
        *handle = HANDLES.fetch_add(1, Relaxed);
        STREAMS.lock().unwrap().insert(*handle, new_stream());
    }
    fn cuStreamCreateWithPriority(handle: *mut usize, flags: u32, _priority: i32) { cuStreamCreate(handle, flags); }
    fn cuCtxGetStreamPriorityRange(lowest: *mut i32, highest: *mut i32) { (*lowest, *highest) = (0, -5) }
    fn cuStreamDestroy_v2(handle: usize) { STREAMS.lock().unwrap().remove(&handle); }
    fn cuStreamSynchronize(handle: usize) { reach(&mark(handle)) }
    fn cuStreamWaitEvent(handle: usize, event: usize, _flags: u32) {
        recorded(event).into_iter().for_each(|mark| enqueue(handle, move |_| reach(&mark)));
    }
    // A kernel that takes a while, for tests to put in front of their writes.
    fn standInDelay(handle: usize, milliseconds: u64) {
        enqueue(handle, move |_| thread::sleep(std::time::Duration::from_millis(milliseconds)));
    }

    fn cuEventCreate(event: *mut usize, _flags: u32) {
        *event = HANDLES.fetch_add(1, Relaxed);
        EVENTS.lock().unwrap().insert(*event, None);
    }
    fn cuEventDestroy_v2(event: usize) { EVENTS.lock().unwrap().remove(&event); }
    fn cuEventRecord(event: usize, handle: usize) {
        recorded(event);
        let mark = mark(handle);
        EVENTS.lock().unwrap().insert(event, Some(mark));
    }
    fn cuEventQuery(event: usize) {
        if recorded(event).is_some_and(|mark| !*mark.0.lock().unwrap()) {
            return NOT_READY;
        }
    }

    fn cuMemAllocAsync(address: *mut u64, bytes: usize, handle: usize) { *address = allocate(stream(handle).0, bytes) }
    fn cuMemFreeAsync(address: u64, handle: usize) { enqueue(handle, move |_| free(address)) }
    fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, handle: usize) {
        enqueue(handle, move |device| with_memory(device, address, bytes, |all| all.fill(value)));
    }
    fn cuMemcpyHtoDAsync_v2(address: u64, source: *const u8, bytes: usize, handle: usize) {
        let staged = slice::from_raw_parts(source, bytes).to_vec();
        enqueue(handle, move |device| with_memory(device, address, bytes, |all| all.copy_from_slice(&staged)));
    }
    fn cuMemcpyAsync(target: u64, source: u64, bytes: usize, handle: usize) {
        enqueue(handle, move |device| {
            let read = with_memory(device, source, bytes, |all| all.to_vec());
            with_memory(device, target, bytes, |all| all.copy_from_slice(&read));
        });
    }
    // Into pageable memory, this returns only when it is done.
    fn cuMemcpyDtoHAsync_v2(target: *mut u8, address: u64, bytes: usize, handle: usize) {
        reach(&mark(handle));
        with_memory(stream(handle).0, address, bytes, |all| slice::from_raw_parts_mut(target, bytes).copy_from_slice(all));
    }
}
