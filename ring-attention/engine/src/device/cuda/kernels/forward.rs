//! The forward pass: each block's launch merges into the chunk's running state, and the last writes
//! the results instead.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{
    super::{Cuda, CudaBuffer, Launch, hopper::Hopper},
    arguments::{Array, Dtype, Forward, Parts, Results},
    pass::{Pass, address},
    shapes::{DECODE_ROWS, ForwardShape, Needs},
    sources::{FORWARD, source},
    states::{finalize_heads, merge_parts},
    table::Sizes,
    tasks::{Owner, Tiling},
};
use crate::{
    device::{
        Goal, Kernel, KvBlock, KvGradients, Monitor, Outputs, Params, ViewMut, sweeps::pairs,
    },
    error::Result,
    spec::{PAGE_ROWS, STATE_HEADER},
};

/// A sweep is not split into fewer keys than this.
const LEAST_KEYS: usize = 256;
/// Sweeps are split no further once their parts would take this much.
const PARTS_BYTES: usize = 64 << 20;

pub(super) struct ForwardKernel<'a> {
    pass: Pass<'a>,
    goal: Goal,
    outputs: Outputs<ViewMut<'a, CudaBuffer>>,
    sinks: u64,
    /// Each query is in one of them.
    launches: Vec<Sequences>,
    /// The running states of the chunk's queries, unless those are the output.
    state: Option<CudaBuffer>,
    progress: Progress,
}

/// How far a chunk has come.
#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Blank,
    Running,
    Finalized,
}

/// The sequences that one launch takes.
struct Sequences {
    shape: ForwardShape,
    /// The kernel that takes them instead.
    hopper: Option<Hopper>,
    tiling: Tiling,
}

impl<'a> ForwardKernel<'a> {
    pub(super) fn new(
        cuda: &'a Cuda,
        params: Params<'a, CudaBuffer>,
        goal: Goal,
        outputs: Outputs<ViewMut<'a, CudaBuffer>>,
    ) -> Result<Self> {
        let mut pass = Pass::new(cuda, params)?;
        let sinks = pass.params.scores.sinks.as_ref().map(|sinks| pass.keep(sinks, [1; 4]));
        let sinks = sinks.transpose()?.unwrap_or_default().start;
        let (needs, group) = (Needs::of(&pass), pass.group());
        let ends = pass.params.cuts.iter().copied().chain([pass.params.dims.queries]);
        let spans = ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end));
        let (short, long) = spans.partition(|span| span.len() * group <= DECODE_ROWS);
        let (mut launches, hopper) = (Vec::new(), Hopper::choose(&pass, goal)?);
        for spans in <[Vec<Range<usize>>; 2]>::from((long, short)) {
            let Some(longest) = spans.iter().map(Range::len).max() else { continue };
            let shape = ForwardShape::new(&needs, longest * group).tuned(&pass, &needs)?;
            let (rows, keys) =
                hopper.map_or((shape.rows(), shape.keys()), |hopper| (Hopper::ROWS, hopper.keys));
            let tiling = Tiling { rows, keys, group, owner: Owner::Queries(spans) };
            launches.push(Sequences { shape, hopper, tiling });
        }
        Ok(Self { pass, goal, outputs, sinks, launches, state: None, progress: Progress::Blank })
    }

    /// The heads of q in the current chunk.
    fn heads(&self) -> Range<usize> {
        self.pass.kv_heads.start * self.pass.group()..self.pass.kv_heads.end * self.pass.group()
    }

    /// Where the next launch writes, which may be the chunk's `last`.
    fn results(&mut self, last: bool) -> Result<Results> {
        let (dims, heads) = (self.pass.params.dims, self.heads());
        let (is_last, columns) = (last && self.goal != Goal::State, STATE_HEADER + dims.value_dim);
        let Outputs { out, lse, softmax, unrounded } =
            self.outputs.as_mut().map(|it| Array::of(it));
        if self.goal != Goal::State && !is_last && self.state.is_none() {
            self.state = Some(self.pass.cuda.scratch(&[heads.len(), dims.queries, columns], 4)?);
        }
        let own = |state| Array::packed(state, dims.per_query(columns), heads.start);
        let progress = if is_last { Progress::Finalized } else { Progress::Running };
        Ok(Results {
            state: self.state.as_ref().map_or(out, own),
            out,
            lse,
            softmax: softmax.unwrap_or_default(),
            unrounded: unrounded.unwrap_or_default(),
            sinks: self.sinks,
            has_prior: (std::mem::replace(&mut self.progress, progress) == Progress::Running)
                .into(),
            is_last: is_last.into(),
        })
    }

    /// After how many tiles a sweep is split. That is done only where the blocks would not fill the card,
    /// or where they only stream keys, as in decoding, so that the longest sweep sets the time.
    fn span(&self, shape: &ForwardShape, sizes: &Sizes, tasks: usize, part_bytes: usize) -> usize {
        let multiprocessors = self.pass.multiprocessors();
        let blocks = match shape.key_warps {
            1 if tasks * shape.slices >= multiprocessors => return sizes.longest.max(1),
            1 => 2 * multiprocessors,
            _ => 4 * multiprocessors,
        };
        let most_splits = (PARTS_BYTES / (tasks * part_bytes)).clamp(1, u16::MAX.into());
        let least = LEAST_KEYS.div_ceil(shape.keys()).max(sizes.longest.div_ceil(most_splits));
        sizes.steps.div_ceil(blocks).max(least)
    }

    fn launch(&self, own: &Sequences, block: &KvBlock<CudaBuffer>, results: Results) -> Result<()> {
        let (pass @ Pass { cuda, params, .. }, shape) = (&self.pass, &own.shape);
        let (table, columns) = (pass.table(block, &own.tiling)?, params.dims.value_dim);
        let (sizes, needs) = (table.sizes, Needs::of(pass));
        let tasks = block.heads.len() * sizes.tasks;
        if tasks == 0 {
            return Ok(());
        }
        if let Some(hopper) = own.hopper {
            // SAFETY: the table has its tiles, the outputs have been checked against their memory, and the
            // state was allocated for this chunk.
            return unsafe { hopper.attend(pass, block, &table, results) };
        }
        let part_bytes = shape.key_warps * sizes.rows * (STATE_HEADER + columns) * 4;
        let span = self.span(shape, &sizes, tasks, part_bytes);
        let splits = sizes.longest.div_ceil(span).max(1);
        let has_parts = splits * shape.key_warps * shape.slices > 1;
        let parts = has_parts.then(|| cuda.scratch(&[tasks, splits], part_bytes)).transpose()?;

        let row_bytes = (params.dims.head_dim + columns) * pass.stored_size();
        let arguments = Forward {
            block: pass.block(block, &table, sizes.longest * shape.keys() * row_bytes)?,
            q: Array::of(&params.q),
            scoring: pass.scoring,
            results,
            parts: Parts {
                states: address(parts.as_ref()),
                span: span as u32,
                splits: splits as u32,
                key_warps: shape.key_warps as u32,
                rows: sizes.rows as u32,
                columns: columns as u32,
                group: pass.group() as u32,
            },
        };
        let (threads, shared) = (shape.threads(), shape.shared(&needs));
        let storage = params.quantization.map_or(params.precision.into(), Dtype::from);
        let macros = [
            ("STORAGE", storage as usize),
            ("PAGE_ROWS", if block.heads[0].pages.is_paged() { PAGE_ROWS } else { 0 }),
            ("ROW_WARPS", shape.row_warps),
            ("KEY_WARPS", shape.key_warps),
            ("WARP_ROWS", shape.warp_rows),
            ("WARP_KEYS", shape.warp_keys),
            ("HEAD_COLUMNS", shape.head_columns),
            ("SLICE_COLUMNS", shape.slice_columns),
            ("STAGED", shape.staged.into()),
            ("HAS_PARTS", has_parts.into()),
            ("THREADS", threads),
            ("SHARED_BYTES", shared),
            ("ARGUMENT_BYTES", size_of::<Forward>()),
        ];
        let attend = cuda.function(&source(FORWARD, pass.defines()?, &macros), "attend")?;
        let launch = Launch { grid: [tasks, splits, shape.slices], threads, shared };
        // SAFETY: the views have been checked against their memory, the table lists only rows of the
        // block, and the state and the parts were allocated for these sizes.
        unsafe { cuda.launch(attend, launch, &arguments)? };
        if has_parts {
            // SAFETY: `attend` has just been given the same.
            unsafe { merge_parts(cuda, params.precision, &arguments)? };
        }
        Ok(())
    }
}

impl Kernel<CudaBuffer> for ForwardKernel<'_> {
    fn name(&self) -> &'static str {
        super::name(self.pass.params.precision, self.launches.first().and_then(|own| own.hopper))
    }

    fn begin_chunk(&mut self, kv_heads: Range<usize>) -> Result<()> {
        (self.pass.kv_heads, self.state, self.progress) = (kv_heads, None, Progress::Blank);
        Ok(())
    }

    fn update(
        &mut self,
        block: &KvBlock<CudaBuffer>,
        _: KvGradients<CudaBuffer>,
        monitor: Monitor,
    ) -> Result<()> {
        let pairs = pairs(&block.heads, self.pass.group());
        if pairs == 0 {
            return Ok(());
        }
        let results = self.results(block.last)?;
        self.launches.iter().try_for_each(|own| self.launch(own, block, results))?;
        monitor(pairs)
    }

    fn end_chunk(&mut self) -> Result<()> {
        let done = if self.goal == Goal::State { Progress::Running } else { Progress::Finalized };
        if self.progress != done {
            let (results, Params { dims, precision, .. }) =
                (self.results(true)?, &self.pass.params);
            let shape = dims.per_query(dims.value_dim);
            // SAFETY: the outputs have this shape, and the state has these heads if it is read.
            unsafe { finalize_heads(self.pass.cuda, *precision, results, shape, self.heads())? };
        }
        self.state = None;
        Ok(())
    }
}
