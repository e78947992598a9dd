//! PTX as a tree, before any instruction has a meaning.

mod lexer;
mod parser;
mod types;

use std::collections::HashMap;

pub(crate) use parser::parse;
pub(crate) use types::{Kind, Type};

#[derive(Default)]
pub(crate) struct Module<'a> {
    /// Such as `sm_90a`.
    pub(crate) target: &'a str,
    pub(crate) variables: Vec<Variable<'a>>,
    pub(crate) entries: Vec<Entry<'a>>,
}

#[derive(Default)]
pub(crate) struct Entry<'a> {
    pub(crate) name: &'a str,
    /// Its parameters come first.
    pub(crate) variables: Vec<Variable<'a>>,
    /// Directives such as `.maxntid`, with the product of their numbers.
    pub(crate) limits: HashMap<&'a str, u64>,
    pub(crate) scopes: Vec<Scope<'a>>,
    pub(crate) instructions: Vec<Instruction<'a>>,
}

pub(crate) struct Variable<'a> {
    pub(crate) name: &'a str,
    /// Such as `shared`.
    pub(crate) space: &'a str,
    pub(crate) alignment: usize,
    /// Dynamic shared memory has none.
    pub(crate) size: Option<usize>,
    pub(crate) initial: Vec<u8>,
}

/// What is declared between two braces.
#[derive(Default)]
pub(crate) struct Scope<'a> {
    pub(crate) parent: Option<usize>,
    pub(crate) registers: HashMap<&'a str, Type>,
    /// By their prefix, the registers that are declared as `%r<100>`.
    pub(crate) families: HashMap<&'a str, Type>,
    /// The instruction that follows each.
    pub(crate) labels: HashMap<&'a str, usize>,
    /// The tables of indirect branches.
    pub(crate) tables: HashMap<&'a str, Vec<&'a str>>,
}

pub(crate) struct Instruction<'a> {
    pub(crate) line: usize,
    pub(crate) scope: usize,
    pub(crate) guard: Option<Operand<'a>>,
    /// With all its modifiers.
    pub(crate) opcode: &'a str,
    pub(crate) operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub(crate) enum Operand<'a> {
    Name(&'a str),
    /// `!p`
    Not(&'a str),
    Integer(u64),
    /// A float in hexadecimal.
    Bits(u64),
    Decimal(f64),
    /// `name+4`
    Sum(Box<Operand<'a>>, u64),
    /// `{a, b}`, or `d|p`
    List(Vec<Operand<'a>>),
    /// `[a]`, or `[map, {x, y}]`
    Address(Vec<Operand<'a>>),
}

impl<'a> Entry<'a> {
    /// The scope of this number and those around it, each with its number.
    pub(crate) fn visible(&self, scope: usize) -> impl Iterator<Item = (usize, &Scope<'a>)> {
        let numbers = std::iter::successors(Some(scope), |&scope| self.scopes[scope].parent);
        numbers.map(|number| (number, &self.scopes[number]))
    }
}

impl Scope<'_> {
    pub(crate) fn register(&self, name: &str) -> Option<Type> {
        let prefix = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let numbered = || self.families.get(prefix).filter(|_| prefix != name);
        self.registers.get(name).or_else(numbered).copied()
    }
}
