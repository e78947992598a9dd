//! `ring-attention doctor`.

use ring_attention::comm_core::Communicator;

use crate::{
    failure::Result,
    ranks::{self, RankFlags},
};

pub(super) fn doctor(flags: &RankFlags) -> Result<()> {
    ranks::run(flags, |ring| {
        ring.barrier()?;
        if ring.rank() == 0 { crate::print(&format!("{ring:?}")) } else { Ok(()) }
    })
}
