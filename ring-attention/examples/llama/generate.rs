//! Greedy decoding from the sharded cache.

use std::time::Instant;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use ring_attention::{RingAttention, comm_core::Communicator};
use serde_json::json;

use crate::{
    flags::Generate,
    job::Job,
    report::{Report, progress},
};

/// A rank's share of the tokens that go into the cache at once.
const CHUNK: usize = 1024;

pub(crate) fn run(ring: &RingAttention, job: &Job, flags: &Generate) -> Result<Report> {
    let mut cache = ring.cache(job.config.cache())?;
    let mut append = |ids: &[u32], bar: &ProgressBar| -> Result<_> {
        let attention = cache.append(ids.len())?;
        let hidden = job.model.forward(attention.shard(job.tensor(ids), 1)?, &attention, bar)?;
        Ok((hidden, attention))
    };

    let (earlier, mut last) = (&job.ids[..job.ids.len() - 1], job.ids[job.ids.len() - 1]);
    let (mut chunks, shown) = (earlier.chunks(CHUNK * ring.world_size()), ring.rank() == 0);
    let bar = progress(shown, "reading", chunks.len() * job.config.num_hidden_layers);
    chunks.try_for_each(|chunk| append(chunk, &bar).map(drop))?;
    drop(bar);

    let bar = progress(shown, "writing", flags.new_tokens.get());
    let (start, mut ids) = (Instant::now(), Vec::new());
    while ids.len() < flags.new_tokens.get() {
        // One rank has the token. It picks the next one, and the others learn which.
        let (hidden, attention) = append(&[last], &ProgressBar::hidden())?;
        let logits = job.model.logits(hidden);
        ensure!(!logits.clone().contains_nan().into_scalar::<bool>(), "the logits are NaN");
        last = attention.gather(logits.argmax(1), 0)?.into_scalar();
        ids.push(last);
        bar.inc(1);
        if job.ends.contains(&last) {
            break;
        }
    }

    let speed = ids.len() as f64 / start.elapsed().as_secs_f64();
    let text = job.tokenizer.decode(&ids)?;
    Ok(Report { json: json!({"ids": ids, "text": text, "tokens_per_second": speed}), text })
}
