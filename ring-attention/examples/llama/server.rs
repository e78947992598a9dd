//! Continuous batching: each step reads some prompts and continues others, and a request that ends makes
//! room for the next at once. Every rank runs this loop, and makes the same decisions.

use std::{collections::VecDeque, time::Instant};

use anyhow::{Context, Result};
use burn::tensor::{Int, Tensor};
use indicatif::ProgressBar;
use ring_attention::{Attention, Cache, Error, RingAttention, SequenceId, comm_core::Communicator};

use crate::{flags::Generate, job::Job, report::progress};

/// A rank's share of the prompts' tokens in one step.
const CHUNK: usize = 1024;

pub(crate) struct Request {
    /// Its place on the command line.
    pub(crate) number: usize,
    /// The prompt, and then what has been generated.
    pub(crate) ids: Vec<u32>,
    /// How many of those the cache has.
    cached: usize,
    /// When its first step of decoding began.
    pub(crate) started: Option<Instant>,
}

struct Server<'a> {
    job: &'a Job,
    flags: &'a Generate,
    chunk: usize,
    cache: Cache,
    waiting: VecDeque<Request>,
    /// The oldest first.
    running: Vec<(SequenceId, Request)>,
    /// How many may run. It falls when the cache is full, until a request ends.
    room: usize,
}

/// Continues all the job's prompts, and gives each request to `finish` as it ends.
pub(crate) fn serve(
    ring: &RingAttention,
    job: &Job,
    flags: &Generate,
    mut finish: impl FnMut(Request) -> Result<()>,
) -> Result<()> {
    let request = |(number, ids): (usize, &Vec<u32>)| Request {
        number,
        ids: ids.clone(),
        cached: 0,
        started: None,
    };
    let mut server = Server {
        job,
        flags,
        chunk: CHUNK * ring.world_size(),
        cache: ring.cache(flags.cache.apply(job.config.cache()))?,
        waiting: job.texts.iter().enumerate().map(request).collect(),
        running: Vec::new(),
        room: flags.batch.get(),
    };
    let all = job.texts.iter().map(|ids| ids.len().saturating_add(flags.new_tokens.get() - 1));
    let bar = progress(ring.rank() == 0, "generating", all.fold(0, usize::saturating_add));
    while !(server.waiting.is_empty() && server.running.is_empty()) {
        server.admit();
        match server.step() {
            Ok(tokens) => bar.inc(tokens as u64),
            Err(error) if matches!(error.downcast_ref(), Some(Error::CacheFull { .. })) => {
                server.preempt(error)?
            }
            Err(error) => return Err(error),
        }
        for (sequence, request) in server.running.extract_if(.., |(_, it)| it.has_ended(job, flags))
        {
            server.cache.remove(sequence)?;
            server.room = flags.batch.get();
            finish(request)?;
        }
    }
    Ok(())
}

impl Request {
    pub(crate) fn new_ids(&self, job: &Job) -> &[u32] {
        &self.ids[job.texts[self.number].len()..]
    }

    fn has_ended(&self, job: &Job, flags: &Generate) -> bool {
        let new = self.new_ids(job);
        new.len() == flags.new_tokens.get() || new.last().is_some_and(|id| job.ends.contains(id))
    }

    /// Whether the cache lacks only its last token, whose logits give the next.
    fn is_decoding(&self) -> bool {
        self.cached + 1 == self.ids.len()
    }
}

impl Server<'_> {
    fn admit(&mut self) {
        while self.running.len() < self.room
            && let Some(request) = self.waiting.pop_front()
        {
            self.running.push((self.cache.add(), request));
        }
    }

    /// Has the youngest request give up its pages. It reads all its tokens again when there is room.
    fn preempt(&mut self, full: anyhow::Error) -> Result<()> {
        let (sequence, youngest) = self.running.pop().context("no request is running")?;
        if self.running.is_empty() {
            return Err(full.context("one prompt alone needs a larger --cache-mib"));
        }
        self.waiting.push_front(Request { cached: 0, ..youngest });
        self.room = self.running.len();
        Ok(self.cache.remove(sequence)?)
    }

    /// Runs the model once, and returns on how many tokens.
    fn step(&mut self) -> Result<usize> {
        let (mut left, mut ids, mut counts) = (self.chunk, Vec::new(), Vec::new());
        // For each token, the request that it gives a next token to, if any.
        let mut continues = Vec::new();
        for (index, (sequence, request)) in self.running.iter().enumerate() {
            let unread = &request.ids[request.cached..];
            let count = if request.is_decoding() { 1 } else { left.min(unread.len() - 1) };
            left = left.saturating_sub(count);
            ids.extend(&unread[..count]);
            continues.resize(ids.len(), request.is_decoding().then_some(index));
            counts.push((*sequence, count));
        }

        let (began, attention) = (Instant::now(), self.cache.step(counts.iter().copied())?);
        let own = attention.shard(self.job.tensor(&ids), 1)?;
        let hidden = self.job.model.forward(own, &attention, &ProgressBar::hidden())?;
        for (index, next) in continues.iter().zip(self.pick(hidden, &continues, &attention)?) {
            let Some((_, request)) = index.map(|index| &mut self.running[index]) else { continue };
            request.ids.push(next);
            request.started.get_or_insert(began);
        }
        self.running.iter_mut().zip(counts).for_each(|((_, it), (_, count))| it.cached += count);
        Ok(ids.len())
    }

    /// The rank that has a token picks the next one, and the others learn which.
    fn pick(
        &self,
        hidden: Tensor<2>,
        continues: &[Option<usize>],
        attention: &Attention,
    ) -> Result<Vec<u32>> {
        let (job, all) = (self.job, Vec::from_iter(0..continues.len() as u32));
        let own: Vec<u32> = attention.shard(job.tensor(&all), 1)?.into_data().iter().collect();
        let wanted =
            (0..).zip(&own).filter_map(|(row, &token)| Some((row, continues[token as usize]?)));
        let (rows, requests): (Vec<u32>, Vec<_>) = wanted.unzip();
        let mut picks = vec![0; own.len()];
        if !rows.is_empty() {
            let indices: Tensor<1, Int> = job.tensor(&rows).squeeze_dim(0);
            let logits: Vec<f32> =
                job.model.logits(hidden.select(0, indices)).into_data().iter().collect();
            for ((row, index), logits) in
                rows.into_iter().zip(requests).zip(logits.chunks(job.config.vocab_size))
            {
                let (_, request) = &self.running[index];
                picks[row as usize] =
                    self.flags.sampling.pick(logits, request.number, request.ids.len())?;
            }
        }
        Ok(attention.gather(job.tensor(&picks), 1)?.into_data().iter().collect())
    }
}
