//! Training on one long text.

use std::time::Instant;

use anyhow::{Result, ensure};
use burn::optim::{AdamConfig, GradientsParams};
use ring_attention::{RingAttention, comm_core::Communicator};
use serde_json::json;

use crate::{
    flags::Finetune,
    job::Job,
    report::{Report, note, progress},
};

pub(crate) fn run(ring: &RingAttention, job: Job, flags: &Finetune) -> Result<Report> {
    let (first, tokens, steps) = (ring.rank() == 0, job.texts[0].len(), flags.steps.get());
    let attention = ring.prepare(job.config.sequence(tokens))?;
    let batch = attention.next_tokens(job.tensor(&job.texts[0]))?;
    // Ranks that are threads have shared the weights so far. To train, each needs its own.
    let mut model = ring.replicate(&job.model)?;
    drop(job.model);
    let mut optimiser = AdamConfig::new().init();

    // The backward pass takes about twice as long as the forward pass.
    let layers = job.config.num_hidden_layers;
    let bar = progress(first, "training", steps.saturating_mul(3 * layers));
    let (start, mut losses) = (Instant::now(), Vec::new());
    for step in 1..=steps {
        let hidden = model.forward(batch.inputs.clone(), &attention, &bar)?;
        let each = model.losses(hidden, batch.labels.clone());
        let loss = ring.mean_loss(each, batch.counted.clone())?;
        let mean = loss.mean;
        ensure!(mean.is_finite(), "the loss is {mean} at step {step}: lower --learning-rate");
        if first {
            bar.suspend(|| note(format!("step {step} of {steps}: loss {mean:.6}")));
        }
        losses.push(mean);

        let mut gradients = ring.backward(&loss.share)?;
        ring.sum_gradients(&model, &mut gradients)?;
        let gradients = GradientsParams::from_grads(gradients, &model);
        model = optimiser.step(flags.learning_rate, model, gradients);
        bar.inc(2 * layers as u64);
    }
    let seconds = start.elapsed().as_secs_f64();
    drop(optimiser);

    if let Some(destination) = job.destination.filter(|_| first) {
        destination.save(&model, &job.names)?;
    }
    let output = flags.output.display().to_string();
    Ok(Report {
        json: json!({"tokens": tokens, "losses": losses, "seconds": seconds, "output": output}),
        text: format!("saved the model in {output} after {steps} steps, in {seconds:.1} s"),
    })
}
