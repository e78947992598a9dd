//! Saved state that goes through plain arrays.

use comm_core::testing::on_each_rank;
use proptest::prelude::*;

use super::{
    array::Array,
    placed::{Order, Placed},
    random::{cases, machines},
    seeded,
};
use crate::{ElementType::F32, Import, SOFTMAX_COLUMNS};

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn an_exported_call_has_the_same_gradients(case in cases(), machine in machines()) {
        on_each_rank(machine.members(), move |rank| {
            let (cpu, attention) = (rank.cpu(), rank.prepare(case.sequence.clone()).unwrap());
            let mut shard = case.shard(cpu, &attention);
            let Some(saved) = shard.forward().unwrap().saved else { return };
            let bits = |gradients: [Option<Array>; 5]| {
                let values = gradients.into_iter().flatten().flat_map(|gradient| gradient.values);
                Vec::from_iter(values.map(f64::to_bits))
            };
            let expected = bits(shard.backward(&saved).unwrap());

            let shape @ [batch, heads, queries, _] = shard.out.view().shape();
            let blank = |shape| Placed::blank(cpu, shape, F32, Order::Contiguous);
            let mut softmax = blank([batch, heads, queries, SOFTMAX_COLUMNS]);
            let mut unrounded = (case.dtype != F32).then(|| blank(shape));
            let room = unrounded.as_mut().map(Placed::view_mut);
            attention.export(cpu, saved, softmax.view_mut(), room).unwrap();
            if let Some(unrounded) = unrounded {
                shard.out = unrounded;
            }

            let inputs = shard.inputs.as_ref().map(Placed::view);
            let import = Import::new(cpu, inputs, softmax.view(), shard.out.view());
            let import = Import { scores: shard.scores.clone(), wanted: shard.wanted(), ..import };
            assert_eq!(bits(shard.backward(&attention.import(import).unwrap()).unwrap()), expected);
        });
    }
}
