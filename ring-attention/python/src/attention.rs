//! The kernels of the operators.
//!
//! An operator can only return tensors, so all that the backward pass needs is in one, the state: the
//! seed of dropout, the call's number, each query's softmax, and a 16-bit output once more in f32.

use pyo3::{prelude::*, types::PyByteArray};
use ring_attention_engine::{
    self as engine, Backward, ElementType, Error, Forward, Import, Inputs, Rank, Result,
    SOFTMAX_COLUMNS, ScoreOptions, Side, Strided, View, Wanted,
    comm_core::{Collectives, Communicator},
    support::{fingerprint, require, zeroed},
};
use twox_hash::XxHash64;

use crate::{errors::raise, rank, sequence::Sequence, tensor::Tensor};

/// The seed and the number, in 32-bit words.
pub(crate) const STATE_HEADER: usize = 4;

#[pyclass(frozen, module = "ring_attention._native")]
pub(crate) struct Attention {
    // Its clone of the rank is dropped first, so the other decides how the job is left.
    pub(crate) inner: engine::Attention,
    pub(crate) rank: Py<rank::Rank>,
}

type Object<'py> = Bound<'py, PyAny>;

/// What both passes are given: q, k, v, sinks, bias, visible, alibi_slopes, scale, softcap, dropout_p.
#[derive(FromPyObject)]
struct Given<'py>(
    Object<'py>,
    Object<'py>,
    Object<'py>,
    Option<Object<'py>>,
    Option<Object<'py>>,
    Option<Object<'py>>,
    Option<Object<'py>>,
    Option<f32>,
    Option<f32>,
    f32,
);

struct Call {
    inputs: Inputs<Tensor>,
    scores: ScoreOptions,
}

impl Call {
    fn new(given: &Given) -> Result<Self> {
        let Given(q, k, v, sinks, bias, visible, slopes, scale, softcap, dropout) = given;
        let mut inputs =
            Inputs::new(Tensor::new("q", q)?, Tensor::new("k", k)?, Tensor::new("v", v)?);
        inputs.bias = Tensor::optional("bias", bias)?;
        inputs.visible = Tensor::optional("visible", visible)?;

        let [batch, heads, ..] = inputs.q.view()?.shape();
        let per_head = |name, tensor, shapes: &[&[usize]]| -> Result<_> {
            let Some(tensor) = Tensor::optional(name, tensor)? else { return Ok(None) };
            let (shape, of_q) = (&tensor.shape[..], &inputs.q.shape);
            require!(
                shapes.contains(&shape),
                "{name} has shape {shape:?}, but with q of {of_q:?} it must have one of {shapes:?}"
            );
            Ok(Some(tensor.values_of(ElementType::F32)?.to_vec()))
        };
        let mut scores = ScoreOptions::default();
        scores.sinks = per_head("sinks", sinks, &[&[heads]])?;
        scores.alibi_slopes =
            per_head("alibi_slopes", slopes, &[&[heads], &[1, heads], &[batch, heads]])?;
        (scores.scale, scores.softcap, scores.dropout) = (*scale, *softcap, *dropout);
        Ok(Self { inputs, scores })
    }

    fn views(&self) -> Result<Inputs<View<'_>>> {
        self.inputs.as_ref().try_map(|_, tensor| tensor.view())
    }

    /// The shapes of the two arrays of its state. The second is empty if the output is f32.
    fn state_shapes(&self) -> Result<[[usize; 4]; 2]> {
        let ([batch, heads, queries, _], v) =
            (self.inputs.q.view()?.shape(), self.inputs.v.view()?);
        let unrounded = if self.is_rounded() { v.shape()[3] } else { 0 };
        Ok([SOFTMAX_COLUMNS, unrounded].map(|columns| [batch, heads, queries, columns]))
    }

    fn is_rounded(&self) -> bool {
        self.inputs.q.dtype != ElementType::F32
    }

    /// The bytes of the header and of the first array, in a state of so many `bytes`.
    fn state_cuts(&self, bytes: usize) -> Result<[usize; 2]> {
        let [softmax, unrounded] =
            self.state_shapes()?.map(|shape| 4 * shape.iter().product::<usize>());
        require!(
            bytes == 4 * STATE_HEADER + softmax + unrounded,
            "the state is not that of a forward pass with these inputs and training=True"
        );
        Ok([4 * STATE_HEADER, softmax])
    }
}

/// Errors that are found before the engine is called must reach the other ranks too.
fn refusing<T>(rank: &Rank, checked: Result<T>) -> Result<T> {
    checked.map_err(|error| rank.refuse(error))
}

/// Every rank's `word`.
fn share(rank: &Rank, intent: &str, word: u64) -> Result<Vec<u64>> {
    if rank.world_size() == 1 {
        return Ok(vec![word]);
    }
    rank.collective(Ok(intent), |_, group| {
        let all = group.all_gather(vec![word])?.concat();
        require!(all.len() == group.world_size(), "a rank sent other than one word for {intent}");
        Ok(all)
    })
}

struct ForwardPass {
    call: Call,
    out: Tensor,
    lse: Option<Tensor>,
    state: Option<Tensor>,
}

struct BackwardPass {
    call: Call,
    out: Option<Tensor>,
    state: Tensor,
    grad_out: Tensor,
    grad_lse: Option<Tensor>,
    /// Of q, k, v, the sinks and the bias.
    gradients: [Option<Tensor>; 5],
}

impl Attention {
    fn run_forward(&self, pass: &mut ForwardPass, seed: Option<u64>, threads: usize) -> Result<()> {
        let (rank, ForwardPass { call, out, lse, state }) = (self.inner.rank(), pass);
        let cpu = refusing(rank, self.rank.get().cpu(threads))?;
        let inputs = refusing(rank, call.views())?;
        let out_view = refusing(rank, out.view_mut())?;
        let [batch, heads, queries, _] = out_view.shape();
        let shape = [batch, heads, queries, 1];
        let mut unwanted;
        let lse: &mut [f32] = match lse {
            Some(lse) => refusing(rank, lse.values_mut())?,
            None => {
                unwanted = refusing(rank, zeroed(&shape))?;
                &mut unwanted
            }
        };
        let lse_view = Strided::new(bytemuck::cast_slice_mut(lse), ElementType::F32, shape);
        let seed =
            seed.map(|own| share(rank, "a call with dropout", own)).transpose()?.map(|all| all[0]);

        let mut forward = Forward::new(&cpu, inputs, out_view, lse_view);
        forward.scores = call.scores.clone();
        forward.scores.seed = seed;
        forward.wanted = if state.is_some() { Wanted::QKV } else { Wanted::NONE };
        let Some((saved, state)) = self.inner.forward(forward)?.saved.zip(state.as_mut()) else {
            return Ok(());
        };

        // An operator gives the same result each time, so its calls cannot be counted. They are told
        // apart by what they have computed.
        let own = XxHash64::oneshot(0, bytemuck::cast_slice(lse));
        let number =
            XxHash64::oneshot(0, fingerprint(&share(rank, "a call's number", own)?).as_bytes());
        let bytes = refusing(rank, state.values_mut::<u8>())?;
        let [header, softmax] = refusing(rank, call.state_cuts(bytes.len()))?;
        let (header, arrays) = bytes.split_at_mut(header);
        header.copy_from_slice(bytemuck::cast_slice(&[seed.unwrap_or(0), number]));
        let ((softmax, unrounded), shapes) = (arrays.split_at_mut(softmax), call.state_shapes()?);
        let softmax = Strided::new(softmax, ElementType::F32, shapes[0]);
        let unrounded =
            call.is_rounded().then(|| Strided::new(unrounded, ElementType::F32, shapes[1]));
        self.inner.export(&cpu, saved, softmax, unrounded)
    }

    fn run_backward(&self, pass: &mut BackwardPass, threads: usize) -> Result<()> {
        let (rank, BackwardPass { call, out, state, grad_out, grad_lse, gradients }) =
            (self.inner.rank(), pass);
        let cpu = refusing(rank, self.rank.get().cpu(threads))?;
        let describe = || {
            let bytes = state.values::<u8>()?;
            let ([header, softmax], shapes) = (call.state_cuts(bytes.len())?, call.state_shapes()?);
            let [seed, number]: [u64; 2] = bytemuck::pod_read_unaligned(&bytes[..header]);
            let (softmax, unrounded) = bytes[header..].split_at(softmax);
            let out = match &*out {
                _ if call.is_rounded() => Strided::new(unrounded, ElementType::F32, shapes[1]),
                Some(out) => out.view()?,
                None => {
                    return Err(Error::InvalidInput("the backward pass in f32 needs out".into()));
                }
            };
            let mut import = Import::new(
                &cpu,
                call.views()?,
                Strided::new(softmax, ElementType::F32, shapes[0]),
                out,
            );
            (import.scores, import.number) = (call.scores.clone(), number);
            import.scores.seed = Some(seed);
            let wanted = &mut import.wanted;
            [wanted.q, wanted.k, wanted.v, wanted.sinks, wanted.bias] =
                gradients.each_ref().map(Option::is_some);
            Ok(import)
        };
        let import = refusing(rank, describe())?;
        let (inputs, out) = (import.inputs, import.out);
        let saved = self.inner.import(import)?;

        let [q, k, v, sinks, bias] = gradients.each_mut().map(Option::as_mut);
        let describe = || {
            let mut backward = Backward::new(&cpu, &saved, grad_out.view()?);
            (backward.inputs, backward.out) = (Some(inputs), Some(out));
            backward.grad_lse = grad_lse.as_ref().map(Tensor::view).transpose()?;
            let room = &mut backward.gradients;
            let [q, k, v, bias] =
                [q, k, v, bias].map(|tensor| tensor.map(Tensor::view_mut).transpose());
            [room.q, room.k, room.v, room.bias] = [q?, k?, v?, bias?];
            room.sinks = sinks.map(Tensor::values_mut).transpose()?;
            Ok(backward)
        };
        self.inner.backward(refusing(rank, describe())?)
    }
}

fn side(keys: bool) -> Side {
    if keys { Side::Keys } else { Side::Queries }
}

#[pymethods]
impl Attention {
    #[getter]
    fn layout(&self) -> String {
        self.inner.layout().to_string()
    }

    /// This rank's tokens, as the bytes of int64 values.
    fn positions<'py>(&self, py: Python<'py>, keys: bool) -> PyResult<Bound<'py, PyByteArray>> {
        let slices = self
            .inner
            .slices(side(keys), &[self.inner.all_tokens(side(keys))], 0)
            .map_err(raise)?;
        PyByteArray::new_with(py, 8 * self.inner.own_tokens(side(keys)), |bytes| {
            let positions =
                slices.iter().flat_map(|slice| (slice.start..slice.end).step_by(slice.step));
            for (word, position) in bytes.as_chunks_mut().0.iter_mut().zip(positions) {
                *word = (position as i64).to_ne_bytes();
            }
            Ok(())
        })
    }

    fn with_mask(&self, py: Python, sequence: &Sequence) -> PyResult<Self> {
        let inner = py.detach(|| self.inner.with_mask(sequence.0.clone())).map_err(raise)?;
        Ok(Self { inner, rank: self.rank.clone_ref(py) })
    }

    fn forward(
        &self,
        given: Given,
        seed: Option<u64>,
        out: Object,
        lse: Option<Object>,
        state: Option<Object>,
        threads: usize,
    ) -> PyResult<()> {
        let lend = || {
            Ok(ForwardPass {
                call: Call::new(&given)?,
                out: Tensor::new("out", &out)?,
                lse: Tensor::optional("lse", &lse)?,
                state: Tensor::optional("state", &state)?,
            })
        };
        self.rank.get().run(out.py(), lend(), |_, pass| self.run_forward(pass, seed, threads))
    }

    #[expect(clippy::too_many_arguments, reason = "they are the operator's")]
    fn backward(
        &self,
        given: Given,
        out: Option<Object>,
        state: Object,
        grad_out: Object,
        grad_lse: Option<Object>,
        gradients: [Option<Object>; 5],
        threads: usize,
    ) -> PyResult<()> {
        let lend = || {
            let [q, k, v, sinks, bias] =
                gradients.each_ref().map(|it| Tensor::optional("a gradient", it));
            Ok(BackwardPass {
                call: Call::new(&given)?,
                out: Tensor::optional("out", &out)?,
                state: Tensor::new("state", &state)?,
                grad_out: Tensor::new("grad_out", &grad_out)?,
                grad_lse: Tensor::optional("grad_lse", &grad_lse)?.map(Tensor::column),
                gradients: [q?, k?, v?, sinks?, bias?],
            })
        };
        self.rank.get().run(state.py(), lend(), |_, pass| self.run_backward(pass, threads))
    }

    /// Both tensors are contiguous.
    fn gather(&self, part: Object, axis: usize, keys: bool, whole: Object) -> PyResult<()> {
        let lend = || Ok((Tensor::new("x", &part)?, Tensor::new("x", &whole)?));
        self.rank.get().run(part.py(), lend(), |rank, (part, whole)| {
            let bytes = self.inner.gather(
                side(keys),
                refusing(rank, part.values())?,
                part.dtype,
                &part.shape,
                axis,
            )?;
            let whole = whole.values_mut::<u8>()?;
            require!(whole.len() == bytes.len(), "the whole has another size than its parts");
            whole.copy_from_slice(&bytes);
            Ok(())
        })
    }
}
