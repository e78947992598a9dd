//! The balanced layout, and what `Auto` chooses.

use proptest::{collection::vec, prelude::*};

use super::seeded;
use crate::{
    Forecast, Layout, Rates, Sequence,
    Strategy::{AllGather, Hybrid, PassQ, Ring, Ulysses},
    Workload,
    plan::Partitions,
    spec::Mask,
};

fn packed(lengths: &[usize]) -> Sequence {
    let ends = lengths.iter().scan(0, |end, length| {
        *end += length;
        Some(*end)
    });
    let ends: Vec<_> = [0].into_iter().chain(ends).collect();
    Sequence::new(lengths.iter().sum()).documents(ends)
}

fn on_one_host(sequence: Sequence, ranks: usize) -> Forecast {
    sequence.forecast(&vec![0; ranks], Rates::CPU).unwrap()
}

/// The busiest rank's work over the mean, and all the bytes sent, in a ring of 8.
fn cost(sequence: &Sequence, layout: Layout) -> (f64, u64) {
    let ranks = on_one_host(sequence.clone().layout(layout).strategy(Ring), 8).ranks;
    let pairs = || ranks.iter().map(|rank| rank.pairs as f64);
    let bytes = ranks.iter().map(|rank| rank.bytes_sent).sum();
    (8.0 * pairs().fold(0.0, f64::max) / pairs().sum::<f64>(), bytes)
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn balanced_evens_out_documents_of_very_mixed_lengths(
        scales in vec(2.0..14.0f64, 1..120),
        long in (any::<prop::sample::Index>(), 4096..40_000usize),
        causal in any::<bool>(),
    ) {
        let mut lengths: Vec<_> = scales.iter().map(|scale| scale.exp2() as usize).collect();
        lengths.insert(long.0.index(scales.len()), long.1);
        let sequence = Sequence { causal, ..packed(&lengths) };
        let (busiest, bytes) = cost(&sequence, Layout::Balanced);
        prop_assert!(busiest <= 1.05, "{busiest}");
        prop_assert!(bytes <= cost(&sequence, Layout::Striped).1);
    }
}

#[test]
fn balanced_keeps_documents_together_where_it_can() {
    // Each rank can have one long document and sixteen short ones, if it does not start at the front.
    let group = [&[64; 8][..], &[1024], &[64; 8]].concat();
    let mut lengths = group.repeat(8);
    lengths.rotate_left(9);
    lengths.rotate_right(1);
    assert_eq!(cost(&packed(&lengths).causal(), Layout::Balanced), (1.0, 0));

    // One long document among short ones must be cut, but into few runs.
    let sequence = packed(&[&[100; 200][..], &[30_000], &[100; 100]].concat()).causal();
    assert!(cost(&sequence, Layout::Contiguous).0 > 2.5);
    let Partitions { queries, .. } =
        Partitions::new(Layout::Balanced, &Mask::new(&sequence).unwrap(), 8).unwrap();
    assert!((0..8).map(|rank| queries.shard(rank).runs().count()).sum::<usize>() <= 2 * 8);
}

#[test]
fn auto_picks_the_layout_that_suits_the_batch() {
    let tokens = || Sequence::new(1 << 16);
    for (sequence, layout) in [
        (tokens(), Layout::Zigzag),
        (tokens().causal(), Layout::Zigzag),
        (tokens().causal().window(512), Layout::Zigzag),
        (packed(&[512; 128]).causal(), Layout::Contiguous),
        (packed(&[&[100; 200][..], &[3000; 20]].concat()).causal(), Layout::Balanced),
    ] {
        let forecast = on_one_host(sequence.clone(), 8);
        assert_eq!(forecast.layout, layout, "{}", Mask::new(&sequence).unwrap());
    }
}

#[test]
fn auto_picks_the_strategy_that_suits_the_shapes_and_the_hosts() {
    let pick = |sequence: Sequence, workload, hosts: &[usize]| {
        sequence.workload(workload).forecast(hosts, Rates::GPU).unwrap().strategy
    };
    let (causal, plain) = (|tokens| Sequence::new(tokens).causal(), Workload::new(32, 128));
    let hosts_of_eight: Vec<_> = (0..64).map(|rank| rank / 8).collect();
    assert_eq!(pick(causal(1 << 20), plain, &[0; 8]), Ring);
    assert_eq!(pick(causal(1 << 20).queries(1), plain, &[0; 8]), PassQ);
    assert_ne!(pick(causal(1 << 20).queries(1), plain.backward(), &[0; 8]), PassQ);
    // Too short to hide a ring's traffic, or with one K/V head its steps.
    assert_eq!(pick(causal(1 << 13), plain, &[0, 1, 2, 3, 4, 5, 6, 7]), Ulysses);
    assert_eq!(pick(causal(1 << 11), plain.kv_heads(1), &[0; 8]), AllGather);
    for workload in [Workload::new(8, 128), Workload::new(8, 128).backward()] {
        assert_eq!(pick(causal(1 << 17), workload, &hosts_of_eight), Hybrid);
    }
}

#[test]
fn auto_keeps_to_its_memory_bound() {
    // One head's keys from all ranks are far more than a rank's own tensors.
    let sequence = Sequence::new(1 << 20).workload(Workload::new(1, 128));
    let slow_to_start = Rates { host_latency: 1.0, ..Rates::GPU };
    let forecast = |strategy| sequence.clone().strategy(strategy).forecast(&[0; 16], slow_to_start);
    let [auto, all_gather] = [crate::Strategy::Auto, AllGather].map(|s| forecast(s).unwrap());
    assert!(all_gather.seconds < auto.seconds && all_gather.ranks[0].peak_bytes > 1 << 30);
    assert!(auto.ranks[0].peak_bytes < 400 << 20);

    // Short documents make all-gather the fastest at every head count.
    let ends: Vec<_> = (0..=1024).map(|document| document << 10).collect();
    let packed = Sequence::new(1 << 20).causal().documents(ends).layout(crate::Layout::Striped);
    for heads in 1..=4 {
        let job = packed.clone().workload(Workload::new(heads, 64));
        let own = heads as u64 * (4 * 64 * 4) * (1 << 17);
        let peak = job.forecast(&[0; 8], Rates::CPU).unwrap().ranks[0].peak_bytes;
        assert!(peak <= own * 12 / 5 + (49 << 20), "{heads} heads take {peak} bytes");
    }
}
