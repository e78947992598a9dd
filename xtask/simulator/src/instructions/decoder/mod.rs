//! One instruction, as it is decoded. Here are its modifiers.

mod closures;
mod operands;

pub(super) use closures::{map, nothing, plain, run};
pub(super) use operands::Address;

use super::layout::Layout;
use crate::{
    Result,
    machine::{ALL, Guard, Run, Slot, Space, Step, Watch},
    ptx::{Instruction, Operand, Type},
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

pub(super) fn unknown<T>() -> Result<T> {
    Err("this instruction is not simulated".into())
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
}
