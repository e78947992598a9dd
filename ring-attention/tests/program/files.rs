//! Files as people save them.

use std::fs;

use safetensors::Dtype::{F16, F32, F64, I32, U8};

use crate::sandbox::{Sandbox, Tensor, qkv};

/// The output and the log-sum-exp, with what was said on stderr.
fn solve(tensors: &[(&str, Tensor)], flags: &str) -> (Tensor, Tensor, String) {
    let sandbox = Sandbox::new();
    sandbox.save(tensors);
    let done = sandbox.run(&format!("--causal --check --ranks 2 {flags}")).succeeded();
    (sandbox.load("out"), sandbox.load("lse"), done.stderr)
}

fn each<'a>(
    tensors: &[(&'a str, Tensor)],
    change: fn(&Tensor) -> Tensor,
) -> Vec<(&'a str, Tensor)> {
    tensors.iter().map(|(name, tensor)| (*name, change(tensor))).collect()
}

/// Swaps axes 1 and 2.
fn swapped(tensor: &Tensor) -> Tensor {
    let &[b, h, s, d] = &tensor.shape[..] else { panic!("four axes") };
    let source = |n: usize| (n / (s * h) * h + n % h) * s + n / h % s;
    let rows = (0..b * s * h).flat_map(|n| &tensor.values[source(n) * d..][..d]);
    Tensor::new(tensor.dtype, &[b, s, h, d], &rows.copied().collect::<Vec<_>>())
}

/// The first entry of the batch, without that axis.
fn first(tensor: &Tensor) -> Tensor {
    Tensor::new(
        tensor.dtype,
        &tensor.shape[1..],
        &tensor.values[..tensor.values.len() / tensor.shape[0]],
    )
}

#[test]
fn other_spellings_name_the_same_tensors() {
    let mut tensors = qkv(F16);
    let plain = solve(&tensors, "");
    (tensors[0].0, tensors[1].0, tensors[2].0) = ("Query", "K", "value");
    assert_eq!(solve(&tensors, ""), plain);
}

#[test]
fn every_axis_order_gives_the_same_numbers() {
    let (out, lse, _) = solve(&qkv(F32), "");
    let bshd = each(&qkv(F32), swapped);
    assert_eq!(solve(&bshd, "--dims bshd"), (swapped(&out), lse.clone(), String::new()));
    let thd = solve(&each(&bshd, first), "--dims thd");
    assert_eq!(thd, (first(&swapped(&out)), first(&lse), String::new()));
}

#[test]
fn gradients_follow_the_axis_order() {
    let mut tensors = qkv(F32);
    tensors.push(("grad_out", Tensor::waves(F32, &[2, 4, 9, 5], 3)));
    let [bhsd, bshd] =
        [(tensors.clone(), "bhsd"), (each(&tensors, swapped), "bshd")].map(|(tensors, order)| {
            let sandbox = Sandbox::new();
            sandbox.save(&tensors);
            sandbox.run(&format!("--ranks 2 --dims {order}")).succeeded();
            ["grad_q", "grad_k", "grad_v"].map(|name| sandbox.load(name))
        });
    assert_eq!(bhsd.each_ref().map(swapped), bshd);
}

#[test]
fn shapes_of_another_order_name_the_flag() {
    let (sandbox, bshd) = (Sandbox::new(), each(&qkv(F32), swapped));
    sandbox.save(&each(&bshd, first));
    sandbox.run("").failed(2, "pass --dims thd");
    sandbox.save(&qkv(F32));
    sandbox.run("--dims thd").failed(2, "pass --dims bhsd");

    let warning = solve(&bshd, "").2;
    assert!(warning.starts_with("warning:") && warning.contains("--dims bshd"), "{warning}");
    let mut cross = bshd;
    cross[0].1 = Tensor::waves(F32, &[2, 5, 4, 3], 0);
    sandbox.save(&cross);
    sandbox.run("").failed(2, "pass --dims bshd");
}

#[test]
fn f64_is_computed_in_f32_and_written_as_f64() {
    let ((out, lse, _), (wide_out, wide_lse, notice)) =
        (solve(&qkv(F32), ""), solve(&qkv(F64), ""));
    assert_eq!((wide_out, wide_lse), (Tensor { dtype: F64, ..out }, lse));
    assert_eq!(notice.lines().count(), 1);
    assert!(notice.contains("computed in f32"), "{notice}");

    let (sandbox, mut tensors) = (Sandbox::new(), qkv(F64));
    *tensors[2].1.values.last_mut().unwrap() = 1e300;
    sandbox.save(&tensors);
    sandbox.run("--ranks 2 --backend tcp --layout contiguous").failed(2, "v holds 1e300");
}

#[test]
fn wrong_tensors_are_refused_by_name() {
    let ints = |shape: &[usize], values: &[f64]| Tensor::new(I32, shape, values);
    for (name, tensor, text) in [
        ("mask", ints(&[1], &[1.0]), "a tensor named \"mask\""),
        ("query", qkv(F32).remove(0).1, "has q twice"),
        ("k", qkv(F16).remove(1).1, "k is f16, but q is f32"),
        ("k", Tensor::waves(F32, &[2, 2, 9, 4], 0), "k has a head size of 4"),
        ("q", Tensor::waves(U8, &[2, 4, 9, 3], 0), "q is u8"),
        ("key_lengths", ints(&[2], &[3.0, -1.0]), "key_lengths holds -1"),
        ("visible", ints(&[1], &[-2.0]), "visible holds -2.0, which is neither 0 nor 1"),
        ("visible", Tensor::waves(F32, &[9, 9], 0), "an additive mask is called bias"),
        ("bias", Tensor::waves(F32, &[2, 9, 9], 0), "does not broadcast to [2, 4, 9, 9]"),
        ("sinks", Tensor::waves(F32, &[2], 0), "sinks has shape [2], not [4]"),
        ("grad_out", Tensor::waves(F16, &[2, 4, 9, 5], 0), "grad_out is f16, but q is f32"),
        ("grad_lse", Tensor::waves(F32, &[2, 4, 9], 0), "grad_lse is given without grad_out"),
        ("key_lengths", ints(&[1], &[3.0]), "key_lengths is for a batch of 1"),
        ("key_lengths", Tensor::new(F32, &[2], &[3.0, 3.0]), "must be i32 or i64"),
        ("cu_seqlens", ints(&[1, 2], &[0.0, 9.0]), "must have one axis"),
        ("cu_seqlens", ints(&[3], &[0.0, 7.0, 4.0]), "cu_seqlens[2] falls"),
        ("key_ranges", ints(&[1, 2], &[0.0, 9.0]), "not [batch or 1, queries, 2]"),
    ] {
        let (sandbox, mut tensors) = (Sandbox::new(), qkv(F32));
        tensors.retain(|(other, _)| *other != name);
        tensors.push((name, tensor));
        sandbox.save(&tensors);
        sandbox.run("--ranks 2").failed(2, text);
        assert_eq!(sandbox.names(), ["in"]);
    }
    let sandbox = Sandbox::new();
    sandbox.save(&qkv(F32)[..2]);
    sandbox.run("").failed(2, "has no tensor v");
}

#[test]
fn a_file_of_another_kind_is_called_what_it_is() {
    let sandbox = Sandbox::new();
    sandbox.run("").failed(2, "cannot read in");
    sandbox.save(&qkv(F32));
    let good = fs::read(sandbox.path("in")).unwrap();
    let zip = |name: &str| [b"PK\x03\x04\x14\0\0\0", &[0; 22][..], name.as_bytes()].concat();
    let mut damaged = good.clone();
    damaged[12] = 0;
    for (bytes, text) in [
        (&b""[..], "in is empty"),
        (&good[..5], "in is truncated"),
        (&good[..40], "in is truncated"),
        (&good[..good.len() - 1], "in is truncated"),
        (&[&good[..], b"xx"].concat(), "2 bytes follow"),
        (&damaged, "damaged safetensors header"),
        (&zip("archive/data.pkl"), "a PyTorch .pt file"),
        (&zip("q.npy"), "safetensors.numpy.save_file"),
        (b"\x93NUMPY\x01\0v\0{'descr'", "a single NumPy .npy array"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"some words that mean nothing", "not a safetensors file"),
    ] {
        fs::write(sandbox.path("in"), bytes).unwrap();
        sandbox.run("").failed(2, text);
    }
}
