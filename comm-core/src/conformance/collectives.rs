//! Cases for barriers and collectives. None needs buffering.
#![allow(missing_docs)]

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use super::{Factory, on_each_rank, succeed};
use crate::{Collectives, CommError, CommResult, Communicator, Group, Limits, Reduction};

const SIZES: [usize; 5] = [1, 2, 3, 5, 8];

pub fn a_barrier_holds_every_rank_until_the_last(factory: Factory) {
    for ranks in SIZES {
        let arrived = Arc::new(AtomicUsize::new(0));
        succeed(factory(ranks, Limits::default()), move |comm| {
            for round in 0..ranks {
                if comm.rank() == round {
                    thread::sleep(Duration::from_millis(5));
                }
                arrived.fetch_add(1, Ordering::SeqCst);
                comm.barrier()?;
                assert!(arrived.load(Ordering::SeqCst) >= (round + 1) * ranks);
            }
            Ok(())
        });
    }
}

pub fn broadcasts_and_gathers_keep_rank_order_and_uneven_lengths(factory: Factory) {
    for ranks in SIZES {
        succeed(factory(ranks, Limits::default()), move |comm| {
            let part = |rank: usize| vec![rank as i16; rank * 3];
            let all: Vec<_> = (0..ranks).map(part).collect();
            assert_eq!(comm.all_gather(part(comm.rank()))?, all);
            for root in 0..ranks {
                assert_eq!(comm.broadcast(part(comm.rank()), root)?, part(root));
                let gathered = comm.gather(part(comm.rank()), root)?;
                assert_eq!(gathered.as_ref(), (comm.rank() == root).then_some(&all));
            }
            Ok(())
        });
    }
}

pub fn all_reduce_gives_every_rank_the_same_bits(factory: Factory) {
    for ranks in SIZES {
        succeed(factory(ranks, Limits::default()), move |comm| {
            for count in [0, 1, 7, 1001] {
                let value = |rank: usize, index: usize| ((rank * 31 + index) as f32).sin();
                let mut sums: Vec<_> = (0..count).map(|index| value(comm.rank(), index)).collect();
                comm.all_reduce(&mut sums, Reduction::Sum)?;
                for (index, &sum) in sums.iter().enumerate() {
                    let exact: f64 = (0..ranks).map(|rank| f64::from(value(rank, index))).sum();
                    assert!((f64::from(sum) - exact).abs() < 1e-5, "{sum} is not {exact}");
                }
                let bits: Vec<u32> = sums.iter().map(|sum| sum.to_bits()).collect();
                assert_eq!(comm.all_gather(bits.clone())?, vec![bits; ranks]);
            }
            Ok(())
        });
    }
}

pub fn reductions_wrap_integers_and_keep_nan(factory: Factory) {
    succeed(factory(3, Limits::default()), |comm| {
        use Reduction::{Max, Min, Product, Sum};
        for (reduction, expected) in [(Sum, 47), (Product, 56), (Min, 100), (Max, 102)] {
            let mut values = [100 + comm.rank() as u8];
            comm.all_reduce(&mut values, reduction)?;
            assert_eq!(values, [expected]);

            let mut floats = [1.0f64; 9];
            floats.iter_mut().skip(comm.rank()).step_by(3).for_each(|value| *value = f64::NAN);
            comm.all_reduce(&mut floats, reduction)?;
            assert!(floats.iter().all(|value| value.is_nan()), "{reduction:?} gave {floats:?}");
        }
        Ok(())
    });
}

pub fn different_collectives_fail_on_every_rank(factory: Factory) {
    type Call = fn(&Group) -> CommResult<()>;
    let sum: Call = |comm| comm.all_reduce(&mut [1.0f32; 4], Reduction::Sum);
    let odd_ones: [(Call, &str); 5] = [
        (|comm| comm.barrier(), "a barrier"),
        (|comm| comm.gather(vec![1.0f32], 2).map(drop), "gather of f32 to rank 2"),
        (|comm| comm.all_reduce(&mut [1.0f32; 5], Reduction::Sum), "(Sum) of 5 f32"),
        (|comm| comm.all_reduce(&mut [1i32; 4], Reduction::Sum), "(Sum) of 4 i32"),
        (|comm| comm.all_reduce(&mut [1.0f32; 4], Reduction::Max), "(Max) of 4 f32"),
    ];
    for (odd, side) in odd_ones {
        let call = move |comm: Group| if comm.rank() == 2 { odd(&comm) } else { sum(&comm) };
        for result in on_each_rank(factory(5, Limits::default()), call) {
            let error = result.expect_err("no rank may succeed");
            let text = error.to_string();
            assert!(matches!(error, CommError::Mismatch { .. }), "{text}");
            assert!(text.contains(side) && text.contains("(Sum) of 4 f32"), "{text}");
        }
    }
}
