//! One thread beside PyTorch, and beside the core's peak.

use std::fs;

use anyhow::Result;

use super::{
    job::Job,
    limits::{fma_peak, product_peak},
    peer::{PYTORCH, Peer},
    plot::{self, Bars},
    turns::alternate,
};
use crate::{
    bench::{Dtype, Flags},
    shell,
};

/// Query and K/V heads, tokens, and the head size. The longer have fewer heads, to take less time.
const SHAPES: [([usize; 2], usize, usize); 6] = [
    ([4, 4], 4096, 64),
    ([3, 1], 7001, 64),
    ([4, 4], 3000, 96),
    ([8, 2], 2048, 96),
    ([1, 1], 8192, 128),
    ([8, 2], 2500, 128),
];

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let mut peer = Peer::start(flags)?;
    flags.dtypes.iter().try_for_each(|&dtype| table(flags, &mut peer, dtype))
}

fn table(flags: &Flags, peer: &mut Peer, dtype: Dtype) -> Result<()> {
    let kernel = Job::new([1, 1], 256, 64).dtype(dtype).run("")?.text("kernel")?;
    println!("One thread, {dtype}, {kernel} kernel, beside PyTorch {}\n", peer.version(PYTORCH)?);
    println!(
        "| Head size | Heads, K/V heads | Tokens | Job | Ours, GFLOP/s | PyTorch, GFLOP/s | Ratio | Share of the FMA peak in f32 |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- | --- |");
    let (mut ratios, mut shares, mut bars) = (Vec::new(), Vec::new(), Vec::new());
    let mut products = Vec::new();
    for (heads, tokens, head_dim) in SHAPES {
        for job in Job::new(heads, tokens, head_dim).dtype(dtype).variants() {
            let at_peak = &mut || Ok(job.flops() / fma_peak()?);
            let bare = &mut || Ok(job.flops() / product_peak()?);
            let (ours, theirs) = (&mut || job.seconds(""), &mut || peer.pytorch(job));
            let [bare, least, ours, theirs] =
                alternate(flags.rounds, [bare, at_peak, ours, theirs])?;
            products.push(least.over(&bare).median());
            let (ratio, share) = (theirs.over(&ours), least.over(&ours));
            let rates = [ours, theirs, least].map(|times| job.flops() / times.median() / 1e9);
            let ([heads, kv_heads], passes) = (heads, job.passes());
            println!(
                "| {head_dim} | {heads}, {kv_heads} | {tokens} | {passes} | {:.1} | {:.1} | {ratio} | {share:#} |",
                rates[0], rates[1]
            );
            ratios.push(ratio.median());
            shares.extend((!job.backward).then_some(share.median()));
            let shape = format!("{tokens} × {heads}/{kv_heads} × {head_dim}");
            bars.push(Bars { group: passes, shape, rates, ratio: ratio.median() });
        }
    }
    let [(ratio, least_ratio), (share, least_share), (product, _)] = [ratios, shares, products]
        .map(|all| {
            let mean = all.iter().map(|x| x.ln()).sum::<f64>() / all.len() as f64;
            (mean.exp(), all.into_iter().fold(f64::INFINITY, f64::min))
        });
    println!(
        "\nGeometric mean beside PyTorch: {ratio:.2}×, the least {least_ratio:.2}×. Forward \
         share of the peak: {:.0}%, the least {:.0}%. A bare \
         matrix product reached {:.0}%.\n",
        100.0 * share,
        100.0 * least_share,
        100.0 * product
    );
    let picture = shell::target().join(format!("attention-{dtype}.svg"));
    fs::write(&picture, plot::draw(&bars))?;
    eprintln!("The plot is in {}", picture.display());
    Ok(())
}
