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

use half::{bf16, f16};

use super::{Factory, on_each_rank, succeed};
use crate::{
    Collectives, CommError, CommResult, Communicator, Element, Group, Limits,
    Reduction::{self, Max, Mean, Min, Product, Sum},
};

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

/// Values that show where they belong. Some parts are empty.
fn part(from: usize, to: usize, scale: usize) -> Vec<u32> {
    let start = (from * 16 + to) << 20;
    (start..start + (2 * from + to) % 5 * scale).map(|value| value as u32).collect()
}

pub fn parts_of_any_lengths_reach_their_places(factory: Factory) {
    for ranks in SIZES {
        succeed(factory(ranks, Limits::default()), move |comm| {
            // The scales choose between the algorithms for small and for large parts.
            for (rank, scale) in [0, 3, 20_011].map(|scale| (comm.rank(), scale)) {
                let from = |from| (0..ranks).map(|to| part(from, to, scale)).collect::<Vec<_>>();
                let to = |to| (0..ranks).map(|from| part(from, to, scale)).collect::<Vec<_>>();
                assert!(comm.all_to_all(from(rank))? == to(rank));
                assert!(comm.all_gather(part(rank, 1, scale))? == to(1));

                let counts: Vec<_> = to(1).iter().map(Vec::len).collect();
                let own =
                    |peer| if peer == rank { part(peer, 1, scale) } else { vec![0; counts[peer]] };
                let mut all: Vec<_> = (0..ranks).flat_map(own).collect();
                comm.all_gather_in_place(&mut all, &counts)?;
                assert!(all == to(1).concat());

                for root in [0, ranks / 2, ranks - 1] {
                    assert!(
                        comm.broadcast(part(rank, 4, 5 * scale), root)? == part(root, 4, 5 * scale)
                    );
                    assert!(comm.scatter(from(rank), root)? == part(root, rank, scale));
                    let gathered = comm.gather(part(rank, root, scale), root)?;
                    assert!(gathered == (rank == root).then(|| to(root)));
                }
            }
            Ok(())
        });
    }
}

pub fn all_reduce_gives_every_rank_the_same_bits(factory: Factory) {
    for ranks in SIZES {
        succeed(factory(ranks, Limits::default()), move |comm| {
            for count in [0, 1, 7, 3001, 140_001] {
                let value = |rank: usize, index: usize| ((rank * 31 + index) as f32).sin();
                let mut sums: Vec<_> = (0..count).map(|index| value(comm.rank(), index)).collect();
                comm.all_reduce(&mut sums, Reduction::Sum)?;
                for (index, &sum) in sums.iter().enumerate() {
                    let exact: f64 = (0..ranks).map(|rank| f64::from(value(rank, index))).sum();
                    assert!((f64::from(sum) - exact).abs() < 1e-5, "{sum} is not {exact}");
                }
                let bits: Vec<u32> = sums.iter().map(|sum| sum.to_bits()).collect();
                assert!(comm.broadcast(bits.clone(), 0)? == bits);
            }
            Ok(())
        });
    }
}

pub fn reductions_reach_a_root_or_are_scattered_unevenly(factory: Factory) {
    for ranks in SIZES {
        succeed(factory(ranks, Limits::default()), move |comm| {
            for (scale, reduction) in [(0, Sum), (3, Sum), (3, Mean), (20_011, Max), (9001, Mean)] {
                let counts: Vec<_> = (0..ranks).map(|rank| (rank + 4) % 5 * scale).collect();
                let all = 0..counts.iter().sum::<usize>();
                let own: Vec<_> = all.clone().map(|at| (at + 2 * comm.rank()) as i64).collect();
                let exact = |at: usize| match reduction {
                    Sum => (at + ranks - 1) * ranks,
                    Mean => at + ranks - 1,
                    _ => at + 2 * (ranks - 1),
                };
                let exact: Vec<_> = all.map(|at| exact(at) as i64).collect();

                let reduced = comm.reduce(own.clone(), reduction, ranks / 2)?;
                assert!(reduced.as_ref() == (comm.rank() == ranks / 2).then_some(&exact));
                let block = &exact[counts[..comm.rank()].iter().sum()..][..counts[comm.rank()]];
                assert!(comm.reduce_scatter(&mut { own }, &counts, reduction)? == block);
            }
            Ok(())
        });
    }
}

pub fn every_number_type_has_every_reduction(factory: Factory) {
    fn check<T: Element>(comm: &Group, number: fn(u8) -> T) -> CommResult<()> {
        for (reduction, exact) in [(Sum, 12), (Product, 42), (Min, 2), (Max, 7), (Mean, 4)] {
            for length in [1, 3000] {
                let mut values = vec![number([3, 7, 2][comm.rank()]); length];
                comm.all_reduce(&mut values, reduction)?;
                assert!(values == vec![number(exact); length], "{reduction:?} of {}", T::TYPE);
            }
        }
        Ok(())
    }
    succeed(factory(3, Limits::default()), |comm| {
        check(&comm, |n| n).and(check(&comm, u16::from)).and(check(&comm, u32::from))?;
        check(&comm, u64::from).and(check(&comm, |n| n as i8)).and(check(&comm, i16::from))?;
        check(&comm, i32::from).and(check(&comm, i64::from)).and(check(&comm, f16::from))?;
        check(&comm, bf16::from).and(check(&comm, f32::from)).and(check(&comm, f64::from))
    });
}

pub fn a_mean_neither_wraps_nor_overflows(factory: Factory) {
    fn mean<T: Element>(comm: &Group, of_ranks: [T; 3]) -> CommResult<T> {
        let mut value = [of_ranks[comm.rank()]];
        comm.all_reduce(&mut value, Mean).map(|()| value[0])
    }
    succeed(factory(3, Limits::default()), |comm| {
        assert_eq!(mean(&comm, [255u8, 255, 254])?, 254);
        assert_eq!(mean(&comm, [-128i8, -128, -127])?, -127);
        assert_eq!(mean(&comm, [u64::MAX, u64::MAX - 6, u64::MAX])?, u64::MAX - 2);
        assert_eq!(mean(&comm, [i64::MIN, i64::MAX, i64::MIN])?, i64::MIN / 3 - 1);
        assert_eq!(mean(&comm, [f16::MAX; 3])?, f16::MAX);
        Ok(())
    });
}

pub fn bad_roots_and_counts_are_refused_on_every_rank_and_end_nothing(factory: Factory) {
    succeed(factory(3, Limits::default()), |comm| {
        let parts = || vec![vec![1u8]; if comm.rank() == 1 { 2 } else { 3 }];
        for (outcome, text) in [
            (comm.broadcast(vec![1u8], 3).map(drop), "no rank 3 in a group of 3"),
            (comm.reduce(vec![1u8], Sum, 9).map(drop), "no rank 9 in a group of 3"),
            (comm.scatter(parts(), 1).map(drop), "rank 1 gave 2 parts for 3 ranks"),
            (comm.all_to_all(parts()).map(drop), "rank 1 gave 2 parts for 3 ranks"),
            (comm.all_gather_in_place(&mut [1u8; 2], &[1, 1]), "2 counts for 3 ranks"),
            (
                comm.reduce_scatter(&mut [1u8], &[usize::MAX, 1, 1], Mean).map(drop),
                "not to the 1 values",
            ),
        ] {
            let error = outcome.expect_err(text).to_string();
            assert!(error.contains(text), "{error}");
        }
        comm.barrier()
    });
}

pub fn reductions_wrap_integers_and_keep_nan(factory: Factory) {
    succeed(factory(3, Limits::default()), |comm| {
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
    let odd_ones: [(Call, &str); 7] = [
        (|comm| comm.split(0, 0).map(drop), "a split"),
        (|comm| comm.all_reduce(&mut vec![1.0f32; 1 << 20], Sum), "(Sum) of 1048576 f32"),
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
