use std::collections::VecDeque;

use anyhow::Result;
use ring_attention::{Cache, CacheConfig, RingAttention, SequenceId};

use crate::model::{LLAMA, Model, SMOLLM2, on_ranks};

const RANKS: usize = 2;

/// The bytes that a rank has in use, and reserved.
fn held(cache: &Cache) -> [usize; 2] {
    [cache.bytes(), cache.reserved_bytes()]
}

fn step(model: Model, cache: &mut Cache, tokens: &[(SequenceId, usize)]) -> Result<()> {
    let attention = cache.step(tokens.iter().copied())?;
    model.attend(&attention, &model.inputs(attention.positions().len()))
}

pub(crate) fn run() -> Result<()> {
    println!("Memory on each of {RANKS} ranks\n");
    println!("| Sequences | Beside | In use | Reserved |");
    println!("| --- | --- | --- | --- |");
    let row = |what: &str, beside: &str, [used, reserved]: [usize; 2], base: [usize; 2]| {
        let [used, reserved] = [used as f64 / base[0] as f64, reserved as f64 / base[1] as f64];
        println!("| {what} | {beside} | {used:.2}× | {reserved:.2}× |");
    };

    let uneven = on_ranks(RANKS, |ring| {
        let mut cache = ring.cache(CacheConfig::new(1))?;
        let tokens = Vec::from_iter([4160].into_iter().chain([64; 15]).map(|n| (cache.add(), n)));
        step(Model { heads: 8, ..LLAMA }, &mut cache, &tokens).map(|()| held(&cache))
    })?;
    let rows = (4160 + 15 * 64) * LLAMA.token_bytes() / RANKS;
    row("One of 4,160 tokens and 15 of 64", "their rows", uneven, [rows; 2]);

    let [one, forks] = on_ranks(RANKS, |ring| {
        let mut cache = ring.cache(CacheConfig::new(1))?;
        let prompt = LLAMA.load(&mut cache, &LLAMA.rows(LLAMA.kv_heads, 8200))?;
        let (one, forks) = (held(&cache), (0..16).map(|_| Ok((cache.fork(prompt)?, 1))));
        let forks = forks.collect::<Result<Vec<_>>>()?;
        cache.remove(prompt)?;
        (0..16).try_for_each(|_| step(LLAMA, &mut cache, &forks))?;
        Ok([one, held(&cache)])
    })?;
    row("16 forks of 8,200 tokens, each with 16 more", "the prompt", forks, one);

    let [early, late] = on_ranks(RANKS, requests)?;
    row("16 at a time, after 10,000 requests", "after 100", late.cache, early.cache);
    let [before, after] = [early, late].map(|it| it.process.unwrap_or_else(|| "unknown".into()));
    println!("\nThe process had {before} resident after 100 requests, and {after} after 10,000.");
    Ok(())
}

struct Sample {
    cache: [usize; 2],
    process: Option<String>,
}

/// In each step one request is read, the others get a token, and the oldest leaves.
fn requests(ring: &RingAttention) -> Result<[Sample; 2]> {
    let model = Model { layers: 2, heads: 3, ..SMOLLM2 };
    let (mut cache, mut running) = (ring.cache(CacheConfig::new(model.layers))?, VecDeque::new());
    let mut serve = |requests: std::ops::Range<usize>| -> Result<_> {
        for request in requests {
            let (new, prompt) = (cache.add(), 1 + request * 37 % 100);
            let tokens = running.iter().map(|&old| (old, 1)).chain([(new, prompt)]);
            step(model, &mut cache, &Vec::from_iter(tokens))?;
            running.push_back(new);
            running
                .drain(..running.len().saturating_sub(15))
                .try_for_each(|it| cache.remove(it))?;
        }
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let process =
            status.lines().find_map(|line| Some(line.strip_prefix("VmRSS:")?.trim().into()));
        Ok(Sample { cache: held(&cache), process })
    };
    Ok([serve(0..100)?, serve(100..10_000)?])
}
