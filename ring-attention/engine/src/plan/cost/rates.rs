//! The speeds that the cost model assumes, and where the ranks are.

use std::sync::Arc;

use crate::{
    error::{Result, require},
    spec::Precision,
};

/// What the cost model assumes of a rank and its links. Only their ratios affect a choice.
///
/// They are stated and never measured, so that every rank and every run chooses alike.
///
/// ```
/// let mut rates = ring_attention_engine::Rates::GPU;
/// rates.network_bandwidth = 12.5e9;
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rates {
    /// Floating-point operations per second, in the attention kernel of one rank.
    pub flops: f64,
    /// How many times as many it does in bf16, on a matrix unit.
    pub bf16_speedup: f64,
    /// Bytes per second that a rank reads from its memory.
    pub memory_bandwidth: f64,
    /// Bytes per second into a rank, from others on its host.
    pub host_bandwidth: f64,
    /// Seconds for a small message within a host.
    pub host_latency: f64,
    /// Bytes per second into a rank, from other hosts.
    pub network_bandwidth: f64,
    /// Seconds for a small message between hosts.
    pub network_latency: f64,
    /// The size of the device's head chunks, as a multiple of
    /// [`CHUNK_BYTES`](crate::plan::CHUNK_BYTES).
    pub(crate) chunk_scale: usize,
}

impl Rates {
    /// One AVX2 core for each rank, and 10 Gbit/s between hosts.
    pub const CPU: Self = Self {
        flops: 75e9,
        bf16_speedup: 1.0,
        memory_bandwidth: 15e9,
        host_bandwidth: 5e9,
        host_latency: 15e-6,
        network_bandwidth: 1.25e9,
        network_latency: 50e-6,
        chunk_scale: 1,
    };

    /// Round figures for a data-centre GPU for each rank, with 400 Gbit/s each between hosts.
    pub const GPU: Self = Self {
        flops: 400e12,
        bf16_speedup: 1.0,
        memory_bandwidth: 3e12,
        host_bandwidth: 300e9,
        host_latency: 10e-6,
        network_bandwidth: 50e9,
        network_latency: 25e-6,
        // A kernel launch must fill the GPU many times over, but some GPUs allow only 128 MiB in an
        // array.
        chunk_scale: 6,
    };

    /// The same GPUs, whose blocks travel through host memory and so no faster than a CPU's.
    #[cfg(any(feature = "cuda-kernels", feature = "wgpu"))]
    pub(crate) const STAGED_GPU: Self = {
        let Self { flops, memory_bandwidth, chunk_scale, .. } = Self::GPU;
        Self { flops, memory_bandwidth, chunk_scale, ..Self::CPU }
    };

    pub(super) fn flops_in(&self, precision: Precision) -> f64 {
        self.flops * if precision == Precision::BF16 { self.bf16_speedup } else { 1.0 }
    }
}

impl Default for Rates {
    fn default() -> Self {
        Self::CPU
    }
}

/// Where the ranks are, and how fast.
#[derive(Clone, Debug)]
pub(crate) struct Cluster {
    /// For each rank, a number that it has in common with the others on its host.
    hosts: Arc<[usize]>,
    pub(crate) rates: Rates,
    /// Whether the user gave the rates, so that they hold on any device.
    stated: bool,
}

/// The seconds that a message takes: a fixed latency, plus a time for each byte.
#[derive(Clone, Copy)]
pub(super) struct Delay {
    pub(super) latency: f64,
    pub(super) per_byte: f64,
}

impl Cluster {
    pub(crate) fn new(hosts: &[usize], stated: Option<Rates>) -> Result<Self> {
        let rates = stated.unwrap_or_default();
        require!(!hosts.is_empty(), "a job needs at least one rank");
        for (name, rate) in [
            ("flops", rates.flops),
            ("bf16_speedup", rates.bf16_speedup),
            ("memory_bandwidth", rates.memory_bandwidth),
            ("host_bandwidth", rates.host_bandwidth),
            ("network_bandwidth", rates.network_bandwidth),
        ] {
            require!(rate.is_finite() && rate >= 1.0, "{name} is {rate}, not a finite rate from 1");
        }
        for (name, seconds) in
            [("host_latency", rates.host_latency), ("network_latency", rates.network_latency)]
        {
            require!((0.0..=3600.0).contains(&seconds), "{name} is {seconds}, not 0 to 3600 s");
        }
        Ok(Self { hosts: hosts.into(), rates, stated: stated.is_some() })
    }

    /// Other ranks, with the same rates.
    pub(crate) fn with_hosts(&self, hosts: &[usize]) -> Result<Self> {
        Self::new(hosts, self.stated.then_some(self.rates))
    }

    /// The same ranks, computing on a device with these rates.
    pub(crate) fn on(&self, device: Rates) -> Self {
        let stated = Rates { chunk_scale: device.chunk_scale, ..self.rates };
        Self { rates: if self.stated { stated } else { device }, ..self.clone() }
    }

    /// The same ranks, as they are known before they have compared their matrix units.
    pub(super) fn without_units(&self) -> Self {
        Self { rates: Rates { bf16_speedup: 1.0, ..self.rates }, ..self.clone() }
    }

    pub(crate) fn ranks(&self) -> usize {
        self.hosts.len()
    }

    /// The delay between two ranks. Their numbers wrap round the ring.
    pub(super) fn between(&self, one: usize, other: usize) -> Delay {
        let (rates, host) = (&self.rates, |rank: usize| self.hosts[rank % self.ranks()]);
        match host(one) == host(other) {
            true => Delay { latency: rates.host_latency, per_byte: rates.host_bandwidth.recip() },
            false => {
                Delay { latency: rates.network_latency, per_byte: rates.network_bandwidth.recip() }
            }
        }
    }
}
