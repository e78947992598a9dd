use std::time::Instant;

use anyhow::Result;
use burn::tensor::Tensor;
use ring_attention::{
    Cache, CacheConfig, Quantization, RingAttention, Sequence, SequenceId, comm_core::Communicator,
};

use crate::model::{LLAMA, Model, SMOLLM2, on_ranks};

type Side<'a> = Box<dyn FnMut() -> Result<()> + 'a>;

/// Each side's seconds in each round: the least of three runs, after one that warms it up.
fn in_turns(ring: &RingAttention, rounds: u32, mut sides: Vec<Side>) -> Result<Vec<Vec<f64>>> {
    let mut times = vec![Vec::new(); sides.len()];
    for _ in 0..rounds {
        for (side, times) in sides.iter_mut().zip(&mut times) {
            side()?;
            let mut least = f64::INFINITY;
            for _ in 0..3 {
                ring.barrier()?;
                let start = Instant::now();
                side()?;
                least = least.min(start.elapsed().as_secs_f64());
            }
            times.push(least);
        }
    }
    Ok(times)
}

/// The median, and then the least and the greatest.
fn spread(values: impl Iterator<Item = f64>, digits: usize) -> String {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let [median, least, most] = [values.len() / 2, 0, values.len() - 1].map(|at| values[at]);
    format!("{median:.digits$} ({least:.digits$} to {most:.digits$})")
}

fn ratio(these: &[f64], those: &[f64]) -> String {
    spread(these.iter().zip(those).map(|(this, that)| this / that), 2)
}

fn millis(times: &[f64]) -> String {
    spread(times.iter().map(|seconds| 1e3 * seconds), 1)
}

/// Makes a step again and again, by taking its tokens back each time.
fn repeated<'a>(
    model: Model,
    mut cache: Cache,
    tokens: Vec<(SequenceId, usize)>,
) -> Result<Side<'a>> {
    let own = cache.step(tokens.clone())?.positions().len();
    cache.abandon();
    let inputs = model.inputs(own);
    Ok(Box::new(move || {
        model.attend(&cache.step(tokens.clone())?, &inputs)?;
        for &(sequence, count) in &tokens {
            cache.shorten(sequence, cache.length(sequence)? - count)?;
        }
        Ok(())
    }))
}

pub(crate) fn mixed_step(rounds: u32) -> Result<()> {
    println!("A prefill of 512 tokens and 15 decodes: 32 heads and 8 K/V heads of 128, bf16\n");
    println!("| Ranks | Keys of each decode | Apart, ms | In one step, as a multiple |");
    println!("| --- | --- | --- | --- |");
    for (ranks, keys) in [(1, 256), (1, 4096), (2, 256), (2, 4096)] {
        let times = on_ranks(ranks, |ring| {
            let side = |prefill: usize, decodes: usize| {
                let mut cache = ring.cache(CacheConfig::new(1))?;
                let mut tokens = vec![(cache.add(), prefill)];
                for more in 0..15 {
                    let past = LLAMA.rows(LLAMA.kv_heads, keys + more);
                    tokens.push((LLAMA.load(&mut cache, &past)?, decodes));
                }
                tokens.retain(|&(_, count)| count > 0);
                repeated(LLAMA, cache, tokens)
            };
            in_turns(ring, rounds, vec![side(512, 0)?, side(0, 1)?, side(512, 1)?])
        })?;
        let apart = Vec::from_iter(times[0].iter().zip(&times[1]).map(|(a, b)| a + b));
        println!("| {ranks} | {keys} | {} | {} |", millis(&apart), ratio(&times[2], &apart));
    }
    Ok(())
}

type Load = fn(Model, &mut Cache, &Tensor<4>) -> Result<SequenceId>;

/// A sequence of which no two pages are neighbours, which is the worst case.
fn scattered(model: Model, cache: &mut Cache, rows: &Tensor<4>) -> Result<SequenceId> {
    let (page, pages) = (model.rows(model.kv_heads, 16), rows.dims()[2] / 16);
    let others =
        (0..2 * pages + 8).map(|_| model.load(cache, &page)).collect::<Result<Vec<_>>>()?;
    others.into_iter().step_by(2).try_for_each(|other| cache.remove(other))?;
    model.load(cache, rows)
}

pub(crate) fn long_cache(rounds: u32) -> Result<()> {
    const KEYS: usize = 32768;
    println!("One token after {KEYS}: heads of 128, bf16, one rank\n");
    println!(
        "| Heads, K/V heads | One array, ms | Speed from pages | If scattered | int8 beside pages | FP8 |"
    );
    println!("| --- | --- | --- | --- | --- | --- |");
    for model in [Model { heads: 8, ..LLAMA }, Model { heads: 16, ..LLAMA }, LLAMA] {
        let times = on_ranks(1, |ring| {
            let [k, v] = [(); 2].map(|()| model.rows(model.kv_heads, KEYS));
            let paged = |format: Option<Quantization>, load: Load| {
                let mut cache = ring
                    .cache(format.into_iter().fold(CacheConfig::new(1), CacheConfig::quantize))?;
                let sequence = load(model, &mut cache, &k)?;
                repeated(model, cache, vec![(sequence, 1)])
            };
            let in_order: Load = |model, cache, rows| model.load(cache, rows);
            let mut sides = vec![paged(None, in_order)?, paged(None, scattered)?];
            for format in [Quantization::Int8, Quantization::Fp8] {
                sides.push(paged(Some(format), in_order)?);
            }
            let (attention, inputs) =
                (ring.prepare(Sequence::new(KEYS).queries(1))?, [model.rows(model.heads, 1), k, v]);
            sides.push(Box::new(move || model.attend(&attention, &inputs)));
            in_turns(ring, rounds, sides)
        })?;
        let [pages, apart, int8, fp8, array] = [0, 1, 2, 3, 4].map(|side| &times[side]);
        let speeds =
            [ratio(array, pages), ratio(array, apart), ratio(pages, int8), ratio(pages, fp8)]
                .join(" | ");
        println!("| {}, {} | {} | {speeds} |", model.heads, model.kv_heads, millis(array));
    }
    Ok(())
}

pub(crate) fn short_cache(rounds: u32) -> Result<()> {
    const TOKENS: usize = 32;
    println!("{TOKENS} tokens, one at a time: 30 layers, 9 heads and 3 K/V heads of 64, f32\n");
    println!("| Ranks | Keys before | µs for each token and layer |");
    println!("| --- | --- | --- |");
    for (ranks, keys) in [(1, 16), (1, 128), (2, 16), (2, 128)] {
        let times = on_ranks(ranks, |ring| {
            let mut cache = ring.cache(CacheConfig::new(SMOLLM2.layers))?;
            let sequence = SMOLLM2.load(&mut cache, &SMOLLM2.rows(SMOLLM2.kv_heads, keys))?;
            let inputs = [0, 1].map(|own| SMOLLM2.inputs(own));
            let side = move || {
                for _ in 0..TOKENS {
                    let step = cache.step([(sequence, 1)])?;
                    SMOLLM2.attend(&step, &inputs[step.positions().len()])?;
                }
                Ok(cache.shorten(sequence, keys)?)
            };
            in_turns(ring, rounds, vec![Box::new(side)])
        })?;
        let micros =
            times[0].iter().map(|seconds| 1e6 * seconds / (TOKENS * SMOLLM2.layers) as f64);
        println!("| {ranks} | {keys} | {} |", spread(micros, 1));
    }
    Ok(())
}
