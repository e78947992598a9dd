//! The search of whole tensors for NaN and infinity.

use ring_attention_engine::Rank;

use super::{
    checker::Checker,
    tally::{Place, Tally, first_text},
};
use crate::{
    array::Array,
    failure::Result,
    job::NamedResult,
    problem::{Operand, Positions, Problem, Selection, Source},
};

/// For each operand that is not finite, one place where it is not. All ranks get the same.
pub(crate) fn input_not_finite(
    engine: &Rank,
    positions: &Positions,
    problem: &Problem,
    source: &dyn Source,
) -> Result<Vec<String>> {
    let mut places = Vec::new();
    for &operand in problem.operands.keys().filter(|&&operand| operand != Operand::Visible) {
        let allowed = match operand {
            Operand::Bias => |x: f64| x < f64::INFINITY,
            Operand::Sinks => |x: f64| !x.is_nan(),
            _ => f64::is_finite,
        };
        let mut found = None;
        positions.each_chunk(problem, operand, |rows| {
            if found.is_none() {
                let array = source.rows(operand, rows)?;
                found = search(operand.name(), operand, &array, rows, allowed);
            }
            Ok(())
        })?;
        places.extend(first_text(engine, found)?);
    }
    Ok(places)
}

/// Fails a result that is not finite anywhere. Only `lse` has a use for infinities.
pub(super) fn search_results(checker: &Checker, tally: &mut Tally) {
    for NamedResult { name, like, array } in checker.results.named() {
        let allowed = if like == Operand::GradLse { |x: f64| !x.is_nan() } else { f64::is_finite };
        let tokens = checker.positions.of(checker.problem, like);
        let rows = Selection { entries: 0..array.shape[0], heads: 0..array.shape[1], tokens };
        if let Some(found) = search(&name, like, array, &rows, allowed) {
            tally.error = f64::INFINITY;
            tally.fail(f64::INFINITY, || format!("a result is not finite: {found}"));
        }
    }
}

/// The first value of an array of these `rows` that is not allowed, in words.
fn search(
    name: &str,
    like: Operand,
    array: &Array,
    rows: &Selection,
    allowed: fn(f64) -> bool,
) -> Option<String> {
    let (at, value) = array.all_values().enumerate().find(|&(_, value)| !allowed(value))?;
    let columns = array.shape[3];
    let [entry, head, token] = array.order.index(array.shape, at / columns);
    let index =
        [rows.entries.start + entry, rows.heads.start + head, rows.tokens[token], at % columns];
    Some(format!("{} is {value}", Place { name, like, index }))
}
