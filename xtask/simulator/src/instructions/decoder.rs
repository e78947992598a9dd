//! One instruction's modifiers and operands, and the ways to make a closure of them.

use std::slice;

use super::layout::{Layout, Register};
use crate::{
    Result,
    machine::{
        ALL, Context, Flow, Guard, LANES, Preset, Run, Slot, Space, Step, Value, Watch, lanewise,
    },
    ptx::{Instruction, Kind, Operand, Type},
};

pub(super) struct Decoder<'a, 'b> {
    pub(super) name: &'a str,
    /// Such as `sm_90a`.
    target: &'a str,
    instruction: &'a Instruction<'a>,
    index: usize,
    layout: &'b mut Layout<'a>,
    /// Those that nothing has asked for yet.
    modifiers: Vec<&'a str>,
    types: Vec<Type>,
    /// What the sources of 32-bit arithmetic are first extended from.
    pub(super) narrow: Option<Type>,
    /// These run first, and cannot block.
    preparations: Vec<Run>,
    members: Option<Slot>,
    /// Of the registers that some `wgmma` uses.
    reads: Vec<Slot>,
    writes: Vec<Slot>,
}

#[derive(Clone, Copy)]
pub(super) struct Address {
    base: Register,
    offset: u64,
    window: u64,
}

impl Address {
    /// Generic ones.
    #[inline]
    pub(super) fn get(&self, context: &Context) -> [u64; LANES] {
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

pub(super) fn unknown<T>() -> Result<T> {
    Err("this instruction is not simulated".into())
}

pub(super) fn run(
    work: impl Fn(&mut Context) -> Result<Flow> + Send + Sync + 'static,
) -> Result<Run> {
    Ok(Box::new(work))
}

/// For an instruction after which the next always follows.
pub(super) fn plain(
    work: impl Fn(&mut Context) -> Result<()> + Send + Sync + 'static,
) -> Result<Run> {
    run(move |context| work(context).map(|()| Flow::Next))
}

pub(super) fn nothing() -> Result<Run> {
    plain(|_| Ok(()))
}

/// Sets `target` in each lane to a function of three registers, which it need not all use.
pub(super) fn map<A: Value, B: Value, C: Value, R: Value>(
    target: Slot,
    [a, b, c]: [Slot; 3],
    function: impl Fn(A, B, C) -> R + Send + Sync + 'static,
) -> Result<Run> {
    plain(move |Context { warp, lanes, .. }| {
        let (a, b, c) = (warp.registers.get(a), warp.registers.get(b), warp.registers.get(c));
        warp.registers.set(target, *lanes, lanewise(|lane| function(a[lane], b[lane], c[lane])));
        Ok(())
    })
}

impl<'a, 'b> Decoder<'a, 'b> {
    pub(super) fn new(layout: &'b mut Layout<'a>, index: usize, target: &'a str) -> Self {
        let instruction = &layout.entry.instructions[index];
        let mut modifiers = Vec::from_iter(instruction.opcode.split('.'));
        let name = modifiers.remove(0);
        let types = modifiers.iter().copied().filter_map(Type::parse).collect();
        modifiers.retain(|word| Type::parse(word).is_none());
        let (narrow, preparations, members, reads, writes) = Default::default();
        Self {
            name,
            target,
            instruction,
            index,
            layout,
            modifiers,
            types,
            narrow,
            preparations,
            members,
            reads,
            writes,
        }
    }

    pub(super) fn step(mut self, meaning: fn(&mut Self) -> Result<Run>) -> Result<Step> {
        let guard = match self.instruction.guard {
            Some(Operand::Name(name)) => {
                Some(Guard { predicate: self.register(name)?.slot, flip: 0 })
            }
            Some(Operand::Not(name)) => {
                Some(Guard { predicate: self.register(name)?.slot, flip: ALL })
            }
            Some(_) => return unknown(),
            None => None,
        };
        let mut last = meaning(&mut self)?;
        ensure!(self.modifiers.is_empty(), "`.{}` is not simulated", self.modifiers.join("."));
        while let Some(first) = self.preparations.pop() {
            last = run(move |context| first(context).and_then(|_| last(context)))?;
        }
        self.layout.pass(self.index);
        let watch = match (self.name, &self.writes[..]) {
            ("wgmma", _) => None,
            ("mov", &[target]) => Some(Watch::Move { target, source: self.reads.pop() }),
            (_, []) if self.reads.is_empty() => None,
            _ => Some(Watch::Use { reads: self.reads, writes: self.writes }),
        };
        let (members, watch) = (self.members, watch.map(Box::new));
        Ok(Step { run: last, guard, members, is_target: false, depth: 0, watch })
    }

    /// Takes the modifier, if it is there.
    pub(super) fn flag(&mut self, modifier: &str) -> bool {
        self.choice(&[modifier]).is_some()
    }

    /// Takes the first modifier that is one of these.
    pub(super) fn choice(&mut self, options: &[&str]) -> Option<&'a str> {
        self.find(|word| options.contains(&word))
    }

    pub(super) fn find(&mut self, wanted: impl Fn(&str) -> bool) -> Option<&'a str> {
        let index = self.modifiers.iter().position(|word| wanted(word))?;
        Some(self.modifiers.remove(index))
    }

    /// Takes those that concern only caches and the order of memory, of which there is one here.
    pub(super) fn skip_hints(&mut self) {
        let hints = [
            "ca", "cg", "cs", "lu", "wb", "wt", "nc", "weak", "relaxed", "acquire", "release",
            "acq_rel", "sc", "cta", "cluster", "gpu", "sys",
        ];
        self.modifiers.retain(|word| {
            !hints.contains(word) && !word.starts_with("L1::") && !word.starts_with("L2::")
        });
    }

    /// Generic, unless a modifier names one.
    pub(super) fn space(&mut self) -> Space {
        let names = [
            "global",
            "shared",
            "shared::cta",
            "shared::cluster",
            "local",
            "param",
            "param::entry",
            "const",
        ];
        match self.choice(&names) {
            None | Some("global") => Space::Global,
            Some("local") => Space::Local,
            Some("const") => Space::Constants,
            Some("param" | "param::entry") => Space::Parameters,
            Some(_) => Space::Shared,
        }
    }

    /// Refuses the instruction in a module for a card before Hopper, as the driver would.
    pub(super) fn needs_hopper(&self, exactly: bool) -> Result<()> {
        let number = self.target.trim_matches(|letter: char| !letter.is_ascii_digit());
        let is_allowed = if exactly {
            self.target == "sm_90a"
        } else {
            number.parse().is_ok_and(|n: u32| n >= 90)
        };
        ensure!(is_allowed, "{} does not have this instruction", self.target);
        Ok(())
    }

    /// The type of this number among the modifiers.
    pub(super) fn kind(&self, index: usize) -> Result<Type> {
        self.types.get(index).copied().map_or_else(unknown, Ok)
    }

    pub(super) fn count(&self) -> usize {
        self.instruction.operands.len()
    }

    pub(super) fn operand(&self, index: usize) -> Result<&'a Operand<'a>> {
        self.instruction.operands.get(index).ok_or_else(|| "an operand is missing".into())
    }

    /// Those between braces, or else the one.
    pub(super) fn list(&self, index: usize) -> Result<&'a [Operand<'a>]> {
        Ok(match self.operand(index)? {
            Operand::List(items) => items,
            single => slice::from_ref(single),
        })
    }

    pub(super) fn is_predicate(&self, index: usize) -> bool {
        let Ok(Operand::Name(name)) = self.operand(index) else { return false };
        self.layout
            .resolve(self.instruction.scope, name)
            .is_some_and(|(_, kind)| kind == Type::PREDICATE)
    }

    pub(super) fn integer(&self, index: usize) -> Result<u32> {
        match self.operand(index)? {
            &Operand::Integer(value) => Ok(value as u32),
            other => Err(format!("{other:?} is not a constant")),
        }
    }

    /// The lanes in the mask that is this operand must meet at the instruction. With none, all must.
    pub(super) fn gather(&mut self, mask: Option<usize>) -> Result<Slot> {
        self.flag("sync");
        self.flag("aligned");
        let members = match mask {
            Some(index) => self.source(index, Type::U32)?,
            None => self.constant(ALL.into()),
        };
        self.members = Some(members);
        Ok(members)
    }

    pub(super) fn constant(&mut self, value: u64) -> Slot {
        self.layout.preset(Preset::Constant(value))
    }

    pub(super) fn carry(&mut self) -> Slot {
        self.layout.preset(Preset::Carry)
    }

    /// It has room for 64 bits, and lasts through this instruction.
    pub(super) fn scratch(&mut self) -> Slot {
        self.layout.allocate(true, Some(self.index))
    }

    /// A register that the closure from `make` fills before the instruction itself runs.
    pub(super) fn prepare(&mut self, make: impl FnOnce(Slot) -> Result<Run>) -> Result<Slot> {
        let scratch = self.scratch();
        self.preparations.push(make(scratch)?);
        Ok(scratch)
    }

    fn register(&mut self, name: &'a str) -> Result<Register> {
        self.layout
            .register(self.instruction.scope, name)
            .ok_or_else(|| format!("`{name}` is unknown"))
    }

    pub(super) fn written(&mut self, operand: &'a Operand) -> Result<Register> {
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

    pub(super) fn read(&mut self, operand: &'a Operand, kind: Type) -> Result<Register> {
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
    pub(super) fn target(&mut self) -> Result<Slot> {
        Ok(self.written(self.list(0)?.first().map_or_else(unknown, Ok)?)?.slot)
    }

    /// The predicate in `d|p`, or a register that nothing reads.
    pub(super) fn second_target(&mut self) -> Result<Slot> {
        Ok(self.written(self.list(0)?.get(1).unwrap_or(&Operand::Name("_")))?.slot)
    }

    pub(super) fn source(&mut self, index: usize, kind: Type) -> Result<Slot> {
        let slot = self.read(self.operand(index)?, kind)?.slot;
        let Some(narrow) = self.narrow.filter(|_| kind.bits == 32) else { return Ok(slot) };
        self.prepare(|to| {
            map(to, [slot; 3], move |a: u32, _: u32, _: u32| narrow.extend(a.into()) as u32)
        })
    }

    pub(super) fn targets(&mut self, index: usize) -> Result<Vec<Slot>> {
        self.list(index)?.iter().map(|item| Ok(self.written(item)?.slot)).collect()
    }

    pub(super) fn sources(&mut self, index: usize, kind: Type) -> Result<Vec<Slot>> {
        self.list(index)?.iter().map(|item| Ok(self.read(item, kind)?.slot)).collect()
    }

    pub(super) fn address(&mut self, index: usize, mut space: Space) -> Result<Address> {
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

    pub(super) fn unary<A: Value, R: Value>(
        &mut self,
        function: impl Fn(A) -> R + Send + Sync + 'static,
    ) -> Result<Run> {
        let a = self.source(1, A::TYPE)?;
        map(self.target()?, [a; 3], move |a, _: A, _: A| function(a))
    }

    pub(super) fn binary<A: Value, B: Value, R: Value>(
        &mut self,
        function: impl Fn(A, B) -> R + Send + Sync + 'static,
    ) -> Result<Run> {
        let [a, b] = [self.source(1, A::TYPE)?, self.source(2, B::TYPE)?];
        map(self.target()?, [a, b, b], move |a, b, _: B| function(a, b))
    }

    pub(super) fn ternary<A: Value, B: Value, C: Value, R: Value>(
        &mut self,
        function: impl Fn(A, B, C) -> R + Send + Sync + 'static,
    ) -> Result<Run> {
        let sources =
            [self.source(1, A::TYPE)?, self.source(2, B::TYPE)?, self.source(3, C::TYPE)?];
        map(self.target()?, sources, function)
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
