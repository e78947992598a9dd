//! Views, sharding, bad tensors and panics.

use burn::{
    module::{Param, ParamId},
    tensor::{Bool, DType, Device, Int, Tensor},
};
use comm_core::{CommError, Communicator, testing::on_each_rank};

use super::support::{Array, alone, random, refused, rings};
use crate::{Error, Layout, RingAttention, Scores, SelfAttentionConfig, Sequence};

#[test]
fn views_give_the_bits_of_copies() {
    let attention = alone(Sequence::new(9).causal());
    let views = [
        random([2, 9, 3, 8], 3).swap_dims(1, 2),
        random([2, 3, 8, 9], 3).swap_dims(2, 3),
        random([2, 3, 12, 10], 3).narrow(2, 2, 9).narrow(3, 1, 8),
        random([4, 3, 9, 8], 3).narrow(0, 1, 2),
        random([2, 3, 9, 8], 3).flip([2]),
        random([2, 1, 9, 8], 3).expand([2, 3, 9, 8]),
    ];
    for view in views {
        let copy = Tensor::from_data(view.to_data(), &Device::flex());
        let [of_view, of_copy] =
            [view, copy].map(|x| Array::of(attention.forward(x.clone(), x.clone(), x).unwrap()));
        assert_eq!(of_view, of_copy);
    }
}

#[test]
fn any_kind_of_tensor_shards_by_position_and_gathers_back() {
    let check = |(ring, layout): (RingAttention, Layout)| {
        let attention = ring.prepare(Sequence::new(2).queries(7).layout(layout)).unwrap();
        let ids = Tensor::<1, Int>::arange(0..7, &Device::flex());
        let own = attention.shard(ids.clone(), 0).unwrap();
        let positions: Vec<_> = own.to_data().iter::<i64>().map(|id| id as usize).collect();
        assert_eq!(positions, attention.positions());
        assert_eq!(attention.gather(own, 0).unwrap().to_data(), ids.to_data());

        let flags = Tensor::<2, Bool>::from_data([[true, false], [false, false]], &Device::flex());
        let own = attention.shard_keys(flags.clone(), 1).unwrap();
        assert_eq!(own.dims(), [2, attention.key_positions().len()]);
        assert_eq!(attention.gather_keys(own, 1).unwrap().to_data(), flags.to_data());

        let even = ids.remainder_scalar(2).equal_elem(0);
        let own = attention.shard(even.clone(), 0).unwrap();
        assert_eq!(attention.gather(own, 0).unwrap().to_data(), even.to_data());
    };
    for layout in [Layout::Contiguous, Layout::Zigzag, Layout::Striped, Layout::Balanced] {
        let rings = rings(3).into_iter();
        on_each_rank(rings.map(|ring| (ring, layout)).collect(), check);
    }
}

#[test]
fn bad_tensors_are_refused_by_name_and_end_nothing() {
    let attention = alone(Sequence::new(5).key_lengths([5, 4]));
    let good = [2, 8, 5, 4];
    let x = || random(good, 3);
    refused(attention.forward(x(), x().cast(DType::F16), x()), "k is f16, but q is f32");
    refused(attention.forward(x().cast(DType::F64), x(), x()), "q is f64, not f32, f16 or bf16");
    refused(attention.forward(x(), x(), x().narrow(1, 0, 4)), "v has 4 heads, but k has 8");
    let with = |scores: Scores| attention.forward_with(x(), x(), x(), &scores);
    refused(with(Scores::new().sinks(random([8], 3).cast(DType::F64))), "sinks is f64");
    refused(with(Scores::new().sinks(random([1, 1, 1, 3], 3).flatten(0, 3))), "sinks has 3 logits");
    refused(
        with(Scores::new().bias(x())),
        "bias has shape [2, 8, 5, 4], which does not broadcast to [2, 8, 5, 5]",
    );
    refused(with(Scores::new().visible(x().greater_elem(0))), "visible has shape [2, 8, 5, 4]");
    refused(attention.shard(x(), 4), "has no axis 4");
    refused(attention.shard(x(), 1), "does not hold the 5 tokens");
    refused(attention.gather(x(), 1), "does not hold the 5 tokens");
    assert_eq!(attention.forward(x(), x(), x()).unwrap().dims(), good);
}

#[test]
fn a_tensor_that_one_rank_cannot_lend_leaves_none_waiting() {
    on_each_rank(rings(3), |ring| {
        let (attention, x) = (ring.prepare(Sequence::new(6)).unwrap(), random([1, 2, 2, 4], 3));
        let k = x.clone().cast(if ring.rank() == 2 { DType::F16 } else { DType::F32 });
        let error = attention.forward(x.clone(), k, x).unwrap_err();
        let text = if ring.rank() == 2 { "k is f16" } else { "a call with invalid input" };
        assert!(error.to_string().contains(text), "{error}");
    });
}

#[test]
fn a_panic_that_is_caught_above_a_call_ends_the_job() {
    let rings = on_each_rank(rings(2), |ring| {
        let rank = ring.rank();
        // The weights are drawn on first use, which is within the call.
        let draw = move |device: &Device, _| {
            assert_eq!(rank, 0, "on purpose");
            Tensor::ones([2, 2], device)
        };
        let mut layer = SelfAttentionConfig::new(2, 1).init(&Device::flex()).unwrap();
        layer.key.weight =
            Param::uninitialized(ParamId::new(), draw, Device::flex(), false, [2, 2].into());
        let attention = ring.prepare(Sequence::new(2)).unwrap();
        let call = || layer.forward(Tensor::ones([1, 1, 2], &Device::flex()), &attention);
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)) {
            Ok(outcome) => {
                let error = outcome.unwrap_err();
                assert!(
                    matches!(error, Error::Comm(CommError::Aborted { peer: 1, .. })),
                    "{error}"
                );
            }
            Err(_) => assert_eq!(rank, 1),
        }
        // The rank that panicked stays in the job.
        ring
    });
    assert!(rings.iter().all(|ring| ring.barrier().is_err()));
}
