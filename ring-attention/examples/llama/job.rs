//! All that a command reads before it computes.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use anyhow::{Result, ensure};
use burn::tensor::{Device, Int, Tensor, TensorData};
use ring_attention::{RingAttention, comm_core::Communicator};
use twox_hash::XxHash64;

use crate::{
    config::Config,
    flags::{Command, Generate, Program},
    model::Llama,
    report::note,
    save::Destination,
    source::Source,
    text::Tokenizer,
    weights::{Names, Weights},
};

/// Clones share the weights.
#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) config: Config,
    pub(crate) model: Llama,
    pub(crate) names: Arc<Names>,
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// The tokens of each file. Only generating takes more than one.
    pub(crate) texts: Vec<Vec<u32>>,
    /// The end-of-text tokens, for generating.
    pub(crate) ends: Vec<u32>,
    /// For fine-tuning, in the process of rank 0.
    pub(crate) destination: Option<Destination>,
    /// What the ranks must have in common, in words.
    summary: String,
}

impl Job {
    /// Reads the small things first, so that a mistake shows before the weights are downloaded.
    /// `first` says whether this process has rank 0.
    pub(crate) fn load(program: &Program, first: bool) -> Result<Self> {
        let input = program.command.input();
        let files = match &program.command {
            Command::Generate(flags) => flags.files().collect(),
            _ => vec![&input.file],
        };
        let texts = files.iter().map(|file| crate::text::read(file)).collect::<Result<Vec<_>>>()?;
        let source = Source::open(&program.model, first)?;
        let config = Config::read(&source)?;
        let tokenizer = Tokenizer::read(&source)?;
        let most = input.tokens.map_or(usize::MAX, Into::into);
        let texts = texts.iter().map(|text| tokenizer.encode(text, most, !input.no_special_tokens));
        let texts = texts.collect::<Result<Vec<_>>>()?;

        let (mut device, mut ends, mut destination) = (Device::flex(), Vec::new(), None);
        let (task, fewest, added) = match &program.command {
            Command::Score(_) => ("scoring".into(), 2, 0),
            Command::Generate(flags) => {
                ends = config.end_tokens(&source)?;
                let Generate { new_tokens, batch, sampling, cache, .. } = flags;
                let task =
                    format!("{new_tokens} new tokens, {batch} at once, {sampling:?}, {cache:?}");
                (task, 1, new_tokens.get())
            }
            Command::Finetune(flags) => {
                device = device.autodiff().gradient_checkpointing();
                destination =
                    first.then(|| Destination::new(&flags.output, &source)).transpose()?;
                (format!("{} steps at rate {}", flags.steps, flags.learning_rate), 2, 0)
            }
        };

        for (file, ids) in files.into_iter().zip(&texts) {
            let (file, count, words) = (file.display(), ids.len(), config.vocab_size);
            ensure!(
                count >= fewest,
                "this needs {fewest} or more tokens, but has {count} of {file}"
            );
            let highest = ids.iter().copied().max().unwrap_or(0) as usize;
            ensure!(
                highest < words,
                "the tokenizer gives token {highest}, but vocab_size is {words}"
            );
            if first && input.tokens.is_some_and(|asked| count < asked.get()) {
                note(format!("warning: {file} has only {count} tokens"));
            }
            let trained = config.max_position_embeddings.unwrap_or(usize::MAX);
            if first && count.saturating_add(added) > trained {
                note(format!(
                    "warning: the model was trained on {trained} tokens at most, not {count}"
                ));
            }
        }

        let mut weights = Weights::open(&source, &device, first)?;
        let model = Llama::load(&config, &mut weights)?;
        let (names, of_weights) = weights.finish()?;
        let mut hasher = XxHash64::with_seed(of_weights);
        (format!("{config:?}"), &ends).hash(&mut hasher);
        let of_text =
            texts.iter().fold(0, |seed, ids| XxHash64::oneshot(seed, bytemuck::cast_slice(ids)));
        let summary = format!("{task} on text {of_text:x} with model {:x}", hasher.finish());
        let (names, tokenizer) = (Arc::new(names), Arc::new(tokenizer));
        Ok(Self { config, model, names, tokenizer, texts, ends, destination, summary })
    }

    /// Each process has read its own files, and attention cannot tell if they differ. This also waits
    /// until all have loaded.
    pub(crate) fn agree(&self, ring: &RingAttention) -> Result<()> {
        Ok(ring.agree(&self.summary)?)
    }

    /// A batch of one, on the model's device.
    pub(crate) fn tensor(&self, ids: &[u32]) -> Tensor<2, Int> {
        Tensor::from_data(TensorData::new(ids.to_vec(), [1, ids.len()]), &self.model.device())
    }
}
