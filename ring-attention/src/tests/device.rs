//! The executor on a transport that behaves as NCCL does, with blocks that the host cannot read.

use std::{
    ops::Range,
    sync::{Arc, mpsc},
    time::Duration,
};

use burn::tensor::{Bytes, DType};
use comm_core::{
    Communicator, Memory,
    conformance::{DeviceMemory, on_each_rank},
};
use proptest::prelude::*;

use super::{
    case::{Array, Case, Machine},
    random::{cases, machines},
    seeded,
};
use crate::{
    Dimensions, Layout, Result, RingAttention, Sequence,
    executor::{Executor, Spares},
    kernel::{
        Block, Kernel, Monitor, Rows, Unit,
        cpu::{Cpu, Forward, Isa},
    },
    tensor,
};

/// The CPU kernel behind a wall: only it can look into a block.
struct OnDevice<K, F> {
    kernel: K,
    before_update: F,
}

fn copy(bytes: &Bytes) -> Bytes {
    Bytes::from_bytes_vec(bytes.to_vec())
}

impl<K: Kernel<Memory = Bytes>, F: FnMut()> Kernel for OnDevice<K, F> {
    type Memory = DeviceMemory<Bytes>;

    fn allocate(&self, bytes: usize) -> Result<Self::Memory> {
        self.kernel.allocate(bytes).map(DeviceMemory)
    }

    fn begin(&mut self, units: Range<usize>) -> Result<()> {
        self.kernel.begin(units)
    }

    fn update(&mut self, block: &Block<Self::Memory>, monitor: Monitor) -> Result<()> {
        (self.before_update)();
        assert!(block.keys.memory.host().is_none() && block.values.memory.host().is_none());
        let [keys, values] = [block.keys, block.values]
            .map(|rows| Rows { memory: Arc::new(copy(&rows.memory.0)), offset: rows.offset });
        let units =
            block.units.iter().map(|unit| Unit { rows: unit.rows.clone(), ..*unit }).collect();
        self.kernel.update(&Block { keys: &keys, values: &values, units }, monitor)
    }

    fn finish(&mut self) -> Result<()> {
        self.kernel.finish()
    }
}

fn run_on_device(case: &Case, ring: &RingAttention, before_update: impl FnMut()) -> [Array; 2] {
    let attention = ring.prepare(case.sequence.clone()).unwrap();
    let q = attention.shard(case.q.tensor(case.dtype), 2).unwrap();
    let [k, v] = [&case.k, &case.v].map(|x| attention.shard_keys(x.tensor(case.dtype), 2).unwrap());
    let dims = Dimensions::new(q.dims(), k.dims(), v.dims()).unwrap();
    let precision = tensor::precision("q", case.dtype).unwrap();
    let scale = case.scores().resolve_scale(dims.head_dim).unwrap();
    let [q, k, v] = [q, k, v].map(|x| tensor::rows("x", x).unwrap());
    let own =
        [k, v].map(|x| Rows { memory: Arc::new(DeviceMemory(copy(&x.memory))), offset: x.offset });

    let mut cpu = Cpu::new(Isa::best(), 1).unwrap();
    let kernel = Forward::new(&mut cpu, dims, precision, &q, scale).unwrap();
    let mut kernel = OnDevice { kernel, before_update };
    let (ring, plan) = (&attention.ring, &*attention.plan);
    let (group, piece_bytes, counters) = (&ring.group, ring.piece_bytes, &ring.counters);
    let executor = Executor { group, plan, dims, precision, piece_bytes, counters };
    executor.run(&mut kernel, &own, &mut Spares::default()).unwrap();

    let (out, lse) = kernel.kernel.into_results();
    let shape = |columns| [dims.batch, dims.heads, dims.queries, columns];
    [
        tensor::from_bytes(out, shape(dims.value_dim), case.dtype),
        tensor::from_bytes(Bytes::from_elems(lse), shape(1), DType::F32),
    ]
    .map(|part| Array::of(attention.gather(part, 2).unwrap()))
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn the_executor_needs_no_buffering_and_never_reads_a_block(case in cases(), machine in machines()) {
        let copy = case.clone();
        let results = on_each_rank(machine.rings(), move |ring| run_on_device(&copy, &ring, || ()));
        case.assert_right(&results[0]);
    }
}

#[test]
fn the_next_block_travels_while_this_one_is_computed() {
    let sequence = Sequence::new(8).layout(Layout::Contiguous);
    let case = Case::random(sequence, [1, 1, 1, 4, 4], DType::F32, 1);
    let (signal, signals) = mpsc::channel();
    let mut signals = Some(signals);
    let ranks = Machine::with_ranks(2).rings().into_iter().map(|ring| (ring, signals.take()));
    on_each_rank(ranks.collect(), move |(ring, mut signals)| {
        // Rank 0 stays in its first step until rank 1 has begun its second, on rank 0's keys.
        run_on_device(&case, &ring, || match signals.take() {
            Some(signals) => {
                (0..2).for_each(|_| signals.recv_timeout(Duration::from_secs(60)).unwrap())
            }
            None if ring.rank() == 1 => signal.send(()).unwrap(),
            None => {}
        });
    });
}
