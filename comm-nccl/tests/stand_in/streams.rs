//! Streams and events. A stream is a thread, and vector clocks say which work is ordered before which.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicI32, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{breach, cuda::current_device};

const NOT_READY: i32 = 600;
const NON_BLOCKING: u32 = 1;
/// Work starts this long after it was issued, so that a host which does not wait reads too early.
const LAG: Duration = Duration::from_millis(if crate::RUNS_KERNELS { 2 } else { 0 });

/// By stream, how many of its operations are known to come before.
#[derive(Clone, Default)]
struct Clock(BTreeMap<usize, u64>);

/// One piece of a stream's work.
pub(crate) struct Operation {
    pub(crate) name: String,
    pub(crate) device: i32,
    pub(crate) stream: usize,
    clock: Clock,
}

pub(crate) struct Stream {
    pub(crate) device: i32,
    handle: usize,
    /// Whether it takes turns with the default stream.
    blocking: bool,
    queue: Sender<Box<dyn FnOnce() + Send>>,
    clock: Mutex<Clock>,
}

/// A point in a stream.
pub(crate) struct Mark {
    clock: Clock,
    reached: Mutex<bool>,
    changed: Condvar,
}

/// A device's default stream is under its context's handle.
static STREAMS: Mutex<BTreeMap<usize, Arc<Stream>>> = Mutex::new(BTreeMap::new());
static EVENTS: Mutex<BTreeMap<usize, Option<Arc<Mark>>>> = Mutex::new(BTreeMap::new());
static HANDLES: AtomicUsize = AtomicUsize::new(100);
/// What any thread of the host has waited for.
static HOST: Mutex<Clock> = Mutex::new(Clock(BTreeMap::new()));
/// Once a kernel has failed, every wait returns this.
pub(crate) static FAILURE: AtomicI32 = AtomicI32::new(0);

impl Clock {
    fn join(&mut self, other: &Self) {
        for (&stream, &count) in &other.0 {
            let own = self.0.entry(stream).or_default();
            *own = count.max(*own);
        }
    }
}

impl Operation {
    pub(crate) fn follows(&self, other: &Self) -> bool {
        self.clock.0.get(&other.stream) >= other.clock.0.get(&other.stream)
    }
}

impl Stream {
    fn new(handle: usize, blocking: bool) -> Arc<Self> {
        let (queue, tasks) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        thread::spawn(move || tasks.into_iter().for_each(|task| task()));
        Arc::new(Self {
            device: current_device(),
            handle,
            blocking,
            queue,
            clock: Mutex::default(),
        })
    }

    fn is_default(&self) -> bool {
        self.handle == self.device as usize + 1
    }

    pub(crate) fn enqueue(&self, name: &str, task: impl FnOnce(&Arc<Operation>) + Send + 'static) {
        if self.blocking {
            let others = all(self.device).into_iter().filter(|other| other.blocking);
            for other in others.filter(|other| other.is_default() != self.is_default()) {
                self.wait_for(other.mark());
            }
        }
        let mut clock = self.clock.lock().unwrap();
        clock.join(&HOST.lock().unwrap());
        *clock.0.entry(self.handle).or_default() += 1;
        let (name, device, stream) = (name.into(), self.device, self.handle);
        let operation = Arc::new(Operation { name, device, stream, clock: clock.clone() });
        let start = Instant::now() + LAG;
        let run = move || {
            thread::sleep(start.saturating_duration_since(Instant::now()));
            task(&operation);
        };
        self.queue.send(Box::new(run)).unwrap();
    }

    pub(crate) fn mark(&self) -> Arc<Mark> {
        let clock = self.clock.lock().unwrap();
        let (reached, changed) = Default::default();
        let mark = Arc::new(Mark { clock: clock.clone(), reached, changed });
        let own = mark.clone();
        let reach = move || {
            *own.reached.lock().unwrap() = true;
            own.changed.notify_all();
        };
        self.queue.send(Box::new(reach)).unwrap();
        mark
    }

    fn wait_for(&self, mark: Arc<Mark>) {
        let mut clock = self.clock.lock().unwrap();
        clock.join(&mark.clock);
        self.queue.send(Box::new(move || mark.block())).unwrap();
    }
}

impl Mark {
    fn block(&self) {
        drop(self.changed.wait_while(self.reached.lock().unwrap(), |reached| !*reached));
    }

    /// Waits on the host, and gives the driver's result.
    pub(crate) fn synchronize(&self) -> i32 {
        self.block();
        HOST.lock().unwrap().join(&self.clock);
        FAILURE.load(Relaxed)
    }

    fn query(&self) -> i32 {
        let reached = *self.reached.lock().unwrap();
        if reached { self.synchronize() } else { NOT_READY }
    }
}

pub(crate) fn stream(handle: usize) -> Arc<Stream> {
    let mut streams = STREAMS.lock().unwrap();
    // The default stream goes by both of these handles.
    if handle <= 1 {
        let handle = current_device() as usize + 1;
        return streams.entry(handle).or_insert_with(|| Stream::new(handle, true)).clone();
    }
    streams.get(&handle).cloned().unwrap_or_else(|| breach("a stream is used after its end"))
}

fn all(device: i32) -> Vec<Arc<Stream>> {
    STREAMS.lock().unwrap().values().filter(|stream| stream.device == device).cloned().collect()
}

/// Waits for the current device.
pub(crate) fn synchronize() -> i32 {
    // The tests of NCCL's backend share devices, and must not wait for each other's communicators.
    let streams = if crate::RUNS_KERNELS { all(current_device()) } else { vec![stream(0)] };
    streams.iter().map(|stream| stream.mark().synchronize()).max().unwrap_or(0)
}

fn recorded(event: usize) -> Option<Arc<Mark>> {
    let mark = EVENTS.lock().unwrap().get(&event).cloned();
    mark.unwrap_or_else(|| breach("an event is used after its end"))
}

export! {
    fn cuCtxSynchronize() { return synchronize() }
    fn cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) {
        least.as_mut().into_iter().for_each(|least| *least = 0);
        greatest.as_mut().into_iter().for_each(|greatest| *greatest = -5);
    }
    fn cuStreamCreate(handle: *mut usize, flags: u32) {
        *handle = HANDLES.fetch_add(1, Relaxed);
        STREAMS.lock().unwrap().insert(*handle, Stream::new(*handle, flags != NON_BLOCKING));
    }
    fn cuStreamCreateWithPriority(handle: *mut usize, flags: u32, _priority: i32) { cuStreamCreate(handle, flags); }
    fn cuStreamDestroy_v2(handle: usize) { STREAMS.lock().unwrap().remove(&handle); }
    fn cuStreamSynchronize(handle: usize) { return stream(handle).mark().synchronize() }
    fn cuStreamWaitEvent(handle: usize, event: usize, _flags: u32) {
        recorded(event).into_iter().for_each(|mark| stream(handle).wait_for(mark));
    }
    // A kernel that takes a while, for tests to put in front of their writes.
    fn standInDelay(handle: usize, milliseconds: u64) {
        stream(handle).enqueue("a delay", move |_| thread::sleep(Duration::from_millis(milliseconds)));
    }
    // One that runs until a word of the host's is not 0, for tests that must not depend on a clock.
    fn standInHold(handle: usize, is_released: &'static std::sync::atomic::AtomicU32) {
        stream(handle).enqueue("a hold", move |_| {
            while is_released.load(Relaxed) == 0 {
                thread::sleep(Duration::from_millis(1));
            }
        });
    }

    fn cuEventCreate(event: *mut usize, _flags: u32) {
        *event = HANDLES.fetch_add(1, Relaxed);
        EVENTS.lock().unwrap().insert(*event, None);
    }
    fn cuEventDestroy_v2(event: usize) { EVENTS.lock().unwrap().remove(&event); }
    fn cuEventRecord(event: usize, handle: usize) {
        recorded(event);
        let mark = stream(handle).mark();
        EVENTS.lock().unwrap().insert(event, Some(mark));
    }
    fn cuEventQuery(event: usize) { return recorded(event).map_or(0, |mark| mark.query()) }
    fn cuEventSynchronize(event: usize) { return recorded(event).map_or(0, |mark| mark.synchronize()) }
}
