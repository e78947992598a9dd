//! NCCL's calls, without blocking: each takes effect a little after it has returned.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::c_char,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, ThreadId},
    time::Duration,
};

use crate::{
    breach, cuda, memory,
    mesh::Mesh,
    numbers,
    streams::{self, Operation},
};

const REMOTE_ERROR: i32 = 6;
const IN_PROGRESS: i32 = 7;

#[repr(C)]
struct Id([u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

struct Comm {
    mesh: Arc<Mesh>,
    device: i32,
    state: AtomicI32,
    /// Kernels that are issued and not done.
    running: AtomicUsize,
    splits: AtomicUsize,
    finalised: AtomicBool,
    /// Stricter than NCCL's one thread at a time.
    thread: ThreadId,
}

struct Transfer {
    sends: bool,
    peer: usize,
    address: u64,
    bytes: usize,
    call: String,
}

static COMMS: Mutex<BTreeMap<usize, Arc<Comm>>> = Mutex::new(BTreeMap::new());
/// The most sends and receives that any group has had.
static LARGEST_GROUP: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static GROUP: RefCell<OpenGroup> = const { RefCell::new(OpenGroup { depth: 0, target: None, transfers: Vec::new() }) };
}

struct OpenGroup {
    depth: usize,
    /// The communicator and the stream.
    target: Option<(usize, usize)>,
    transfers: Vec<Transfer>,
}

impl Drop for OpenGroup {
    fn drop(&mut self) {
        rule!(self.depth == 0, "a thread ends with its group open");
    }
}

fn register(mesh: Arc<Mesh>, device: i32, thread: ThreadId) -> (usize, Arc<Comm>) {
    static HANDLES: AtomicUsize = AtomicUsize::new(1);
    let (state, running, splits, finalised) = Default::default();
    let (handle, comm) = (
        HANDLES.fetch_add(1, SeqCst),
        Arc::new(Comm { mesh, device, state, running, splits, finalised, thread }),
    );
    COMMS.lock().unwrap().insert(handle, comm.clone());
    (handle, comm)
}

fn alive(handle: usize) -> Arc<Comm> {
    let comm = COMMS.lock().unwrap().get(&handle).cloned();
    let comm =
        comm.unwrap_or_else(|| breach("a communicator is used before its start or after its end"));
    rule!(comm.thread == thread::current().id(), "two threads use one communicator");
    comm
}

fn ready(handle: usize) -> Arc<Comm> {
    let comm = alive(handle);
    rule!(
        comm.state.load(SeqCst) == 0,
        "a communicator is used while it is in progress, or after an error"
    );
    rule!(!comm.finalised.load(SeqCst), "a communicator is used after it is finalised");
    comm
}

fn later(comm: Arc<Comm>, work: impl FnOnce(&Arc<Comm>) + Send + 'static) -> i32 {
    comm.state.store(IN_PROGRESS, SeqCst);
    thread::spawn(move || {
        thread::sleep(Duration::from_micros(200));
        work(&comm);
        comm.state.compare_exchange(IN_PROGRESS, 0, SeqCst, SeqCst).ok();
    });
    IN_PROGRESS
}

fn launch(
    handle: usize,
    stream: usize,
    kernel: impl FnOnce(&Comm, &Arc<Operation>) -> Option<()> + Send + 'static,
) -> i32 {
    let (comm, stream) = (ready(handle), streams::stream(stream));
    rule!(stream.device == comm.device, "the stream is not on device {}", comm.device);
    comm.running.fetch_add(1, SeqCst);
    later(comm, move |comm| {
        let comm = comm.clone();
        stream.enqueue("NCCL", move |operation| {
            if crate::is_told("network-fails") {
                comm.state.store(REMOTE_ERROR, SeqCst);
                comm.mesh.receive(comm.mesh.rank, "what never comes");
            }
            kernel(&comm, operation);
            comm.running.fetch_sub(1, SeqCst);
        });
    })
}

/// Transfers with one peer in one direction go in turn, and all others side by side.
fn exchange(comm: &Comm, operation: &Arc<Operation>, transfers: Vec<Transfer>) -> Option<()> {
    let mut lanes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    transfers.into_iter().for_each(|t| lanes.entry((t.peer, t.sends)).or_default().push(t));
    let own = [true, false].map(|sends| lanes.get(&(comm.mesh.rank, sends)).map(Vec::len));
    rule!(own[0] == own[1], "a send to oneself is not in one group with its receive");
    let step = |&Transfer { sends, peer, address, bytes, ref call }: &Transfer| {
        if sends {
            let payload = || operation.read(address, bytes);
            return comm.mesh.send(peer, call, lanes.contains_key(&(peer, false)), payload);
        }
        let payload = comm.mesh.receive(peer, call)?;
        operation.write(address, &payload);
        Some(())
    };
    thread::scope(|scope| {
        lanes.values().for_each(|lane| drop(scope.spawn(|| lane.iter().try_for_each(step))))
    });
    Some(())
}

fn add(
    sends: bool,
    address: u64,
    count: usize,
    element: i32,
    peer: i32,
    target: (usize, usize),
) -> i32 {
    let (comm, bytes) = (ready(target.0), count * numbers::size(element));
    rule!((peer as usize) < comm.mesh.ranks(), "there is no rank {peer}");
    memory::locate(comm.device, address, bytes);
    GROUP.with_borrow_mut(|group| {
        rule!(
            *group.target.get_or_insert(target) == target,
            "a group has two communicators or streams"
        );
        let call = format!("a transfer of {count} of type {element}");
        group.transfers.push(Transfer { sends, peer: peer as usize, address, bytes, call });
    });
    flush()
}

fn flush() -> i32 {
    GROUP.with_borrow_mut(|group| {
        let Some((handle, stream)) = group.target.take_if(|_| group.depth == 0) else { return 0 };
        let transfers = std::mem::take(&mut group.transfers);
        LARGEST_GROUP.fetch_max(transfers.len(), SeqCst);
        launch(handle, stream, |comm, operation| exchange(comm, operation, transfers))
    })
}

/// Reads `bytes` on every rank, and writes what `result` makes of them all for this rank.
fn collective(
    call: String,
    [source, target]: [u64; 2],
    bytes: usize,
    (handle, stream): (usize, usize),
    result: impl FnOnce(usize, Vec<Vec<u8>>) -> Vec<u8> + Send + 'static,
) -> i32 {
    rule!(GROUP.with_borrow(|group| group.depth == 0), "a collective in a group is not supported");
    launch(handle, stream, move |comm, operation| {
        let own = operation.read(source, bytes);
        let result =
            result(comm.mesh.rank, comm.mesh.gather(&format!("{call} of {bytes} bytes"), &own)?);
        let apart = source + bytes as u64 <= target || target + result.len() as u64 <= source;
        let offset = (comm.mesh.rank * bytes.min(result.len())) as u64;
        let in_place = result.len() == bytes && source == target
            || result.len() > bytes && source == target + offset
            || result.len() < bytes && target == source + offset;
        rule!(apart || in_place, "the buffers of {call} overlap, but are not in place");
        operation.write(target, &result);
        Some(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_result: i32) -> *const c_char {
    c"remote process exited or there was a network error".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    c"the stand-in was told to fail".as_ptr()
}

export! {
    fn ncclGetVersion(version: *mut i32) { *version = if crate::is_told("version-2.28") { 22_809 } else { 23_000 } }
    fn standInLargestGroup(calls: *mut usize) { *calls = LARGEST_GROUP.load(SeqCst) }
    fn ncclGetUniqueId(id: *mut Id) {
        (*id).0 = [0; 128];
        (&mut (*id).0)[120..].copy_from_slice(&RandomState::new().hash_one(std::process::id()).to_le_bytes());
    }
    fn ncclCommInitRankConfig(comm: *mut usize, ranks: i32, id: Id, rank: i32, config: *const Config) {
        let Config { size, magic, version, blocking } = *config;
        rule!(magic == 0xcafe_beef && (version, size) == (21_800, 48), "the configuration is not that of its version");
        rule!(blocking == 0, "a communicator that blocks cannot be aborted");
        rule!((0..ranks).contains(&rank) && id.0 != [0; 128], "a bad rank or id");
        let mesh = Mesh::new(format!("stand-in-{:x?}", &id.0[120..]), rank as usize, ranks as usize);
        let (handle, new) = register(mesh, cuda::current_device(), thread::current().id());
        *comm = handle;
        if crate::is_told("start-fails") {
            return later(new, |new| new.state.store(REMOTE_ERROR, SeqCst));
        }
        return later(new, |new| new.mesh.connect().unwrap_or_default());
    }
    fn ncclCommSplit(parent: usize, colour: i32, key: i32, child: *mut usize, config: *const Config) {
        rule!(colour >= 0 && config.is_null(), "a bad colour or configuration");
        let (parent, child) = (ready(parent), AtomicUsize::from_ptr(child));
        rule!(parent.running.load(SeqCst) == 0, "a communicator is split while it has work");
        child.store(0, SeqCst);
        return later(parent, move |parent| {
            let Some(all) = parent.mesh.gather("a split", [colour, key].map(i32::to_be_bytes).as_flattened()) else { return };
            let mut members: Vec<_> = all.iter().zip(0..).filter(|(own, _)| own[..4] == colour.to_be_bytes()).collect();
            members.sort();
            let rank = members.iter().position(|&(_, rank)| rank == parent.mesh.rank).unwrap();
            let name = format!("{}/{}:{colour}", parent.mesh.name, parent.splits.fetch_add(1, SeqCst));
            let (handle, new) = register(Mesh::new(name, rank, members.len()), parent.device, parent.thread);
            later(new, |new| new.mesh.connect().unwrap_or_default());
            child.store(handle, SeqCst);
        });
    }
    fn ncclCommGetAsyncError(comm: usize, state: *mut i32) { *state = alive(comm).state.load(SeqCst) }
    fn ncclCommFinalize(comm: usize) {
        let comm = ready(comm);
        comm.finalised.store(true, SeqCst);
        return later(comm, |comm| rule!(comm.running.load(SeqCst) == 0, "it is finalised with work under way"));
    }
    fn ncclCommDestroy(handle: usize) {
        let comm = alive(handle);
        rule!(comm.finalised.load(SeqCst) && comm.state.load(SeqCst) == 0, "it is destroyed before it is finalised");
        COMMS.lock().unwrap().remove(&handle).unwrap().mesh.stop();
    }
    fn ncclCommAbort(handle: usize) {
        let comm = alive(handle);
        while crate::is_told("abort-hangs") {
            thread::park();
        }
        COMMS.lock().unwrap().remove(&handle);
        comm.mesh.stop();
    }

    fn ncclGroupStart() { GROUP.with_borrow_mut(|group| group.depth += 1) }
    fn ncclGroupEnd() {
        GROUP.with_borrow_mut(|group| group.depth = group.depth.checked_sub(1).unwrap_or_else(|| breach("no group is open")));
        return flush();
    }
    fn ncclSend(address: u64, count: usize, element: i32, peer: i32, comm: usize, stream: usize) {
        return add(true, address, count, element, peer, (comm, stream));
    }
    fn ncclRecv(address: u64, count: usize, element: i32, peer: i32, comm: usize, stream: usize) {
        return add(false, address, count, element, peer, (comm, stream));
    }

    fn ncclBroadcast(source: u64, target: u64, count: usize, element: i32, root: i32, comm: usize, stream: usize) {
        let (call, bytes) = (format!("a broadcast of type {element} from {root}"), count * numbers::size(element));
        return collective(call, [source, target], bytes, (comm, stream), move |_, mut all| all.remove(root as usize));
    }
    fn ncclAllGather(source: u64, target: u64, count: usize, element: i32, comm: usize, stream: usize) {
        let (call, bytes) = (format!("an all-gather of type {element}"), count * numbers::size(element));
        return collective(call, [source, target], bytes, (comm, stream), |_, all| all.concat());
    }
    fn ncclReduce(source: u64, target: u64, count: usize, element: i32, op: i32, root: i32, comm: usize, stream: usize) {
        let (call, bytes) = (format!("a reduce {op} of type {element} to {root}"), count * numbers::size(element));
        return collective(call, [source, target], bytes, (comm, stream), move |rank, all| {
            if rank == root as usize { numbers::reduce(element, op, &all) } else { Vec::new() }
        });
    }
    fn ncclAllReduce(source: u64, target: u64, count: usize, element: i32, op: i32, comm: usize, stream: usize) {
        let (call, bytes) = (format!("an all-reduce {op} of type {element}"), count * numbers::size(element));
        return collective(call, [source, target], bytes, (comm, stream), move |_, all| numbers::reduce(element, op, &all));
    }
    fn ncclReduceScatter(source: u64, target: u64, count: usize, element: i32, op: i32, comm: usize, stream: usize) {
        let (call, block) = (format!("a reduce-scatter {op} of type {element}"), count * numbers::size(element));
        return collective(call, [source, target], block * ready(comm).mesh.ranks(), (comm, stream), move |rank, all| {
            numbers::reduce(element, op, &all)[rank * block..][..block].to_vec()
        });
    }
}
