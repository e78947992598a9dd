//! Refuses a job that memory cannot hold, before it is planned or read.
//!
//! A failed allocation aborts the process, and one that the system has overcommitted gets it killed
//! later, so neither can be left to report the trouble. Sizes are f64, which no product overflows.

mod limits;
mod need;

pub(crate) use limits::peak_rss;
use limits::{Limit, limits};
pub(crate) use need::{Uses, admit_job};
use ring_attention::{
    RingAttention,
    comm_core::{Collectives, Communicator},
};

use crate::failure::{Failure, Result};

/// The limits on one rank's memory.
pub(crate) struct Room<'a> {
    ring: &'a RingAttention,
    /// Each with the ranks that share it.
    limits: Vec<(Limit, Vec<usize>)>,
}

impl<'a> Room<'a> {
    /// Collective. No rank returns before all have looked, so none sees less for what another took.
    pub(crate) fn survey(ring: &'a RingAttention) -> Result<Self> {
        let (own, hosts) = (limits(), ring.group().hosts());
        let scopes = ring.all_gather(own.iter().map(|limit| limit.scope).collect())?;
        let with_sharers = |limit: Limit| {
            let shares = |&rank: &usize| {
                hosts[rank] == hosts[ring.rank()] && scopes[rank].contains(&limit.scope)
            };
            let sharers = (0..hosts.len()).filter(shares).collect();
            (limit, sharers)
        };
        Ok(Self { ring, limits: own.into_iter().map(with_sharers).collect() })
    }

    /// Collective. Fails unless there is room for so many `bytes` on this rank, beside those that the
    /// others ask for.
    pub(crate) fn admit(&self, bytes: f64) -> Result<()> {
        let asked = self.ring.all_gather(vec![bytes])?;
        self.limits.iter().try_for_each(|(limit, sharers)| {
            let needed: f64 = sharers.iter().flat_map(|&rank| &asked[rank]).sum();
            let who = match sharers.len() {
                1 => "the job needs".into(),
                count => format!("{count} ranks of the job need"),
            };
            fit(&who, needed, limit)
        })
    }
}

/// Fails unless this process has room for so many `bytes` to read something.
pub(crate) fn admit_reading(name: &str, bytes: f64) -> Result<()> {
    limits().iter().try_for_each(|limit| fit(&format!("reading {name} needs"), bytes, limit))
}

fn fit(who: &str, needed: f64, limit: &Limit) -> Result<()> {
    if needed <= limit.free {
        return Ok(());
    }
    let ([needed, free], name) = ([needed, limit.free].map(size), limit.name);
    Err(Failure::input(format!("{who} about {needed} of memory, but {name} has {free} left")))
}

/// A number of bytes, in words.
pub(crate) fn size(bytes: f64) -> String {
    match ((bytes.max(1.0).log2() / 10.0) as usize).min(4) {
        0 => format!("{bytes:.0} B"),
        power => format!(
            "{:.1} {}iB",
            bytes / 1024f64.powi(power as i32),
            ["K", "M", "G", "T"][power - 1]
        ),
    }
}
