//! What a build without the feature `tcp` says when it is asked to join processes.

use comm_core::Group;

use super::{Builder, Source};
use crate::{Error, Result};

/// The size of the job under each launcher.
const SIZES: [&str; 4] = ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

pub(super) fn join(builder: &Builder) -> Result<Option<Group>> {
    // Each of a launcher's processes would otherwise do the whole job, as rank 0.
    let size = SIZES.iter().find_map(|name| std::env::var(name).ok()?.trim().parse::<usize>().ok());
    if size.is_some_and(|size| size > 1) || !matches!(builder.source, Source::Environment) {
        builder.check_processes()?;
    }
    Ok(None)
}

pub(super) fn loopback(_: &Builder, _: usize) -> Result<Vec<Group>> {
    let text = "several ranks need a backend: enable the Cargo feature `tcp` of ring-attention, or \
                `shm` for threads";
    Err(Error::Unsupported(text.into()))
}
