//! The arguments of the two kernels, and their launches.
#![allow(unsafe_code)]

use super::{
    super::{
        CudaBuffer, Launch, TensorMap,
        kernels::{
            Pass,
            arguments::{self, Array, Block, Prepared, Results},
            table::Table,
        },
    },
    maps::{Heads, KvMaps, MappedBlock, Tiled},
    variant::{Fault, Hopper, SHARED_BYTES},
};
use crate::{device::KvBlock, error::Result};

/// Three warpgroups.
const THREADS: usize = 384;
/// So many multiprocessors are left to NCCL's kernels. A block of ours stays to the end of its launch, so
/// without them a transfer that starts later could not overlap it.
const SPARE: usize = 8;

/// As in `code/weights.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
struct Scaling {
    scale: f32,
    inverse: f32,
    slope: f32,
    softcap: f32,
    inverse_softcap: f32,
}

/// As in `code/wgmma_forward.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Forward {
    block: Block,
    q: Array,
    results: Results,
    maps: KvMaps,
    tickets: u64,
    scaling: Scaling,
}

/// As in `code/wgmma_backward.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Backward {
    q: TensorMap,
    grad_out: TensorMap,
    block: Block,
    prepared: Prepared,
    maps: KvMaps,
    grad_k: u64,
    grad_v: u64,
    counters: u64,
    query_tiles: u32,
    key_tiles: u32,
    is_ordered: u32,
    scaling: Scaling,
}

/// One block for each multiprocessor that it may take, unless there are fewer tasks.
fn launch_of(pass @ Pass { cuda, .. }: &Pass, block: &Block) -> Launch {
    let usual = if cuda.is_transferring() { SPARE } else { 0 };
    let spare = cuda.tuning("wgmma_spare").unwrap_or(usual);
    let blocks = pass.multiprocessors().saturating_sub(spare).max(1);
    let tasks = block.heads as usize * block.tasks as usize;
    Launch { grid: [blocks.min(tasks), 1, 1], threads: THREADS, shared: SHARED_BYTES }
}

impl Hopper {
    fn scaling(&self, Pass { scoring, .. }: &Pass, fault: Fault) -> Scaling {
        let scale = if self.fault == Some(fault) { 1.05 * scoring.scale } else { scoring.scale };
        Scaling {
            scale,
            inverse: scale.recip(),
            slope: (f64::from(scale) * std::f64::consts::LOG2_E) as f32,
            softcap: scoring.softcap,
            inverse_softcap: scoring.inverse_softcap,
        }
    }

    fn tiled(&self, tile_rows: usize) -> Tiled {
        Tiled { dtype: self.precision.element(), columns: self.head_dim, tile_rows }
    }

    fn tiled_keys(&self, keys: usize, fault: Fault) -> Tiled {
        self.tiled(if self.fault == Some(fault) { keys / 2 } else { keys })
    }

    /// Folds a block into the `results`.
    ///
    /// # Safety
    ///
    /// The `table` must be of this `block`, for tiles of [`ROWS`](Self::ROWS) rows and
    /// [`keys`](Self::keys) keys. The results must have room for the chunk's queries.
    pub(crate) unsafe fn attend(
        &self,
        pass @ Pass { cuda, params, .. }: &Pass,
        block: &KvBlock<CudaBuffer>,
        table: &Table,
        results: Results,
    ) -> Result<()> {
        let function = cuda.function(&self.forward_source(), "wgmma_attend")?;
        let maps = MappedBlock::new(cuda, block, self.tiled_keys(self.keys, Fault::ForwardStall))?;
        let row_bytes = 2 * self.head_dim * self.precision.element().size();
        let described = pass.block(block, table, table.sizes.longest * self.keys * row_bytes)?;
        let tickets = cuda.zeros(&[1], 4)?;
        let arguments = Forward {
            block: described,
            q: Array::of(&params.q),
            results,
            maps: maps.arguments,
            tickets: tickets.address(),
            scaling: self.scaling(pass, Fault::ForwardScale),
        };
        // SAFETY: q has been checked against its memory, the maps end where the block's heads do, and the
        // caller answers for the rest.
        unsafe { cuda.launch(function, launch_of(pass, &described), &arguments) }
    }

    /// Adds a block's share to every gradient.
    ///
    /// # Safety
    ///
    /// The `general` kernel must be safe to launch on all the heads of this `block` with these arguments,
    /// for tiles of [`ROWS`](Self::ROWS) keys and [`queries`](Self::queries) rows.
    pub(crate) unsafe fn differentiate(
        &self,
        pass @ Pass { cuda, .. }: &Pass,
        block: &KvBlock<CudaBuffer>,
        general: &arguments::Backward,
        is_ordered: bool,
    ) -> Result<()> {
        let function = cuda.function(&self.backward_source(), "wgmma_differentiate")?;
        let maps =
            MappedBlock::new(cuda, block, self.tiled_keys(Self::ROWS, Fault::BackwardStall))?;
        let (prepared, count, row_step) = (general.prepared, block.heads.len(), self.head_dim);
        let packed = |address| {
            let rows = prepared.rows as usize;
            let heads = Heads { address, count, rows, row_step, head_step: rows * row_step };
            self.tiled(self.queries()).map(cuda, heads)
        };
        let arguments = Backward {
            q: packed(prepared.q)?,
            grad_out: packed(prepared.grad_out)?,
            block: general.block,
            prepared,
            maps: maps.arguments,
            grad_k: general.grad_k,
            grad_v: general.grad_v,
            counters: general.counters,
            query_tiles: general.query_tiles,
            key_tiles: general.key_tiles,
            is_ordered: is_ordered.into(),
            scaling: self.scaling(pass, Fault::BackwardScale),
        };
        // SAFETY: the maps end where the block's heads do, and the caller answers for the rest.
        unsafe { cuda.launch(function, launch_of(pass, &general.block), &arguments) }
    }
}
