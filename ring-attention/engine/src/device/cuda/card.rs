//! One GPU, as all the handles in a process share it. It is opened once and never closed.
#![allow(unsafe_code)]

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    ffi::{CStr, c_int, c_uint},
    fmt,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::{
    driver::{Driver, Handle},
    launch::Modules,
    pinned::PinnedPool,
};
use crate::error::{Error, Result, require};

/// A compute capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Capability {
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

/// The oldest that the kernels are written for.
pub(super) const OLDEST: Capability = Capability { major: 8, minor: 0 };

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// What a GPU says of itself.
#[derive(Debug)]
pub(crate) struct Properties {
    pub(crate) name: String,
    pub(crate) capability: Capability,
    pub(crate) multiprocessors: usize,
    /// The most bytes of shared memory that a block can ask for.
    pub(crate) shared_memory: usize,
    /// The bytes of its global memory.
    pub(crate) memory: usize,
}

/// The streams that are ours. None of them waits for CUDA's default stream.
#[derive(Default)]
pub(super) struct Streams {
    /// For the work of every handle that is not given a framework's stream.
    pub(super) compute: Handle,
    /// For blocks on their way from the host, and to it. They have the highest priority.
    pub(super) up: Handle,
    pub(super) down: Handle,
}

type Kept = HashMap<(TypeId, Option<Handle>), &'static (dyn Any + Send + Sync)>;

pub(super) struct Card {
    pub(super) driver: &'static Driver,
    pub(super) ordinal: usize,
    pub(super) properties: Properties,
    /// The primary context, which frameworks use too.
    context: Handle,
    pub(super) streams: Streams,
    /// Our own, so that keeping freed memory changes nothing for other users of the default pool.
    pub(super) pool: Handle,
    pub(super) pinned: Mutex<PinnedPool>,
    pub(super) modules: Modules,
    /// What the kernels keep between calls, by its type, and by its stream if it has one.
    kept: Mutex<Kept>,
}

/// `CUmemPoolProps`.
#[repr(C)]
struct PoolProperties {
    allocation_type: c_int,
    handle_types: c_int,
    location_type: c_int,
    location: c_int,
    unused: [u64; 9],
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How many GPUs the process sees.
pub(super) fn count() -> Result<usize> {
    let (driver, mut count) = (Driver::get()?, 0);
    // SAFETY: it writes one integer.
    driver.check("count the GPUs", unsafe { (driver.count_devices)(&mut count) })?;
    Ok(count as usize)
}

impl Card {
    pub(super) fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Card>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        if let Some(card) = open.iter().find(|card| card.ordinal == ordinal) {
            return Ok(card);
        }
        let card = Box::leak(Box::new(Self::open(ordinal)?));
        open.push(card);
        Ok(card)
    }

    fn open(ordinal: usize) -> Result<Self> {
        let (driver, count) = (Driver::get()?, count()?);
        require!(
            ordinal < count,
            "there is no GPU {ordinal}: CUDA sees {count}, so check CUDA_VISIBLE_DEVICES"
        );
        let (mut device, mut context) = (0, 0);
        // SAFETY: it writes one integer.
        let status = unsafe { (driver.get_device)(&mut device, ordinal as c_int) };
        driver.check("find a GPU", status)?;
        let properties = describe(driver, device)?;
        // SAFETY: it writes one handle.
        driver.check("open a GPU", unsafe { (driver.retain_context)(&mut context, device) })?;
        let (streams, pinned, modules, kept) = Default::default();
        let mut card =
            Self { driver, ordinal, properties, context, streams, pool: 0, pinned, modules, kept };
        let (mut lowest, mut highest) = (0, 0);
        // SAFETY: it writes two integers.
        card.call("rank streams", |cu| unsafe { (cu.get_priorities)(&mut lowest, &mut highest) })?;
        let (up, down) = (card.new_stream(highest)?, card.new_stream(highest)?);
        card.streams = Streams { compute: card.new_stream(lowest)?, up, down };
        card.pool = card.new_pool()?;
        Ok(card)
    }

    fn new_stream(&self, priority: c_int) -> Result<Handle> {
        const NON_BLOCKING: c_uint = 1;
        let mut stream = 0;
        // SAFETY: it writes one handle.
        self.call("make a stream", |cu| unsafe {
            (cu.create_stream)(&mut stream, NON_BLOCKING, priority)
        })?;
        Ok(stream)
    }

    /// A pool that keeps what is freed. By default it would give that back at every wait.
    fn new_pool(&self) -> Result<Handle> {
        const PINNED: c_int = 1;
        const DEVICE: c_int = 1;
        const RELEASE_THRESHOLD: c_int = 4;
        let properties = PoolProperties {
            allocation_type: PINNED,
            handle_types: 0,
            location_type: DEVICE,
            location: self.ordinal as c_int,
            unused: [0; 9],
        };
        let (mut pool, mut kept) = (0, u64::MAX);
        // SAFETY: it reads the properties, and writes one handle.
        self.call("make a memory pool", |cu| unsafe {
            (cu.create_pool)(&mut pool, (&raw const properties).cast())
        })?;
        // SAFETY: this attribute has 64 bits.
        self.call("set up a memory pool", |cu| unsafe {
            (cu.set_pool_attribute)(pool, RELEASE_THRESHOLD, (&raw mut kept).cast())
        })?;
        Ok(pool)
    }

    pub(super) fn kept<T: Any + Default + Send + Sync>(
        &self,
        stream: Option<Handle>,
    ) -> &'static T {
        let new = || &*Box::leak(Box::<T>::default());
        let kept: &dyn Any =
            *lock(&self.kept).entry((TypeId::of::<T>(), stream)).or_insert_with(|| new());
        kept.downcast_ref().unwrap_or_else(new)
    }

    /// Runs `work` in the card's context. The thread then gets its own back, because a framework takes
    /// that for its current device.
    pub(super) fn within<T>(&self, work: impl FnOnce(&Driver) -> T) -> Result<T> {
        let (driver, mut before) = (self.driver, 0);
        // SAFETY: it writes one handle.
        driver.check("find its context", unsafe { (driver.get_context)(&mut before) })?;
        if before == self.context {
            return Ok(work(driver));
        }
        // SAFETY: our context is never released, and the other was current a moment ago.
        let enter =
            |context| driver.check("change its context", unsafe { (driver.set_context)(context) });
        enter(self.context)?;
        let outcome = work(driver);
        enter(before).map(|()| outcome)
    }

    /// Makes a call of the driver, which does `what` and returns a status.
    pub(super) fn call(&self, what: &str, call: impl FnOnce(&Driver) -> c_int) -> Result<()> {
        self.driver.check(what, self.within(call)?)
    }
}

/// Refuses, by name, a GPU that cannot run the kernels.
fn describe(driver: &Driver, device: c_int) -> Result<Properties> {
    const MULTIPROCESSORS: c_int = 16;
    const MAJOR: c_int = 75;
    const MINOR: c_int = 76;
    const SHARED_MEMORY: c_int = 97;
    const HAS_POOLS: c_int = 115;
    let check = |status| driver.check("describe a GPU", status);
    let attribute = |which| {
        let mut value = 0;
        // SAFETY: it writes one integer.
        check(unsafe { (driver.get_attribute)(&mut value, which, device) }).map(|()| value as u32)
    };
    let (mut name, mut memory) = ([0u8; 256], 0);
    // SAFETY: it writes at most so many bytes.
    check(unsafe { (driver.get_name)(name.as_mut_ptr().cast(), 255, device) })?;
    // SAFETY: it writes one size.
    check(unsafe { (driver.get_total_memory)(&mut memory, device) })?;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    let capability = Capability { major: attribute(MAJOR)?, minor: attribute(MINOR)? };
    let refuse = |why| Err(Error::Unsupported(format!("{name} cannot run the kernels: {why}")));
    if capability < OLDEST {
        return refuse(format!("they need compute capability {OLDEST}, and it has {capability}"));
    }
    if attribute(HAS_POOLS)? == 0 {
        return refuse("its driver has no stream-ordered allocator".into());
    }
    let multiprocessors = attribute(MULTIPROCESSORS)? as usize;
    let shared_memory = attribute(SHARED_MEMORY)? as usize;
    Ok(Properties { name, capability, multiprocessors, shared_memory, memory })
}
