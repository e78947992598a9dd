//! What `ptxas` makes of a module of PTX.

use std::{
    collections::{HashMap, VecDeque},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::shell;

pub(super) struct MachineCode {
    pub(super) registers: usize,
    /// The bytes that are stored to local memory, or kept there.
    pub(super) spilled: usize,
    /// Those of its notes that tell of lost speed.
    pub(super) notes: Vec<String>,
    pub(super) main_loop: Loop,
}

/// The shortest way round a loop that multiplies matrices. That is the one for tiles with no mask.
#[derive(Debug, PartialEq)]
pub(super) struct Loop {
    /// The instructions on that way.
    pub(super) shortest: usize,
    /// All those from its first to its last, with the ones that a branch can skip.
    pub(super) whole: usize,
    /// The matrix instructions among all those.
    pub(super) products: usize,
}

/// The folder with `ptxas` and `nvdisasm` of the release that wrote the `ptx`, as NVRTC would use.
pub(super) fn tools(ptx: &str) -> Result<PathBuf> {
    let release = ptx.split("release ").nth(1).and_then(|rest| rest.split(',').next());
    let release = release.context("the PTX does not name its compiler")?;
    let packages =
        format!("--no-deps nvidia-cuda-nvcc=={release}.* nvidia-cuda-nvdisasm=={release}.*");
    let python = shell::python_with("ptxas-venv", &packages)?;
    let find = "import nvidia.cu13 as n; print(list(n.__path__)[0] + '/bin', end='')";
    Ok(shell::output(shell::command(python, "-c").arg(find))?.into())
}

impl MachineCode {
    /// `module` must have one kernel.
    pub(super) fn assemble(tools: &Path, module: &Path) -> Result<Self> {
        let (ptx, cubin) = (fs::read_to_string(module)?, module.with_extension("cubin"));
        let target = ptx.lines().find_map(|line| line.strip_prefix(".target "));
        let words = format!("-v -arch={} -o", target.context("the PTX has no target")?);
        let output =
            shell::command(tools.join("ptxas"), &words).arg(&cubin).arg(module).output()?;
        let log = String::from_utf8(output.stderr)?;
        ensure!(output.status.success(), "ptxas ended with {}: {log}", output.status);
        let figure = |unit: &str| {
            let before = log.split_once(unit).and_then(|(before, _)| before.rsplit(' ').next());
            before
                .and_then(|word| word.parse::<usize>().ok())
                .with_context(|| format!("no{unit} in {log}"))
        };
        let listing = shell::output(shell::command(tools.join("nvdisasm"), "-c").arg(cubin))?;
        Ok(Self {
            registers: figure(" registers")?,
            spilled: figure(" bytes spill stores")?.max(figure(" bytes stack frame")?),
            notes: log.lines().filter(|line| line.contains("(C75")).map(Into::into).collect(),
            main_loop: Listing::parse(&listing)
                .main_loop()
                .context("no loop multiplies matrices")?,
        })
    }
}

struct Listing<'a> {
    instructions: Vec<&'a str>,
    labels: HashMap<&'a str, usize>,
}

impl<'a> Listing<'a> {
    fn parse(text: &'a str) -> Self {
        let (mut instructions, mut labels) = (Vec::new(), HashMap::new());
        for line in text.lines().map(str::trim) {
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label, instructions.len());
            } else if let Some((_, rest)) =
                line.strip_prefix("/*").and_then(|it| it.split_once("*/"))
            {
                instructions.push(rest.trim());
            }
        }
        Self { instructions, labels }
    }

    fn opcode(&self, at: usize) -> &'a str {
        let mut words = self.instructions[at].split([' ', '.']);
        words.find(|word| !word.starts_with('@')).unwrap_or_default()
    }

    fn is_product(&self, at: usize) -> bool {
        matches!(self.opcode(at), "HMMA" | "HGMMA")
    }

    /// The instructions that can come next.
    fn after(&self, at: usize) -> impl Iterator<Item = usize> {
        let text = self.instructions[at];
        let label = text.split(['(', ')']).nth(1).filter(|_| self.opcode(at) == "BRA");
        // With a predicate, or a condition among its operands, these go on too.
        let ends = ["BRA `", "EXIT", "BPT", "RET"].iter().any(|start| text.starts_with(start));
        let next = Some(at + 1).filter(|&next| !ends && next < self.instructions.len());
        label.and_then(|label| self.labels.get(label).copied()).into_iter().chain(next)
    }

    /// The shortest way from an instruction back to itself.
    fn cycle(&self, start: usize) -> Option<Vec<usize>> {
        let (mut before, mut queue) =
            (vec![None; self.instructions.len()], VecDeque::from([start]));
        while before[start].is_none() {
            let at = queue.pop_front()?;
            for next in self.after(at) {
                if before[next].is_none() {
                    before[next] = Some(at);
                    queue.push_back(next);
                }
            }
        }
        Some(
            std::iter::successors(Some(start), |&at| before[at].filter(|&it| it != start))
                .collect(),
        )
    }

    fn main_loop(&self) -> Option<Loop> {
        let products = (0..self.instructions.len()).filter(|&at| self.is_product(at));
        let cycle = products.filter_map(|at| self.cycle(at)).min_by_key(Vec::len)?;
        let whole = *cycle.iter().min()?..cycle.iter().max()? + 1;
        let products = whole.clone().filter(|&at| self.is_product(at)).count();
        Some(Loop { shortest: cycle.len(), whole: whole.len(), products })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_main_loop_is_the_shortest_that_has_products() {
        let lines = "\
            .L_0:|HMMA.16816.F32 R0, R4|FSEL R1|FSEL R2|FSEL R3|FSEL R4|FSEL R5|@P0 BRA `(.L_0)|\
            .L_1:|HMMA.16816.F32 R0, R4|@!P1 BRA `(.L_2)|FMUL R1|.L_2:|HMMA.16816.F32 R8, R4|@P2 EXIT|\
            BRA `(.L_1)|.L_3:|BRA `(.L_3)";
        let line = |it: &str| {
            if it.ends_with(':') { format!("{it}\n") } else { format!("  /*0010*/  {it} ;\n") }
        };
        let text: String = lines.split('|').map(line).collect();
        assert_eq!(
            Listing::parse(&text).main_loop(),
            Some(Loop { shortest: 5, whole: 6, products: 2 })
        );
        assert_eq!(Listing::parse("/*0000*/ HMMA R0 ;\n/*0010*/ EXIT ;").main_loop(), None);
    }
}
