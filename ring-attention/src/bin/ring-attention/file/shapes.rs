//! The shapes that the operands besides q, k and v may have in a file.

use super::{names, store::Stored};
use crate::{
    failure::{Failure, Result, require},
    order::Order,
    problem::{Operand, Problem, Spec},
};

pub(super) fn stored_shape(order: Order, operand: Operand, shape: [usize; 4]) -> Vec<usize> {
    match operand {
        Operand::GradLse => shape[usize::from(order == Order::Thd)..3].to_vec(),
        Operand::Sinks | Operand::AlibiSlopes => vec![shape[3]],
        _ => operand.order(order).write(shape),
    }
}

/// Checks an operand's shape and dtype.
pub(super) fn spec(
    problem: &Problem,
    order: Order,
    operand: Operand,
    tensor: &Stored,
) -> Result<Spec> {
    let (name, given, full) = (&tensor.name, &tensor.shape, problem.full_shape(operand));
    if names::is_padding(name, given) {
        // `transformers` takes its zeros and ones in any dtype.
        let dtype = tensor.float().or_else(|_| tensor.flag())?;
        return Ok(Spec { shape: padding_shape(tensor, full)?, dtype });
    }
    let dtype = if operand == Operand::Visible { tensor.flag() } else { tensor.float() }?;
    let of_q = problem.dtype;
    require!(operand != Operand::GradOut || dtype == of_q, "{name} is {dtype}, but q is {of_q}");
    let shape = match operand {
        Operand::Bias | Operand::Visible => dense_shape(tensor, full)?,
        Operand::AlibiSlopes => slopes_shape(tensor, problem)?,
        _ => {
            let expected = stored_shape(order, operand, full);
            require!(*given == expected, "{name} has shape {given:?}, not {expected:?}");
            full
        }
    };
    Ok(Spec { shape, dtype })
}

fn slopes_shape(Stored { name, shape, .. }: &Stored, problem: &Problem) -> Result<[usize; 4]> {
    let (batch, heads) = (problem.dims.batch, problem.dims.heads);
    let entries = if *shape == [batch, heads] { batch } else { 1 };
    require!(
        *shape == [heads] || *shape == [entries, heads],
        "{name} has shape {shape:?}, not [{heads}] or [{batch}, {heads}]: [batch, heads]"
    );
    Ok([entries, 1, 1, heads])
}

fn padding_shape(Stored { name, shape, .. }: &Stored, full: [usize; 4]) -> Result<[usize; 4]> {
    let [batch, _, _, keys] = full;
    require!(
        *shape == [batch, keys] || *shape == [1, keys],
        "{name} has shape {shape:?}, but must be [batch, keys], which is [{batch}, {keys}], or have \
         four axes"
    );
    Ok([shape[0], 1, 1, keys])
}

/// Missing axes are the first ones, as in NumPy. People also leave out those after the batch, so a
/// shape that fits both ways is refused.
fn dense_shape(Stored { name, shape, .. }: &Stored, full: [usize; 4]) -> Result<[usize; 4]> {
    let fits = |axes: &[usize; 4]| axes.iter().zip(full).all(|(&n, full)| n == full || n == 1);
    let mut padded = [1; 4];
    padded.iter_mut().rev().zip(shape.iter().rev()).for_each(|(axis, &given)| *axis = given);
    let broadcast = Some(padded).filter(|padded| shape.len() <= 4 && fits(padded));
    let by_entry = match shape[..] {
        [batch @ (2..), keys] => Some(([batch, 1, 1, keys], "[batch, keys]")),
        [batch @ (2..), queries, keys] => {
            Some(([batch, 1, queries, keys], "[batch, queries, keys]"))
        }
        _ => None,
    };
    let given = format!("{name} has shape {shape:?}");
    let misfit =
        format!("{given}, which does not broadcast to {full:?}: [batch, heads, queries, keys]");
    Err(Failure::input(match (broadcast, by_entry.filter(|(axes, _)| fits(axes))) {
        (Some(axes), None) => return Ok(axes),
        (None, None) => misfit,
        (None, Some((axes, meaning))) => {
            format!("{misfit}. If it is {meaning}, reshape it to {axes:?}")
        }
        (Some(axes), Some((other, meaning))) => {
            let usual = if shape.len() == 2 { "[queries, keys]" } else { "[heads, queries, keys]" };
            format!(
                "{given}, which could be {usual} or {meaning}. Give it four axes: {axes:?} for the \
                 first, or {other:?} for the second"
            )
        }
    }))
}
