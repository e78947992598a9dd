//! Training, and the program, on a GPU: a card, or a software driver.
#![cfg(test)]
#![cfg(any(feature = "cuda", feature = "wgpu"))]

use burn::{
    module::Module,
    nn::{Linear, LinearConfig},
    optim::{GradientsParams, SgdConfig},
    tensor::{Bool, Device, Distribution, Tensor, TensorData},
};
use ring_attention::{
    Backend, Layout, RingAttention, SelfAttention, SelfAttentionConfig, Sequence,
    comm_core::conformance::on_each_rank,
};

const TOKENS: usize = 48;
const WIDTH: usize = 16;

fn gpu() -> Device {
    #[cfg(feature = "cuda")]
    return Device::cuda(0);
    #[cfg(not(feature = "cuda"))]
    return Device::wgpu(burn::tensor::DeviceKind::DefaultDevice);
}

#[derive(Module, Debug)]
struct Model {
    attention: SelfAttention,
    head: Linear,
}

/// The losses of a few steps on two ranks, in which `model` learns the first column of its `input`.
fn train(model: &Model, input: &TensorData, device: Device) -> Vec<f64> {
    let rings = RingAttention::builder().backend(Backend::Tcp).build_local(2).unwrap();
    let ranks = rings.into_iter().map(|ring| (ring, model.clone().fork(&device), input.clone()));
    let mut losses = on_each_rank(ranks.collect(), move |(ring, model, input)| {
        let mut model = ring.replicate(&model).unwrap();
        let attention =
            ring.prepare(Sequence::new(TOKENS).causal().layout(Layout::Zigzag)).unwrap();
        let x = attention.shard(Tensor::<3>::from_data(input, &device), 1).unwrap();
        let (mut optimiser, mut losses) = (SgdConfig::new().init(), Vec::new());
        for _ in 0..6 {
            let guess = model.head.forward(model.attention.forward(x.clone(), &attention).unwrap());
            let errors = (guess - x.clone().narrow(2, 0, 1)).square();
            let counted = Tensor::<3, Bool>::full(errors.shape(), true, &device);
            let loss = ring.mean_loss(errors, counted).unwrap();
            losses.push(loss.mean);
            let mut gradients = ring.backward(&loss.share).unwrap();
            ring.sum_gradients(&model, &mut gradients).unwrap();
            let gradients = GradientsParams::from_grads(gradients, &model);
            model = optimiser.step(0.2, model, gradients);
        }
        losses
    });
    assert_eq!(losses[0], losses[1]);
    losses.remove(0)
}

#[test]
fn a_model_trains_on_a_gpu_over_two_ranks_with_the_losses_of_the_cpu() {
    let cpu = Device::flex().autodiff();
    cpu.seed(1);
    let config = SelfAttentionConfig::new(WIDTH, 2).kv_heads(1).rotary(100.0);
    let model = Model {
        attention: config.init(&cpu).unwrap(),
        head: LinearConfig::new(WIDTH, 1).init(&cpu),
    };
    // Burn draws weights on first use. Drawn now, they are the same in every copy.
    let model = model.fork(&cpu);
    let input = Tensor::<3>::random([2, TOKENS, WIDTH], Distribution::Normal(0.5, 1.0), &cpu);

    let [expected, got] =
        [cpu, gpu().autodiff()].map(|device| train(&model, &input.to_data(), device));
    assert!(expected[5] < 0.9 * expected[0], "{expected:?}");
    // On CUDA, Burn's linear layers round their factors to the 11 bits of TF32.
    let bound = if cfg!(feature = "cuda") { 2f64.powi(-11) } else { 2e-5 };
    assert!(got.iter().zip(&expected).all(|(a, b)| (a - b).abs() < bound), "{got:?}, {expected:?}");
}

/// The program checks its own results against f64.
#[cfg(feature = "wgpu")]
fn bench(flags: &str) -> std::process::Output {
    let job = "bench --json --ranks 2 --tokens 96 --heads 2 --head-dim 16 --causal --device wgpu";
    let mut program = std::process::Command::new(env!("CARGO_BIN_EXE_ring-attention"));
    program.args(job.split(' ')).args(flags.split(' '));
    on_each_rank(vec![program], |mut program| program.output().unwrap()).remove(0)
}

#[test]
#[cfg(feature = "wgpu")]
fn the_program_runs_on_a_gpu_and_says_what_ran() {
    for (flags, kernel) in
        [("--dtype f16 --backend shm --backward", "cmma"), ("--queries 1", "tiles")]
    {
        let output = bench(flags);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["kernel"], kernel);
        assert_ne!(report["device"], "cpu");
    }
}
