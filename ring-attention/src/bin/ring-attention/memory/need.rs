//! About how much of its host's memory a rank of `run` or `bench` takes.

use ring_attention::{
    Rates, RingAttention, Strategy,
    comm_core::{Collectives, Communicator},
};

use super::Room;
use crate::{
    array::Scalar,
    failure::Result,
    problem::{Operand, Problem, Spec},
    ranks::DeviceName,
};

/// Bytes in the lists of positions and in the plan, for a token of the rank under one mask.
const PER_TOKEN: f64 = 32.0;
/// Bytes that the check keeps for each key of the row that it recomputes.
const PER_CHECKED_KEY: f64 = 40.0;
/// A rank holds so many copies of the integer tensors.
const MASK_COPIES: f64 = 2.0;

/// What a command does with a job.
#[derive(Clone, Copy)]
pub(crate) struct Uses {
    pub(crate) device: DeviceName,
    pub(crate) checks: bool,
    /// Whether rank 0 collects the results.
    pub(crate) gathers: bool,
    /// Further bytes that each rank needs while it computes.
    pub(crate) extra: f64,
}

/// Collective. Fails unless every rank has room for its part.
pub(crate) fn admit_job(ring: &RingAttention, problem: &Problem, uses: Uses) -> Result<()> {
    let (room, need) = (Room::survey(ring)?, Need { problem, uses, ring });
    // The library's working memory takes a pass over the tokens to forecast, so a job whose tensors
    // alone are too large is refused first.
    room.admit(need.peak(0.0))?;
    let forecast = (ring.rank() == 0 && uses.device == DeviceName::Cpu)
        .then(|| problem.sequence().forecast(&ring.group().hosts(), Rates::default()).ok());
    let peaks = forecast.flatten().map(|forecast| {
        // The forecast leaves out that rows of a bias and a dense mask follow queries that move.
        let copies = match forecast.strategy {
            Strategy::PassQ => ring.world_size() - 1,
            _ => usize::from(forecast.team > 1),
        };
        let moved = copies as f64 * need.dense();
        forecast.ranks.iter().map(|rank| rank.peak_bytes as f64 + moved).collect()
    });
    let peaks: Vec<f64> = ring.broadcast(peaks.unwrap_or_default(), 0)?;
    room.admit(need.peak(peaks.get(ring.rank()).copied().unwrap_or(0.0)))
}

struct Need<'a> {
    problem: &'a Problem,
    uses: Uses,
    ring: &'a RingAttention,
}

impl Need<'_> {
    /// Given what the library forecasts for q, k, v, the results and its own work, or else 0.
    fn peak(&self, forecast: f64) -> f64 {
        let problem = self.problem;
        let inputs = || problem.operands.keys().map(|&operand| self.own(operand));
        let gradients = problem.differentiated().map(|operand| self.own(operand));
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
                tensors.max(forecast + self.dense()) + self.autodiff(out) + self.uses.extra
            }
            // Each operand passes through the host on its way to the GPU.
            _ => 2.0 * inputs().fold(0.0, f64::max),
        };
        let checked = if self.uses.checks { PER_CHECKED_KEY * self.widest_row() } else { 0.0 };
        // A result is copied out of its tensor.
        let afterwards = held + (2.0 * largest).max(checked).max(self.gathered());
        self.bookkeeping() + computing.max(afterwards)
    }

    /// Bytes in the rank's part of an operand.
    fn own(&self, operand: Operand) -> f64 {
        let dtype = self.problem.computed(operand);
        self.share(operand, Spec { dtype, ..self.problem.operands[&operand] })
    }

    fn share(&self, like: Operand, mut spec: Spec) -> f64 {
        if !self.problem.is_whole(like) {
            spec.shape[2] = spec.shape[2].div_ceil(self.ring.world_size());
        }
        spec.bytes()
    }

    /// The rank's own rows of a bias, its gradient and a dense mask, which the forecast does not know of.
    fn dense(&self) -> f64 {
        let problem = self.problem;
        let all = problem.operands.keys().copied().chain(problem.differentiated());
        let is_dense = |&operand: &Operand| matches!(operand, Operand::Bias | Operand::Visible);
        let dense = all.filter(is_dense).filter(|&operand| !problem.is_whole(operand));
        dense.map(|operand| self.own(operand)).sum()
    }

    /// The loss and its gradient take arrays like `out`, and δ and the gradient of a bias come from
    /// copies in f32.
    fn autodiff(&self, out: f64) -> f64 {
        let problem = self.problem;
        if !problem.has(Operand::GradOut) {
            return 0.0;
        }
        let in_f32 = [Operand::GradOut, Operand::Bias].into_iter().filter_map(|like| {
            Some(self.share(like, Spec { dtype: Scalar::F32, ..*problem.operands.get(&like)? }))
        });
        2.0 * out + in_f32.sum::<f64>()
    }

    /// Rank 0 holds all the results, and the one that it is putting together also in parts.
    fn gathered(&self) -> f64 {
        if !self.uses.gathers || self.ring.rank() > 0 {
            return 0.0;
        }
        let (dims, sizes) = (&self.problem.dims, || self.problem.outputs().map(Spec::bytes));
        let positions = 8.0 * (dims.queries + dims.keys) as f64;
        sizes().sum::<f64>() + sizes().fold(0.0, f64::max) + positions
    }

    fn bookkeeping(&self) -> f64 {
        let Problem { dims, masks, .. } = self.problem;
        let lists = masks.key_ranges.as_ref().map_or(0, Vec::len);
        let by_entry = masks.key_lengths.is_some() || masks.query_offset.is_some() || lists > 1;
        let variants = if by_entry { dims.batch } else { 1 };
        let tokens = (dims.queries * variants + dims.keys) as f64 / self.ring.world_size() as f64;
        let ends = [&masks.cu_seqlens, &masks.cu_seqlens_k].into_iter().flatten().map(Vec::len);
        let integers = 2 * lists * dims.queries + ends.sum::<usize>();
        PER_TOKEN * tokens + MASK_COPIES * 8.0 * integers as f64
    }

    /// The most keys that the window and the documents leave a query.
    fn widest_row(&self) -> f64 {
        let Problem { dims, flags, masks, .. } = self.problem;
        let right = if flags.causal { Some(0) } else { flags.window_right };
        let window = flags.window_left.zip(right).map(|(left, right)| left.saturating_add(right));
        let ends = masks.cu_seqlens_k.as_ref().or(masks.cu_seqlens.as_ref());
        let document = ends.and_then(|ends| ends.windows(2).map(|ends| ends[1] - ends[0]).max());
        window.into_iter().chain(document).fold(dims.keys, usize::min) as f64
    }
}
