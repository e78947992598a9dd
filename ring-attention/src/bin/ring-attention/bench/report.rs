//! What `bench` prints.

use ring_attention_engine::{Attention, comm_core::Communicator};
use serde_json::json;

use super::{
    flags::BenchFlags,
    timing::{Median, RankTime},
};
use crate::{
    check::Verdict,
    device::Processor,
    job::Ran,
    problem::Problem,
    table::{self, Row},
};

/// The figures of the whole job.
pub(super) struct Report<'a> {
    pub(super) attention: &'a Attention,
    pub(super) processor: &'a Processor,
    pub(super) ran: Ran,
    pub(super) verdict: Verdict,
    pub(super) median: Median,
    pub(super) flops: u64,
    pub(super) bytes_sent: u64,
    /// This and the next two are the most of any rank.
    pub(super) wait_seconds: f64,
    pub(super) plan_seconds: f64,
    pub(super) peak_rss_bytes: Option<u64>,
}

impl Report<'_> {
    pub(super) fn json(&self) -> String {
        let engine = self.attention.rank();
        let rank_time = |&RankTime { seconds, compute, wait }| json!({"seconds": seconds, "compute_seconds": compute, "wait_seconds": wait});
        let report = json!({
            "seconds": self.median.seconds,
            "flops": self.flops,
            "max_error": self.verdict.error,
            "peak_rss_bytes": self.peak_rss_bytes,
            "bytes_sent": self.bytes_sent,
            "wait_seconds": self.wait_seconds,
            "plan_seconds": self.plan_seconds,
            "rank_times": self.median.ranks.iter().map(rank_time).collect::<Vec<_>>(),
            "kernel": self.ran.kernel,
            "device": self.processor.name(),
            "backend": engine.group().backend(),
            "layout": self.attention.layout().to_string(),
            "strategy": self.ran.strategy.to_string(),
            "ranks": engine.world_size(),
            "threads": engine.cpu().threads(),
        });
        report.to_string()
    }

    pub(super) fn text(&self, flags: &BenchFlags, problem: &Problem) -> String {
        let Self { verdict, wait_seconds: wait, median: Median { seconds, .. }, .. } = self;
        let (mib, rate) =
            (|bytes| bytes as f64 / f64::from(1 << 20), self.flops as f64 / seconds / 1e9);
        let mut lines = vec![
            format!("job     {}", problem.describe()),
            match flags.baseline {
                true => "ran     Burn's own attention".into(),
                false => format!("ran     {}", self.ran.describe(self.attention, self.processor)),
            },
            format!("took    {seconds:.4} s, the median of {}: {rate:.1} GFLOP/s", flags.repeat),
            format!("sent    {:.1} MiB; a rank waited {wait:.4} s at most", mib(self.bytes_sent)),
            format!("check   {}{verdict}", if flags.baseline { "" } else { "passed: " }),
        ];
        let memory = |bytes| format!("memory  {:.0} MiB in the largest process", mib(bytes));
        lines.extend(self.peak_rss_bytes.map(memory));
        format!("{}\n\n{}", lines.join("\n"), rank_table(&self.median.ranks))
    }
}

fn rank_table(ranks: &[RankTime]) -> String {
    let figures = |&RankTime { seconds, compute, wait }| {
        [seconds, compute, wait, (seconds - compute - wait).max(0.0)]
    };
    let line = |Row { name, figures }: Row<4>| {
        format!("{name:>5}{}", figures.map(|seconds| format!("{:>13.3}", seconds * 1e3)).concat())
    };
    let head = ["call", "compute", "wait", "rest"].map(|name| format!("{name:>9}, ms")).concat();
    let rows = table::rows(&ranks.iter().map(figures).collect::<Vec<_>>()).into_iter().map(line);
    [format!(" rank{head}")].into_iter().chain(rows).collect::<Vec<_>>().join("\n")
}
