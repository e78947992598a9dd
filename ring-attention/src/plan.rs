//! One rank's part of a job: at each step, the rows to receive, to send and to compute on.
//!
//! At step s, rank r works on the keys of rank r - s, cut to the rows that its queries see. They
//! come from the previous rank if that held them all one step earlier, else from their owner.
//! Their gradients follow them, growing at each rank, and go home from the last that holds them.

use crate::{
    Layout,
    interval::{Global, Interval, IntervalSet, Local, Packed},
    layout::Shard,
    mask::{BatchSize, Mask},
};

/// The query-key pairs that cost as much as receiving one key. The true figure runs from about 50
/// (CPUs on one host) to thousands (GPUs on a network); it is fixed so that all ranks choose alike.
const PAIRS_PER_ROW: u64 = 256;

/// Rows of one shard of keys, for each variant of the mask.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Selection(Vec<IntervalSet<Local>>);

impl Selection {
    pub(crate) fn of(&self, variant: usize) -> &IntervalSet<Local> {
        &self.0[variant]
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|rows| rows.len() == 0)
    }

    fn without(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(own, other)| own.without(other)).collect())
    }

    fn contains(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(own, other)| own.contains(other))
    }
}

/// Rows that go to or come from a peer.
#[derive(Clone, Debug)]
pub(crate) struct Parcel {
    pub(crate) peer: usize,
    pub(crate) rows: Selection,
}

impl Parcel {
    fn unless_empty(peer: usize, rows: Selection) -> Option<Self> {
        (!rows.is_empty()).then_some(Self { peer, rows })
    }

    /// Takes out of `parcel` the rows that go on round the ring.
    fn keep_all_but(parcel: &mut Option<Self>, onward: &Selection) {
        *parcel =
            parcel.take().and_then(|all| Self::unless_empty(all.peer, all.rows.without(onward)));
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// The shard of keys that this step's rows belong to.
    shard: Shard,
    /// The rows to work on, and who has them. At step 0, this rank's whole shard.
    pub(crate) block: Parcel,
    /// Rows of the previous step's block that the next rank needs for this step.
    pub(crate) relay: Option<Parcel>,
    /// Rows of this rank's own shard that a rank needs for this step, and its neighbour lacks.
    pub(crate) supply: Option<Parcel>,
    /// Rows of this step's block that travel no further, so their gradients go to their owner.
    pub(crate) homeward: Option<Parcel>,
    /// Rows of this rank's own shard whose gradients come home after this step.
    pub(crate) homecoming: Option<Parcel>,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) layout: Layout,
    pub(crate) batch: BatchSize,
    /// The queries and the keys of the whole sequence.
    pub(crate) lengths: [usize; 2],
    pub(crate) queries: Shard,
    pub(crate) keys: Shard,
    /// For each variant of the mask, the keys that each of this rank's queries sees.
    ranges: Vec<Vec<Interval<Global>>>,
    pub(crate) steps: Vec<Step>,
    /// The same on all ranks whose plans fit together.
    pub(crate) summary: String,
}

/// The keys that one rank's queries see, for each variant of the mask.
struct Sight(Vec<IntervalSet<Global>>);

impl Sight {
    /// Also returns the number of visible pairs.
    fn new(mask: &Mask, queries: &Shard) -> (Self, u64) {
        let mut pairs = 0;
        let seen = (0..mask.batch().variants()).map(|variant| {
            let ranges = queries.positions().map(|query| mask.range(variant, query));
            ranges.inspect(|range| pairs += range.len() as u64).collect()
        });
        (Self(seen.collect()), pairs)
    }

    fn within(&self, keys: &Shard) -> Selection {
        Selection(self.0.iter().map(|seen| keys.rows_of(seen)).collect())
    }
}

impl Plan {
    pub(crate) fn new(mask: &Mask, layout: Layout, ranks: usize, rank: usize) -> Self {
        let layout = if layout == Layout::Auto { cheapest(mask, ranks) } else { layout };
        let queries_of = |rank: usize| layout.shard(mask.queries(), ranks, rank % ranks);
        let keys_of = |rank: usize| layout.shard(mask.keys(), ranks, rank % ranks);
        let sight = |rank: usize| Sight::new(mask, &queries_of(rank)).0;
        let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
        let (queries, keys, variants) = (queries_of(rank), keys_of(rank), mask.batch().variants());

        let whole = Selection(vec![[Interval::new(0, keys.len())].into_iter().collect(); variants]);
        let block = Parcel { peer: rank, rows: whole.clone() };
        let (relay, supply, homeward, homecoming) = (None, None, None, None);
        let mut steps =
            vec![Step { shard: keys.clone(), block, relay, supply, homeward, homecoming }];
        if ranks > 1 {
            let [behind, own, ahead] = [previous, rank, next].map(sight);
            // The rows of this rank's shard that were in use one step earlier.
            let mut lent = whole;
            for step in 1..ranks {
                let owner = (rank + ranks - step) % ranks;
                let shard = keys_of(owner);
                let rows = own.within(&shard);
                let peer = if behind.within(&shard).contains(&rows) { previous } else { owner };

                let before = &mut steps[step - 1];
                let relay = Parcel::unless_empty(next, ahead.within(&before.shard))
                    .filter(|relay| before.block.rows.contains(&relay.rows));
                if let Some(relay) = &relay {
                    Parcel::keep_all_but(&mut before.homeward, &relay.rows);
                }

                let borrower = (rank + step) % ranks;
                let wanted = sight(borrower).within(&keys);
                let homecoming = Parcel::unless_empty(borrower, wanted.clone());
                let supply = homecoming.clone().filter(|_| !lent.contains(&wanted));
                if supply.is_none() {
                    Parcel::keep_all_but(&mut before.homecoming, &wanted);
                }
                lent = wanted;

                let homeward = Parcel::unless_empty(owner, rows.clone());
                let block = Parcel { peer, rows };
                steps.push(Step { shard, block, relay, supply, homeward, homecoming });
            }
        }

        let ranges =
            |variant| queries.positions().map(|query| mask.range(variant, query)).collect();
        Self {
            layout,
            batch: mask.batch(),
            lengths: [mask.queries(), mask.keys()],
            ranges: (0..variants).map(ranges).collect(),
            queries,
            keys,
            steps,
            summary: format!("{mask}, {layout}"),
        }
    }

    /// For each of this rank's queries, the rows of the step's block that it sees.
    pub(crate) fn block_ranges(&self, step: &Step, variant: usize) -> Vec<Interval<Packed>> {
        let rows = step.block.rows.of(variant);
        self.ranges[variant].iter().map(|&seen| rows.pack(step.shard.rows(seen))).collect()
    }

    /// The global position of each row of the step's block.
    pub(crate) fn block_positions(&self, step: &Step, variant: usize) -> Vec<u32> {
        step.shard.positions_of(step.block.rows.of(variant))
    }

    /// The visible pairs of this rank's queries, for one head, over a batch.
    pub(crate) fn pairs(&self, batch: usize) -> u64 {
        let all: u64 = self.ranges.iter().flatten().map(|range| range.len() as u64).sum();
        all.saturating_mul((batch / self.ranges.len().max(1)) as u64)
    }
}

/// The layout under which the busiest rank has least to compute and to receive.
fn cheapest(mask: &Mask, ranks: usize) -> Layout {
    let cost = |layout: &Layout| {
        let of_rank = |rank| {
            let (sight, pairs) = Sight::new(mask, &layout.shard(mask.queries(), ranks, rank));
            let own = layout.shard(mask.keys(), ranks, rank);
            let remote: usize =
                sight.0.iter().map(|seen| seen.len() - own.rows_of(seen).len()).sum();
            pairs + PAIRS_PER_ROW * remote as u64
        };
        (0..ranks).map(of_rank).max()
    };
    let choices = if ranks == 1 { &Layout::FIXED[..1] } else { &Layout::FIXED };
    choices.iter().copied().min_by_key(cost).unwrap_or(Layout::Contiguous)
}
