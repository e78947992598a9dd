//! The conformance suite, and a library that has never heard of this backend.
#![cfg(test)]

use comm_core::{Communicator, Limits, conformance::on_each_rank};
use outside_backend::post_office;

comm_core::conformance_suite!(post_office);

#[test]
fn heat_crosses_from_rank_to_rank() {
    let stretches = on_each_rank(post_office(3, Limits::default()), |comm| {
        let mut cells = [if comm.rank() == 0 { 16.0 } else { 0.0 }, 0.0];
        (0..2).try_for_each(|_| core_only::diffuse(&comm, &mut cells)).unwrap();
        cells
    });
    assert_eq!(stretches.concat(), [6.0, 4.0, 1.0, 0.0, 1.0, 4.0]);
}
