//! Random jobs: every mask, layout, strategy, dtype and instruction set, on any number of ranks.

use proptest::{collection::vec, option::weighted, prelude::*, sample::select};

use super::{
    array::Array,
    case::{Case, Machine, Options, Results, Training},
    placed::Order,
    reference, seeded,
};
use crate::{ElementType, Layout, Pattern, Sequence, device::cpu::Isa, plan::CHUNK_BYTES};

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

/// Under these, each query sees one range of keys.
fn plain_sequences() -> impl Strategy<Value = (Sequence, usize)> {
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
                (
                    weighted(0.8, select(&Layout::FIXED[..])),
                    weighted(0.85, select(&crate::Strategy::FIXED[..])),
                ),
            );
            options.prop_map(move |(band, documents, key_lengths, offsets, key_ranges, choices)| {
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
                    cu_seqlens: cu_seqlens.map(|ends| vec![ends]),
                    key_lengths,
                    query_offset,
                    key_ranges,
                    layout: choices.0.unwrap_or_default(),
                    strategy: choices.1.unwrap_or_default(),
                    ..Sequence::default()
                };
                (sequence, batch)
            })
        },
    )
}

/// Runs of neighbouring queries share their ranges, which may overlap and be empty.
fn patterns(queries: usize, keys: usize) -> impl Strategy<Value = Pattern> {
    (select(&[1usize, 5, 48][..]), select(&[1, 2, 3, 9, 40][..])).prop_flat_map(
        move |(run, count)| {
            let range = (0..=keys, 0..=keys / count + 1)
                .prop_map(move |(start, len)| start..keys.min(start + len));
            vec(vec(range, count), queries.div_ceil(run)).prop_map(move |lists| {
                Pattern::ranges((0..queries).map(|query| lists[query / run].clone())).unwrap()
            })
        },
    )
}

/// A sequence, and a batch size that fits it. Half have some of the options that leave gaps, or that
/// differ by entry.
pub(crate) fn sequences() -> impl Strategy<Value = (Sequence, usize)> {
    plain_sequences().boxed().prop_flat_map(|(plain, batch)| {
        let (queries, keys, entries) = (plain.queries, plain.keys, || select(vec![1, batch]));
        let spans =
            move |_| boundaries(3, keys).prop_map(|ends| vec![ends[0]..ends[1], ends[2]..ends[3]]);
        let counts = [0.4, 0.2, 0.2].map(|chance| weighted(chance, 1..=keys / 3 + 1));
        let lists = (
            weighted(
                0.6,
                entries().prop_flat_map(move |count| vec(patterns(queries, keys), count)),
            ),
            weighted(0.2, entries().prop_flat_map(move |count| vec(spans(()), count))),
            weighted(0.2, vec(0..=keys / 2, batch)),
            weighted(0.2, vec(boundaries(3, queries.min(keys)), batch)),
        );
        weighted(0.5, (counts, lists.boxed())).prop_map(move |more| {
            let mut sequence = plain.clone();
            if let Some(([first, prefix, chunks], (patterns, spans, padding, documents))) = more {
                (sequence.chunks, sequence.patterns, sequence.left_padding) =
                    (chunks, patterns, padding);
                sequence = first.into_iter().fold(sequence, Sequence::first_tokens);
                sequence = prefix.into_iter().fold(sequence, Sequence::prefix_lm);
                sequence = spans.into_iter().fold(sequence, Sequence::bidirectional);
                if sequence.cu_seqlens.is_none() && sequence.query_offset.is_none() {
                    sequence.cu_seqlens = documents;
                }
            }
            (sequence, batch)
        })
    })
}

/// Which axes of a bias or a dense mask are broadcast.
fn broadcasts() -> impl Strategy<Value = Option<[bool; 4]>> {
    weighted(0.25, [0.5, 0.5, 0.5, 0.2].map(prop::bool::weighted))
}

/// With score options and gradients, or without.
pub(super) fn cases() -> impl Strategy<Value = Case> {
    cases_in(&[ElementType::F32, ElementType::F32, ElementType::F16, ElementType::BF16])
}

pub(super) fn cases_in(dtypes: &'static [ElementType]) -> impl Strategy<Value = Case> {
    let size =
        || prop_oneof![6 => select(&[1, 3, 8, 20, 32][..]), 1 => select(&[64, 129, 256][..])];
    let heads = (select(&[1, 1, 2, 2, 3][..]), select(&[1, 1, 2, 3][..]));
    let dtype = select(dtypes);
    let numbers = (
        weighted(0.2, select(&[0.0, 0.01, -0.2][..])),
        weighted(0.25, select(&[0.5, 5.0, 50.0][..])),
        select(&[0.0, 0.0, 0.0, 0.3][..]),
    );
    let options = (numbers, [prop::bool::weighted(0.25); 2], broadcasts(), broadcasts()).boxed();
    let training = weighted(0.75, (0..4u8, [prop::bool::weighted(0.8); 5]));
    // Unoptimised, a tree of values that is not boxed fills the stack of a test.
    (
        sequences().boxed(),
        heads,
        (size(), weighted(0.3, size())),
        dtype,
        options,
        training,
        (any::<u64>(), [(); 4].map(|()| select(&Order::ALL[..]))).boxed(),
    )
        .prop_map(
            |(
                (sequence, batch),
                (kv_heads, group),
                (head_dim, value_dim),
                dtype,
                options,
                training,
                (seed, orders),
            )| {
                let ((scale, softcap, dropout), [alibi, sinks], bias, visible) = options;
                let (heads, value_dim) = (kv_heads * group, value_dim.unwrap_or(head_dim));
                let whole = [batch, heads, sequence.queries, sequence.keys];
                let dense = |broadcast: [bool; 4], salt: u64| {
                    let shape =
                        std::array::from_fn(|axis| if broadcast[axis] { 1 } else { whole[axis] });
                    Array::random(shape, ElementType::F32, seed ^ salt)
                };
                let options = Options {
                    scale,
                    softcap,
                    dropout,
                    max_logits: seed % 3 == 0,
                    slopes: alibi
                        .then(|| (0..heads).map(|head| 0.05 / (1 + head) as f32).collect()),
                    sinks: sinks
                        .then(|| Array::random([1, 1, 1, heads], ElementType::F32, seed ^ 1)),
                    bias: bias.map(|axes| {
                        dense(axes, 2).map(|x| if x < -1.8 { f64::NEG_INFINITY } else { x })
                    }),
                    // Some masks hide so much that whole tiles are empty.
                    visible: visible.map(|axes| {
                        dense(axes, 3)
                            .map(|x| f64::from(x > if seed % 2 == 0 { -0.5 } else { 1.9 }))
                    }),
                };
                let shape = |columns| [batch, heads, sequence.queries, columns];
                let training = training.filter(|_| sequence.strategy != crate::Strategy::PassQ);
                let training = training.map(|(through, mut wanted)| {
                    wanted[0] |= !wanted[1] && !wanted[2];
                    Training {
                        grad_out: (through != 0)
                            .then(|| Array::random(shape(value_dim), dtype, seed ^ 4)),
                        grad_lse: (through < 2)
                            .then(|| Array::random(shape(1), ElementType::F32, seed ^ 5)),
                        wanted,
                    }
                });
                Case {
                    options,
                    training,
                    orders,
                    ..Case::random(
                        sequence,
                        [batch, heads, kv_heads, head_dim, value_dim],
                        dtype,
                        seed,
                    )
                }
            },
        )
}

pub(super) fn machines() -> impl Strategy<Value = Machine> {
    let chunks = select(&[1, 20_000, CHUNK_BYTES][..]);
    (select(&[1, 2, 3, 4, 5, 6, 8][..]), 1..=3usize, chunks, any::<bool>()).prop_map(
        |(ranks, threads, chunk_bytes, decode_kernel)| Machine {
            threads,
            chunk_bytes,
            decode_kernel,
            ..Machine::with_ranks(ranks)
        },
    )
}

/// With NaN in a `key` and `poison` in its value, the queries that see it get NaN, and the others what
/// they had before.
pub(super) fn assert_poison_stays_hidden(
    case: &Case,
    key: usize,
    poison: f64,
    machines: impl Iterator<Item = Machine>,
) {
    for machine in machines {
        assert_poison_stays_hidden_on(case, key, poison, |case| case.run(machine.members()));
    }
}

/// The same, wherever `run` runs a case.
pub(super) fn assert_poison_stays_hidden_on(
    case: &Case,
    key: usize,
    poison: f64,
    run: impl Fn(&Case) -> Results,
) {
    let mut poisoned = case.clone();
    for at in case.k.indices().filter(|at| at[2] == key) {
        poisoned.k.row_mut(at).fill(f64::NAN);
        poisoned.v.row_mut(at).fill(poison);
    }
    let [clean, got] = [case, &poisoned].map(run);
    let of_q = clean.gradients[0].iter().zip(&got.gradients[0]);
    for (clean, got) in [(&clean.out, &got.out), (&clean.lse, &got.lse)].into_iter().chain(of_q) {
        for at @ [entry, head, query] in clean.indices() {
            let holds = |array: &Option<Array>, value| {
                array
                    .as_ref()
                    .is_some_and(|a| a.values[a.offset([entry, head, query, key])] == value)
            };
            let Options { visible, bias, .. } = &case.options;
            let dense = holds(visible, 0.0) || holds(bias, f64::NEG_INFINITY);
            if dense || !reference::sees(&case.sequence, entry, query, key) {
                assert_eq!(got.row(at), clean.row(at));
            } else {
                assert!(got.row(at).iter().all(|value| value.is_nan()), "{at:?}");
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn every_instruction_set_matches_plain_attention(case in cases(), machine in machines()) {
        for isa in Isa::available() {
            case.assert_right(&case.run(Machine { isa, ..machine }.members()));
        }
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn threads_and_head_chunks_change_no_bit(case in cases(), machine in machines()) {
        let plain = case.run(Machine { threads: 1, chunk_bytes: CHUNK_BYTES, ..machine }.members());
        prop_assert_eq!(case.run(machine.members()).bits(), plain.bits());
    }

    #[test]
    fn what_a_hidden_key_holds_changes_no_bit(
        case in cases(),
        machine in machines(),
        at in any::<prop::sample::Index>(),
        poison in select(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY][..]),
    ) {
        prop_assume!(case.sequence.keys > 0);
        let machines = Isa::available().into_iter().map(|isa| Machine { isa, ..machine });
        assert_poison_stays_hidden(&case, at.index(case.sequence.keys), poison, machines);
    }
}

#[cfg(any(feature = "shm", feature = "tcp"))]
proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn the_backend_changes_no_bit(case in cases(), ranks in 2..=5usize) {
        use crate::{Backend, Rates, Rank};
        // The backends place the ranks on different hosts, which must not sway `Auto` here.
        let Rates { host_bandwidth, host_latency, .. } = Rates::CPU;
        let rates = Rates { network_bandwidth: host_bandwidth, network_latency: host_latency, ..Rates::CPU };
        let members = Machine::with_ranks(ranks).members().into_iter();
        let plain = case.run(members.map(|rank| rank.with_rates(rates).unwrap()).collect()).bits();
        for backend in [Backend::Threads, Backend::Tcp].into_iter().filter(|b| b.check().is_ok()) {
            let members = Rank::builder().backend(backend).f32_products(true).build_local(ranks).unwrap();
            prop_assert_eq!(&case.run(members).bits(), &plain);
        }
    }
}
