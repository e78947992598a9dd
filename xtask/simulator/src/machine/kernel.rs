//! A kernel, as it is decoded once and then run many times.

use std::ops::{Range, RangeInclusive};

use super::{Context, Slot, Watch};
use crate::Result;

pub(crate) type Run = Box<dyn Fn(&mut Context) -> Result<Flow> + Send + Sync>;

pub(crate) struct Kernel {
    pub(crate) name: String,
    pub(crate) steps: Vec<Step>,
    /// One for each step.
    pub(crate) sources: Vec<Source>,
    pub(crate) slots: usize,
    pub(crate) presets: Vec<(Slot, Preset)>,
    /// Where each lies among their bytes.
    pub(crate) parameters: Vec<Range<usize>>,
    /// The bytes of the module's tables.
    pub(crate) constants: Vec<u8>,
    /// With the padding before the dynamic part.
    pub(crate) static_shared: usize,
    /// The bytes of each thread's local memory.
    pub(crate) local: usize,
    pub(crate) threads: RangeInclusive<u32>,
    /// What `ptxas` gives each thread, if the kernel's directives fix it.
    pub(crate) registers: Option<u32>,
}

/// One instruction.
pub(crate) struct Step {
    pub(crate) run: Run,
    pub(crate) guard: Option<Guard>,
    /// The mask of the lanes that must all be here first.
    pub(crate) members: Option<Slot>,
    /// Whether lanes that went apart may meet here.
    pub(crate) is_target: bool,
    /// How many instructions every way from here to the end passes. Of lanes that are apart, those with
    /// the most go first, so that none runs past the place where the others will join it.
    pub(crate) depth: u32,
    pub(crate) watch: Option<Box<Watch>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Guard {
    pub(crate) predicate: Slot,
    /// A mask to flip its lanes with.
    pub(crate) flip: u32,
}

pub(crate) struct Source {
    pub(crate) line: usize,
    pub(crate) text: String,
    pub(crate) opcode: String,
    /// Where it may branch to.
    pub(crate) targets: Vec<usize>,
}

/// What a register holds when its block starts. The numbers are axes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Preset {
    Constant(u64),
    Thread(usize),
    Threads(usize),
    Block(usize),
    Blocks(usize),
    Lane,
    Warp,
    /// The mask of the lanes below this one, of itself and of those above, for each that is true.
    LaneMask([bool; 3]),
    DynamicShared,
    /// The flag that `add.cc` sets, which starts clear.
    Carry,
}

/// What follows an instruction.
pub(crate) enum Flow {
    Next,
    /// To the first of its targets.
    Jump,
    /// Each lane to the target whose number is in this register.
    Switch(Slot),
    Exit,
    /// It has not happened yet, and is tried again after others have run.
    Blocked,
    /// It has looked at what others may change, so it may be spinning.
    Polled,
    Trap,
}
