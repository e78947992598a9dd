//! Turns each instruction into a closure. One that is unknown, or has an unknown modifier, is refused.

mod atomics;
mod collectives;
mod control;
mod conversions;
mod copies;
mod decoder;
mod floats;
mod formats;
mod integers;
mod layout;
mod loads;
mod matrices;
mod moves;
mod order;
mod synchronisation;
mod warpgroup;

use decoder::Decoder;
use layout::Layout;

use crate::{
    Result,
    machine::{Context, Flow, Kernel, Run, Source, Step},
    ptx::{Entry, Module},
};

/// The registers of a multiprocessor.
const REGISTER_FILE: u64 = 1 << 16;

pub(crate) fn decode(module: &Module, text: &str) -> Result<Vec<Kernel>> {
    let lines = Vec::from_iter(text.lines());
    let decode =
        |entry| kernel(module, entry, &lines).map_err(|error| format!("{}: {error}", entry.name));
    module.entries.iter().map(decode).collect()
}

fn kernel(module: &Module, entry: &Entry, lines: &[&str]) -> Result<Kernel> {
    let mut sources = Vec::new();
    for instruction in &entry.instructions {
        let (line, opcode) = (instruction.line, instruction.opcode.into());
        let text = Vec::from_iter(lines[line - 1].split_whitespace()).join(" ");
        sources.push(Source { line, text, opcode, targets: control::targets(entry, instruction)? });
    }
    // A kernel that runs off its end returns.
    let line = sources.last().map_or(0, |last| last.line);
    sources.push(Source { line, text: "}".into(), opcode: "ret".into(), targets: Vec::new() });
    let mut is_target = vec![false; sources.len()];
    sources.iter().flat_map(|source| &source.targets).for_each(|&target| is_target[target] = true);

    let (mut layout, mut steps) = (Layout::new(module, entry, &is_target), Vec::new());
    for (index, Source { line, text, .. }) in sources[..entry.instructions.len()].iter().enumerate()
    {
        let step = Decoder::new(&mut layout, index, module.target).step(meaning);
        steps.push(step.map_err(|error| format!("line {line} of the PTX: {error}: {text}"))?);
    }
    let run = Box::new(|_: &mut Context| Ok(Flow::Exit));
    steps.push(Step { run, guard: None, members: None, is_target: false, depth: 0, watch: None });
    let depths = order::depths(&sources, &steps);
    for (index, step) in steps.iter_mut().enumerate() {
        (step.is_target, step.depth) = (is_target[index], depths[index]);
    }

    let limit = |name| entry.limits.get(name).copied();
    let most = limit(".reqntid").or(limit(".maxntid"));
    let fitting = most.map(|threads| {
        (REGISTER_FILE / threads / limit(".minnctapersm").unwrap_or(1)).min(255) & !7
    });
    Ok(Kernel {
        name: entry.name.into(),
        steps,
        sources,
        slots: layout.slots,
        presets: layout.presets.into_iter().map(|(preset, slot)| (slot, preset)).collect(),
        parameters: layout.parameters,
        constants: layout.constants,
        static_shared: layout.static_shared,
        local: layout.local,
        threads: limit(".reqntid").unwrap_or(1) as u32..=most.unwrap_or(1024) as u32,
        registers: limit(".maxnreg").or(fitting).map(|count| count as u32),
    })
}

fn meaning(d: &mut Decoder) -> Result<Run> {
    match d.name {
        "bra" | "brx" | "ret" | "exit" | "trap" | "nanosleep" => control::decode(d),
        "mov" | "selp" | "cvta" | "isspacep" => moves::decode(d),
        "cvt" => conversions::decode(d),
        "ld" | "ldu" | "st" | "prefetch" | "createpolicy" => loads::decode(d),
        "atom" | "red" => atomics::decode(d),
        "shfl" | "vote" | "redux" | "match" | "elect" | "activemask" => collectives::decode(d),
        "bar" | "barrier" | "mbarrier" | "fence" | "membar" | "setmaxnreg" => {
            synchronisation::decode(d)
        }
        "cp" => copies::decode(d),
        "mma" | "ldmatrix" | "stmatrix" | "movmatrix" => matrices::decode(d),
        "wgmma" => warpgroup::decode(d),
        _ if d.kind(0)?.is_float() => floats::decode(d),
        _ => integers::decode(d),
    }
}
