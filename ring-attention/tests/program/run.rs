use std::fs;

use safetensors::Dtype::{self, BF16, F32, I32, I64};

use crate::sandbox::{Sandbox, Tensor, qkv};

#[test]
fn the_real_sample_passes_its_check_with_the_same_bytes_on_each_backend() {
    let sandbox = Sandbox::new();
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/samples/smollm2-256.safetensors");
    fs::copy(sample, sandbox.path("in")).unwrap();
    let written = ["threads", "tcp"].map(|backend| {
        let done =
            sandbox.run(&format!("--causal --check --ranks 4 --backend {backend}")).succeeded();
        assert!(done.stdout.contains("256 keys, 9 heads over 3 K/V heads, head size 64, bf16"));
        assert!(done.stdout.contains(&format!("4 ranks over {backend}")), "{done:?}");
        assert!(done.stdout.contains("check  passed") && done.stderr.is_empty(), "{done:?}");
        fs::read(sandbox.path("out")).unwrap()
    });
    assert!(written[0] == written[1]);
    let (out, lse) = (sandbox.load("out"), sandbox.load("lse"));
    assert_eq!((out.dtype, &out.shape[..]), (BF16, &[1, 9, 256, 64][..]));
    assert_eq!((lse.dtype, &lse.shape[..]), (F32, &[1, 9, 256][..]));
    assert_eq!(sandbox.names(), ["in", "out"]);
}

#[test]
fn each_mask_and_flag_reaches_the_library() {
    let ints = |dtype: Dtype, shape: &[usize], values: &[f64]| Tensor::new(dtype, shape, values);
    let ends = |values: &[f64]| ints(I32, &[values.len()], values);
    let ranges = ints(I64, &[1, 4, 2], &[0.0, 0.0, 3.0, 4.0, 1.0, 3.0, 0.0, 4.0]);
    let cases = [
        (vec![], "--causal", [1.0, 1.5, 2.0, 2.5]),
        (vec![], "--window-left 0 --window-right 1", [1.5, 2.5, 3.5, 4.0]),
        (vec![("cu_seqlens", ends(&[0.0, 1.0, 3.0]))], "", [1.0, 2.5, 2.5, 0.0]),
        (
            vec![("cu_seqlens", ends(&[0.0, 1.0, 4.0])), ("cu_seqlens_k", ends(&[0.0, 3.0, 4.0]))],
            "",
            [2.0, 4.0, 4.0, 4.0],
        ),
        (vec![("key_lengths", ints(I64, &[1], &[2.0]))], "", [1.5; 4]),
        (vec![("query_offset", ints(I32, &[1], &[-1.0]))], "--causal", [0.0, 1.0, 1.5, 2.0]),
        (vec![("key_ranges", ranges)], "", [0.0, 4.0, 2.5, 2.5]),
    ];
    for (mut tensors, flags, means) in cases {
        let column = |values: [f64; 4]| Tensor::new(F32, &[1, 1, 4, 1], &values);
        tensors.extend([("q", column([1.0; 4])), ("k", column([3.0, 1.0, 4.0, 1.0]))]);
        tensors.push(("v", column([1.0, 2.0, 3.0, 4.0])));
        let sandbox = Sandbox::new();
        sandbox.save(&tensors);
        sandbox.run(&format!("{flags} --scale 0 --check --ranks 3 --layout striped")).succeeded();
        assert_eq!(sandbox.load("out"), column(means), "{flags}");
    }
}

#[test]
fn gradients_come_back_like_their_inputs_whatever_the_ranks() {
    let mut tensors = qkv(F32);
    let visible: Vec<_> = (0..81).map(|index| f64::from(index % 4 != 0)).collect();
    tensors.extend([
        ("grad_out", Tensor::waves(F32, &[2, 4, 9, 5], 3)),
        ("grad_lse", Tensor::waves(F32, &[2, 4, 9], 4)),
        ("sinks", Tensor::waves(Dtype::F64, &[4], 5)),
        ("alibi_slopes", Tensor::waves(F32, &[4], 6)),
        ("visible", Tensor::new(I32, &[9, 9], &visible)),
        ("bias", Tensor::waves(F32, &[], 0)),
    ]);
    for (bias, flags) in
        [(&[4, 9, 9][..], "--softcap 2"), (&[2, 1, 1, 9], "--dropout 0.3 --seed 4"), (&[9, 1], "")]
    {
        tensors.last_mut().unwrap().1 = Tensor::waves(F32, bias, 7);
        let sandbox = Sandbox::new();
        sandbox.save(&tensors);
        let names = ["q", "k", "v", "sinks", "bias"];
        let [alone, split] = ["--ranks 1", "--ranks 4 --backend tcp"].map(|ranks| {
            sandbox.run(&format!("--causal --check {flags} {ranks}")).succeeded();
            names.map(|name| sandbox.load(&format!("grad_{name}")))
        });
        for ((name, alone), split) in names.iter().zip(alone).zip(split) {
            let input = &tensors.iter().find(|(other, _)| other == name).unwrap().1;
            assert_eq!((split.dtype, &split.shape), (input.dtype, &input.shape));
            assert!(alone.values.iter().any(|value| value.abs() > 0.01), "{name}");
            assert!(
                alone.values.iter().zip(split.values).all(|(a, b)| (a - b).abs() < 1e-5),
                "{name}"
            );
        }
    }
}

#[test]
fn bad_flags_end_with_status_2() {
    let sandbox = Sandbox::new();
    sandbox.save(&qkv(F32));
    for (flags, text) in [
        ("--ranks 0", "--ranks"),
        ("--scale nan", "--scale"),
        ("--window-left -2", "--window-left"),
        ("--softcap -1", "--softcap"),
        ("--dropout 1", "--dropout"),
        ("--timeout 0", "--timeout"),
        ("--rank 0", "--peers"),
        ("--rank 2 --peers 127.0.0.1:1,127.0.0.1:2", "no rank 2 in a job of 2"),
        ("--rank 0 --peers localhost", "is not an address"),
        ("--rank 0 --peers @missing", "cannot read the peers file"),
        ("WORLD_SIZE=2 RANK=0", "MASTER_ADDR is not set"),
    ] {
        sandbox.run(flags).failed(2, text);
    }
}
