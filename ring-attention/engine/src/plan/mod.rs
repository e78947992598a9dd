//! Who holds which tokens, what travels when, and what that costs. It is all pure functions: every
//! rank works out the same answers with no message.

mod chunks;
mod cost;
mod method;
mod partition;
mod places;
mod rank_plan;
mod schedule;
mod sharded;
mod ulysses;
mod visible;

pub(crate) use chunks::{CHUNK_BYTES, head_chunks};
pub(crate) use cost::{CallShape, Cluster};
pub use cost::{Forecast, RankForecast, Rates};
pub(crate) use method::{HeadShare, Method};
pub(crate) use partition::{Lengths, Partition, Partitions, Run, Shard};
pub(crate) use places::{KeyRun, Places};
pub(crate) use rank_plan::Plan;
pub(crate) use schedule::{Schedule, Step, Transfer};
pub(crate) use sharded::{CachedKeys, ShardedSequence};
pub(crate) use ulysses::{MemberRows, PeerRows, Round, UlyssesGroup};
pub(crate) use visible::{Selection, VisibleKeys};
