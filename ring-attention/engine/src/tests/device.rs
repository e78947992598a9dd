//! The engine on a device whose memory the host cannot read and whose operations can fail, over a
//! transport that behaves as NCCL does.

use std::{
    borrow::{Borrow, BorrowMut},
    fmt,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

use comm_core::{
    Communicator, Segment,
    testing::{DeviceMemory, on_each_rank},
};
use proptest::prelude::*;

use super::{
    case::{Case, Machine},
    random::{cases, machines},
    seeded,
};
use crate::{
    Cpu, Device, ElementType, Error, HostBuffer, Layout, Rank, Rates, Result, Sequence, Strided,
    View, ViewMut,
    device::{
        Combine, Dense, Goal, Kernel, KernelGradients, KvBlock, KvGradients, KvRows, Monitor,
        Outputs, Params, Staging, Unstaged, Upstream,
    },
};

type Opaque = DeviceMemory<HostBuffer>;

type Hook = dyn Fn(&str) -> Result<()> + Send + Sync;

/// The CPU behind a wall. Its hook is called before each operation, with the operation's name.
#[derive(Clone)]
struct Walled {
    cpu: Cpu,
    hook: Arc<Hook>,
}

impl Walled {
    fn new(rank: &Rank, hook: impl Fn(&str) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { cpu: rank.cpu().clone(), hook: Arc::new(hook) }
    }
}

impl PartialEq for Walled {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.hook, &other.hook)
    }
}

impl fmt::Debug for Walled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a walled CPU")
    }
}

fn open(memory: &Opaque) -> &[u8] {
    memory.0.borrow()
}

fn open_mut(memory: &mut Opaque) -> &mut [u8] {
    memory.0.borrow_mut()
}

fn open_params(params: Params<'_, Opaque>) -> Params<'_, [u8]> {
    let Params { dims, precision, q, scores, bias, visible, is_cached, quantization, cuts } =
        params;
    let [bias, visible] = [bias, visible]
        .map(|dense| dense.map(|Dense { view, rows }| Dense { view: view.map(open), rows }));
    Params { dims, precision, q: q.map(open), scores, bias, visible, is_cached, quantization, cuts }
}

impl Device for Walled {
    type Memory = Opaque;
    type Buffer = Opaque;

    fn supports(&self, dtype: ElementType) -> bool {
        self.cpu.supports(dtype)
    }

    /// Unlike the CPU's, its new memory is full of NaN.
    fn allocate(&self, bytes: usize) -> Result<Opaque> {
        (self.hook)("allocate")?;
        self.upload(&vec![0xff; bytes])
    }

    fn upload(&self, bytes: &[u8]) -> Result<Opaque> {
        self.cpu.upload(bytes).map(DeviceMemory)
    }

    fn download(&self, memory: &Opaque) -> Result<Vec<u8>> {
        self.cpu.download(open(memory))
    }

    fn rates(&self) -> Rates {
        self.cpu.rates()
    }

    fn signature(&self) -> &'static str {
        ", behind a wall"
    }

    fn check_view(&self, name: &str, view: View<Opaque>) -> Result<()> {
        self.cpu.check_view(name, view.map(open))
    }

    /// As on a GPU, so that the engine must copy some views.
    fn row_alignment(&self, columns: usize) -> usize {
        if columns.is_multiple_of(4) { 4 } else { 1 }
    }

    fn check_written(&self, _: &Opaque) -> Result<()> {
        (self.hook)("check_written")
    }

    fn staging(&self) -> Box<dyn Staging<Opaque>> {
        Box::new(Unstaged)
    }

    fn clear(&self, target: &mut Opaque, bytes: usize) -> Result<()> {
        (self.hook)("clear")?;
        self.cpu.clear(open_mut(target), bytes)
    }

    fn combine(
        &self,
        how: Combine,
        target: &mut Opaque,
        source: &Opaque,
        segments: &mut dyn Iterator<Item = Segment>,
    ) -> Result<()> {
        (self.hook)("combine")?;
        self.cpu.combine(how, open_mut(target), open(source), segments)
    }

    fn round(&self, target: ViewMut<Opaque>, heads: Range<usize>, source: &Opaque) -> Result<()> {
        (self.hook)("round")?;
        self.cpu.round(target.map(open_mut), heads, open(source))
    }

    fn quantize(
        &self,
        format: crate::Quantization,
        source: View<Self::Memory>,
        target: &mut Self::Memory,
        row_bytes: usize,
    ) -> Result<()> {
        self.cpu.quantize(format, source.map(open), open_mut(target), row_bytes)
    }

    fn forward<'a>(
        &'a self,
        params: Params<'a, Opaque>,
        goal: Goal,
        outputs: Outputs<ViewMut<'a, Opaque>>,
    ) -> Result<Box<dyn Kernel<Opaque> + 'a>> {
        (self.hook)("forward")?;
        assert!(params.q.geometry.is_aligned(self.row_alignment(params.dims.head_dim)));
        let kernel =
            self.cpu.forward(open_params(params), goal, outputs.map(|view| view.map(open_mut)))?;
        Ok(Box::new(WalledKernel { device: self, kernel }))
    }

    fn finalize(
        &self,
        states: &Opaque,
        sinks: Option<&[f32]>,
        out: ViewMut<Opaque>,
        lse: ViewMut<Opaque>,
    ) -> Result<()> {
        (self.hook)("finalize")?;
        self.cpu.finalize(open(states), sinks, out.map(open_mut), lse.map(open_mut))
    }

    fn backward<'a>(
        &'a self,
        params: Params<'a, Opaque>,
        Upstream { softmax, out, grad_out, grad_lse }: Upstream<View<'a, Opaque>>,
        KernelGradients { q, sinks, bias }: KernelGradients<'a, Opaque>,
    ) -> Result<Box<dyn Kernel<Opaque> + 'a>> {
        (self.hook)("backward")?;
        let [softmax, out, grad_out, grad_lse] =
            [softmax, out, grad_out, grad_lse].map(|view| Strided::map(view, open));
        let gradients = KernelGradients {
            q: q.map(|view| view.map(open_mut)),
            sinks,
            bias: bias.map(open_mut),
        };
        let upstream = Upstream { softmax, out, grad_out, grad_lse };
        let kernel = self.cpu.backward(open_params(params), upstream, gradients)?;
        Ok(Box::new(WalledKernel { device: self, kernel }))
    }
}

struct WalledKernel<'a> {
    device: &'a Walled,
    kernel: Box<dyn Kernel<[u8]> + 'a>,
}

impl Kernel<Opaque> for WalledKernel<'_> {
    fn name(&self) -> &'static str {
        self.kernel.name()
    }

    fn begin_chunk(&mut self, kv_heads: Range<usize>) -> Result<()> {
        (self.device.hook)("begin_chunk")?;
        self.kernel.begin_chunk(kv_heads)
    }

    fn update(
        &mut self,
        block: &KvBlock<Opaque>,
        gradients: KvGradients<Opaque>,
        monitor: Monitor,
    ) -> Result<()> {
        (self.device.hook)("update")?;
        let arrays = block
            .arrays
            .as_ref()
            .map(|rows| KvRows { memory: open(rows.memory), stride: rows.stride });
        let block = KvBlock { arrays, heads: block.heads.clone(), last: block.last };
        self.kernel.update(&block, gradients.map(|sums| sums.map(open_mut)), monitor)
    }

    fn end_chunk(&mut self) -> Result<()> {
        (self.device.hook)("end_chunk")?;
        self.kernel.end_chunk()
    }

    fn finish(&mut self) -> Result<()> {
        (self.device.hook)("finish")?;
        self.kernel.finish()
    }
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn no_strategy_needs_buffering_or_reads_a_block(case in cases(), machine in machines()) {
        let walled = case.run_on(machine.members(), |rank| Walled::new(rank, |_| Ok(())));
        case.assert_right(&walled[0].results);
    }
}

#[test]
fn whichever_operation_fails_every_rank_learns_the_cause() {
    let mut failed = Vec::new();
    for strategy in [crate::Strategy::Ring, crate::Strategy::Ulysses, crate::Strategy::PassQ] {
        let case =
            Case::random(Sequence::new(9).strategy(strategy), [1, 3, 1, 4, 4], ElementType::F32, 1);
        let case = if strategy == crate::Strategy::PassQ { case } else { case.trained() };
        for failing in 0.. {
            let case = case.clone();
            let errors = on_each_rank(Machine::with_ranks(3).members(), move |rank| {
                let (count, fails) = (AtomicUsize::new(0), rank.rank() == 1);
                let device = Walled::new(&rank, move |name| {
                    match fails && count.fetch_add(1, Relaxed) == failing {
                        true => Err(Error::Device(format!("on purpose, in {name}"))),
                        false => Ok(()),
                    }
                });
                let attention = rank.prepare(case.sequence.clone()).unwrap();
                let mut shard = case.shard(&device, &attention);
                let passes = shard.forward().and_then(|outcome| {
                    outcome.saved.map(|saved| shard.backward(&saved)).transpose()
                });
                passes.and_then(|_| Ok(rank.barrier()?)).err().map(|error| error.to_string())
            });
            let Some(Some(cause)) = errors.get(1) else {
                assert_eq!(errors, [None, None, None]);
                break;
            };
            assert!(
                errors.iter().all(|error| error.as_ref().is_some_and(|text| text.contains(cause))),
                "{errors:?}"
            );
            failed.push(cause.rsplit(' ').next().unwrap().to_owned());
        }
    }
    failed.sort();
    failed.dedup();
    let all = "allocate backward begin_chunk check_written clear combine end_chunk finalize finish forward round update";
    assert_eq!(failed.join(" "), all);
}

/// Holds rank 0 in its update number `held`, until rank 1 has begun its update number `awaited`.
/// There are two chunks of heads, each with two updates forward and then each with three backward.
fn rank_1_gets_ahead(held: usize, awaited: usize) {
    let sequence = Sequence::new(8).layout(Layout::Contiguous).strategy(crate::Strategy::Ring);
    let case = Case::random(sequence, [1, 2, 2, 4, 4], ElementType::F32, 1).trained();
    let (signal, signals) = mpsc::channel();
    let signals = Arc::new(Mutex::new(signals));
    case.run_on(Machine { chunk_bytes: 1, ..Machine::with_ranks(2) }.members(), move |rank| {
        let (number, updates) = (rank.rank(), AtomicUsize::new(0));
        let (signal, signals) = (signal.clone(), signals.clone());
        Walled::new(rank, move |name| {
            match (number, (name == "update").then(|| updates.fetch_add(1, Relaxed))) {
                (0, Some(update)) if update == held => {
                    signals.lock().unwrap().recv_timeout(Duration::from_secs(60)).unwrap()
                }
                (1, Some(update)) if update == awaited => signal.send(()).unwrap(),
                _ => {}
            }
            Ok(())
        })
    });
}

#[test]
fn keys_and_gradients_travel_during_compute() {
    // Rank 1 has rank 0's keys, while rank 0 is still in its first step.
    rank_1_gets_ahead(0, 1);
    // Rank 1 has the gradients of a whole chunk, while rank 0 is still in that chunk's last stage.
    rank_1_gets_ahead(6, 7);
}
