//! The line that each launch adds to the file `SIMULATOR_LOG`.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    fs::OpenOptions,
    io::Write,
};

use serde_json::{Value, json};

use crate::{
    breach,
    machine::{Counts, Kernel, Launch},
};

/// Whether a layout or a protocol of the instruction could be misread. A bulk copy with no tensor map
/// has none: it takes bytes in their order.
fn has_form(opcode: &str) -> bool {
    let is_plain = opcode.starts_with("cp.")
        && opcode.contains(".bulk.")
        && opcode.contains("shared")
        && !opcode.contains("tensor");
    !is_plain
        && ["mma.", "ldmatrix.", "stmatrix.", "movmatrix.", "wgmma.", "cp.", "mbarrier."]
            .iter()
            .any(|start| opcode.starts_with(start))
}

pub(crate) fn append(path: &OsStr, kernel: &Kernel, launch: &Launch, counts: &Counts) {
    let mut opcodes = BTreeMap::<&str, u64>::new();
    for (source, &count) in
        kernel.sources.iter().zip(&counts.executed).filter(|(_, count)| **count > 0)
    {
        *opcodes.entry(&source.opcode).or_default() += count;
    }
    // With no clusters, the three names of shared memory are one.
    let forms = opcodes
        .keys()
        .filter(|opcode| has_form(opcode))
        .map(|opcode| opcode.replace("::cta", "").replace("::cluster", ""));
    let forms: BTreeSet<_> = forms.chain(counts.forms.values().cloned()).collect();
    let conflicts = (0..kernel.steps.len()).filter(|&step| counts.conflicts[step] > 0).map(|step| {
        let (source, executed) = (&kernel.sources[step], counts.executed[step]);
        json!({"line": source.line, "text": source.text, "executed": executed, "conflicts": counts.conflicts[step]})
    });
    let line = json!({
        "kernel": kernel.name,
        "grid": launch.grid,
        "block": launch.block,
        "shared": kernel.static_shared + launch.shared,
        "instructions": counts.executed.iter().sum::<u64>(),
        "opcodes": opcodes,
        "bank_conflicts": counts.conflicts.iter().sum::<u64>(),
        "conflicts": Vec::from_iter(conflicts),
        "loops": loops(kernel, counts),
        "unordered_sums": counts.unordered_sums,
        "forms": forms,
    });
    // One write keeps the lines of several ranks apart.
    let file = OpenOptions::new().create(true).append(true).open(path);
    let written = file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
    written.unwrap_or_else(|error| breach(&format!("cannot write {}: {error}", path.display())));
}

/// Each runs from the target of a backward branch to the last such branch.
fn loops(kernel: &Kernel, counts: &Counts) -> Vec<Value> {
    let mut ends = BTreeMap::new();
    for (step, source) in kernel.sources.iter().enumerate() {
        ends.extend(
            source.targets.iter().filter(|&&target| target <= step).map(|&target| (target, step)),
        );
    }
    let describe = |(first, last): (usize, usize)| {
        let products = (first..=last).filter(|&step| {
            ["mma.", "wgmma.mma"].iter().any(|start| kernel.sources[step].opcode.starts_with(start))
        });
        json!({
            "first_line": kernel.sources[first].line,
            "last_line": kernel.sources[last].line,
            "iterations": counts.executed[first],
            "instructions": counts.executed[first..=last].iter().sum::<u64>(),
            "matrix": products.map(|step| counts.executed[step]).sum::<u64>(),
            "conflicts": counts.conflicts[first..=last].iter().sum::<u64>(),
        })
    };
    ends.into_iter().filter(|&(first, _)| counts.executed[first] > 0).map(describe).collect()
}
