//! The cost model, and the choices that `Auto` makes by it.
//!
//! It is plain arithmetic on the mask, the shapes, the hosts and some stated rates, so every rank
//! makes the same choice with no message.

mod forecast;
mod picture;
mod rates;
mod survey;
mod timeline;
mod traffic;
mod workload;

pub use forecast::{Forecast, RankForecast};
pub(crate) use rates::Cluster;
pub use rates::Rates;
use survey::Survey;
use timeline::Timeline;
pub(crate) use workload::Demand;
pub use workload::Workload;

use crate::{
    Dimensions, Layout, Result, Sequence, Strategy, error::require, executor::PIECE_BYTES,
    layout::Deal, mask::Mask, strategy::Method,
};

/// A choice that is preferred is kept unless another is faster by this factor.
const MARGIN: f64 = 1.02;
/// `Auto` passes over a strategy whose working memory is more than the ring's, and more than so many
/// times the rank's own tensors plus so many pieces for each pass.
const MEMORY: (f64, f64) = (1.4, 3.0);

pub(crate) struct Model<'a> {
    pub(crate) mask: &'a Mask<'a>,
    pub(crate) cluster: &'a Cluster,
    pub(crate) demand: Demand,
    /// What was asked for.
    pub(crate) strategy: Strategy,
    /// Whether the keys lie in a cache, from where no team can pool them.
    pub(crate) cached: bool,
}

/// The layout of a sequence, and how it deals the queries and the keys.
///
/// A model's layers share their shards, whatever their masks and strategies. So `Auto` goes by what
/// describes the batch alone, and takes what would be fastest for that under a causal mask.
pub(crate) fn arrange(sequence: &Sequence, cluster: &Cluster) -> Result<(Layout, [Deal; 2])> {
    let (mask, ranks) = (&Mask::new(sequence)?, cluster.ranks());
    let layouts = match sequence.layout {
        Layout::Auto if ranks == 1 => &Layout::AUTO[..1],
        Layout::Auto => &Layout::AUTO,
        given => return Ok((given, given.deal(mask, ranks))),
    };
    let batch = Sequence {
        cu_seqlens: sequence.cu_seqlens.clone(),
        cu_seqlens_k: sequence.cu_seqlens_k.clone(),
        key_lengths: sequence.key_lengths.clone(),
        ..Sequence::new(sequence.keys).queries(sequence.queries).causal()
    };
    let mask = &Mask::new(&batch)?;
    let demand = Demand::expected(sequence.workload, mask)?;
    let model = Model { mask, cluster, demand, strategy: Strategy::Auto, cached: false };
    let mut deals: Vec<_> = layouts.iter().map(|layout| layout.deal(mask, ranks)).collect();
    let (index, _) = model.choose(&deals)?;
    Ok((layouts[index], deals.swap_remove(index)))
}

impl Model<'_> {
    /// The fastest of some ways to deal the queries and keys, with the fastest method for it.
    pub(crate) fn choose(&self, deals: &[[Deal; 2]]) -> Result<(usize, Method)> {
        require!(
            self.strategy != Strategy::PassQ || !self.demand.backward,
            "the pass-q strategy is for inference and has no gradients: use another strategy to train"
        );
        let methods = self.methods();
        if self.cluster.ranks() == 1 || deals.len() * methods.len() == 1 {
            return Ok((0, methods[0]));
        }
        let surveys: Vec<_> = deals.iter().map(|deals| Survey::new(self.mask, deals)).collect();
        let [queries, keys] = deals[0].each_ref().map(|deal| deal.tokens.div_ceil(deal.ranks));
        let own = self.demand.tensor_bytes(&Dimensions { queries, keys, ..self.demand.dims });
        let pieces = MEMORY.1 * (PIECE_BYTES * self.cluster.rates.piece_scale) as f64;
        let allowed = MEMORY.0 * own + pieces * if self.demand.backward { 2.0 } else { 1.0 };

        let (mut choices, mut of_ring) = (Vec::new(), 0.0f64);
        for &method in &methods {
            for (index, survey) in surveys.iter().enumerate() {
                let timeline = Timeline::new(self, survey, method);
                let memory = timeline.working_bytes();
                if method.strategy == Strategy::Ring {
                    of_ring = of_ring.max(memory);
                }
                if self.strategy != Strategy::Auto || memory <= of_ring.max(allowed) {
                    choices.push((timeline.seconds(), (index, method)));
                }
            }
        }
        let least = choices.iter().map(|&(seconds, _)| seconds).fold(f64::INFINITY, f64::min);
        let first = choices.into_iter().find(|&(seconds, _)| seconds <= MARGIN * least);
        Ok(first.map_or((0, methods[0]), |(_, choice)| choice))
    }

    /// The candidates, the preferred first. There is at least one.
    fn methods(&self) -> Vec<Method> {
        let (ranks, heads) = (self.cluster.ranks(), self.demand.dims.heads);
        let mut divisors: Vec<_> = (2..ranks).filter(|team| ranks % team == 0).collect();
        // A larger team than the first with a member for every head only adds idle members.
        divisors.truncate(divisors.partition_point(|&team| team < heads) + 1);
        let teams = |strategy| match strategy {
            Strategy::Ulysses => vec![ranks],
            // With a prime rank count, a hybrid can only be one of its two extremes.
            Strategy::Hybrid if divisors.is_empty() && self.strategy == strategy => vec![1, ranks],
            Strategy::Hybrid => divisors.clone(),
            _ => vec![1],
        };
        let allowed = |&strategy: &Strategy| match (self.strategy, strategy) {
            (Strategy::Auto, Strategy::Hybrid | Strategy::Ulysses) => !self.cached,
            (Strategy::Auto, Strategy::PassQ) => !self.demand.backward,
            (asked, _) => asked == Strategy::Auto || asked == strategy,
        };
        let methods =
            |strategy| teams(strategy).into_iter().map(move |team| Method { strategy, team });
        Strategy::FIXED.into_iter().filter(allowed).flat_map(methods).collect()
    }
}
