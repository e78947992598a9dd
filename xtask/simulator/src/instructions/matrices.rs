//! A warp's matrix instructions.
//!
//! A register of the warp holds a matrix of 8 rows, each in four lanes of one word. With elements of 16
//! bits, that makes 8 columns. The first factor is four such matrices: rows 0 and 8 at column 0, then
//! at column 8. The second is two, whose rows are its columns. A lane's sums are columns `2 * (lane % 4)`
//! and the next, of row `lane / 4` and then of the row 8 below.

use super::{
    decoder::{Decoder, plain, unknown},
    formats::{from_bf16, from_f16},
};
use crate::{
    Result,
    machine::{ALL, Context, LANES, Lanes, Run, Slot, Space, lanewise},
    ptx::{Kind, Type},
};

/// The first factor, by matrix, by the element's place in its word, and by lane.
pub(super) struct Factor {
    kind: Kind,
    values: [[[f32; LANES]; 2]; 4],
}

/// The elements in each word. One of tf32 is alone, beside a zero.
#[inline(always)]
fn elements(kind: Kind, words: &Lanes) -> [[f32; LANES]; 2] {
    match kind {
        Kind::F16 => {
            [lanewise(|lane| from_f16(words[lane])), lanewise(|lane| from_f16(words[lane] >> 16))]
        }
        Kind::Bf16 => {
            [lanewise(|lane| from_bf16(words[lane])), lanewise(|lane| from_bf16(words[lane] >> 16))]
        }
        _ => [lanewise(|lane| f32::from_bits(words[lane] & !0x1fff)), [0.0; LANES]],
    }
}

impl Factor {
    #[inline]
    pub(super) fn new(kind: Kind, [a, b, c, d]: [&Lanes; 4]) -> Self {
        Self {
            kind,
            values: [elements(kind, a), elements(kind, b), elements(kind, c), elements(kind, d)],
        }
    }

    /// Adds its product with 8 columns to four registers of sums.
    #[inline(never)]
    pub(super) fn multiply(&self, second: [&Lanes; 2], sums: &mut [Lanes; 4]) {
        // By the word of a column, the even columns and then the odd ones, as the sums have them.
        let by_word =
            |matrix: &Lanes| lanewise(|at| matrix[(at % 4 * 2 + at / 4 % 2) * 4 + at / 8]);
        let second =
            [elements(self.kind, &by_word(second[0])), elements(self.kind, &by_word(second[1]))];
        for half in 0..2 {
            let mut rows = [[0.0f32; 8]; 8];
            for row in 0..8 {
                for column in 0..8 {
                    rows[row][column] =
                        f32::from_bits(sums[2 * half + column / 4][4 * row + column % 4]);
                }
            }
            for depth in 0..2 {
                accumulate(&mut rows, &self.values[2 * depth + half], &second[depth]);
            }
            for row in 0..8 {
                for column in 0..8 {
                    sums[2 * half + column / 4][4 * row + column % 4] = rows[row][column].to_bits();
                }
            }
        }
    }
}

/// Kept apart, so that the compiler sees whole rows and keeps each in one vector register.
#[inline(never)]
fn accumulate(sums: &mut [[f32; 8]; 8], first: &[[f32; LANES]; 2], second: &[[f32; LANES]; 2]) {
    let mut rows = *sums;
    for word in 0..4 {
        for place in 0..2 {
            for row in 0..8 {
                for column in 0..8 {
                    // The product is exact, so this rounds once.
                    rows[row][column] +=
                        first[place][4 * row + word] * second[place][8 * word + column];
                }
            }
        }
    }
    *sums = rows;
}

#[inline]
pub(super) fn transpose(matrix: &Lanes) -> Lanes {
    lanewise(|lane| {
        let element = |row: usize| matrix[4 * row + lane / 8] >> (lane / 4 % 2 * 16) & 0xffff;
        element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16
    })
}

pub(super) fn check_whole(context: &Context) -> Result<()> {
    ensure!(
        context.lanes == ALL,
        "only the lanes {:#x} run an instruction of the whole warp",
        context.lanes
    );
    Ok(())
}

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    d.gather(None)?;
    if d.name == "mma" {
        return product(d);
    }
    ensure!(
        d.flag("m8n8") && d.kind(0)?.bits == 16,
        "only matrices of 8 by 8 in 16 bits are simulated"
    );
    let transposes = d.flag("trans");
    if d.name == "movmatrix" {
        let (source, target) = (d.source(1, Type::U32)?, d.target()?);
        return plain(move |context| {
            let matrix = transpose(context.warp.registers.row(source));
            context.warp.registers.set(target, ALL, matrix);
            check_whole(context)
        });
    }
    d.choice(&["x1", "x2", "x4"]);
    let (space, loads) = (d.space(), d.name == "ldmatrix");
    if !loads {
        d.needs_hopper(false)?;
    }
    let address = d.address(usize::from(loads), space)?;
    let slots = if loads { d.targets(0)? } else { d.sources(1, Type::U32)? };
    plain(move |context| {
        check_whole(context)?;
        let addresses = address.get(context);
        Space::shared(addresses[0])?;
        let turn = |matrix: Lanes| if transposes { transpose(&matrix) } else { matrix };
        for (&slot, rows) in slots.iter().zip(addresses.as_chunks::<8>().0) {
            let rows = rows.map(|row| row as u32 as usize);
            if loads {
                let matrix = context.read_matrix(&rows, None)?;
                context.warp.registers.set(slot, ALL, turn(matrix));
            } else {
                context.write_matrix(&rows, turn(*context.warp.registers.row(slot)))?;
            }
        }
        context.count_conflicts(&addresses, ALL >> (LANES - 8 * slots.len()), 16);
        Ok(())
    })
}

fn product(d: &mut Decoder) -> Result<Run> {
    let kind = d.kind(1)?.kind;
    let shape = match kind {
        Kind::F16 | Kind::Bf16 => "m16n8k16",
        Kind::Tf32 => "m16n8k8",
        _ => return unknown(),
    };
    if !(d.flag(shape)
        && d.flag("row")
        && d.flag("col")
        && [d.kind(0)?, d.kind(3)?] == [Type::F32; 2])
    {
        return unknown();
    }
    fn exactly<const N: usize>(slots: Vec<Slot>) -> Result<[Slot; N]> {
        slots.try_into().or_else(|_| unknown())
    }
    let (first, second) =
        (exactly::<4>(d.sources(1, Type::U32)?)?, exactly::<2>(d.sources(2, Type::U32)?)?);
    let (addends, targets) =
        (exactly::<4>(d.sources(3, Type::F32)?)?, exactly::<4>(d.targets(0)?)?);
    plain(move |context| {
        let registers = &mut context.warp.registers;
        let mut sums = addends.map(|slot| *registers.row(slot));
        Factor::new(kind, first.map(|slot| registers.row(slot)))
            .multiply(second.map(|slot| registers.row(slot)), &mut sums);
        (0..4).for_each(|index| registers.set(targets[index], ALL, sums[index]));
        check_whole(context)
    })
}
