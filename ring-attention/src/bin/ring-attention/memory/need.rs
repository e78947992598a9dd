//! About how much of its host's memory a rank of `run` or `bench` takes.

use ring_attention_engine::{
    Rank, Strategy,
    comm_core::{Collectives, Communicator},
};

use super::room::Room;
use crate::{
    array::Scalar,
    device::DeviceName,
    failure::Result,
    problem::{Operand, Problem, Spec},
};

/// Bytes in the lists of positions and in the plan, for a token of the rank under one mask.
const PER_TOKEN: f64 = 32.0;
/// Bytes that the check keeps for each key of the row that it recomputes.
const PER_CHECKED_KEY: f64 = 40.0;
/// Bytes that the forward pass saves of each query's softmax, for the backward pass.
const PER_SAVED_QUERY: f64 = 12.0;
/// A rank holds so many copies of the integer tensors.
const MASK_COPIES: f64 = 2.0;

/// What a command does with a job.
#[derive(Clone, Copy)]
pub(crate) struct Uses {
    pub(crate) device: DeviceName,
    pub(crate) checks: bool,
    /// Whether rank 0 collects the results.
    pub(crate) gathers: bool,
    /// If Burn's attention computes in place of the engine, the bytes that it needs to work in.
    pub(crate) baseline: Option<f64>,
}

/// Collective. Fails unless every rank has room for its part.
pub(crate) fn admit_job(engine: &Rank, problem: &Problem, uses: Uses) -> Result<()> {
    let own = |ranks: &Vec<usize>| ranks.iter().filter(|&&rank| rank == engine.rank()).count();
    let assigned = problem.masks.token_ranks.as_ref().map(own);
    let (room, need) = (Room::survey(engine)?, Need { problem, uses, engine, assigned });
    // The engine's working memory takes a pass over the tokens to forecast, so a job whose tensors
    // alone are too large is refused first.
    room.admit(need.peak(0.0))?;
    let rates = problem.rates(engine)?;
    let forecast = (engine.rank() == 0 && uses.device == DeviceName::Cpu)
        .then(|| problem.sequence().forecast(&engine.group().hosts(), rates).ok());
    let peaks = forecast.flatten().map(|forecast| {
        // The forecast leaves out that rows of a bias and a dense mask follow queries that move.
        let copies = match forecast.strategy {
            Strategy::PassQ => engine.world_size() - 1,
            _ => usize::from(forecast.team > 1),
        };
        let moved = copies as f64 * need.dense();
        forecast.ranks.iter().map(|rank| rank.peak_bytes as f64 + moved).collect()
    });
    let peaks: Vec<f64> = engine.broadcast(peaks.unwrap_or_default(), 0)?;
    room.admit(need.peak(peaks.get(engine.rank()).copied().unwrap_or(0.0)))
}

struct Need<'a> {
    problem: &'a Problem,
    uses: Uses,
    engine: &'a Rank,
    /// The rank's tokens, if the user has assigned them.
    assigned: Option<usize>,
}

impl Need<'_> {
    /// Given what the engine forecasts for q, k, v, the results and its own work, or else 0.
    fn peak(&self, forecast: f64) -> f64 {
        let problem = self.problem;
        let inputs = || problem.operands.keys().map(|&operand| self.own(operand));
        let gradients = problem.differentiated().map(|operand| self.gradient(operand));
        let [out, lse] =
            [(Operand::GradOut, problem.dtype.computed()), (Operand::GradLse, Scalar::F32)].map(
                |(like, dtype)| self.share(like, Spec { shape: problem.full_shape(like), dtype }),
            );
        let results: Vec<_> = [out, lse].into_iter().chain(gradients).collect();
        let (held, largest) =
            (results.iter().sum::<f64>(), results.into_iter().fold(0.0, f64::max));

        let computing = match self.uses.device {
            DeviceName::Cpu => {
                let tensors = inputs().sum::<f64>() + held;
                match self.uses.baseline {
                    Some(working) => tensors + working,
                    None => (tensors + self.saved()).max(forecast + self.dense()),
                }
            }
            // Each operand passes through the host on its way to the GPU.
            _ => 2.0 * inputs().fold(0.0, f64::max),
        };
        let checked = if self.uses.checks { PER_CHECKED_KEY * self.widest_row() } else { 0.0 };
        let copied = match (self.uses.device, self.uses.baseline) {
            // The results are the program's own arrays. Only the gradient of a bias may yet be rounded.
            (DeviceName::Cpu, None) => self.rounded_bias(),
            // Each result is read from its device, and then copied into an array.
            _ => 2.0 * largest,
        };
        let afterwards = held + copied.max(checked).max(self.gathered());
        self.bookkeeping() + computing.max(afterwards)
    }

    /// Bytes in the rank's part of an operand.
    fn own(&self, operand: Operand) -> f64 {
        let dtype = self.problem.computed(operand);
        self.share(operand, Spec { dtype, ..self.problem.operands[&operand] })
    }

    /// The same for its gradient. That of a bias is summed in f32.
    fn gradient(&self, operand: Operand) -> f64 {
        match operand {
            Operand::Bias => self.in_f32(operand),
            _ => self.own(operand),
        }
    }

    fn in_f32(&self, operand: Operand) -> f64 {
        self.share(operand, Spec { dtype: Scalar::F32, ..self.problem.operands[&operand] })
    }

    /// The gradient of a bias in the dtype of the bias, if that is narrower than f32.
    fn rounded_bias(&self) -> f64 {
        let bias = self.problem.differentiated().filter(|&operand| operand == Operand::Bias);
        let narrow = bias.filter(|&bias| self.problem.computed(bias) != Scalar::F32);
        narrow.map(|bias| self.own(bias)).sum()
    }

    fn share(&self, like: Operand, mut spec: Spec) -> f64 {
        if !self.problem.is_whole(like) {
            spec.shape[2] =
                self.assigned.unwrap_or(spec.shape[2].div_ceil(self.engine.world_size()));
        }
        spec.bytes()
    }

    /// The rank's own rows of a bias, its gradient and a dense mask, which the forecast does not know of.
    fn dense(&self) -> f64 {
        let problem = self.problem;
        let is_dense = |&operand: &Operand| {
            matches!(operand, Operand::Bias | Operand::Visible) && !problem.is_whole(operand)
        };
        let given = problem.operands.keys().copied().filter(is_dense);
        let gradients = problem.differentiated().filter(is_dense);
        let gradients = gradients.map(|operand| self.gradient(operand));
        given.map(|operand| self.own(operand)).chain(gradients).sum()
    }

    /// What the forward pass saves for the backward pass: each query's softmax, and the output in f32 if
    /// the program's is rounded.
    fn saved(&self) -> f64 {
        if !self.problem.has(Operand::GradOut) {
            return 0.0;
        }
        let out = self.in_f32(Operand::GradOut);
        let queries = out / (size_of::<f32>() * self.problem.dims.value_dim.max(1)) as f64;
        let rounded = self.problem.dtype.computed() != Scalar::F32;
        PER_SAVED_QUERY * queries + if rounded { out } else { 0.0 }
    }

    /// Rank 0 holds all the results, and the one that it is putting together also in parts.
    fn gathered(&self) -> f64 {
        if !self.uses.gathers || self.engine.rank() > 0 {
            return 0.0;
        }
        let (dims, sizes) = (&self.problem.dims, || self.problem.outputs().map(Spec::bytes));
        let positions = 8.0 * (dims.queries + dims.keys) as f64;
        sizes().sum::<f64>() + sizes().fold(0.0, f64::max) + positions
    }

    fn bookkeeping(&self) -> f64 {
        let Problem { dims, masks, .. } = self.problem;
        let lists = masks.key_ranges.as_ref().map_or(0, Vec::len);
        let patterns = masks.patterns.as_ref().map_or(0, Vec::len);
        let ids = masks.position_ids.as_ref().map_or(0, Vec::len);
        let by_entry = masks.key_lengths.is_some()
            || masks.query_offset.is_some()
            || lists.max(patterns).max(ids) > 1;
        let variants = if by_entry { dims.batch } else { 1 };
        let tokens = (dims.queries * variants + dims.keys) as f64 / self.engine.world_size() as f64;
        let ends = [&masks.cu_seqlens, &masks.cu_seqlens_k].into_iter().flatten().map(Vec::len);
        let integers = (2 * lists + ids + usize::from(self.assigned.is_some())) * dims.queries
            + ends.sum::<usize>();
        PER_TOKEN * tokens + MASK_COPIES * 8.0 * integers as f64
    }

    /// The most keys that the window and the documents leave a query.
    fn widest_row(&self) -> f64 {
        let Problem { dims, flags, masks, .. } = self.problem;
        let right = if flags.causal { Some(0) } else { flags.window_right };
        let window = flags.window_left.zip(right).map(|(left, right)| left.saturating_add(right));
        let window = window.filter(|_| flags.first_tokens.is_none());
        let ends = masks.cu_seqlens_k.as_ref().or(masks.cu_seqlens.as_ref());
        let document = ends.and_then(|ends| ends.windows(2).map(|ends| ends[1] - ends[0]).max());
        window.into_iter().chain(document).fold(dims.keys, usize::min) as f64
    }
}
