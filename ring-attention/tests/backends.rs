//! The builder, under whichever backends are compiled in.
#![cfg(test)]

use burn::tensor::{Device, Tensor};
use ring_attention::{
    Backend, Error, RingAttention, Sequence,
    comm_core::{Communicator, Group, conformance::on_each_rank},
};

/// Runs a causal mean over 1, 2, 3, and returns the name of the backend that did.
fn exercise(rings: Vec<RingAttention>) -> &'static str {
    on_each_rank(rings, |ring| {
        let attention = ring.prepare(Sequence::new(3).causal()).unwrap();
        let v = Tensor::<4>::from_floats([[[[1.0], [2.0], [3.0]]]], &Device::flex());
        let [zeros, v] = [v.zeros_like(), v].map(|x| attention.shard(x, 2).unwrap());
        let out = attention.forward(zeros.clone(), zeros, v).unwrap();
        let out: Vec<f32> = attention.gather(out, 2).unwrap().into_data().iter().collect();
        assert_eq!(out, [1.0, 1.5, 2.0]);
        ring.group().backend()
    })[0]
}

#[test]
fn one_rank_needs_no_backend() {
    let name = exercise(vec![RingAttention::builder().build().unwrap()]);
    assert_eq!(name, if cfg!(feature = "shm") { "threads" } else { "solo" });
}

#[test]
fn a_backend_works_or_names_its_feature() {
    let (shm, tcp) = (cfg!(feature = "shm"), cfg!(feature = "tcp"));
    for (backend, compiled, name, feature) in [
        (Backend::Threads, shm, "threads", "`shm`"),
        #[cfg(target_os = "linux")]
        (Backend::Shm, shm && tcp, "shm", if shm { "`tcp`" } else { "`shm`" }),
        (Backend::Tcp, tcp, "tcp", "`tcp`"),
        (Backend::Auto, shm || tcp, if shm { "threads" } else { "tcp" }, "`tcp`"),
    ] {
        match RingAttention::builder().backend(backend).build_local(2) {
            Ok(rings) if compiled => assert_eq!(exercise(rings), name),
            Err(Error::Unsupported(text)) if !compiled => assert!(text.contains(feature), "{text}"),
            other => panic!("{backend:?} gave {other:?}"),
        }
    }
}

#[test]
#[cfg(not(feature = "nccl"))]
fn nccl_names_its_feature() {
    let error = RingAttention::builder().backend(Backend::Nccl).build().unwrap_err();
    assert!(error.to_string().contains("feature `nccl`"), "{error}");
}

#[test]
fn a_communicator_from_elsewhere_is_accepted() {
    let groups = comm_core::conformance::unbuffered_groups::<Vec<u8>>(4, Default::default());
    let ring = |group: &Group| RingAttention::builder().communicator(group).build().unwrap();
    assert_eq!(exercise(groups.iter().map(ring).collect()), "unbuffered");
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let builder = RingAttention::builder;
    let peers = || vec!["127.0.0.1:0".to_string()];
    assert!(matches!(builder().threads(0).build(), Err(Error::InvalidInput(_))));
    assert!(matches!(builder().build_local(0), Err(Error::InvalidInput(_))));
    assert!(matches!(builder().peers(peers(), 0).build_local(1), Err(Error::InvalidInput(_))));
    assert!(builder().backend(Backend::Threads).peers(peers(), 0).build().is_err());
}
