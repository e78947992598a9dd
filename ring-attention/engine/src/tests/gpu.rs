//! The CubeCL kernels, on the default device: a card, or a software driver.

use std::sync::atomic::Ordering;

use comm_core::{Communicator, testing::on_each_rank};
use cubecl_environment::stream::StreamId;

use super::{
    array::Array,
    case::{Case, Machine},
    edges::means,
    gpu_suite::{Suite, causal, declare, every_option, rising},
    placed::Order,
    reference,
};
use crate::{
    ElementType, Gpu, Layout, Rank, Rates, Sequence, Strategy, Workload, device::cubecl::PLANE,
};

const SUITE: Suite<Gpu> = Suite {
    open: gpu,
    // On lavapipe, they keep their sums in fragments, in shared memory, and in plain registers.
    kernels: [(ElementType::F16, 16), (ElementType::F16, 32), (ElementType::F32, 32)],
};

declare!(SUITE);

fn gpu(rank: &Rank) -> Gpu {
    rank.gpu(&cubecl::Device::Wgpu(Default::default())).unwrap()
}

#[test]
fn calls_are_planned_with_the_rates_of_their_device() {
    on_each_rank(Machine::with_ranks(2).members(), |rank| {
        // A CPU hides the ring's traffic behind its work. A GPU has too little work for that.
        let sequence = Sequence::new(1024).queries(512).layout(Layout::Contiguous);
        let expected = sequence.clone().workload(Workload::new(8, 32));
        let on_cpu = expected.forecast(&rank.group().hosts(), Rates::CPU).unwrap().strategy;
        let strategy = |rank: &Rank| {
            let case = Case::random(sequence.clone(), [1, 8, 8, 32, 32], ElementType::F32, 1);
            let attention = rank.prepare(sequence.clone()).unwrap();
            case.shard(&gpu(rank), &attention).forward().unwrap().strategy
        };
        assert_eq!((on_cpu, strategy(&rank)), (Strategy::Ring, Strategy::PassQ));
        assert_eq!(strategy(&rank.with_rates(Rates::CPU).unwrap()), Strategy::Ring);
    });
}

/// It is as small as it can be, for drivers that are slow to compile.
#[test]
fn each_kernel_compiles_with_every_option() {
    let case = Case { options: every_option(4), ..causal(4, [2, 4, 4, 4, 4], ElementType::F16) };
    let case = Case { sequence: case.sequence.clone().window(0).first_tokens(1), ..case };
    SUITE.assert_right(case.trained(), Machine::with_ranks(2));
}

#[test]
fn sixteen_bit_inputs_use_the_matrix_units() {
    let rank = Machine::with_ranks(1).members().remove(0);
    for (dtype, kernel) in [(ElementType::F16, "cmma"), (ElementType::F32, "tiles")] {
        let case = SUITE.on_gpu(causal(100, [1, 2, 1, 16, 16], dtype));
        let attention = rank.prepare(case.sequence.clone()).unwrap();
        let output = case.shard(&gpu(&rank), &attention).forward().unwrap();
        assert_eq!(output.kernel, kernel);
    }

    // The second weight, e^-2^-13, is 1 in f16. Only weights that are rounded so make these cancel.
    let mut case =
        SUITE.on_gpu(Case { dtype: ElementType::F16, ..means(Sequence::new(2).queries(32)) });
    case.q.values.fill(1.0);
    (case.k.values[1], case.v) = (-(2f64.powi(-13)), Array::column(&[1024.0, -1024.0]));
    assert_eq!(reference::solve(&case).exact.out.values[0] as f32, 0.0625);
    assert_eq!(SUITE.run(&case, Machine::with_ranks(1)).out.values, [0.0; 32]);
}

#[test]
fn planes_wider_than_a_square_share_its_rows() {
    for plane in [16, 32] {
        PLANE.store(plane, Ordering::Relaxed);
        SUITE.assert_right(rising([1, 2, 1, 20, 8], ElementType::F16), Machine::with_ranks(1));
    }
    PLANE.store(0, Ordering::Relaxed);
}

#[test]
fn neither_the_order_of_memory_nor_the_stream_changes_a_bit() {
    for (dtype, head) in SUITE.kernels {
        let case = SUITE.on_gpu(causal(100, [2, 2, 1, head, head], dtype).trained());
        let plain = SUITE.run(&case, Machine::with_ranks(2)).bits();
        for order in Order::ALL {
            let case = Case { orders: [order; 4], ..case.clone() };
            let other =
                |rank: &Rank| gpu(rank).with_stream(StreamId { value: 1000 + rank.rank() as u64 });
            let got = case.run_on(Machine::with_ranks(2).members(), other).swap_remove(0);
            assert!(got.results.bits() == plain, "{dtype} in {order:?}");
        }
    }
}
