//! The choices that hardware is free to make, and that tests vary.

use std::env;

use crate::{breach, number};

#[derive(Clone, Copy)]
enum Completion {
    Early,
    Late,
    Mixed,
}

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    completion: Completion,
    /// Of SplitMix64.
    state: u64,
}

impl Settings {
    pub(crate) fn from_environment() -> Self {
        let completion = match env::var("SIMULATOR_COMPLETION").as_deref() {
            Ok("early") => Completion::Early,
            Ok("late") => Completion::Late,
            Ok("mixed") | Err(_) => Completion::Mixed,
            Ok(other) => {
                breach(&format!("SIMULATOR_COMPLETION is {other}, not early, late or mixed"))
            }
        };
        Self { completion, state: number("SIMULATOR_SEED").unwrap_or(0) }
    }

    pub(super) fn below(&mut self, count: usize) -> usize {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % count
    }

    pub(super) fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|last| items.swap(last, self.below(last + 1)));
    }

    /// Whether the next copy is done as soon as it is issued, or only when nothing goes on without it.
    pub(super) fn is_early(&mut self) -> bool {
        match self.completion {
            Completion::Early => true,
            Completion::Late => false,
            Completion::Mixed => self.below(2) == 0,
        }
    }
}
