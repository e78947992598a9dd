//! The flags that say what is computed, and parsers for the values of flags.

use std::time::Duration;

use clap::{Args, ValueEnum, builder::RangedU64ValueParser};

/// A flag with a value that turns it off. Under its own name, clap would take `Option` to mean that
/// the flag was left out.
type OrOff<T> = Option<T>;

#[derive(Args, Clone)]
#[command(next_help_heading = "What is computed")]
pub(crate) struct JobFlags {
    /// Hide the keys after each query
    #[arg(long)]
    pub(crate) causal: bool,
    /// Hide the keys more than N positions before each query; -1 hides none
    #[arg(long, value_name = "N", default_value = "-1", value_parser = window, allow_negative_numbers = true)]
    pub(crate) window_left: OrOff<usize>,
    /// Hide the keys more than N positions after each query; -1 hides none
    #[arg(long, value_name = "N", default_value = "-1", value_parser = window, allow_negative_numbers = true)]
    pub(crate) window_right: OrOff<usize>,
    /// Keep the first N keys of each document visible, whatever the window or the chunks
    #[arg(long, value_name = "N")]
    pub(crate) first_tokens: Option<usize>,
    /// Cut each document into chunks of N tokens that do not see each other
    #[arg(long, value_name = "N", value_parser = up_to(1 << 28))]
    pub(crate) chunks: Option<usize>,
    /// Causal, except that the first N tokens of each document all see each other
    #[arg(long, value_name = "N")]
    pub(crate) prefix_lm: Option<usize>,
    /// Multiply q·k by X [default: 1/√(head size)]
    #[arg(long, value_name = "X", value_parser = finite, allow_hyphen_values = true)]
    pub(crate) scale: Option<f32>,
    /// Replace a score s by X·tanh(s/X); 0 is off
    #[arg(long, value_name = "X", default_value = "0", value_parser = softcap, allow_hyphen_values = true)]
    pub(crate) softcap: OrOff<f32>,
    /// Zero each attention weight with probability P
    #[arg(long, value_name = "P", default_value = "0", value_parser = probability, allow_hyphen_values = true)]
    pub(crate) dropout: f32,
    /// The seed of dropout, and of random data
    #[arg(long, value_name = "N", default_value = "0")]
    pub(crate) seed: u64,
    /// Which tokens each rank holds
    #[arg(long, default_value = "auto")]
    pub(crate) layout: LayoutName,
    /// How keys and queries meet
    #[arg(long, default_value = "auto")]
    pub(crate) strategy: StrategyName,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LayoutName {
    Auto,
    Contiguous,
    Zigzag,
    Striped,
    Balanced,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum StrategyName {
    Auto,
    Ring,
    AllGather,
    Ulysses,
    Hybrid,
    PassQ,
}

pub(crate) fn up_to(limit: u64) -> RangedU64ValueParser<usize> {
    (1..=limit).into()
}

fn finite(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|x: &f32| x.is_finite())
        .ok_or("expected a number that is finite in f32")
}

fn window(text: &str) -> Result<OrOff<usize>, &'static str> {
    match text {
        "-1" => Ok(None),
        _ => text.parse().map(Some).or(Err("expected a number of positions, or -1 for no limit")),
    }
}

fn softcap(text: &str) -> Result<OrOff<f32>, &'static str> {
    match text.parse::<f64>() {
        Ok(0.0) => Ok(None),
        Ok(cap) if cap > 0.0 && (cap as f32).is_normal() => Ok(Some(cap as f32)),
        _ => Err("expected a finite number above 0, or 0 for no cap"),
    }
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|p| (0.0..1.0).contains(p))
        .ok_or("expected a number from 0 to below 1")
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=31_536_000.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.01 to a year")
}

/// A number of bytes, such as `8`, `64KiB` or `16m`.
pub(crate) fn bytes(text: &str) -> Option<usize> {
    let text = text.trim().to_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let units = [["", "b"], ["k", "kib"], ["m", "mib"], ["g", "gib"]];
    let power = units.iter().position(|names| names.contains(&unit.trim()))?;
    number.parse::<usize>().ok()?.checked_mul(1 << (10 * power))
}
