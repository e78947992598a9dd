//! Branches, and the ways to stop.

use super::decoder::{Decoder, run, unknown};
use crate::{
    Result,
    machine::{Flow, Run},
    ptx::{Entry, Instruction, Operand, Type},
};

/// The instructions that this one may branch to.
pub(super) fn targets(entry: &Entry, instruction: &Instruction) -> Result<Vec<usize>> {
    let scopes = || entry.visible(instruction.scope).map(|(_, scope)| scope);
    let labels = match (instruction.opcode.get(..3), &instruction.operands[..]) {
        (Some("bra"), &[Operand::Name(label)]) => vec![label],
        (Some("brx"), [_, Operand::Name(table)]) => {
            scopes().find_map(|scope| scope.tables.get(table)).cloned().unwrap_or(vec![table])
        }
        _ => Vec::new(),
    };
    let find = |label| {
        let found = scopes().find_map(|scope| scope.labels.get(label));
        found
            .copied()
            .ok_or_else(|| format!("line {}: there is no label {label}", instruction.line))
    };
    labels.into_iter().map(find).collect()
}

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    d.flag("uni");
    let name = d.name;
    match name {
        "bra" => run(|_| Ok(Flow::Jump)),
        "brx" if d.flag("idx") => {
            let index = d.source(0, Type::U32)?;
            run(move |_| Ok(Flow::Switch(index)))
        }
        "ret" | "exit" => run(|_| Ok(Flow::Exit)),
        "trap" => run(|_| Ok(Flow::Trap)),
        "nanosleep" => run(|_| Ok(Flow::Polled)),
        _ => unknown(),
    }
}
