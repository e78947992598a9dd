//! The executor on a transport that behaves as NCCL does, with blocks that the host cannot read.

use std::{
    ops::Range,
    sync::{Arc, mpsc},
    time::Duration,
};

use burn::tensor::{Bytes, DType, Tensor};
use comm_core::{
    Communicator, ElementType, Memory,
    conformance::{DeviceMemory, on_each_rank},
};
use proptest::prelude::*;

use super::{
    case::{Case, Machine, Results},
    random::{cases, machines},
    seeded,
};
use crate::{
    Layout, Result, RingAttention, Sequence,
    call::Call,
    executor::{Depot, Format, Pool, Spares, Stack, Trade},
    kernel::{
        Block, Goal, Kernel, Monitor, Needs, Precision, Rows, Storage, Sums, Task, Upstream,
        cpu::{self, Backward, Cpu, Forward, Isa},
    },
    mask::Mask,
    plan::Plan,
    processor::{Host, Processor},
    strategy::Method,
    tensor,
};

type Opaque = DeviceMemory<Bytes>;

struct Wall;

impl Depot<Opaque> for Wall {
    fn allocate(&self, bytes: usize) -> Result<Opaque> {
        Host.allocate(bytes).map(DeviceMemory)
    }
}

impl Storage for Opaque {
    fn clear(&mut self, bytes: usize) {
        self.0.clear(bytes);
    }

    fn add(&mut self, spans: impl Iterator<Item = Range<usize>>, source: &Self) {
        self.0.add(spans, &source.0);
    }

    fn merge(&mut self, spans: &[Range<usize>], source: &Self, columns: usize) {
        self.0.merge(spans, &source.0, columns);
    }

    fn copy(&mut self, to: &[Range<usize>], source: &Self, from: &[Range<usize>]) {
        self.0.copy(to, &source.0, from);
    }
}

/// A CPU kernel behind a wall: only it can look into a block.
struct OnDevice<'a, K> {
    kernel: K,
    before_update: &'a mut dyn FnMut(),
}

fn copy(bytes: &Bytes) -> Bytes {
    Bytes::from_bytes_vec(bytes.to_vec())
}

fn open(sums: Sums<Opaque>) -> Sums<Bytes> {
    sums.map(|sums| sums.map(|sums| &mut sums.0))
}

impl<K: Kernel<Storage = Bytes>> Kernel for OnDevice<'_, K> {
    type Storage = Opaque;

    fn needs(&self) -> Needs {
        self.kernel.needs()
    }

    fn begin(&mut self, units: Range<usize>) -> Result<()> {
        self.kernel.begin(units)
    }

    fn update(
        &mut self,
        block: &Block<Opaque>,
        sums: Sums<Opaque>,
        monitor: Monitor,
    ) -> Result<()> {
        (self.before_update)();
        assert!(block.keys.memory.host().is_none() && block.values.memory.host().is_none());
        let [keys, values] = [block.keys, block.values]
            .map(|rows| Rows { memory: Arc::new(copy(&rows.memory.0)), offset: rows.offset });
        let block =
            Block { keys: &keys, values: &values, units: block.units.clone(), last: block.last };
        self.kernel.update(&block, open(sums), monitor)
    }

    fn finish(&mut self, sums: Sums<Opaque>) -> Result<()> {
        self.kernel.finish(open(sums))
    }
}

fn precision_of(dtype: DType) -> Precision {
    tensor::precision("x", dtype).unwrap()
}

fn run_on_device(case: &Case, ring: &RingAttention, before_update: &mut dyn FnMut()) -> Results {
    let shard = case.shard(ring);
    let call = Call::new((&shard.attention, Host), shard.qkv().each_ref(), &shard.scores).unwrap();
    let on_device = |rows: &Rows<Bytes>| Rows {
        memory: Arc::new(DeviceMemory(copy(&rows.memory))),
        offset: rows.offset,
    };
    let (executor, own) =
        (call.executor(&ring.ring), [call.keys_and_values[0].each_ref().map(on_device)]);
    let (mut cpu, mut spares) = (Cpu::new(Isa::best(), 1).unwrap(), Spares::new(Wall));
    let Task { dims, precision, q, options } = call.task();
    let on_cpu = cpu::Call::new(&cpu, dims, precision, q, options).unwrap();
    let tensor = |rows, shape: [usize; 4], dtype| {
        Tensor::from_dispatch(Host.tensor((rows, precision_of(dtype)), &shape, dtype).unwrap())
    };

    let goal = if case.training.is_some() { Goal::Training } else { Goal::Inference };
    let mut forward =
        OnDevice { kernel: Forward::new(&mut cpu, on_cpu, goal).unwrap(), before_update };
    executor.run(&mut forward, &own, &mut spares).unwrap();
    let (OnDevice { kernel, before_update }, dims) = (forward, call.dims);
    let outputs = kernel.into_outputs().map(Rows::from);
    let (saved, shape) =
        (outputs.saved(), |columns| [dims.batch, dims.heads, dims.queries, columns]);
    let results: [Tensor<4>; 2] = [
        tensor(outputs.out, shape(dims.value_dim), case.dtype),
        tensor(outputs.lse, shape(1), DType::F32),
    ];

    let mut gradients = [const { None }; 5];
    if let Some(saved) = &saved {
        let rows =
            |x: &Tensor<4>| Host.rows("x", tensor::detached(x), precision_of(x.dtype())).unwrap();
        let [grad_out, grad_lse] = [0, 1]
            .map(|i| rows(&shard.upstream[i].clone().unwrap_or_else(|| results[i].zeros_like())));
        let upstream = Upstream { saved, grad_out, grad_lse };
        let kernel =
            Backward::new(&mut cpu, on_cpu, &upstream, (call.wanted, call.precision)).unwrap();
        let mut backward = OnDevice { kernel, before_update };
        executor.run(&mut backward, &own, &mut spares).unwrap();
        for ((gradient, bytes), input) in
            gradients.iter_mut().zip(backward.kernel.into_results().unwrap()).zip(&shard.inputs)
        {
            *gradient = bytes
                .zip(input.as_ref())
                .map(|(bytes, input)| tensor(bytes.into(), input.dims(), input.dtype()));
        }
    }
    case.collect((ring, &shard.attention), results, gradients)
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn the_executor_needs_no_buffering_and_never_reads_a_block(mut case in cases(), machine in machines(), at_once in any::<bool>()) {
        case.sequence.strategy = if at_once { crate::Strategy::AllGather } else { crate::Strategy::Ring };
        let copy = case.clone();
        let results = on_each_rank(machine.rings(), move |ring| run_on_device(&copy, &ring, &mut || ()));
        case.assert_right(&results[0]);
    }
}

#[test]
fn the_reshuffles_need_no_buffering_and_never_read_a_block() {
    const TOKENS: usize = 13;
    on_each_rank(Machine::with_ranks(5).rings(), |ring| {
        let sequence = Sequence::new(TOKENS);
        let mask = Mask::new(&sequence).unwrap();
        let deals = Layout::Zigzag.deal(&mask, 5);
        let method = Method { strategy: crate::Strategy::PassQ, team: 1 };
        let plan = Plan::new(&mask, (&deals[0], &deals[1..]), method, ring.rank()).unwrap();
        let (team, spares) = (plan.team.as_ref().unwrap(), &mut Spares::new(Wall));
        let mut pool = Pool::<Opaque> { link: ring.ring.link(), team, spares };

        // Each row is a partial result with a total of so many, and its head and token as its values.
        let rows = |heads: Range<usize>, tokens: &[usize], total: f32| -> Vec<f32> {
            let row = |head, token| [0.0, total, head as f32, token as f32];
            heads.flat_map(|head| tokens.iter().flat_map(move |&token| row(head, token))).collect()
        };
        let opaque = |values: Vec<f32>| DeviceMemory(Bytes::from_elems(values));
        let read = |memory: &Opaque| bytemuck::cast_slice::<_, f32>(&memory.0).to_vec();
        let (own, all) = (deals[0].shard(ring.rank()), Vec::from_iter(0..TOKENS));
        let own: Vec<_> = own.positions().collect();
        let held = Rows::from(opaque(rows(0..5, &own, 1.0)));
        let format = Format { element: ElementType::F32, columns: 4 };
        let stack = Stack { entries: 1, heads: 5, format };

        let shares = (0..5).map(|member| member..member + 1).collect();
        let trade = Trade { stack, places: &team.queries, shares };
        let pooled = pool.spread(&trade, &held).unwrap();
        assert_eq!(read(&pooled.memory), rows(ring.rank()..ring.rank() + 1, &all, 1.0));
        let mut back = opaque(vec![0.0; 5 * own.len() * 4]);
        pool.collect(&trade, &pooled, (&mut back, true)).unwrap();
        assert_eq!(read(&back), read(&held.memory));

        let everyone = read(&pool.broadcast(&plan.rounds, stack, &held).unwrap().memory);
        assert_eq!(everyone, rows(0..5, &all, 1.0));
        let merged = pool.reduce(&plan.rounds, stack, opaque(everyone)).unwrap();
        let (merged, expected) = (read(&merged), rows(0..5, &own, 5.0));
        assert_eq!(merged.len(), expected.len());
        // A mean of equal values is that value, but for the rounding of the shares of its parts.
        assert!(
            merged.iter().zip(expected).all(|(got, x)| (got - x).abs() <= 4.0 * f32::EPSILON * x)
        );
    });
}

/// Holds rank 0 in its update number `held`, until rank 1 has begun its update number `awaited`.
/// There are two pieces, each with two updates forward and then each with three backward.
fn rank_1_gets_ahead(held: usize, awaited: usize) {
    let sequence = Sequence::new(8).layout(Layout::Contiguous).strategy(crate::Strategy::Ring);
    let case = Case::random(sequence, [1, 2, 2, 4, 4], DType::F32, 1).trained();
    let (signal, signals) = mpsc::channel();
    let mut signals = Some(signals);
    let rings = Machine { piece_bytes: 1, ..Machine::with_ranks(2) }.rings();
    on_each_rank(
        rings.into_iter().map(|ring| (ring, signals.take())).collect(),
        move |(ring, signals)| {
            let mut updates = 0..;
            run_on_device(&case, &ring, &mut || match (&signals, updates.next()) {
                (Some(signals), update) if update == Some(held) => {
                    signals.recv_timeout(Duration::from_secs(60)).unwrap()
                }
                (None, update) if update == Some(awaited) => signal.send(()).unwrap(),
                _ => {}
            });
        },
    );
}

#[test]
fn keys_and_gradients_travel_during_compute() {
    // Rank 1 has rank 0's keys, while rank 0 is still in its first step.
    rank_1_gets_ahead(0, 1);
    // Rank 1 has the gradients of a whole piece, while rank 0 is still in that piece's last turn.
    rank_1_gets_ahead(6, 7);
}
