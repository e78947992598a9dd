//! What `Auto` chooses.

use super::{
    call_shape::CallShape, model::Model, rates::Cluster, survey::Survey, timeline::Timeline,
};
use crate::{
    error::{Result, require},
    plan::{CHUNK_BYTES, Method, Partitions},
    spec::{Dimensions, Layout, Mask, Sequence, Strategy},
};

/// A preferred candidate wins unless another is faster by this factor.
const MARGIN: f64 = 1.02;
/// `Auto` passes over a strategy whose working memory exceeds both the ring's and an allowance. The
/// allowance is this many times the rank's own tensors, plus [`MEMORY_CHUNKS`].
const MEMORY_TENSORS: f64 = 1.4;
/// The head chunks in that allowance, for each pass.
const MEMORY_CHUNKS: f64 = 3.0;

/// The best of some candidates.
pub(crate) struct Choice {
    /// Its index among the partitions that were compared.
    pub(crate) index: usize,
    pub(crate) method: Method,
}

/// The layout of a sequence, and how it partitions the queries and the keys.
///
/// All of a model's layers must get the same shards, whatever their masks and strategies. So `Auto`
/// looks only at what describes the batch (lengths, documents and padding), and takes the layout
/// that would be fastest for that under a causal mask.
pub(crate) fn choose_layout(
    sequence: &Sequence,
    cluster: &Cluster,
) -> Result<(Layout, Partitions)> {
    let (mask, ranks, cluster) = (&Mask::new(sequence)?, cluster.ranks(), &cluster.without_units());
    let layouts = match sequence.layout {
        Layout::Auto if ranks == 1 => &Layout::AUTO[..1],
        Layout::Auto => &Layout::AUTO,
        given => return Ok((given, Partitions::new(given, mask, ranks)?)),
    };
    let batch = Sequence {
        cu_seqlens: sequence.cu_seqlens.clone(),
        cu_seqlens_k: sequence.cu_seqlens_k.clone(),
        key_lengths: sequence.key_lengths.clone(),
        left_padding: sequence.left_padding.clone(),
        ..Sequence::new(sequence.keys).queries(sequence.queries).causal()
    };
    let mask = &Mask::new(&batch)?;
    let call = CallShape::expected(sequence.workload, mask)?;
    let model = Model { mask, cluster, call, strategy: Strategy::Auto, cached: false };
    let mut partitions: Vec<_> = layouts
        .iter()
        .map(|&layout| Partitions::new(layout, mask, ranks))
        .collect::<Result<_>>()?;
    let index = model.choose(&partitions)?.index;
    Ok((layouts[index], partitions.swap_remove(index)))
}

impl Model<'_> {
    /// The fastest of some ways to partition the queries and keys, with the fastest method for it.
    pub(crate) fn choose(&self, partitions: &[Partitions]) -> Result<Choice> {
        require!(
            self.strategy != Strategy::PassQ || !self.call.backward,
            "the pass-q strategy is for inference and has no gradients: use another strategy to train"
        );
        let methods = self.methods();
        if self.cluster.ranks() == 1 || partitions.len() * methods.len() == 1 {
            return Ok(Choice { index: 0, method: methods[0] });
        }
        let surveys: Vec<_> =
            partitions.iter().map(|partitions| Survey::new(self.mask, partitions)).collect();
        let [queries, keys] = [&partitions[0].queries, &partitions[0].keys]
            .map(|side| side.tokens.div_ceil(side.ranks));
        let own = self.call.tensor_bytes(&Dimensions { queries, keys, ..self.call.dims });
        let chunks = MEMORY_CHUNKS * (CHUNK_BYTES * self.cluster.rates.chunk_scale) as f64;
        let allowed = MEMORY_TENSORS * own + chunks * if self.call.backward { 2.0 } else { 1.0 };

        let (mut choices, mut of_ring) = (Vec::new(), 0.0f64);
        for &method in &methods {
            for (index, survey) in surveys.iter().enumerate() {
                let timeline = Timeline::new(self, survey, method);
                let memory = timeline.working_bytes();
                if method.strategy == Strategy::Ring {
                    of_ring = of_ring.max(memory);
                }
                if self.strategy != Strategy::Auto || memory <= of_ring.max(allowed) {
                    choices.push((timeline.seconds(), Choice { index, method }));
                }
            }
        }
        let least = choices.iter().map(|&(seconds, _)| seconds).fold(f64::INFINITY, f64::min);
        let first = choices.into_iter().find(|&(seconds, _)| seconds <= MARGIN * least);
        Ok(first.map_or(Choice { index: 0, method: methods[0] }, |(_, choice)| choice))
    }

    /// The candidates, the preferred first. There is at least one.
    fn methods(&self) -> Vec<Method> {
        let (ranks, heads) = (self.cluster.ranks(), self.call.dims.heads);
        let mut divisors: Vec<_> = (2..ranks).filter(|group| ranks % group == 0).collect();
        // Once a Ulysses group has a member for every head, a larger one would only add idle
        // members.
        divisors.truncate(divisors.partition_point(|&group| group < heads) + 1);
        let groups = |strategy| match strategy {
            Strategy::Ulysses => vec![ranks],
            // With a prime rank count, a hybrid can only be one of its two extremes.
            Strategy::Hybrid if divisors.is_empty() && self.strategy == strategy => vec![1, ranks],
            Strategy::Hybrid => divisors.clone(),
            _ => vec![1],
        };
        let allowed = |&strategy: &Strategy| match (self.strategy, strategy) {
            (Strategy::Auto, Strategy::Hybrid | Strategy::Ulysses) => !self.cached,
            (Strategy::Auto, Strategy::PassQ) => !self.call.backward,
            (asked, _) => asked == Strategy::Auto || asked == strategy,
        };
        let methods = |strategy| {
            groups(strategy).into_iter().map(move |ulysses| Method { strategy, ulysses })
        };
        Strategy::FIXED.into_iter().filter(allowed).flat_map(methods).collect()
    }
}
