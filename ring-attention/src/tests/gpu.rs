//! Burn's tensors on the default GPU: a card, or a software driver.

use burn::tensor::{DType, Device, Int, Tensor};
use comm_core::{CommError, Communicator, testing::on_each_rank};

use super::{
    options::assert_right_on,
    support::{Array, alone, random, refused, rings},
};
use crate::{CacheConfig, Error, Scores, SelfAttentionConfig, Sequence};

fn device() -> Device {
    #[cfg(feature = "cuda")]
    return Device::cuda(0);
    #[cfg(not(feature = "cuda"))]
    return Device::wgpu(burn::tensor::DeviceKind::DefaultDevice);
}

#[test]
fn results_and_gradients_are_those_of_plain_operations() {
    for dtype in [DType::F32, DType::BF16] {
        assert_right_on(&device(), dtype);
    }
}

#[test]
fn views_give_what_copies_give() {
    let attention = alone(Sequence::new(100).causal());
    let whole = random([3, 100, 2, 32], 1);
    let attend = |whole: Tensor<4>| {
        let x = whole.narrow(0, 1, 1).swap_dims(1, 2);
        Array::of(
            attention.forward(x.clone(), x.clone().narrow(1, 1, 1), x.narrow(1, 0, 1)).unwrap(),
        )
    };
    attend(whole.clone().to_device(&device())).assert_near(&attend(whole), "out");
}

#[test]
fn tensors_of_every_kind_are_gathered_from_the_device() {
    on_each_rank(rings(3), |ring| {
        // One rank has no token.
        let attention = ring.prepare(Sequence::new(2)).unwrap();
        let ints = attention.shard(Tensor::<1, Int>::from_data([5, 7], &device()), 0).unwrap();
        let floats = attention.gather(ints.clone().float(), 0).unwrap();
        let flags = attention.gather(ints.clone().greater_elem(6), 0).unwrap();
        let all = [attention.gather(ints, 0).unwrap(), floats.int(), flags.int()];
        let all = all.map(|tensor| Vec::from_iter(tensor.into_data().iter::<i64>()));
        assert_eq!(all, [[5, 7], [5, 7], [0, 1]]);
    });
}

#[test]
fn tensors_on_two_devices_are_refused() {
    let ring = rings(1).remove(0);
    let attention = ring.prepare(Sequence::new(1)).unwrap();
    let [cpu, gpu] = [Device::flex(), device()].map(|on| move || Tensor::<4>::ones([1; 4], &on));
    refused(attention.forward(cpu(), gpu(), cpu()), "k is on");
    refused(attention.forward(gpu(), gpu(), cpu()), "v is on");
    refused(attention.forward_with(gpu(), gpu(), gpu(), &Scores::new().bias(cpu())), "bias is on");
    let layer = SelfAttentionConfig::new(1, 1).init(&Device::flex()).unwrap();
    refused(layer.forward(gpu().squeeze_dim(0), &attention), "the query projection is on");
    refused(ring.mean_loss(gpu(), cpu().greater_elem(0)), "counted is on");

    let mut cache = ring.cache(CacheConfig::new(1)).unwrap();
    cache.append(1).unwrap().forward(cpu(), cpu(), cpu()).unwrap();
    refused(cache.append(1).unwrap().forward(gpu(), gpu(), gpu()), "layer 0 of the cache is on");
}

#[test]
fn ranks_on_different_kinds_of_device_are_told_so() {
    on_each_rank(rings(2), |ring| {
        let x = Tensor::ones([1; 4], &[Device::flex(), device()][ring.rank()]);
        let error = ring.prepare(Sequence::new(2)).unwrap().forward(x.clone(), x.clone(), x);
        let error = error.unwrap_err();
        assert!(matches!(error, Error::Comm(CommError::Mismatch { .. })), "{error}");
        assert!(error.to_string().contains("on GPUs"), "{error}");
    });
}

#[test]
#[cfg(not(feature = "cuda"))]
fn an_array_past_the_limit_is_refused_before_it_is_made() {
    let attention = alone(Sequence::new(1 << 20));
    let x = Tensor::<4>::ones([1; 4], &device()).expand([1, 1, 1 << 20, 1024]);
    let error = attention.forward(x.clone(), x.clone(), x).unwrap_err();
    assert!(matches!(&error, Error::Exhausted(text) if text.contains("limit")), "{error}");
}
