//! One call of attention, checked and planned. Both of its passes work from this.

use std::{fmt, ops::Range, sync::Arc};

use comm_core::{Communicator, ElementType};

use super::{attention::Attention, inputs::Inputs};
use crate::{
    device::{Alibi, Dense, Device, Geometry, Params, ScoreTables, View, ViewMut},
    error::{Error, Result, collected, require},
    exec::Executor,
    plan::{CallShape, HeadShare, Lengths, MemberRows, Plan, Shard, ShardedSequence},
    spec::{Dimensions, Dropout, Mask, Precision, Quantization, ScoreOptions, Wanted},
};

pub(super) struct Call {
    pub(super) sharded: Arc<ShardedSequence>,
    pub(super) plan: Arc<Plan>,
    /// Of the arrays that were given.
    pub(super) dims: Dimensions,
    /// Their dtypes and shapes, as contiguous arrays.
    pub(super) given: Inputs<Geometry>,
    /// The heads that this rank computes.
    pub(super) share: HeadShare,
    pub(super) precision: Precision,
    pub(super) wanted: Wanted,
    pub(super) scores: ScoreTables,
    /// Where the rows of the bias and of the dense mask are, once they have followed their queries to
    /// other ranks.
    pub(super) bias_rows: Option<DenseRows>,
    pub(super) visible_rows: Option<DenseRows>,
    quantization: Option<Quantization>,
    chunk_bytes: usize,
    /// The score options as text, if there are other ranks to compare them with.
    options: String,
}

/// The rows of a bias or a dense mask that several ranks have put together. A rank that has a single
/// row for all its queries sends only that, so no array is ever expanded.
pub(super) struct DenseRows {
    pub(super) of_members: MemberRows,
    /// The row that each query reads.
    pub(super) of_queries: Vec<u32>,
}

impl Call {
    pub(super) fn new<D: Device>(
        attention: &Attention,
        sharded: &Arc<ShardedSequence>,
        device: &D,
        inputs: Inputs<View<D::Memory>>,
        options: &ScoreOptions,
        wanted: Wanted,
    ) -> Result<Self> {
        let rank = attention.rank.rank();
        let precision = check_dtypes(inputs.map(|view| view.dtype()))?;
        let dims = Dimensions::new(inputs.q.shape(), inputs.k.shape(), inputs.v.shape())?;
        check_tokens(sharded, &dims, rank)?;
        options.check(&dims)?;
        let whole = dims.per_query(sharded.places().map_or(sharded.sequence.keys, |it| it.longest));
        for (name, dense) in [("bias", inputs.bias), ("visible", inputs.visible)] {
            let shape = dense.map_or(whole, |dense| dense.shape());
            require!(
                shape.iter().zip(whole).all(|(&given, full)| given == full || given == 1),
                "{name} has shape {shape:?}, which does not broadcast to {whole:?}: [batch, heads, \
                 this rank's queries, all keys]"
            );
        }
        let given = check_inputs(device, inputs)?;
        require!(
            !wanted.any() || attention.step.is_none(),
            "a cache is for inference and has no gradients: use model.valid()"
        );
        require!(!wanted.bias || given.bias.is_some(), "there is no bias to have a gradient");
        require!(!wanted.sinks || options.sinks.is_some(), "there are no sinks to have a gradient");

        // A bias and a dense mask must follow their queries, so they weigh on the choice of strategy.
        let dense = [given.bias, given.visible].into_iter().flatten();
        let per_query = |Geometry { dtype, shape: [batch, heads, _, keys], .. }| {
            [batch, heads, keys].into_iter().fold(dtype.size(), usize::saturating_mul)
        };
        let dense_bytes = dense.map(per_query).fold(0, usize::saturating_add);
        let rates = match precision {
            Precision::BF16 if device.is_cpu() => attention.rank.cpu_rates()?,
            _ => device.rates(),
        };
        let plan =
            sharded.plan(CallShape::new(dims, precision, wanted.any(), dense_bytes), rates)?;
        let share = plan.method.share(&dims, rank % plan.method.ulysses);
        let options_text = options.signature(dims.head_dim, attention.rank.seed());
        Ok(Self {
            options: if attention.rank.world_size() > 1 {
                options_text.to_string()
            } else {
                String::new()
            },
            scores: score_tables(options, sharded, &dims, &plan.queries, &share.heads)?,
            sharded: sharded.clone(),
            plan,
            dims,
            given,
            share,
            precision,
            wanted,
            bias_rows: None,
            visible_rows: None,
            quantization: attention.step.as_ref().and_then(|step| step.quantization),
            chunk_bytes: attention.rank.shared.chunk_bytes * rates.chunk_scale,
        })
    }

    /// The sizes of what this rank computes, which under Ulysses and pass-q is not what it holds.
    pub(super) fn computed(&self) -> Dimensions {
        let keys = self.plan.schedule.home().shard.len();
        self.share.dims(&self.dims, Lengths { queries: self.plan.queries.len(), keys })
    }

    /// For the `inputs` that this rank computes on.
    pub(super) fn params<'a, M: ?Sized>(&'a self, inputs: Inputs<View<'a, M>>) -> Params<'a, M> {
        let dense = |view: Option<_>, rows: &'a Option<DenseRows>| {
            Some(Dense { view: view?, rows: rows.as_ref().map(|rows| &rows.of_queries[..]) })
        };
        Params {
            dims: self.computed(),
            precision: self.precision,
            q: inputs.q,
            scores: &self.scores,
            bias: dense(inputs.bias, &self.bias_rows),
            visible: dense(inputs.visible, &self.visible_rows),
            quantization: self.quantization,
            is_cached: self.plan.places.is_some(),
            cuts: &self.plan.cuts,
        }
    }

    pub(super) fn executor<M: ?Sized>(&self, params: &Params<M>) -> Executor<'_> {
        Executor {
            plan: &self.plan,
            dims: params.dims,
            precision: self.precision,
            chunk_bytes: self.chunk_bytes,
            with_positions: params.use_positions(),
        }
    }
}

/// What all ranks must have in common.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Dimensions { batch, heads, kv_heads, head_dim, value_dim, .. } = self.dims;
        let (dtype, wanted) = (self.precision.element(), self.wanted);
        write!(
            f,
            "attention in {dtype} with batch {batch}, {heads} heads of {head_dim}, {kv_heads} K/V \
             heads with values of {value_dim}, gradients for {wanted}, "
        )?;
        for (name, dense) in [("bias", self.given.bias), ("visible", self.given.visible)] {
            if let Some(Geometry { dtype, shape: [batch, heads, _, keys], .. }) = dense {
                write!(f, "{name} [{batch}, {heads}, _, {keys}] in {dtype}, ")?;
            }
        }
        write!(f, "{} ({}, {})", self.options, self.sharded.signature, self.plan.method)
    }
}

fn check_dtypes(Inputs { q, k, v, bias, visible }: Inputs<ElementType>) -> Result<Precision> {
    use ElementType::{Bool, BoolU8, BoolU32, U8};
    let precision = Precision::of("q", q)?;
    for (name, dtype) in [("k", k), ("v", v)] {
        require!(dtype == q, "{name} is {dtype}, but q is {q}");
    }
    bias.map(|dtype| Precision::of("bias", dtype)).transpose()?;
    let flags = visible.unwrap_or(Bool);
    require!(matches!(flags, Bool | BoolU8 | BoolU32 | U8), "visible is {flags}, not bool");
    Ok(precision)
}

fn check_tokens(sharded: &ShardedSequence, dims: &Dimensions, rank: usize) -> Result<()> {
    sharded.batch.check(dims.batch)?;
    let all = sharded.lengths();
    for (name, given, own, all) in [
        ("q", dims.queries, sharded.queries.len(), all.queries),
        ("k", dims.keys, sharded.keys.len(), all.keys),
    ] {
        require!(
            given == own,
            "{name} has {given} tokens on axis 2, but rank {rank} holds {own} of the {all}: pass its \
             shard, as [batch, heads, tokens, head size]"
        );
    }
    Ok(())
}

/// Refuses views that `device` cannot read. Returns their dtypes and shapes.
pub(super) fn check_inputs<D: Device>(
    device: &D,
    inputs: Inputs<View<D::Memory>>,
) -> Result<Inputs<Geometry>> {
    inputs.try_map(|name, view| {
        let expected = Geometry::contiguous(view.dtype(), view.shape());
        check_array(device, name, view, expected).map(|()| expected)
    })
}

/// Refuses a view that `device` cannot read, or that has another dtype or shape than is `expected`.
pub(super) fn check_array<D: Device>(
    device: &D,
    name: &str,
    view: View<D::Memory>,
    expected: Geometry,
) -> Result<()> {
    let (dtype, shape) = (view.dtype(), view.shape());
    require!(
        (dtype, shape) == (expected.dtype, expected.shape),
        "{name} is {dtype} {shape:?}, but must be {} {:?}",
        expected.dtype,
        expected.shape
    );
    if !device.supports(dtype) {
        return Err(Error::Unsupported(format!("{name} is {dtype}, which {device:?} cannot read")));
    }
    device.check_view(name, view)
}

/// The same for an array that is to be written.
pub(super) fn check_output<D: Device>(
    device: &D,
    name: &str,
    output: &ViewMut<D::Memory>,
    expected: Geometry,
) -> Result<()> {
    check_array(device, name, output.view(), expected)?;
    let Geometry { shape, strides, .. } = output.geometry;
    require!(
        output.geometry.is_disjoint(),
        "{name} has shape {shape:?} with strides {strides:?}, so its rows overlap"
    );
    Ok(())
}

/// The options for a kernel that computes these `queries` and `heads`.
fn score_tables(
    options: &ScoreOptions,
    sharded: &ShardedSequence,
    dims: &Dimensions,
    queries: &Shard,
    heads: &Range<usize>,
) -> Result<ScoreTables> {
    let alibi = |slopes: &Vec<f32>| -> Result<_> {
        let slopes = slopes.chunks(dims.heads).map(|row| row[heads.clone()].to_vec()).collect();
        Ok(Alibi { slopes, places: key_positions(sharded, queries)? })
    };
    let dropout = || -> Result<_> {
        Ok(Dropout {
            // The job's own is taken once the ranks have agreed on the call.
            seed: options.seed.unwrap_or_default(),
            threshold: (f64::from(options.dropout) * 2f64.powi(32)) as u32,
            boost: (1.0 - options.dropout).recip(),
            first_head: heads.start,
            queries: collected(queries.len(), queries.positions().map(|at| at as u32))?,
        })
    };
    Ok(ScoreTables {
        scale: options.scale_for(dims.head_dim),
        softcap: options.softcap,
        alibi: options.alibi_slopes.as_ref().map(alibi).transpose()?,
        sinks: options.sinks.as_ref().map(|sinks| sinks[heads.clone()].to_vec()),
        dropout: (options.dropout > 0.0).then(dropout).transpose()?,
        exact_maxima: options.max_logits,
    })
}

/// For each variant of the mask, where each of the `queries` sits among the keys.
fn key_positions(sharded: &ShardedSequence, queries: &Shard) -> Result<Vec<Vec<i32>>> {
    const FARTHEST: i128 = 1 << 30;
    if let Some(places) = sharded.places() {
        let own =
            |all: &Vec<u32>| collected(queries.len(), queries.positions().map(|at| all[at] as i32));
        return places.queries.iter().map(own).collect();
    }
    let sequence = &sharded.sequence;
    for &offset in sequence.query_offset.iter().flatten() {
        require!(
            i128::from(offset).abs() <= FARTHEST,
            "query_offset {offset} is past ALiBi's limit of ±{FARTHEST}"
        );
    }
    let mask = Mask::new(sequence)?;
    let places = |variant| {
        let mut reader = mask.reader(variant);
        collected(queries.len(), queries.positions().map(|query| reader.place(query) as i32))
    };
    (0..mask.batch().variants()).map(places).collect()
}
