//! `kernel-gate`: what can be told of the CUDA kernels' speed without a card.
//!
//! A test of the engine runs on the simulator, which keeps the PTX that it was given and counts what the
//! kernels do. So the gate judges the very variants that a call gets.

mod machine_code;

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::machine_code::{Loop, MachineCode};
use crate::{
    ci::UNOPTIMISED,
    shell::{self, cargo},
    simulate::Simulator,
};

/// A test, and what is asked of the kernels that it launches.
struct Gate {
    arch: &'static str,
    test: &'static str,
    kernels: &'static [Kernel],
}

/// No kernel may spill, get a note of lost speed, have a bank conflict in a loop that multiplies
/// matrices, or add floats in an order that could change.
struct Kernel {
    entry: &'static str,
    /// The matrix instructions of its unmasked loop, which shows that the loop was found.
    products: usize,
    length: Length,
}

/// The bound on an unmasked loop.
enum Length {
    Any,
    /// At least one in so many of all its instructions is a product.
    PerProduct(usize),
    /// Its shortest way is at most 1.2 times that of FlashAttention 4 for the same work, which is this.
    /// docs/hopper.md says how that was counted.
    NearFlashAttention(usize),
}

const fn kernel(entry: &'static str, products: usize, length: Length) -> Kernel {
    Kernel { entry, products, length }
}

const HEADS_OF_64: &[Kernel] =
    &[kernel("attend", 128, Length::Any), kernel("differentiate", 320, Length::Any)];
const HEADS_OF_128: &[Kernel] = &[
    kernel("attend", 256, Length::PerProduct(5)),
    kernel("differentiate", 320, Length::PerProduct(5)),
];

const HOPPER_64: &[Kernel] = &[
    kernel("wgmma_attend", 12, Length::NearFlashAttention(429)),
    kernel("wgmma_differentiate", 40, Length::NearFlashAttention(587)),
];
const HOPPER_128: &[Kernel] = &[
    kernel("wgmma_attend", 16, Length::NearFlashAttention(467)),
    kernel("wgmma_differentiate", 32, Length::NearFlashAttention(372)),
];
const HOPPER_SOFTCAP: &[Kernel] =
    &[kernel("wgmma_attend", 16, Length::Any), kernel("wgmma_differentiate", 32, Length::Any)];

const GATES: &[Gate] = &[
    Gate { arch: "sm_80", test: "cuda::short::heads_of_64", kernels: HEADS_OF_64 },
    Gate { arch: "sm_80", test: "cuda::short::heads_of_128", kernels: HEADS_OF_128 },
    Gate { arch: "sm_90", test: "cuda::short::heads_of_64", kernels: HEADS_OF_64 },
    Gate { arch: "sm_90", test: "cuda::short::heads_of_128", kernels: HEADS_OF_128 },
    Gate { arch: "sm_90", test: "gated::heads_of_64", kernels: HOPPER_64 },
    Gate { arch: "sm_90", test: "gated::heads_of_128", kernels: HOPPER_128 },
    Gate { arch: "sm_90", test: "gated::a_softcap", kernels: HOPPER_SOFTCAP },
];

pub(crate) fn run() -> Result<()> {
    let tests = "test --locked -p ring-attention-engine --features cuda-kernels --lib";
    check(&Simulator::build()?, &format!("{UNOPTIMISED} {tests}"))
}

/// `tests` are the words with which cargo runs the engine's tests. It prints the figures of every kernel,
/// even after one has failed.
pub(crate) fn check(simulator: &Simulator, tests: &str) -> Result<()> {
    let (mut faults, mut tools) = (Vec::new(), None);
    for Gate { arch, test, kernels } in GATES {
        let folder = tempfile::tempdir()?;
        let log = folder.path().join("launches");
        let mut command = cargo(&format!("--quiet {tests} -- --ignored {test}"));
        command.env("SIMULATOR_PTX", folder.path()).env("SIMULATOR_LOG", &log);
        shell::run(simulator.lend(&mut command, arch)?)?;
        let launches =
            fs::read_to_string(log).with_context(|| format!("{test} launched nothing"))?;
        let launches: Vec<Value> =
            launches.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;

        for kernel in *kernels {
            let name = format!("{} in {test}, for {arch}", kernel.entry);
            let modules = modules_with(folder.path(), kernel.entry)?;
            ensure!(!modules.is_empty(), "there is no {name}");
            for module in modules {
                let tools = match &tools {
                    Some(tools) => tools,
                    None => &*tools.insert(machine_code::tools(&fs::read_to_string(&module)?)?),
                };
                let code = MachineCode::assemble(tools, &module)?;
                let Loop { shortest, whole, products } = code.main_loop;
                println!(
                    "{name}: {} registers, {} bytes spilled; the unmasked loop has {products} matrix \
                     instructions among {whole}, or {shortest} on the shortest way",
                    code.registers, code.spilled
                );
                let found = kernel.faults_in(&code).into_iter().chain(kernel.faults_of(&launches)?);
                faults.extend(found.map(|fault| format!("{name} {fault}")));
            }
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

fn modules_with(folder: &Path, entry: &str) -> Result<Vec<std::path::PathBuf>> {
    let mut modules = Vec::new();
    for file in fs::read_dir(folder)? {
        let path = file?.path();
        let is_ptx = path.extension().is_some_and(|it| it == "ptx");
        if is_ptx && fs::read_to_string(&path)?.contains(&format!(".entry {entry}(")) {
            modules.push(path);
        }
    }
    Ok(modules)
}

impl Kernel {
    fn faults_in(&self, code: &MachineCode) -> Vec<String> {
        let Loop { shortest, whole, products } = code.main_loop;
        let mut faults: Vec<_> =
            code.notes.iter().map(|note| format!("gets the note {note}")).collect();
        if code.spilled > 0 {
            faults.push(format!("spills {} bytes", code.spilled));
        }
        if products != self.products {
            faults.push(format!(
                "has {products} matrix instructions in its loop, not {}",
                self.products
            ));
        }
        let (length, most) = match self.length {
            Length::Any => (whole, usize::MAX),
            Length::PerProduct(each) => (whole, each * products),
            Length::NearFlashAttention(theirs) => (shortest, theirs * 6 / 5),
        };
        if length > most {
            faults.push(format!("has a loop of {length} instructions, past {most}"));
        }
        faults
    }

    /// From the simulator's log.
    fn faults_of(&self, launches: &[Value]) -> Result<Vec<String>> {
        let count = |of: &Value, field: &str| {
            of[field].as_u64().with_context(|| format!("no {field} in {of}"))
        };
        let (mut products, mut conflicts, mut unordered) = (0, 0, 0);
        for launch in launches.iter().filter(|launch| launch["kernel"] == self.entry) {
            unordered += count(launch, "unordered_sums")?;
            for each in launch["loops"].as_array().into_iter().flatten() {
                let matrix = count(each, "matrix")?;
                products += matrix;
                conflicts += if matrix > 0 { count(each, "conflicts")? } else { 0 };
            }
        }
        let faults = [
            (products == 0).then(|| "ran no loop that multiplies matrices".into()),
            (conflicts > 0).then(|| format!("has {conflicts} bank conflicts in its main loops")),
            (unordered > 0).then(|| format!("makes {unordered} additions in no fixed order")),
        ];
        Ok(faults.into_iter().flatten().collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_loop_may_be_a_fifth_longer_than_that_of_flash_attention() {
        let faults = |shortest| {
            let main_loop = Loop { shortest, whole: 900, products: 16 };
            let code = MachineCode { registers: 168, spilled: 0, notes: Vec::new(), main_loop };
            kernel("attend", 16, Length::NearFlashAttention(100)).faults_in(&code).len()
        };
        assert_eq!([faults(120), faults(121)], [0, 1]);
    }

    #[test]
    fn each_fault_is_reported() {
        let kernel = kernel("attend", 10, Length::PerProduct(5));
        let code = |spilled, whole, products, notes| {
            let main_loop = Loop { shortest: 20, whole, products };
            kernel.faults_in(&MachineCode { registers: 255, spilled, notes, main_loop }).len()
        };
        assert_eq!(
            [code(0, 50, 10, vec![]), code(4, 50, 10, vec![]), code(0, 51, 10, vec![])],
            [0, 1, 1]
        );
        assert_eq!([code(0, 50, 11, vec![]), code(0, 50, 10, vec!["C7514".into()])], [1, 1]);

        let run = |matrix, conflicts, unordered| {
            let loops = [
                json!({"matrix": matrix, "conflicts": conflicts}),
                json!({"matrix": 0, "conflicts": 9}),
            ];
            let launch = json!({"kernel": "attend", "unordered_sums": unordered, "loops": loops});
            kernel.faults_of(&[launch]).unwrap().len()
        };
        assert_eq!([run(5, 0, 0), run(0, 0, 0), run(5, 1, 0), run(5, 0, 1)], [0, 1, 1, 1]);
    }
}
