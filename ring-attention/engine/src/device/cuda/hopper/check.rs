//! The check that each variant must pass on a GPU before it is used there: a [`Trial`] must give what it
//! gives on the general kernels.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use super::{
    super::Cuda,
    trial::{Outcome, Trial},
    variant::Hopper,
};
use crate::error::{Error, Result};

/// The setting that lets the trial itself, or a profile, use the kernels unchecked.
const SETTING: &str = "wgmma_check";

#[derive(PartialEq, Eq, Hash)]
struct Candidate {
    hopper: Hopper,
    trains: bool,
}

/// Runs the check if this is the first use. It then waits for the device.
pub(super) fn has_passed(cuda: &Cuda, hopper: Hopper, trains: bool) -> Result<bool> {
    if cuda.tuning(SETTING) == Some(0) {
        return Ok(true);
    }
    // The lock is held throughout, so that ranks which are threads check each variant once.
    let verdicts = cuda.per_card::<Mutex<HashMap<Candidate, bool>>>();
    let mut verdicts = verdicts.lock().unwrap_or_else(PoisonError::into_inner);
    let candidate = Candidate { hopper, trains };
    if let Some(&verdict) = verdicts.get(&candidate) {
        return Ok(verdict);
    }
    let objection = objection(cuda, &Trial::new(cuda, hopper, trains)?)?;
    match &objection {
        None => tracing::debug!(?cuda, ?hopper, trains, "the wgmma kernels passed their check"),
        Some(reason) => tracing::warn!(
            ?cuda,
            ?hopper,
            "the wgmma kernels failed their check, so the slower general ones take their place: \
             {reason}"
        ),
    }
    verdicts.insert(candidate, objection.is_none());
    Ok(objection.is_none())
}

/// Why the kernels must not be used, if anything is wrong with them. An error is no verdict on them.
fn objection(cuda: &Cuda, trial: &Trial) -> Result<Option<String>> {
    let expected = trial.run(&cuda.with_setting("hopper", 0))?;
    // With two blocks, each takes several tasks and some wait for the other's.
    let narrow = cuda.with_setting("multiprocessors", 2).with_setting("wgmma_spare", 0);
    match trial.run(&narrow.with_setting(SETTING, 0)) {
        Ok(got) => Ok(got.iter().zip(&expected).find_map(|(got, expected)| differs(got, expected))),
        Err(error @ Error::Exhausted(_)) => Err(error),
        // After a trap nothing more runs on the GPU in this process.
        Err(error) if cuda.synchronize().is_err() => Err(Error::Device(format!(
            "the wgmma kernels stopped {cuda:?} at their first use, so start again with \
             RING_ATTENTION_TUNING=hopper=0 ({error})"
        ))),
        Err(error) => Ok(Some(error.to_string())),
    }
}

fn differs(got: &Outcome, expected: &Outcome) -> Option<String> {
    let largest = expected.values.iter().fold(0.0, |largest, value| value.abs().max(largest));
    let limit = expected.tolerance * largest;
    let is_near = |(got, expected): (&f32, &f32)| (got - expected).abs() <= limit;
    let place = got.values.iter().zip(&expected.values).position(|pair| !is_near(pair))?;
    let (name, got, expected) = (got.name, got.values[place], expected.values[place]);
    Some(format!("element {place} of {name} is {got}, where the general kernels give {expected}"))
}
