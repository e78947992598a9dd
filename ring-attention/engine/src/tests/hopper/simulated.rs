//! What only the simulator can show: any timing of asynchronous work, and what each launch did.

use std::{env, fs};

use serde_json::Value;

use super::{
    super::array::Array, NARROW, Variant, WIDE, assert_passes_with, assert_right, tuned, unchecked,
    wgmma_on,
};
use crate::{ElementType, Sequence};

/// It is set in a child process.
const CHILD: &str = "RING_ATTENTION_TEST_CHILD";

/// They are ragged on both axes, go round every ring of buffers, and have several tasks for each block.
fn run_ragged_jobs() {
    let wide = WIDE.case(Sequence::new(290).queries(259).causal(), [1, 1]);
    wide.assert_right(&wgmma_on(&unchecked(2, ""), &wide, 1));
    let mut narrow = NARROW.case(Sequence::new(1100).queries(23), [1, 1]);
    narrow.options.sinks = Some(Array::random([1, 1, 1, 3], ElementType::F32, 2));
    narrow.assert_right(&wgmma_on(&unchecked(2, ""), &narrow, 2));
}

/// The launches of our two kernels in a child process, which has these `variables`.
fn launches(variables: &[(&str, &str)]) -> Vec<Value> {
    let log = tempfile::NamedTempFile::new().unwrap();
    let own = [(CHILD, "1"), ("SIMULATOR_LOG", log.path().to_str().unwrap())];
    assert_passes_with(&[&own, variables].concat());
    let text = fs::read_to_string(&log).unwrap();
    let all = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.filter(|launch| launch["kernel"].as_str().unwrap().starts_with("wgmma_")).collect()
}

fn unordered_sums(launches: &[Value]) -> u64 {
    launches.iter().map(|launch| launch["unordered_sums"].as_u64().unwrap()).sum()
}

/// A child does, and so does a test on a card, which keeps no log.
fn only_runs_jobs() -> bool {
    env::var_os(CHILD).is_some() || !tuned("").properties().name.starts_with("simulated")
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn quick_ragged_edges_are_right_whenever_copies_and_products_complete() {
    if only_runs_jobs() {
        return run_ragged_jobs();
    }
    for completion in ["early", "late"] {
        let launches = launches(&[("SIMULATOR_COMPLETION", completion)]);
        for kernel in ["wgmma_attend", "wgmma_differentiate"] {
            assert!(launches.iter().any(|launch| launch["kernel"] == kernel), "no {kernel}");
        }
        for launch in &launches {
            let forms = launch["forms"].to_string();
            for form in ["wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier.try_wait"] {
                assert!(forms.contains(form), "{} ran no {form}", launch["kernel"]);
            }
        }
        let blocks = launches.iter().filter_map(|launch| launch["grid"][0].as_u64()).max();
        assert_eq!(blocks, Some(2), "the spare multiprocessors were taken");
        assert_eq!(unordered_sums(&launches), 0);
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn without_the_fixed_order_sums_come_in_any() {
    if only_runs_jobs() {
        return run_ragged_jobs();
    }
    assert!(unordered_sums(&launches(&[("RING_ATTENTION_DETERMINISTIC", "0")])) > 0);
}

/// The jobs whose machine code `cargo xtask kernel-gate` judges. They have whole tiles and partial ones.
mod gated {
    use super::*;

    fn assert_right_with(variant: Variant, softcap: Option<f32>) {
        let sequence = Sequence::new(270).queries(130 / variant.group).causal();
        let mut case = variant.case(sequence, [1, 1]);
        case.options.softcap = softcap;
        assert_right(&case, 1);
    }

    #[test]
    #[ignore = "needs a Hopper GPU or the simulator"]
    fn heads_of_64_are_right() {
        assert_right_with(NARROW, None);
    }

    #[test]
    #[ignore = "needs a Hopper GPU or the simulator"]
    fn heads_of_128_are_right() {
        assert_right_with(WIDE, None);
    }

    /// It has the fewest registers to spare.
    #[test]
    #[ignore = "needs a Hopper GPU or the simulator"]
    fn a_softcap_is_right() {
        assert_right_with(WIDE, Some(5.0));
    }
}
