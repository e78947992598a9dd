use std::{fs, path::Path};

use anyhow::{Context, Result, bail};
use burn::tensor::{DType, Device, Tensor, TensorData};
use ring_attention::{CacheConfig, Quantization, RingAttention};
use safetensors::{Dtype, SafeTensors};

fn tensor(file: &SafeTensors, name: &str) -> Result<Tensor<4>> {
    let view = file.tensor(name)?;
    let dtype = match view.dtype() {
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        other => bail!("{name} is {other}, not a float"),
    };
    let shape: [usize; 4] =
        view.shape().try_into().with_context(|| format!("{name} has not 4 axes"))?;
    let data = TensorData::from_bytes_vec(view.data().into(), shape, dtype);
    Ok(Tensor::from_data(data, (&Device::flex(), DType::F32)))
}

pub(crate) fn run(sample: &Path) -> Result<()> {
    let bytes = fs::read(sample).with_context(|| format!("cannot read {}", sample.display()))?;
    let (file, ring) = (SafeTensors::deserialize(&bytes)?, RingAttention::builder().build()?);
    let [q, k, v] = [tensor(&file, "q")?, tensor(&file, "k")?, tensor(&file, "v")?];
    let attend = |config: CacheConfig| -> Result<Vec<f64>> {
        let out =
            ring.cache(config)?.append(q.dims()[2])?.forward(q.clone(), k.clone(), v.clone())?;
        Ok(out.into_data().iter().collect())
    };
    let (plain, norm) =
        (CacheConfig::new(1), |x: &[f64]| x.iter().map(|x| x * x).sum::<f64>().sqrt());
    let (exact, columns) = (attend(plain.clone())?, v.dims()[3]);

    println!("The output's error on {} tokens of a model, as a share of its norm\n", q.dims()[2]);
    println!("| Storage | In all | In the worst row |");
    println!("| --- | --- | --- |");
    for name in [Quantization::Int8, Quantization::Fp8] {
        let errors = Vec::from_iter(
            attend(plain.clone().quantize(name))?.iter().zip(&exact).map(|(a, b)| a - b),
        );
        let rows = errors.chunks(columns).zip(exact.chunks(columns));
        let worst = rows.map(|(error, exact)| norm(error) / norm(exact)).fold(0.0, f64::max);
        println!(
            "| {name} | {:.2}% | {:.1}% |",
            100.0 * norm(&errors) / norm(&exact),
            100.0 * worst
        );
    }
    Ok(())
}
