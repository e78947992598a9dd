//! Random jobs: every mask, layout, dtype and instruction set, on any number of ranks.

use burn::tensor::DType;
use proptest::{collection::vec, option::weighted, prelude::*, sample::select};

use super::{
    case::{Case, Machine},
    reference, seeded,
};
use crate::{Layout, Sequence, executor::PIECE_BYTES, kernel::cpu::Isa};

fn boundaries(documents: usize, tokens: usize) -> impl Strategy<Value = Vec<usize>> {
    (vec(0..=tokens, documents + 1), prop::bool::weighted(0.8)).prop_map(
        move |(mut ends, whole)| {
            ends.sort_unstable();
            if whole {
                (ends[0], ends[documents]) = (0, tokens);
            }
            ends
        },
    )
}

/// A sequence, and a batch size that fits it.
pub(super) fn sequences() -> impl Strategy<Value = (Sequence, usize)> {
    let length = || select(&[0usize, 1, 2, 3, 7, 16, 31, 33, 65, 100, 193, 400][..]);
    (length(), weighted(0.3, length()), 1..=3usize, 1..6usize).prop_flat_map(
        |(keys, queries, batch, documents)| {
            let queries = queries.unwrap_or(keys);
            let range = (0..=keys, 0..=keys).prop_map(|(a, b)| a.min(b)..a.max(b));
            let ranges =
                select(vec![1, batch]).prop_flat_map(move |n| vec(vec(range.clone(), queries), n));
            let options = (
                (any::<bool>(), weighted(0.3, 0..=keys), weighted(0.2, 0..=keys)),
                weighted(0.3, (boundaries(documents, queries), boundaries(documents, keys))),
                weighted(0.2, vec(0..=keys, batch)),
                weighted(0.2, vec(-3..=keys as i64, batch)),
                weighted(0.15, ranges),
                select(&[Layout::Auto, Layout::Contiguous, Layout::Zigzag, Layout::Striped][..]),
            );
            options.prop_map(move |(band, documents, key_lengths, offsets, key_ranges, layout)| {
                let (causal, window_left, window_right) = band;
                let query_offset = offsets.filter(|_| documents.is_none());
                let (cu_seqlens, cu_seqlens_k) = documents.unzip();
                let sequence = Sequence {
                    queries,
                    keys,
                    causal,
                    window_left,
                    window_right,
                    cu_seqlens_k: cu_seqlens_k.filter(|_| queries != keys || causal),
                    cu_seqlens,
                    key_lengths,
                    query_offset,
                    key_ranges,
                    layout,
                };
                (sequence, batch)
            })
        },
    )
}

pub(super) fn cases() -> impl Strategy<Value = Case> {
    let size =
        || prop_oneof![4 => select(&[1, 3, 8, 20, 32][..]), 1 => select(&[64, 129, 256][..])];
    let heads = (1..=2usize, select(&[1, 1, 2, 3][..]));
    let dtype = select(&[DType::F32, DType::F32, DType::F16, DType::BF16][..]);
    let scale = weighted(0.2, select(&[0.0, 0.01, -0.2][..]));
    (sequences(), heads, size(), weighted(0.3, size()), dtype, scale, any::<u64>()).prop_map(
        |((sequence, batch), (kv_heads, group), head_dim, value_dim, dtype, scale, seed)| {
            let sizes =
                [batch, kv_heads * group, kv_heads, head_dim, value_dim.unwrap_or(head_dim)];
            Case { scale, ..Case::random(sequence, sizes, dtype, seed) }
        },
    )
}

pub(super) fn machines() -> impl Strategy<Value = Machine> {
    let pieces = select(&[1, 20_000, PIECE_BYTES][..]);
    (select(&[1, 2, 3, 4, 5, 8][..]), 1..=3usize, pieces).prop_map(
        |(ranks, threads, piece_bytes)| Machine {
            threads,
            piece_bytes,
            ..Machine::with_ranks(ranks)
        },
    )
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn every_instruction_set_matches_plain_attention(case in cases(), machine in machines()) {
        for isa in Isa::available() {
            case.assert_right(&case.run(Machine { isa, ..machine }.rings()));
        }
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn threads_and_pieces_change_no_bit(case in cases(), machine in machines()) {
        let plain = case.run(Machine::with_ranks(machine.ranks).rings());
        prop_assert_eq!(case.run(machine.rings()).map(|x| x.bits()), plain.map(|x| x.bits()));
    }

    #[test]
    fn what_a_hidden_key_holds_changes_no_bit(
        case in cases(),
        machine in machines(),
        at in any::<prop::sample::Index>(),
        poison in select(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY][..]),
    ) {
        prop_assume!(case.sequence.keys > 0);
        let key = at.index(case.sequence.keys);
        let mut poisoned = case.clone();
        for at in case.k.indices().filter(|at| at[2] == key) {
            poisoned.k.row_mut(at).fill(f64::NAN);
            poisoned.v.row_mut(at).fill(poison);
        }
        for isa in Isa::available() {
            let machine = Machine { isa, ..machine };
            for (clean, got) in case.run(machine.rings()).iter().zip(poisoned.run(machine.rings())) {
                for at @ [entry, _, query] in clean.indices() {
                    if reference::sees(&case.sequence, entry, query, key) {
                        prop_assert!(got.row(at).iter().all(|value| value.is_nan()), "{at:?}");
                    } else {
                        prop_assert_eq!(got.row(at), clean.row(at));
                    }
                }
            }
        }
    }
}

#[cfg(any(feature = "shm", feature = "tcp"))]
proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn the_backend_changes_no_bit(case in cases(), ranks in 2..=5usize) {
        use crate::{Backend, RingAttention};
        let plain = case.run(Machine::with_ranks(ranks).rings()).map(|x| x.bits());
        for backend in [Backend::Threads, Backend::Tcp].into_iter().filter(|b| b.check().is_ok()) {
            let rings = RingAttention::builder().backend(backend).build_local(ranks).unwrap();
            prop_assert_eq!(&case.run(rings).map(|x| x.bits()), &plain);
        }
    }
}
