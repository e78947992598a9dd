//! The kernels of the operators.
//!
//! An operator can only return tensors, so all that the backward pass needs is in three, the [`State`].

use pyo3::{prelude::*, types::PyByteArray};
use ring_attention_engine::{
    self as engine, Backward, ElementType, Error, Forward, Import, Inputs, Rank, Result,
    ScoreOptions, Side, View, Wanted,
    comm_core::{Collectives, Communicator},
    support::{fingerprint, require},
};
use twox_hash::XxHash64;

use crate::{
    device::{Lender, Placement, on_device},
    errors::raise,
    rank,
    sequence::Sequence,
    tensor::Tensor,
};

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
    placement: Placement,
}

impl Call {
    fn new(given: &Given, threads: usize) -> Result<Self> {
        let Given(q, k, v, sinks, bias, visible, slopes, scale, softcap, dropout) = given;
        let mut inputs =
            Inputs::new(Tensor::new("q", q)?, Tensor::new("k", k)?, Tensor::new("v", v)?);
        inputs.bias = Tensor::optional("bias", bias)?;
        inputs.visible = Tensor::optional("visible", visible)?;

        let [batch, heads, ..] = inputs.q.geometry()?.shape();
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
        Ok(Self { placement: Placement::of(q.py(), &inputs.q, threads)?, inputs, scores })
    }

    fn views<D: Lender>(&self, device: &D) -> Result<Inputs<View<'_, D::Memory>>> {
        self.inputs.as_ref().try_map(|_, tensor| device.view(tensor))
    }

    fn is_rounded(&self) -> bool {
        self.inputs.q.dtype != ElementType::F32
    }
}

/// What a forward pass leaves for its backward pass.
struct State {
    /// The seed of dropout and the call's number. It is on the CPU, so that no GPU is waited for.
    header: Tensor,
    /// Of each query.
    softmax: Tensor,
    /// A 16-bit output once more, in f32. It is empty for any other.
    unrounded: Tensor,
}

impl State {
    fn new([header, softmax, unrounded]: &[Object; 3]) -> Result<Self> {
        let header = Tensor::new("header", header)?;
        require!(
            header.values_of::<u64>(ElementType::I64)?.len() == 2,
            "the state is not that of a forward pass with training=True"
        );
        let softmax = Tensor::new("softmax", softmax)?.holding_f32()?;
        Ok(Self { header, softmax, unrounded: Tensor::new("unrounded", unrounded)?.holding_f32()? })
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
    state: Option<State>,
}

struct BackwardPass {
    call: Call,
    out: Option<Tensor>,
    state: State,
    grad_out: Tensor,
    grad_lse: Option<Tensor>,
    /// Of q, k, v, the sinks and the bias.
    gradients: [Option<Tensor>; 5],
}

impl Attention {
    fn run_forward<D: Lender>(
        &self,
        device: &D,
        pass: &mut ForwardPass,
        seed: Option<u64>,
    ) -> Result<()> {
        let (rank, ForwardPass { call, out, lse, state }) = (self.inner.rank(), pass);
        let inputs = refusing(rank, call.views(device))?;
        let out = refusing(rank, device.view_mut(out))?;
        let [batch, heads, queries, _] = out.shape();
        let mut unwanted;
        let mut lse = match lse {
            Some(lse) => refusing(rank, device.view_mut(lse))?,
            None => {
                unwanted =
                    refusing(rank, device.array(ElementType::F32, [batch, heads, queries, 1]))?;
                unwanted.view_mut()
            }
        };
        let seed =
            seed.map(|own| share(rank, "a call with dropout", own)).transpose()?.map(|all| all[0]);

        let mut forward = Forward::new(device, inputs, out, lse.view_mut());
        forward.scores = call.scores.clone();
        forward.scores.seed = seed;
        forward.wanted = if state.is_some() { Wanted::QKV } else { Wanted::NONE };
        let Some((saved, state)) = self.inner.forward(forward)?.saved.zip(state.as_mut()) else {
            return Ok(());
        };

        // An operator should give the same result each time, so its calls are told apart by what they
        // have computed. On a GPU that would mean a wait, and there they are counted.
        let number = match D::on_host(lse.into_memory()) {
            Some(bytes) => {
                let all = share(rank, "a call's number", XxHash64::oneshot(0, bytes))?;
                XxHash64::oneshot(0, fingerprint(&all).as_bytes())
            }
            None => saved.number(),
        };
        refusing(rank, state.header.values_mut())?.copy_from_slice(&[seed.unwrap_or(0), number]);
        let softmax = refusing(rank, device.view_mut(&mut state.softmax))?;
        let unrounded = call.is_rounded().then(|| device.view_mut(&mut state.unrounded));
        self.inner.export(device, saved, softmax, refusing(rank, unrounded.transpose())?)
    }

    fn run_backward<D: Lender>(&self, device: &D, pass: &mut BackwardPass) -> Result<()> {
        let (rank, BackwardPass { call, out, state, grad_out, grad_lse, gradients }) =
            (self.inner.rank(), pass);
        let describe = || {
            let out = if call.is_rounded() { Some(&state.unrounded) } else { out.as_ref() };
            let out = out
                .ok_or_else(|| Error::InvalidInput("the backward pass in f32 needs out".into()))?;
            let (inputs, softmax) = (call.views(device)?, device.view(&state.softmax)?);
            let mut import = Import::new(device, inputs, softmax, device.view(out)?);
            let [seed, number]: [u64; 2] = bytemuck::pod_read_unaligned(state.header.values()?);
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
            let mut backward = Backward::new(device, &saved, device.view(grad_out)?);
            (backward.inputs, backward.out) = (Some(inputs), Some(out));
            backward.grad_lse = grad_lse.as_ref().map(|x| device.view(x)).transpose()?;
            let room = &mut backward.gradients;
            let [q, k, v, bias] =
                [q, k, v, bias].map(|x| x.map(|x| device.view_mut(x)).transpose());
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

    /// Those of all ranks.
    #[getter]
    fn tokens(&self) -> usize {
        self.inner.all_tokens(Side::Queries)
    }

    /// For each batch entry of a cache's step, as the bytes of int64 values.
    fn position_ids<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PyByteArray>> {
        let words = |ids: Vec<usize>| Vec::from_iter(ids.into_iter().map(|id| id as i64));
        let bytes = |ids| PyByteArray::new(py, bytemuck::cast_slice(&words(ids)));
        self.inner.position_ids().into_iter().map(bytes).collect()
    }

    fn layer(&self, py: Python, number: usize) -> PyResult<Self> {
        let inner = self.rank.get().run(py, Ok(()), |_, ()| self.inner.layer(number))?;
        Ok(Self { inner, rank: self.rank.clone_ref(py) })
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
        state: Option<[Object; 3]>,
        threads: usize,
    ) -> PyResult<()> {
        let lend = || {
            Ok(ForwardPass {
                call: Call::new(&given, threads)?,
                out: Tensor::new("out", &out)?,
                lse: Tensor::optional("lse", &lse)?.map(Tensor::column),
                state: state.as_ref().map(State::new).transpose()?,
            })
        };
        let rank = self.rank.get();
        rank.run(out.py(), lend(), |_, pass| {
            on_device!(rank, pass.call.placement, |device| self.run_forward(device, pass, seed))
        })
    }

    #[expect(clippy::too_many_arguments, reason = "they are the operator's")]
    fn backward(
        &self,
        given: Given,
        out: Option<Object>,
        state: [Object; 3],
        grad_out: Object,
        grad_lse: Option<Object>,
        gradients: [Option<Object>; 5],
        threads: usize,
    ) -> PyResult<()> {
        let lend = || {
            let [q, k, v, sinks, bias] =
                gradients.each_ref().map(|it| Tensor::optional("a gradient", it));
            Ok(BackwardPass {
                call: Call::new(&given, threads)?,
                out: Tensor::optional("out", &out)?,
                state: State::new(&state)?,
                grad_out: Tensor::new("grad_out", &grad_out)?,
                grad_lse: Tensor::optional("grad_lse", &grad_lse)?.map(Tensor::column),
                gradients: [q?, k?, v?, sinks?, bias?],
            })
        };
        let rank = self.rank.get();
        rank.run(grad_out.py(), lend(), |_, pass| {
            on_device!(rank, pass.call.placement, |device| self.run_backward(device, pass))
        })
    }

    /// Both tensors are contiguous, and on the CPU.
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
