//! One variant of the two kernels: its sizes, and the source that NVRTC is given for it.

use std::sync::LazyLock;

use super::super::{
    Source, SourceFile,
    kernels::{Pass, sources},
    source_file,
};
use crate::{
    error::{Result, require},
    spec::Precision,
};

/// What a block may have on Hopper. It takes it all, since its registers leave no room for a second block.
pub(super) const SHARED_BYTES: usize = 227 << 10;
/// How long a wait may last before it traps.
const PATIENCE_MS: usize = 60_000;

static HEADERS: LazyLock<Vec<SourceFile>> = LazyLock::new(|| {
    let own = [
        source_file!("code/backward_supply.cuh"),
        source_file!("code/barriers.cuh"),
        source_file!("code/copies.cuh"),
        source_file!("code/roles.cuh"),
        source_file!("code/weights.cuh"),
        source_file!("code/wgmma.cuh"),
    ];
    sources::HEADERS.into_iter().chain(own).collect()
});

/// All that the two kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Hopper {
    pub(super) precision: Precision,
    pub(super) head_dim: usize,
    pub(super) group: usize,
    pub(super) has_softcap: bool,
    /// The keys in a tile of the forward kernel, and how many such tiles it has room for.
    pub(crate) keys: usize,
    pub(super) stages: usize,
    pub(super) patience_ms: usize,
    pub(super) fault: Option<Fault>,
}

/// What a test plants with the setting `wgmma_fault`, in the order of its values from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Fault {
    ForwardScale,
    BackwardScale,
    Compilation,
    /// Half of each tile of keys never comes.
    ForwardStall,
    BackwardStall,
}

impl Fault {
    fn planted(pass: &Pass) -> Option<Self> {
        use Fault::*;
        let number = pass.cuda.tuning("wgmma_fault").filter(|_| cfg!(test))?;
        [ForwardScale, BackwardScale, Compilation, ForwardStall, BackwardStall].get(number).copied()
    }
}

impl Hopper {
    /// The rows that a task owns: queries in the forward kernel, and keys in the backward one.
    pub(crate) const ROWS: usize = 128;

    /// With the usual sizes. Stages are a power of two, which is quicker to count round.
    pub(super) fn usual(precision: Precision, head_dim: usize, group: usize) -> Self {
        let (keys, stages, patience_ms) = (128, 256 / head_dim, PATIENCE_MS);
        let (has_softcap, fault) = (false, None);
        Self { precision, head_dim, group, has_softcap, keys, stages, patience_ms, fault }
    }

    pub(super) fn new(pass @ Pass { cuda, params, .. }: &Pass) -> Result<Self> {
        let usual = Self::usual(params.precision, params.dims.head_dim, pass.group());
        let keys = cuda.tuning("wgmma_forward_keys").unwrap_or(usual.keys);
        require!(matches!(keys, 64 | 128), "wgmma_forward_keys is {keys}, but must be 64 or 128");
        let stages = cuda.tuning("wgmma_forward_stages").unwrap_or(usual.stages);
        let most = usual.stages * usual.keys / keys;
        require!(
            (2..=most).contains(&stages),
            "wgmma_forward_stages is {stages}, but must be from 2 to {most} for tiles of {keys} \
             keys and heads of {}",
            usual.head_dim
        );
        let patience_ms = cuda.tuning("wgmma_patience_ms").unwrap_or(usual.patience_ms);
        require!(
            u32::try_from(patience_ms).is_ok_and(|limit| limit > 0),
            "wgmma_patience_ms is {patience_ms}, but must be from 1 to {}",
            u32::MAX
        );
        let (has_softcap, fault) = (params.scores.softcap.is_some(), Fault::planted(pass));
        Ok(Self { has_softcap, keys, stages, patience_ms, fault, ..usual })
    }

    /// The folded rows in a tile of the backward kernel.
    pub(crate) fn queries(&self) -> usize {
        2 * 64 * 64 / self.head_dim
    }

    pub(super) fn forward_source(&self) -> Source {
        let sizes = [
            ("KEYS", self.keys),
            ("STAGES", self.stages),
            ("ARGUMENT_BYTES", size_of::<super::launch::Forward>()),
        ];
        self.source(source_file!("code/wgmma_forward.cu"), &sizes)
    }

    pub(super) fn backward_source(&self) -> Source {
        let sizes = [
            ("HEAD_COLUMNS", self.head_dim),
            ("ARGUMENT_BYTES", size_of::<super::launch::Backward>()),
        ];
        self.source(source_file!("code/wgmma_backward.cu"), &sizes)
    }

    fn source(&self, file: SourceFile, sizes: &[(&'static str, usize)]) -> Source {
        let mut defines = sources::without_options(self.precision);
        defines.retain(|&(name, _)| name != "SOFTCAP");
        let shared = if self.fault == Some(Fault::Compilation) { 0 } else { SHARED_BYTES };
        let common = [
            ("SOFTCAP", self.has_softcap.into()),
            ("HEAD_DIM", self.head_dim),
            ("GROUP", self.group),
            ("PATIENCE_MS", self.patience_ms),
            ("SHARED_BYTES", shared),
            // The general kernels' header of tiles asks for these two.
            ("THREADS", 128),
            ("STAGED", 1),
        ];
        Source { headers: &HEADERS, ..sources::source(file, defines, &[&common, sizes].concat()) }
    }
}
