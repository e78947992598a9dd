//! Where a kernel's variables lie, and which rows its registers take.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use crate::{
    machine::{Preset, SHARED_START, Slot, Space},
    ptx::{Entry, Instruction, Module, Operand, Type},
};

/// A register, by the scope that declares it.
type Name<'a> = (usize, &'a str);

pub(super) struct Layout<'a> {
    pub(super) entry: &'a Entry<'a>,
    /// What `mov` gives for the name of each variable.
    pub(super) symbols: HashMap<&'a str, (Space, u64)>,
    pub(super) parameters: Vec<Range<usize>>,
    pub(super) constants: Vec<u8>,
    pub(super) static_shared: usize,
    pub(super) local: usize,
    pub(super) slots: usize,
    pub(super) presets: HashMap<Preset, Slot>,
    registers: HashMap<Name<'a>, Slot>,
    /// The last use of each register that lives within straight code. PTX has thousands of these, and
    /// reusing their rows keeps a warp within the processor's cache.
    last_uses: HashMap<Name<'a>, usize>,
    /// Rows that come free after each instruction, with whether they are pairs.
    expiring: Vec<Vec<(Slot, bool)>>,
    /// Single rows, and pairs.
    free: [Vec<Slot>; 2],
    /// Those that a `wgmma` uses, or that are moved to or from such a one.
    watched: HashSet<Name<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Register {
    pub(super) slot: Slot,
    pub(super) is_wide: bool,
    pub(super) is_watched: bool,
}

impl<'a> Layout<'a> {
    pub(super) fn new(module: &'a Module, entry: &'a Entry, is_target: &[bool]) -> Self {
        let mut layout = Self {
            entry,
            symbols: HashMap::new(),
            parameters: Vec::new(),
            constants: Vec::new(),
            static_shared: 0,
            local: 0,
            slots: 0,
            presets: HashMap::new(),
            registers: HashMap::new(),
            last_uses: HashMap::new(),
            expiring: vec![Vec::new(); entry.instructions.len()],
            free: Default::default(),
            watched: HashSet::new(),
        };
        layout.place_variables(module);
        layout.find_watched();
        layout.find_last_uses(is_target);
        layout
    }

    fn place_variables(&mut self, module: &'a Module) {
        let mut used = HashSet::new();
        for operand in self.entry.instructions.iter().flat_map(|instruction| &instruction.operands)
        {
            each_name(operand, &mut |name| used.extend([name]));
        }
        let of_module = module.variables.iter().filter(|variable| used.contains(variable.name));
        let mut variables = Vec::from_iter(self.entry.variables.iter().chain(of_module));
        variables.sort_by_key(|variable| variable.size.is_none());
        let (mut parameters, mut constants) = (0, 0);
        for variable in variables {
            let (end, space, origin) = match variable.space {
                "param" => (&mut parameters, Space::Parameters, 0),
                "shared" => (&mut self.static_shared, Space::Shared, SHARED_START as u64),
                "local" => (&mut self.local, Space::Local, 0),
                "const" => (&mut constants, Space::Constants, 0),
                _ => (&mut constants, Space::Global, Space::Constants.base()),
            };
            let start = end.next_multiple_of(variable.alignment);
            *end = start + variable.size.unwrap_or(variable.initial.len());
            self.symbols.insert(variable.name, (space, origin + start as u64));
            if space == Space::Parameters {
                self.parameters.push(start..*end);
            } else if matches!(space, Space::Constants | Space::Global) {
                self.constants.resize(*end, 0);
                self.constants[start..][..variable.initial.len()]
                    .copy_from_slice(&variable.initial);
            }
        }
    }

    pub(super) fn resolve(&self, scope: usize, name: &'a str) -> Option<(Name<'a>, Type)> {
        self.entry
            .visible(scope)
            .find_map(|(number, scope)| Some(((number, name), scope.register(name)?)))
    }

    fn names(&self, instruction: &Instruction, operands: &[Operand<'a>]) -> Vec<Name<'a>> {
        let mut names = Vec::new();
        let mut add =
            |name| names.extend(self.resolve(instruction.scope, name).map(|found| found.0));
        operands.iter().for_each(|operand| each_name(operand, &mut add));
        names
    }

    fn find_watched(&mut self) {
        let mut moves = Vec::new();
        for instruction @ Instruction { opcode, operands, .. } in &self.entry.instructions {
            if opcode.starts_with("wgmma.mma_async") {
                let lists =
                    operands.iter().take_while(|operand| matches!(operand, Operand::List(_)));
                self.watched.extend(self.names(instruction, &operands[..lists.count()]));
            } else if let (true, [Operand::Name(_), Operand::Name(_)]) =
                (opcode.starts_with("mov."), &operands[..])
            {
                moves.push(self.names(instruction, operands));
            }
        }
        loop {
            let is_linked =
                |ends: &mut Vec<Name>| ends.iter().any(|end| self.watched.contains(end));
            let linked = Vec::from_iter(moves.extract_if(.., is_linked).flatten());
            if linked.is_empty() {
                return;
            }
            self.watched.extend(linked);
        }
    }

    fn find_last_uses(&mut self, is_target: &[bool]) {
        // For each register, the stretch of straight code that sets it, if it is used in no other.
        let (mut homes, mut stretch) = (HashMap::new(), 0);
        for (index, instruction) in self.entry.instructions.iter().enumerate() {
            stretch += usize::from(is_target[index]);
            let (first, rest) = instruction.operands.split_at(instruction.operands.len().min(1));
            let sets = instruction.guard.is_none() && !matches!(first, [Operand::Address(_)]);
            for (operands, sets) in
                [(instruction.guard.as_slice(), false), (rest, false), (first, sets)]
            {
                for name in self.names(instruction, operands) {
                    let home = homes.entry(name).or_insert(sets.then_some(stretch));
                    home.take_if(|home| *home != stretch);
                    self.last_uses.insert(name, index);
                }
            }
        }
        self.last_uses.retain(|name, _| homes[name].is_some() && !self.watched.contains(name));
    }

    /// Rows that are free again after the instruction `until`, if there is one.
    pub(super) fn allocate(&mut self, is_wide: bool, until: Option<usize>) -> Slot {
        let reused = until.and_then(|_| self.free[usize::from(is_wide)].pop());
        let slot = reused.unwrap_or(self.slots);
        self.slots = self.slots.max(slot + 1 + usize::from(is_wide));
        until.into_iter().for_each(|until| self.expiring[until].push((slot, is_wide)));
        slot
    }

    pub(super) fn pass(&mut self, instruction: usize) {
        for (slot, is_wide) in self.expiring[instruction].drain(..) {
            self.free[usize::from(is_wide)].push(slot);
        }
    }

    pub(super) fn register(&mut self, scope: usize, name: &'a str) -> Option<Register> {
        let (name, kind) = self.resolve(scope, name)?;
        let is_wide = kind.bits == 64;
        let known = self.registers.get(&name).copied();
        let slot =
            known.unwrap_or_else(|| self.allocate(is_wide, self.last_uses.get(&name).copied()));
        self.registers.insert(name, slot);
        Some(Register { slot, is_wide, is_watched: self.watched.contains(&name) })
    }

    pub(super) fn preset(&mut self, preset: Preset) -> Slot {
        let slot = self.presets.get(&preset).copied().unwrap_or_else(|| self.allocate(true, None));
        self.presets.insert(preset, slot);
        slot
    }
}

fn each_name<'a>(operand: &Operand<'a>, visit: &mut dyn FnMut(&'a str)) {
    match operand {
        Operand::Name(name) | Operand::Not(name) => visit(name),
        Operand::Sum(first, _) => each_name(first, visit),
        Operand::List(items) | Operand::Address(items) => {
            items.iter().for_each(|item| each_name(item, visit))
        }
        Operand::Integer(_) | Operand::Bits(_) | Operand::Decimal(_) => {}
    }
}
