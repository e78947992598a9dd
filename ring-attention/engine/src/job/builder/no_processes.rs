//! What a build without the feature `tcp` says when it is asked to join processes.

use std::env;

use comm_core::Group;

use super::{Settings, Source};
use crate::error::{Error, Result};

/// The size of the job under each launcher but srun.
const SIZES: [&str; 3] = ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];

fn number(name: &str) -> Option<usize> {
    env::var(name).ok()?.trim().parse().ok()
}

fn has_peers() -> bool {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    // `mpiexec -pmi-port` gives no size.
    let unknown = (is_set("PMI_PORT") && is_set("PMI_ID")).then_some(usize::MAX);
    // The shell of `srun --pty` is task 0, and the other tasks do not run its commands.
    let is_in_a_shell = is_set("SLURM_PTY_PORT") && number("SLURM_PROCID") == Some(0);
    let tasks = number("SLURM_STEP_NUM_TASKS").filter(|_| !is_in_a_shell);
    SIZES.into_iter().find_map(number).or(unknown).or(tasks).is_some_and(|size| size > 1)
}

pub(super) fn join(settings: &Settings) -> Result<Option<Group>> {
    // Each of a launcher's processes would otherwise do the whole job, as rank 0.
    if has_peers() || !matches!(settings.source, Source::Environment) {
        settings.check_processes()?;
    }
    Ok(None)
}

pub(super) fn loopback(_: &Settings, _: usize) -> Result<Vec<Group>> {
    let text = "several ranks need a backend: enable the Cargo feature `tcp` of ring-attention, or \
                `shm` for threads";
    Err(Error::Unsupported(text.into()))
}
