//! Draws each named mask as SVG, from what attention really gives weight to.
//!
//! `cargo run -p ring-attention-engine --example masks > docs/pictures/masks.svg`
#![allow(clippy::print_stdout)]

use ring_attention_engine::{
    Branch, Forward, Inputs, Pattern, Rank, Rectangle, Result, Sequence, View, ViewMut,
};

const TOKENS: usize = 32;
/// The side of one pair, and the room for one mask with its title, in pixels.
const CELL: usize = 5;
const PANEL: [usize; 2] = [184, 200];
const COLUMNS: usize = 5;

fn masks() -> Result<Vec<(&'static str, Sequence)>> {
    let all = || Sequence::new(TOKENS);
    let tree = [
        Branch::root(8),
        Branch::after(0, 6),
        Branch::after(1, 4),
        Branch::after(1, 5),
        Branch::after(0, 9),
    ];
    let blocks = (0..8).map(|row| [0, row, (3 * row + 2) % 8]);
    let rectangles = [
        Rectangle::full(0..12, 0..12),
        Rectangle::full(12..32, 4..12),
        Rectangle::causal(12..32, 12..32),
    ];
    let ids = Vec::from_iter((0..9).chain(0..17).chain(0..6));
    Ok(vec![
        ("window, first_tokens", all().causal().window(6).first_tokens(3)),
        ("prefix_lm", all().prefix_lm(12)),
        ("chunks", all().causal().chunks(10)),
        ("bidirectional", all().bidirectional(vec![vec![4..12, 18..27]])),
        ("position_ids", all().causal().position_ids([ids])),
        ("left_padding", all().causal().left_padding([9])),
        ("Pattern::shared_prefix", all().pattern(Pattern::shared_prefix(11, [7, 9, 5])?)),
        ("Pattern::tree", all().pattern(Pattern::tree(tree)?)),
        ("Pattern::blocks", all().pattern(Pattern::blocks(4, blocks)?)),
        ("Pattern::rectangles", all().pattern(Pattern::rectangles(rectangles)?)),
    ])
}

/// With equal scores and the identity as the values, the output is the weights, `[query][key]`.
fn weights(rank: &Rank, sequence: Sequence) -> Result<Vec<f32>> {
    let (column, square) = ([1, 1, TOKENS, 1], [1, 1, TOKENS, TOKENS]);
    let identity = Vec::from_iter((0..TOKENS * TOKENS).map(|at| f32::from(at % (TOKENS + 1) == 0)));
    let (mut out, mut lse) = (vec![0.0f32; TOKENS * TOKENS], [0.0f32; TOKENS]);
    let zeros = View::from_slice(&[0.0f32; TOKENS], column);
    let inputs = Inputs::new(zeros, zeros, View::from_slice(&identity, square));
    let (to_out, to_lse) =
        (ViewMut::from_slice(&mut out, square), ViewMut::from_slice(&mut lse, column));
    rank.prepare(sequence)?.forward(Forward::new(rank.cpu(), inputs, to_out, to_lse))?;
    Ok(out)
}

fn main() -> Result<()> {
    let (rank, masks, side) = (Rank::builder().build()?, masks()?, TOKENS * CELL);
    let (width, height) = (COLUMNS * PANEL[0], masks.len().div_ceil(COLUMNS) * PANEL[1]);
    println!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' \
         font-size='13' fill='#22262e'><rect width='100%' height='100%' fill='white'/>"
    );
    for (number, (name, sequence)) in masks.into_iter().enumerate() {
        let mut path = String::new();
        for (query, row) in weights(&rank, sequence)?.chunks(TOKENS).enumerate() {
            let mut key = 0;
            for run in row.chunk_by(|a, b| (*a > 0.0) == (*b > 0.0)) {
                if run[0] > 0.0 {
                    path += &format!("M{key} {query}h{0}v1h-{0}z", run.len());
                }
                key += run.len();
            }
        }
        let (x, y) = (number % COLUMNS * PANEL[0] + 12, number / COLUMNS * PANEL[1] + 28);
        println!(
            "<g transform='translate({x} {y})'><text y='-8'>{name}</text><rect width='{side}' height='{side}' \
             fill='#f0f1f4'/><path transform='scale({CELL})' fill='#3080cf' d='{path}'/></g>"
        );
    }
    println!("</svg>");
    Ok(())
}
