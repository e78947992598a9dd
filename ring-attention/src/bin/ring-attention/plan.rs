//! `ring-attention plan`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use ring_attention_engine::{Forecast, Rank, RankForecast, Rates, Strategy, comm_core::Group};
use serde_json::json;

use crate::{
    bench::BenchFlags,
    console::{self, size},
    failure::{Failure, Result, require},
    flags::up_to,
    table::{self, Row},
};

#[derive(Args)]
pub(crate) struct PlanFlags {
    /// Draw the mask, coloured by rank, beside the timeline
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    bench: BenchFlags,
    #[command(flatten)]
    machine: MachineFlags,
}

#[derive(Args)]
#[command(next_help_heading = "The machines to predict for")]
struct MachineFlags {
    /// The rates that the other flags start from
    #[arg(long, default_value = "cpu")]
    rates: RatesName,
    /// GFLOP/s of the attention kernel, per rank
    #[arg(long, value_name = "X", value_parser = rate)]
    gflops: Option<f64>,
    /// Gigabits per second into a rank, from other hosts
    #[arg(long, value_name = "X", value_parser = rate)]
    link_gbps: Option<f64>,
    /// Microseconds for a small message between hosts
    #[arg(long, value_name = "X", value_parser = rate)]
    link_us: Option<f64>,
    /// Neighbouring ranks that share a host [default: all; with --link-gbps or --link-us, 1]
    #[arg(long, value_name = "N", value_parser = up_to(1 << 20))]
    ranks_per_host: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum RatesName {
    /// One core per rank, with the matrix unit of this machine
    Cpu,
    /// One data-centre GPU per rank
    Gpu,
}

fn rate(text: &str) -> std::result::Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (1e-6..=1e9).contains(rate));
    rate.ok_or("expected a number from 1e-6 to 1e9")
}

impl MachineFlags {
    fn rates(&self, f32_products: bool) -> Result<Rates> {
        let alone = Rank::builder().communicator(&Group::solo()).threads(1);
        let mut rates = match self.rates {
            RatesName::Cpu => alone.f32_products(f32_products).build()?.cpu_rates()?,
            RatesName::Gpu => Rates::GPU,
        };
        if let Some(gflops) = self.gflops {
            (rates.flops, rates.bf16_speedup) = (gflops * 1e9, 1.0);
        }
        rates.network_bandwidth = self.link_gbps.map_or(rates.network_bandwidth, |x| x * 1e9 / 8.0);
        rates.network_latency = self.link_us.map_or(rates.network_latency, |micros| micros / 1e6);
        Ok(rates)
    }

    fn hosts(&self, ranks: usize) -> Vec<usize> {
        let apart = self.link_gbps.or(self.link_us).is_some();
        let together = self.ranks_per_host.unwrap_or(if apart { 1 } else { ranks });
        (0..ranks).map(|rank| rank / together).collect()
    }
}

pub(crate) fn plan(flags: &PlanFlags) -> Result<()> {
    let (problem, ranks) = (flags.bench.problem()?, &flags.bench.ranks);
    if ranks.peers.is_some() {
        return Err(Failure::input("plan joins no job: give --ranks instead of --peers"));
    }
    require!(
        ranks.trace.is_none(),
        "plan starts no ranks, so it has nothing to --trace: trace bench, or draw the predicted \
         timeline with --svg"
    );
    let (hosts, rates) =
        (flags.machine.hosts(ranks.ranks.unwrap_or(1)), flags.machine.rates(ranks.f32_products)?);
    let forecast = problem.sequence().forecast(&hosts, rates)?;
    if let Some(path) = &flags.svg {
        std::fs::write(path, forecast.svg())
            .map_err(|error| Failure::input(format!("cannot write {}: {error}", path.display())))?;
    }

    let Forecast { layout, strategy, team, seconds, ranks, .. } = &forecast;
    if flags.bench.json {
        let rank = |&RankForecast { pairs, bytes_sent, peak_bytes, .. }| json!({"pairs": pairs, "bytes_sent": bytes_sent, "peak_bytes": peak_bytes});
        let report = json!({
            "layout": layout.to_string(),
            "strategy": strategy.to_string(),
            "team": team,
            "seconds": seconds,
            "ranks": ranks.iter().map(rank).collect::<Vec<_>>(),
        });
        return console::print(&report.to_string());
    }
    let teams =
        if *strategy == Strategy::Hybrid { format!(" in groups of {team}") } else { String::new() };
    let (gflops, link) = (rates.flops / 1e9, rates.network_bandwidth * 8.0 / 1e9);
    let place = match hosts[hosts.len() - 1] + 1 {
        1 => "one host".into(),
        count => format!("{count} hosts, linked at {link} Gbit/s"),
    };
    let head = [
        format!("job        {}", problem.describe()),
        format!("plan       {layout} layout, {strategy} strategy{teams}"),
        format!("predicted  {seconds:.6} s, with {} × {gflops} GFLOP/s on {place}", ranks.len()),
    ];
    console::print(&format!("{}\n\n{}", head.join("\n"), rank_table(ranks)))
}

fn rank_table(ranks: &[RankForecast]) -> String {
    let figures =
        |rank: &RankForecast| [rank.pairs, rank.bytes_sent, rank.peak_bytes].map(|x| x as f64);
    let figures: Vec<_> = ranks.iter().map(figures).collect();
    let (mean, rows) = (table::mean(&figures), table::rows(&figures));
    let line = |Row { name, figures: [pairs, sent, peak] }: Row<3>| {
        let share = if pairs == mean[0] { 1.0 } else { pairs / mean[0] };
        let [sent, peak] = [sent, peak].map(size);
        format!("{name:>5}  {pairs:>18.0}  {share:>7.3}  {sent:>10}  {peak:>10}")
    };
    let head = format!(
        "{:>5}  {:>18}  {:>7}  {:>10}  {:>10}",
        "rank", "pairs", "of mean", "sent", "memory"
    );
    [head].into_iter().chain(rows.into_iter().map(line)).collect::<Vec<_>>().join("\n")
}
