//! Errors planted in right results.

use std::sync::Arc;

use clap::Parser;
use ring_attention_engine::{
    Rank,
    comm_core::{Communicator, conformance::on_each_rank},
};

use super::checker::Checker;
use crate::{
    array::Array,
    bench::Random,
    command::{Command, Program},
    device::DeviceName,
    failure::Result,
    job::{self, Results},
    problem::{Operand, Positions, Problem, Selection, Source},
};

/// A job of `bench` on two ranks, with any further operands.
fn problem(flags: &str, operands: &[(Operand, [usize; 4])]) -> Problem {
    let line = format!("ring-attention bench --backward --layout zigzag {flags}");
    let Command::Bench(flags) = Program::parse_from(line.split_whitespace()).command else {
        panic!("the command is bench")
    };
    let mut problem = flags.problem().unwrap();
    for &(operand, shape) in operands {
        problem.add(operand);
        problem.operands.get_mut(&operand).unwrap().shape = shape;
    }
    problem
}

/// Random data, with each value of q and k changed.
struct Changed<'a>(Random<'a>, fn(f64) -> f64);

impl Source for Changed<'_> {
    fn rows(&self, operand: Operand, selection: &Selection) -> Result<Array> {
        let mut array = self.0.rows(operand, selection)?;
        if matches!(operand, Operand::Q | Operand::K) {
            change(&mut array, |_, value| self.1(value));
        }
        Ok(array)
    }
}

fn change(array: &mut Array, new: impl Fn(usize, f64) -> f64) {
    let values: Vec<_> = array.all_values().enumerate().map(|(at, value)| new(at, value)).collect();
    array.dtype.encode(values.into_iter(), &mut array.bytes);
}

fn result<'a>(results: &'a mut Results, name: &str) -> &'a mut Array {
    let mut gradients = results.gradients.iter_mut();
    match name.strip_prefix("grad_") {
        Some(of) => gradients.find(|(operand, _)| operand.name() == of).unwrap().1,
        None if name == "lse" => results.lse.as_mut().unwrap(),
        None => &mut results.out,
    }
}

/// A change to each value of the result of this name, by its place in rank 1's part.
struct Plant {
    name: &'static str,
    new: fn(usize, f64) -> f64,
    /// What the failure must say.
    words: &'static str,
}

/// Asserts that the engine's results pass, and that with each planted error both ranks fail.
fn assert_found(problem: Problem, logits: fn(f64) -> f64, plants: Vec<Plant>) {
    let shared = Arc::new((problem, plants));
    // How small an error can be found depends on the arithmetic, so that is the same on every machine.
    let engines = Rank::builder().threads(1).f32_products(true).build_local(2).unwrap();
    on_each_rank(engines, move |engine| {
        let (engine, (problem, plants)) = (&engine, &*shared);
        let source = &Changed(Random(problem), logits);
        let attention = engine.prepare(problem.sequence()).unwrap();
        let cpu = DeviceName::Cpu.open(engine).unwrap();
        let job = job::load(problem, source, &attention, &cpu).unwrap();
        let mut results = job.compute().unwrap().into_results().unwrap();
        let positions = &Positions::new(&attention);
        let check = |results: &Results| {
            Checker { engine, positions, problem, sequence: &problem.sequence(), source, results }
                .check()
        };
        check(&results).unwrap();
        for Plant { name, new, words } in plants {
            let right = result(&mut results, name).bytes.clone();
            if engine.rank() == 1 {
                change(result(&mut results, name), new);
            }
            let text = check(&results).err().map(|failure| failure.to_string()).unwrap_or_default();
            assert!(text.contains(words), "{name} of {}: {text:?}", problem.describe());
            result(&mut results, name).bytes = right;
        }
    });
}

fn in_each(names: &[&'static str], new: fn(usize, f64) -> f64) -> Vec<Plant> {
    names.iter().map(|&name| Plant { name, new, words: name }).collect()
}

const ALL: [&str; 7] = ["out", "lse", "grad_q", "grad_k", "grad_v", "grad_sinks", "grad_bias"];
const SMALL: &str = "--batch 2 --heads 4 --kv-heads 2 --head-dim 8 --tokens 20 --sinks --causal";

#[test]
fn a_small_error_in_any_result_fails_in_every_dtype_and_under_dropout() {
    let operands = [(Operand::Bias, [2, 4, 20, 20]), (Operand::GradLse, [2, 4, 20, 1])];
    for flags in ["", "--dropout 0.3 --seed 5", "--softcap 2 --alibi --window-left 9"] {
        let job = |dtype| problem(&format!("{SMALL} --dtype {dtype} {flags}"), &operands);
        assert_found(job("f32"), |x| x, in_each(&ALL, |_, x| x * 1.002));
        for dtype in ["f16", "bf16"] {
            assert_found(job(dtype), |x| x, in_each(&ALL, |_, x| x * 1.05));
        }
    }
}

#[test]
fn an_error_in_the_gradient_of_a_bias_fails_however_that_is_broadcast() {
    for axes in 0..16 {
        let shape =
            [0, 1, 2, 3].map(|axis| if axes >> axis & 1 == 1 { [2, 4, 20, 20][axis] } else { 1 });
        let job = problem(SMALL, &[(Operand::Bias, shape)]);
        assert_found(job, |x| x, in_each(&["grad_bias"], |_, x| x + 0.1));
    }
}

#[test]
fn a_job_too_large_to_check_whole_still_has_every_result_checked() {
    let flags = "--heads 2 --kv-heads 1 --head-dim 16 --tokens 1500 --sinks";
    let job = problem(flags, &[(Operand::Bias, [1, 1, 1, 1500])]);
    let mut plants = in_each(&["out", "grad_q", "grad_k", "grad_v", "grad_bias"], |_, x| x * 1.01);
    plants.extend(in_each(&["lse", "grad_sinks"], |_, x| x + 0.01));
    // No sample has this key, or this query.
    let one = |at, x| if at == 5 * 16 { x + 0.5 } else { x };
    plants.push(Plant { name: "grad_v", new: one, words: "the sum of grad_v" });
    for name in ["out", "grad_q", "grad_k"] {
        let new = |at, x| if at == 5 * 16 + 3 { f64::NAN } else { x };
        plants.push(Plant { name, new, words: "token 380, column 3 is NaN" });
    }
    assert_found(job, |x| x, plants);
}

#[test]
fn large_logits_do_not_excuse_wrong_gradients() {
    let flags = "--heads 1 --head-dim 64 --queries 8 --tokens 300";
    let mut plants = in_each(&["grad_q", "grad_k"], |_, x| x + 23.0);
    plants.extend(in_each(&["out", "grad_v"], |_, x| x * 1.01));
    assert_found(problem(flags, &[]), |x| x * 1e4, plants);
}

#[test]
fn tied_weights_that_do_not_add_up_to_one_fail() {
    let job = problem("--heads 1 --head-dim 1 --queries 1 --tokens 4", &[]);
    assert_found(job, |_| 32768.0, in_each(&["grad_v"], |_, x| x * 4.0));
}
