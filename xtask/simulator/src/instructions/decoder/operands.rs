//! An instruction's operands, as rows of registers.

use std::slice;

use super::{Decoder, map, unknown};
use crate::{
    Result,
    instructions::layout::Register,
    machine::{ALL, Context, LANES, Preset, Run, Slot, Space, lanewise},
    ptx::{Kind, Operand, Type},
};

#[derive(Clone, Copy)]
pub(crate) struct Address {
    base: Register,
    offset: u64,
    window: u64,
}

impl Address {
    /// Generic ones.
    #[inline]
    pub(crate) fn get(&self, context: &Context) -> [u64; LANES] {
        let registers = &context.warp.registers;
        // An offset into a window wraps at 32 bits.
        if self.window != 0 || !self.base.is_wide {
            let base = registers.row(self.base.slot);
            return lanewise(|lane| {
                u64::from(base[lane].wrapping_add(self.offset as u32)) + self.window
            });
        }
        let base = registers.get::<u64>(self.base.slot);
        lanewise(|lane| base[lane].wrapping_add(self.offset))
    }
}

impl<'a> Decoder<'a, '_> {
    pub(crate) fn count(&self) -> usize {
        self.instruction.operands.len()
    }

    pub(crate) fn operand(&self, index: usize) -> Result<&'a Operand<'a>> {
        self.instruction.operands.get(index).ok_or_else(|| "an operand is missing".into())
    }

    /// Those between braces, or else the one.
    pub(crate) fn list(&self, index: usize) -> Result<&'a [Operand<'a>]> {
        Ok(match self.operand(index)? {
            Operand::List(items) => items,
            single => slice::from_ref(single),
        })
    }

    pub(crate) fn is_predicate(&self, index: usize) -> bool {
        let Ok(Operand::Name(name)) = self.operand(index) else { return false };
        self.layout
            .resolve(self.instruction.scope, name)
            .is_some_and(|(_, kind)| kind == Type::PREDICATE)
    }

    pub(crate) fn integer(&self, index: usize) -> Result<u32> {
        match self.operand(index)? {
            &Operand::Integer(value) => Ok(value as u32),
            other => Err(format!("{other:?} is not a constant")),
        }
    }

    /// The lanes in the mask that is this operand must meet at the instruction. With none, all must.
    pub(crate) fn gather(&mut self, mask: Option<usize>) -> Result<Slot> {
        self.flag("sync");
        self.flag("aligned");
        let members = match mask {
            Some(index) => self.source(index, Type::U32)?,
            None => self.constant(ALL.into()),
        };
        self.members = Some(members);
        Ok(members)
    }

    pub(crate) fn constant(&mut self, value: u64) -> Slot {
        self.layout.preset(Preset::Constant(value))
    }

    pub(crate) fn carry(&mut self) -> Slot {
        self.layout.preset(Preset::Carry)
    }

    /// It has room for 64 bits, and lasts through this instruction.
    pub(crate) fn scratch(&mut self) -> Slot {
        self.layout.allocate(true, Some(self.index))
    }

    /// A register that the closure from `make` fills before the instruction itself runs.
    pub(crate) fn prepare(&mut self, make: impl FnOnce(Slot) -> Result<Run>) -> Result<Slot> {
        let scratch = self.scratch();
        self.preparations.push(make(scratch)?);
        Ok(scratch)
    }

    pub(super) fn register(&mut self, name: &'a str) -> Result<Register> {
        self.layout
            .register(self.instruction.scope, name)
            .ok_or_else(|| format!("`{name}` is unknown"))
    }

    pub(crate) fn written(&mut self, operand: &'a Operand) -> Result<Register> {
        let register = match operand {
            Operand::Name("_") => {
                Register { slot: self.scratch(), is_wide: true, is_watched: false }
            }
            Operand::Name(name) => self.register(name)?,
            other => return Err(format!("{other:?} is not a register")),
        };
        self.writes.extend(register.is_watched.then_some(register.slot));
        Ok(register)
    }

    pub(crate) fn read(&mut self, operand: &'a Operand, kind: Type) -> Result<Register> {
        let slot = match *operand {
            Operand::Name(name) => match (self.register(name), self.layout.symbols.get(name)) {
                (Ok(register), _) => {
                    self.reads.extend(register.is_watched.then_some(register.slot));
                    return Ok(register);
                }
                (_, Some(&(_, address))) => self.constant(address),
                (Err(error), None) => self.layout.preset(special(name).ok_or(error)?),
            },
            Operand::Not(name) => {
                let slot = self.register(name)?.slot;
                self.prepare(|to| map(to, [slot; 3], |p: bool, _: bool, _: bool| !p))?
            }
            Operand::Sum(ref first, offset) => {
                let slot = self.read(first, kind)?.slot;
                self.prepare(|to| {
                    map(to, [slot; 3], move |a: u64, _: u32, _: u32| a.wrapping_add(offset))
                })?
            }
            Operand::Integer(value) if kind.kind == Kind::Predicate => {
                self.constant((value != 0).into())
            }
            Operand::Integer(value) if !kind.is_float() || value == 0 => self.constant(value),
            Operand::Bits(value) => self.constant(value),
            Operand::Decimal(value) if kind.kind == Kind::F32 => {
                self.constant((value as f32).to_bits().into())
            }
            Operand::Decimal(value) if kind.kind == Kind::F64 => self.constant(value.to_bits()),
            Operand::List(ref items) if items.len() == 1 => return self.read(&items[0], kind),
            _ => return Err(format!("{operand:?} is not simulated as a value of this type")),
        };
        Ok(Register { slot, is_wide: true, is_watched: false })
    }

    /// The first operand, or the first of a pair.
    pub(crate) fn target(&mut self) -> Result<Slot> {
        Ok(self.written(self.list(0)?.first().map_or_else(unknown, Ok)?)?.slot)
    }

    /// The predicate in `d|p`, or a register that nothing reads.
    pub(crate) fn second_target(&mut self) -> Result<Slot> {
        Ok(self.written(self.list(0)?.get(1).unwrap_or(&Operand::Name("_")))?.slot)
    }

    pub(crate) fn source(&mut self, index: usize, kind: Type) -> Result<Slot> {
        let slot = self.read(self.operand(index)?, kind)?.slot;
        let Some(narrow) = self.narrow.filter(|_| kind.bits == 32) else { return Ok(slot) };
        self.prepare(|to| {
            map(to, [slot; 3], move |a: u32, _: u32, _: u32| narrow.extend(a.into()) as u32)
        })
    }

    pub(crate) fn targets(&mut self, index: usize) -> Result<Vec<Slot>> {
        self.list(index)?.iter().map(|item| Ok(self.written(item)?.slot)).collect()
    }

    pub(crate) fn sources(&mut self, index: usize, kind: Type) -> Result<Vec<Slot>> {
        self.list(index)?.iter().map(|item| Ok(self.read(item, kind)?.slot)).collect()
    }

    pub(crate) fn address(&mut self, index: usize, mut space: Space) -> Result<Address> {
        let Operand::Address(parts) = self.operand(index)? else { return unknown() };
        let (base, offset) = match parts.first().map_or_else(unknown, Ok)? {
            Operand::Sum(base, offset) => (&**base, *offset),
            base => (base, 0),
        };
        if let Operand::Name(name) = base {
            space = self.layout.symbols.get(name).map_or(space, |symbol| symbol.0);
        }
        Ok(Address { base: self.read(base, Type::U64)?, offset, window: space.base() })
    }
}

fn special(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, "x"));
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
    Some(match name {
        "%tid" => Preset::Thread(axis),
        "%ntid" => Preset::Threads(axis),
        "%ctaid" => Preset::Block(axis),
        "%nctaid" => Preset::Blocks(axis),
        "%laneid" => Preset::Lane,
        "%warpid" => Preset::Warp,
        "%lanemask_lt" => Preset::LaneMask([true, false, false]),
        "%lanemask_le" => Preset::LaneMask([true, true, false]),
        "%lanemask_eq" => Preset::LaneMask([false, true, false]),
        "%lanemask_ge" => Preset::LaneMask([false, true, true]),
        "%lanemask_gt" => Preset::LaneMask([false, false, true]),
        "%dynamic_smem_size" => Preset::DynamicShared,
        "%cluster_ctarank" => Preset::Constant(0),
        "WARP_SZ" => Preset::Constant(LANES as u64),
        _ => return None,
    })
}
