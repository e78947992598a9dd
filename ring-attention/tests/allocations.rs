//! A warm call allocates its results and a little bookkeeping, and nothing for each chunk of keys. A
//! plan that does not fit is an error.
#![cfg(test)]
#![cfg(feature = "shm")]
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use burn::tensor::{Device, Tensor};
use ring_attention::{
    Backend, Error, Layout as Shards, RingAttention, Sequence, Strategy, Workload,
    comm_core::conformance::on_each_rank,
};

thread_local! {
    /// This thread's allocations, and their bytes.
    static COUNTS: Cell<[usize; 2]> = const { Cell::new([0; 2]) };
    /// The largest that it is granted.
    static LARGEST: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged, or fails as that may.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST.get() {
            return std::ptr::null_mut();
        }
        let [count, bytes] = COUNTS.get();
        COUNTS.set([count + 1, bytes + layout.size()]);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const QUERIES: usize = 256;
const HEAD: usize = 32;

/// The allocations of rank 0's leanest call among several, and their bytes beyond the results.
fn warm_call(ranks: usize, keys: usize, backward: bool) -> [usize; 2] {
    let builder = RingAttention::builder().backend(Backend::Threads).threads(1);
    on_each_rank(builder.build_local(ranks).unwrap(), move |ring| {
        let sequence = Sequence::new(keys).queries(QUERIES).strategy(Strategy::Ring);
        let attention = ring.prepare(sequence).unwrap();
        let tokens = [QUERIES, keys, keys].map(|tokens| tokens / ranks);
        let call = |_| {
            let ones =
                tokens.map(|tokens| Tensor::<4>::ones([1, 1, tokens, HEAD], &Device::flex()));
            let [q, k, v] = if backward { ones.map(|x| x.autodiff().require_grad()) } else { ones };
            let before = COUNTS.get();
            let out = attention.forward(q, k, v).unwrap();
            if backward {
                ring.backward(&out.sum()).unwrap();
            }
            let rows = tokens[0] + if backward { tokens.iter().sum() } else { 0 };
            let [count, bytes] = COUNTS.get();
            [count - before[0], bytes - before[1] - rows * HEAD * 4]
        };
        (0..4).map(call).min_by_key(|&[_, bytes]| bytes).unwrap()
    })[0]
}

#[test]
fn what_a_warm_call_allocates_does_not_grow_with_the_keys() {
    for (ranks, backward) in [(1, false), (1, true), (2, false), (2, true)] {
        let [short, long] = [2048, 32768].map(|keys| warm_call(ranks, keys, backward));
        let what = format!("{ranks} ranks, backward {backward}: {short:?}, then {long:?}");
        // Waiting for a peer allocates a little, by chance. The longer job has 80 more chunks a rank.
        assert!(long[0] < short[0] + 40, "{what}");
        // Its block takes 4 MiB, and a thread's scratch memory over 256 KiB.
        assert!(long[1] < 192 << 10, "{what}");
    }
}

#[test]
fn a_plan_that_does_not_fit_is_an_error() {
    let ring = RingAttention::builder().build_local(2).unwrap().remove(0);
    let plan = |sequence: Sequence, strategy| {
        let sequence = sequence.layout(Shards::Striped).strategy(strategy);
        LARGEST.set(8 << 20);
        let planned = ring.prepare(sequence.workload(Workload::new(2, 8)));
        LARGEST.set(usize::MAX);
        planned
    };
    // First the ranges of the queries are too large, and then the places of the keys in a team.
    let many_keys = || Sequence::new(1 << 21).queries(2);
    assert!(matches!(plan(Sequence::new(1 << 22), Strategy::Ring), Err(Error::Exhausted(_))));
    assert!(matches!(plan(many_keys(), Strategy::Ulysses), Err(Error::Exhausted(_))));
    plan(many_keys(), Strategy::Ring).unwrap();
}
