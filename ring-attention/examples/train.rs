//! Trains a small transformer on the bytes of a text, with the sequence split among ranks.
//!
//! `cargo run --release -p ring-attention --example train -- 4 2` runs four ranks as threads, in two
//! data-parallel replicas. Without the numbers, the process is one rank of the job that `RANK` and its
//! fellow variables describe.
#![allow(clippy::print_stdout)]

use std::{error::Error, thread};

use burn::{
    module::Module,
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig},
    optim::{AdamConfig, GradientsParams},
    tensor::{
        Device, Int, Tensor, TensorData,
        activation::{gelu, log_softmax},
    },
};
use ring_attention::{
    Attention, Result, RingAttention, SelfAttention, SelfAttentionConfig, Sequence,
    comm_core::Communicator,
};

const WIDTH: usize = 64;
/// A step takes all the text, in so many rows. Each is a micro-batch of one replica.
const ROWS: usize = 4;
const TEXT: &[u8] = include_bytes!("train.rs");

#[derive(Module, Debug)]
struct Block {
    norms: [RmsNorm; 2],
    attention: SelfAttention,
    up: Linear,
    down: Linear,
}

#[derive(Module, Debug)]
struct Model {
    embedding: Embedding,
    blocks: [Block; 2],
    head: Linear,
}

impl Model {
    fn new(device: &Device) -> Result<Self> {
        let block = || -> Result<Block> {
            Ok(Block {
                norms: [(); 2].map(|()| RmsNormConfig::new(WIDTH).init(device)),
                attention: SelfAttentionConfig::new(WIDTH, 4)
                    .kv_heads(2)
                    .rotary(10_000.0)
                    .init(device)?,
                up: LinearConfig::new(WIDTH, 2 * WIDTH).init(device),
                down: LinearConfig::new(2 * WIDTH, WIDTH).init(device),
            })
        };
        Ok(Self {
            embedding: EmbeddingConfig::new(256, WIDTH).init(device),
            blocks: [block()?, block()?],
            head: LinearConfig::new(WIDTH, 256).init(device),
        })
    }

    /// Only attention looks beyond this rank's tokens.
    fn logits(&self, tokens: Tensor<2, Int>, attention: &Attention) -> Result<Tensor<3>> {
        let mut x = self.embedding.forward(tokens);
        for block in &self.blocks {
            x = x.clone() + block.attention.forward(block.norms[0].forward(x), attention)?;
            x = x.clone() + block.down.forward(gelu(block.up.forward(block.norms[1].forward(x))));
        }
        Ok(self.head.forward(x))
    }
}

/// One row of the text, in which each paragraph is a document of its own.
fn row(number: usize) -> (Sequence, TensorData) {
    let bytes = &TEXT[number * TEXT.len() / ROWS..(number + 1) * TEXT.len() / ROWS];
    let starts = (2..bytes.len()).filter(|&at| bytes[..at].ends_with(b"\n\n"));
    let boundaries: Vec<_> = [0].into_iter().chain(starts).chain([bytes.len()]).collect();
    let sequence = Sequence::new(bytes.len()).causal().documents(boundaries);
    (sequence, TensorData::new(bytes.to_vec(), [1, bytes.len()]))
}

fn train(job: RingAttention, replicas: usize) -> Result<()> {
    let (ring, device) = (job.split_replicas(replicas)?, Device::flex().autodiff());
    let mut model = ring.replicate(&Model::new(&device)?)?;
    let mut optimiser = AdamConfig::new().init();

    for step in 1..=50 {
        let mut accumulator = ring.accumulator(&model);
        for (sequence, tokens) in (ring.replica()..ROWS).step_by(ring.replicas()).map(row) {
            let attention = ring.prepare(sequence)?;
            let batch = attention.next_tokens(Tensor::from_data(tokens, &device))?;
            let logits = model.logits(batch.inputs, &attention)?;
            let losses = -log_softmax(logits, 2).gather(2, batch.labels.unsqueeze_dim(2));
            accumulator.add(losses.squeeze_dim(2), batch.counted)?;
        }
        let whole = accumulator.finish()?;
        let gradients = GradientsParams::from_grads(whole.gradients, &model);
        model = optimiser.step(1e-2, model, gradients);
        if job.rank() == 0 && (step == 1 || step % 10 == 0) {
            println!("step {step:2}: loss {:.3} over {} tokens", whole.mean, whole.tokens);
        }
    }
    Ok(())
}

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let rings = match std::env::args().nth(1) {
        Some(ranks) => RingAttention::builder().build_local(ranks.parse()?)?,
        None => vec![RingAttention::builder().build()?],
    };
    let replicas = std::env::args().nth(2).map_or(Ok(1), |count| count.parse())?;
    let threads: Vec<_> =
        rings.into_iter().map(|ring| thread::spawn(move || train(ring, replicas))).collect();
    for thread in threads {
        thread.join().map_err(|_| "a rank panicked")??;
    }
    Ok(())
}
