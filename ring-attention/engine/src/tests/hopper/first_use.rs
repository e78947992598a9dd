//! What protects a card that the kernels have never met: the check, and the limit on waits.

use std::{
    env, io,
    sync::{Arc, Mutex},
};

use comm_core::testing::on_each_rank;

use super::{
    super::case::{Case, Machine},
    WIDE, assert_passes_with, run_on, tuned, unchecked,
};
use crate::{Cuda, Result, Sequence};

/// Tells a child process which fault to plant.
const FAULT: &str = "RING_ATTENTION_TEST_FAULT";

fn case() -> Case {
    WIDE.case(Sequence::new(70).causal(), [1, 1])
}

#[derive(Default)]
struct Log(Mutex<Vec<u8>>);

impl io::Write for &Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Both passes of the case, to their end. It returns the kernel's name.
fn train(cuda: Cuda, log: Arc<Log>) -> Result<&'static str> {
    let each = move |rank: crate::Rank| {
        let warnings = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        let _guard = tracing::subscriber::set_default(warnings.with_writer(log.clone()).finish());
        let case = case();
        let attention = rank.prepare(case.sequence.clone())?;
        let mut shard = case.shard(&cuda, &attention);
        let outcome = shard.forward()?;
        cuda.synchronize()?;
        shard.backward(&outcome.saved.unwrap())?;
        Ok(outcome.kernel)
    };
    on_each_rank(Machine::with_ranks(1).members(), each).swap_remove(0)
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn quick_kernels_that_fail_their_check_give_way_with_one_warning() {
    for (settings, reason) in [
        ("", None),
        ("wgmma_fault=0", Some("of out is")),
        ("wgmma_fault=1", Some("of grad_q is")),
        ("wgmma_fault=2", Some("the host disagrees")),
    ] {
        let (cuda, log) = (tuned(settings), Arc::<Log>::default());
        let kernel = train(cuda.clone(), log.clone()).unwrap();
        let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
        assert_eq!(kernel, if reason.is_some() { "mma" } else { "wgmma" }, "{log}");
        assert_eq!(log.matches("failed their check").count(), reason.iter().count(), "{log}");
        assert!(log.contains(reason.unwrap_or_default()), "{log}");
        case().assert_right(&run_on(&cuda, &case(), Machine::with_ranks(1)).results);
    }
}

/// A trap ends all use of the GPU in its process, so each fault has a child of its own.
#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn quick_a_tile_that_never_comes_fails_the_call_and_hangs_nothing() {
    if let Ok(fault) = env::var(FAULT) {
        let cuda = tuned(&format!("wgmma_patience_ms=200,wgmma_fault={fault}"));
        let error = train(cuda, Arc::default()).unwrap_err().to_string();
        assert!(error.contains("at their first use") && error.contains("hopper=0"), "{error}");
        return;
    }
    for fault in ["3", "4"] {
        assert_passes_with(&[(FAULT, fault)]);
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn impossible_settings_are_refused_by_name() {
    for name in ["wgmma_forward_keys", "wgmma_forward_stages", "wgmma_patience_ms"] {
        for value in [0, 1usize << 40] {
            let error = train(unchecked(1, &format!("{name}={value}")), Arc::default());
            assert!(error.unwrap_err().to_string().contains(&format!("{name} is {value}")));
        }
    }
}
