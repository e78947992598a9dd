//! Whether the limits on memory leave room for what the ranks ask for.

use ring_attention_engine::{
    Rank,
    comm_core::{Collectives, Communicator},
};

use super::limits::{Limit, limits};
use crate::{
    console::size,
    failure::{Failure, Result},
};

struct SharedLimit {
    limit: Limit,
    /// The ranks whose memory counts toward it.
    sharers: Vec<usize>,
}

/// The limits on one rank's memory.
pub(crate) struct Room<'a> {
    engine: &'a Rank,
    limits: Vec<SharedLimit>,
}

impl<'a> Room<'a> {
    /// Collective. No rank returns before all have looked, so none sees less for what another took.
    pub(crate) fn survey(engine: &'a Rank) -> Result<Self> {
        let (own, hosts) = (limits(), engine.group().hosts());
        let scopes = engine.all_gather(own.iter().map(|limit| limit.scope).collect())?;
        let with_sharers = |limit: Limit| {
            let shares = |&rank: &usize| {
                hosts[rank] == hosts[engine.rank()] && scopes[rank].contains(&limit.scope)
            };
            let sharers = (0..hosts.len()).filter(shares).collect();
            SharedLimit { limit, sharers }
        };
        Ok(Self { engine, limits: own.into_iter().map(with_sharers).collect() })
    }

    /// Collective. Fails unless there is room for so many `bytes` on this rank, beside those that the
    /// others ask for.
    pub(crate) fn admit(&self, bytes: f64) -> Result<()> {
        let asked = self.engine.all_gather(vec![bytes])?;
        self.limits.iter().try_for_each(|SharedLimit { limit, sharers }| {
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
