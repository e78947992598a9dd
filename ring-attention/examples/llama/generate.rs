//! Continuing one prompt or several, from the sharded cache.

use std::{collections::BTreeMap, path::PathBuf, time::Instant};

use anyhow::Result;
use ring_attention::RingAttention;
use serde_json::json;

use crate::{flags::Generate, job::Job, report::Report, server::serve};

pub(crate) fn run(ring: &RingAttention, job: &Job, flags: &Generate) -> Result<Report> {
    let (start, mut reports, mut tokens) = (Instant::now(), BTreeMap::new(), 0);
    serve(ring, job, flags, |request| {
        let (ids, seconds) = (request.new_ids(job), request.started.unwrap_or(start).elapsed());
        let (text, speed) = (job.tokenizer.decode(ids)?, ids.len() as f64 / seconds.as_secs_f64());
        let json = json!({"ids": ids, "text": text, "tokens_per_second": speed});
        reports.insert(request.number, Report { json, text });
        tokens += ids.len();
        Ok(())
    })?;
    let mut reports: Vec<_> = reports.into_values().collect();
    if reports.len() == 1 {
        return Ok(reports.remove(0));
    }
    let titled = |(file, report): (&PathBuf, &Report)| {
        format!("==> {} <==\n{}", file.display(), report.text)
    };
    let text = Vec::from_iter(flags.files().zip(&reports).map(titled)).join("\n\n");
    let (results, speed) =
        (reports.into_iter().map(|it| it.json), tokens as f64 / start.elapsed().as_secs_f64());
    Ok(Report {
        json: json!({"results": Vec::from_iter(results), "tokens_per_second": speed}),
        text,
    })
}
