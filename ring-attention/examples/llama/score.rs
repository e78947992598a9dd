//! The mean next-token loss of a text.

use std::time::Instant;

use anyhow::{Result, ensure};
use ring_attention::{RingAttention, comm_core::Communicator};
use serde_json::json;

use crate::{
    job::Job,
    report::{Report, progress},
};

pub(crate) fn run(ring: &RingAttention, job: &Job) -> Result<Report> {
    let (start, tokens) = (Instant::now(), job.texts[0].len());
    let bar = progress(ring.rank() == 0, "scoring", job.config.num_hidden_layers + 1);

    let attention = ring.prepare(job.config.sequence(tokens))?;
    let batch = attention.next_tokens(job.tensor(&job.texts[0]))?;
    let hidden = job.model.forward(batch.inputs, &attention, &bar)?;
    let loss = ring.mean_loss(job.model.losses(hidden, batch.labels), batch.counted)?.mean;

    let seconds = start.elapsed().as_secs_f64();
    ensure!(loss.is_finite(), "the loss is {loss}: the weights are broken");
    Ok(Report {
        json: json!({"tokens": tokens, "loss": loss, "seconds": seconds}),
        text: format!(
            "loss {loss:.6} (perplexity {:.2}) on {tokens} tokens, in {seconds:.1} s",
            loss.exp()
        ),
    })
}
