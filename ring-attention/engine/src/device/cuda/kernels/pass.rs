//! What the forward and the backward pass have in common.

use std::ops::Range;

use comm_core::ElementType;

use super::{
    super::{Cuda, CudaBuffer},
    arguments::{self, Array, Block, Dtype, Queries, Scoring},
    sources::{Defines, OPTIONS},
    table::{Table, constant},
    tasks::Tiling,
};
use crate::{
    device::{Dense, Geometry, KvBlock, Params},
    error::{Error, Result, require},
    spec::{Kv, Precision},
};

/// The heads that run side by side should read no more than this between them, which is half of an
/// A100's L2 cache.
const BAND_BYTES: usize = 20 << 20;
/// The kernels count rows in 32 bits, with room for padding.
const MAX_ROWS: usize = 1 << 31;

pub(crate) struct Pass<'a> {
    pub(crate) cuda: &'a Cuda,
    pub(crate) params: Params<'a, CudaBuffer>,
    pub(crate) scoring: Scoring,
    /// Those of the current chunk.
    pub(crate) kv_heads: Range<usize>,
    /// What `scoring` points to.
    constants: Vec<CudaBuffer>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(cuda: &'a Cuda, params: Params<'a, CudaBuffer>) -> Result<Self> {
        let (scores, scoring) = (params.scores, Scoring::default());
        let mut pass = Self { cuda, params, scoring, kv_heads: 0..0, constants: Vec::new() };
        if pass.head_rows() > MAX_ROWS {
            return Err(Error::Unsupported(format!(
                "on a GPU, a rank's queries times the heads that share a K/V head must not pass \
                 {MAX_ROWS}, but are {}: use more ranks",
                pass.head_rows()
            )));
        }
        check_alignment("q", pass.params.q.geometry)?;
        let softcap = scores.softcap.unwrap_or(1.0);
        let [bias, visible] = [&pass.params.bias, &pass.params.visible].map(|dense| {
            let Some(dense @ Dense { view, rows }) = dense else { return Ok(Default::default()) };
            let rows = rows.map(|rows| constant(cuda, rows)).transpose()?;
            let (array, step) = (Array::of(view), dense.key_step() as u64);
            let dense = arguments::Dense { array, rows: address(rows.as_ref()), step };
            pass.constants.extend(rows);
            Ok::<_, Error>(dense)
        });
        pass.scoring = Scoring {
            bias: bias?,
            visible: visible?,
            boost: 1.0,
            scale: scores.scale,
            softcap,
            inverse_softcap: softcap.recip(),
            ..scoring
        };
        if let Some(alibi) = &scores.alibi {
            let dims = pass.params.dims;
            let slopes = [alibi.slopes.len(), dims.heads, 1, 1];
            pass.scoring.slopes = pass.keep(&alibi.slopes.concat(), slopes)?;
            let places = [alibi.places.len(), 1, dims.queries, 1];
            pass.scoring.places = pass.keep(&alibi.places.concat(), places)?;
        }
        if let Some(dropout) = &scores.dropout {
            pass.scoring = Scoring {
                queries: pass.keep(&dropout.queries, [1; 4])?.start,
                seed: dropout.seed,
                first_head: dropout.first_head as u32,
                threshold: dropout.threshold,
                boost: dropout.boost,
                ..pass.scoring
            };
        }
        Ok(pass)
    }

    /// Words of 32 bits, on the device for as long as the pass lasts.
    pub(super) fn keep(
        &mut self,
        words: &[impl bytemuck::Pod],
        shape: [usize; 4],
    ) -> Result<Array> {
        let buffer = constant(self.cuda, words)?;
        let array = Array::new(&buffer, Geometry::contiguous(ElementType::F32, shape));
        self.constants.push(buffer);
        Ok(array)
    }

    /// How many the work is divided for.
    pub(crate) fn multiprocessors(&self) -> usize {
        let all = self.cuda.properties().multiprocessors;
        self.cuda.tuning("multiprocessors").unwrap_or(all).clamp(1, u16::MAX.into())
    }

    /// The heads of q that share a K/V head.
    pub(crate) fn group(&self) -> usize {
        self.params.dims.heads_per_kv()
    }

    /// The folded rows of one K/V head.
    pub(crate) fn head_rows(&self) -> usize {
        self.group() * self.params.dims.queries
    }

    /// The macros for the dtype, the sizes of a head and the score options.
    pub(crate) fn defines(&self) -> Result<Defines> {
        let Params { dims, precision, scores, bias, visible, .. } = &self.params;
        let bias =
            bias.as_ref().map(|bias| Precision::of("bias", bias.view.dtype())).transpose()?;
        let options = [
            scores.softcap.is_some().into(),
            scores.alibi.is_some().into(),
            scores.dropout.is_some().into(),
            bias.map_or(0, |bias| Dtype::from(bias) as i64),
            visible.as_ref().map_or(0, |mask| mask.view.dtype().size() as i64),
        ];
        let sizes = [
            ("ELEMENT", Dtype::from(*precision) as i64),
            ("HEAD_DIM", dims.head_dim as i64),
            ("VALUE_DIM", dims.value_dim as i64),
            ("GROUP", self.group() as i64),
        ];
        Ok(sizes.into_iter().chain(OPTIONS.into_iter().zip(options)).collect())
    }

    /// The bytes of an element of keys or values.
    pub(super) fn stored_size(&self) -> usize {
        if self.params.quantization.is_some() { 1 } else { self.params.precision.element().size() }
    }

    pub(crate) fn table(&self, block: &KvBlock<CudaBuffer>, tiling: &Tiling) -> Result<Table> {
        Table::new(self.cuda, &block.heads, self.stored_size(), tiling)
    }

    /// Describes a launch over all the heads of a block. Each sweeps over so many `swept` bytes.
    pub(crate) fn block(
        &self,
        block: &KvBlock<CudaBuffer>,
        table: &Table,
        swept: usize,
    ) -> Result<Block> {
        let (size, heads) = (self.stored_size(), &block.heads);
        let columns = self.params.dims.kv_columns();
        let starts = Kv {
            k: heads.iter().fold(0, |bits, head| bits | head.starts.k),
            v: heads.iter().fold(0, |bits, head| bits | head.starts.v),
        };
        for ((rows, starts), columns) in block.arrays.as_ref().zip(starts).zip(columns) {
            let is_aligned = ((rows.stride | starts) * size).is_multiple_of(16);
            let is_whole =
                self.params.quantization.is_some() || (columns * size).is_multiple_of(16);
            require!(
                is_aligned || !is_whole,
                "keys or values do not start at multiples of 16 bytes"
            );
        }
        let Kv { k, v } = block.arrays.as_ref().zip(heads[0].starts);
        Ok(Block {
            table: table.words.address(),
            k: k.0.memory.address().wrapping_add((k.1 * size) as u64),
            v: v.0.memory.address().wrapping_add((v.1 * size) as u64),
            k_stride: (k.0.stride * size) as u64,
            v_stride: (v.0.stride * size) as u64,
            queries: Queries::of(&self.params.dims),
            first_kv_head: self.kv_heads.start as u32,
            first_head: 0,
            heads: heads.len() as u32,
            tasks: table.sizes.tasks as u32,
            band: (BAND_BYTES / swept.max(1)).clamp(1, heads.len()) as u32,
            padding: 0,
        })
    }
}

pub(super) fn address(buffer: Option<&CudaBuffer>) -> u64 {
    buffer.map_or(0, CudaBuffer::address)
}

/// Rows that are whole chunks of 16 bytes are read as such, in any dtype.
pub(crate) fn row_alignment(columns: usize) -> usize {
    [8, 4].into_iter().find(|&elements| columns.is_multiple_of(elements)).unwrap_or(1)
}

/// The engine copies any input that would fail this.
pub(super) fn check_alignment(name: &str, geometry: Geometry) -> Result<()> {
    let elements = row_alignment(geometry.shape[3]);
    require!(
        geometry.is_aligned(elements),
        "rows of {name} are not aligned to {elements} elements"
    );
    Ok(())
}
