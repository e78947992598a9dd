//! The kernels for Hopper. These tests need compute capability 9.0, on a card or on the simulator.
//!
//! Each head size, dtype and group is a kernel to compile, so they share a few.

mod first_use;
mod numbers;
mod shapes;
mod simulated;

use std::{env, process::Command, thread};

use super::case::{Case, Machine, Results, Run};
use crate::{Cuda, ElementType, Sequence, Strategy};

/// A dtype, a head size, and the heads that share a K/V head.
#[derive(Clone, Copy, Debug)]
struct Variant {
    dtype: ElementType,
    head: usize,
    group: usize,
}

const WIDE: Variant = Variant { dtype: ElementType::BF16, head: 128, group: 1 };
/// Its tiles of folded rows begin and end within queries.
const NARROW: Variant = Variant { dtype: ElementType::F16, head: 64, group: 3 };

impl Variant {
    /// With gradients.
    fn case(self, sequence: Sequence, [batch, kv_heads]: [usize; 2]) -> Case {
        let sizes = [batch, kv_heads * self.group, kv_heads, self.head, self.head];
        let sequence = match sequence.strategy {
            Strategy::Auto => sequence.strategy(Strategy::Ring),
            _ => sequence,
        };
        Case { weights: self.dtype, ..Case::random(sequence, sizes, self.dtype, 1).trained() }
    }
}

fn tuned(settings: &str) -> Cuda {
    Cuda::open(0).unwrap().with_tuning(settings).unwrap()
}

/// It skips the check, which would hide a fault behind the general kernels. It has so few `blocks` that
/// each takes several tasks.
fn unchecked(blocks: usize, settings: &str) -> Cuda {
    let spare = tuned("").properties().multiprocessors.saturating_sub(blocks);
    tuned(&format!("wgmma_check=0,wgmma_spare={spare},{settings}"))
}

/// Runs the current test again, in a process of its own that has these `variables`.
#[track_caller]
fn assert_passes_with(variables: &[(&str, &str)]) {
    let (test, mut child) = (thread::current(), Command::new(env::current_exe().unwrap()));
    child.args(["--ignored", "--exact", test.name().unwrap()]).envs(variables.iter().copied());
    let output = child.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
}

fn run_on(cuda: &Cuda, case: &Case, machine: Machine) -> Run {
    let cuda = cuda.clone();
    case.run_on(machine.members(), move |_| cuda.clone()).swap_remove(0)
}

#[track_caller]
fn wgmma_on(cuda: &Cuda, case: &Case, ranks: usize) -> Results {
    let Run { results, kernel, .. } = run_on(cuda, case, Machine::with_ranks(ranks));
    assert_eq!(kernel, "wgmma");
    results
}

#[track_caller]
fn wgmma(case: &Case, ranks: usize) -> Results {
    wgmma_on(&unchecked(3, ""), case, ranks)
}

#[track_caller]
fn assert_right(case: &Case, ranks: usize) {
    case.assert_right(&wgmma(case, ranks));
}
