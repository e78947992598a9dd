//! Heat spreading along a ring-shaped rod, of which each rank holds a stretch.
//!
//! A library like this needs only `comm-core`, without its default features. Its user picks the
//! backend.
//!
//! ```
//! let mut rod = [4.0, 0.0, 0.0, 0.0];
//! core_only::diffuse(&comm_core::Group::solo(), &mut rod)?;
//! assert_eq!(rod, [2.0, 1.0, 0.0, 1.0]);
//! # Ok::<(), comm_core::CommError>(())
//! ```

use comm_core::{CommError, CommResult, Communicator, Slices};

/// Takes one step in time. Every rank calls it, with one cell at least.
pub fn diffuse(comm: &dyn Communicator, cells: &mut [f64]) -> CommResult<()> {
    let (Some(&first), Some(&last)) = (cells.first(), cells.last()) else {
        return Err(comm.group().fail(CommError::InvalidConfig("a rank has no cells".into())));
    };
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let (mut before, mut after) = ([0.0], [0.0]);
    comm.send_recv_slices(next, &[last], previous, &mut before)?;
    comm.send_recv_slices(previous, &[first], next, &mut after)?;

    let old = [&before, &*cells, &after].concat();
    for (cell, around) in cells.iter_mut().zip(old.windows(3)) {
        *cell = (around[0] + 2.0 * around[1] + around[2]) / 4.0;
    }
    Ok(())
}
