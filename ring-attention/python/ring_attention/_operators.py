"""The operators `torch.ops.ring_attention.*`, with their gradients and their shapes for the compiler.

Each is a pure function of its arguments. The plan is one of those, as a tensor that holds its number,
so that a compiled graph serves every plan.

The dispatcher takes longer to reach a kernel in Python than a step of decoding on a short cache does.
So `attend` goes straight to the kernel unless something in PyTorch would act on the call.
"""

import array
import itertools
import weakref
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from ring_attention import _native

# q, k, v, sinks, bias, visible, alibi_slopes, scale, softcap, dropout_p
Given: TypeAlias = tuple[Any, ...]
_GIVEN = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? bias, Tensor? visible, Tensor? alibi_slopes, "
    "float? scale, float? softcap, float dropout_p"
)
_SAVED = "Tensor header, Tensor softmax, Tensor unrounded"
_TENSORS, _DIFFERENTIABLE, _STATE = 7, 5, 3
_PLAIN = (Tensor, torch.nn.Parameter)


class _Owner(array.array):  # type: ignore[type-arg]
    """The memory of a plan's tensor. It keeps the plan for as long as that tensor lives."""

    plan: _native.Attention


_numbers = itertools.count()
_owners: weakref.WeakValueDictionary[float, _Owner] = weakref.WeakValueDictionary()


def tensor_for(plan: _native.Attention) -> Tensor:
    owner = _Owner("q", [next(_numbers)])
    owner.plan = plan
    _owners[owner[0]] = owner
    return torch.frombuffer(owner, dtype=torch.int64)


def _plan(tensor: Tensor) -> _native.Attention:
    try:
        return _owners[tensor.item()].plan
    except KeyError:
        raise ValueError("this call's Attention has been freed: keep it until the backward pass") from None


def _rows_like(x: Tensor, columns: int) -> Tensor:
    """Room for rows of so many columns, with heads and tokens in the order that they have in `x`."""
    batch, heads, tokens, _ = x.shape
    _, of_head, of_token, _ = x.stride()
    of_head, of_token = (columns, heads * columns) if of_head < of_token else (tokens * columns, columns)
    return x.new_empty_strided(
        (batch, heads, tokens, columns), (heads * tokens * columns, of_head, of_token, 1)
    )


def _forward_outputs(plan: Tensor, seed: Tensor | None, training: bool, *given: Any) -> tuple[Tensor, ...]:
    """After the output and the log-sum-exp comes the state, which is empty unless it is training."""
    q, columns = given[0], given[2].shape[3]
    batch, heads, queries, _ = q.shape
    lse = q.new_empty_strided((batch, heads, queries), (heads * queries, queries, 1), dtype=torch.float32)
    header = plan.new_empty(2 if training else 0)
    widths = (_native.SOFTMAX_COLUMNS, 0 if q.dtype == torch.float32 else columns) if training else (0, 0)
    softmax, unrounded = (q.new_empty((batch, heads, queries, width), dtype=torch.int32) for width in widths)
    return _rows_like(q, columns), lse, header, softmax, unrounded


def _for_engine(given: Given) -> Given:
    """The engine takes the sinks and the slopes in host memory."""
    q, k, v, sinks, bias, visible, slopes, *numbers = given
    if sinks is None and slopes is None:
        return given
    sinks, slopes = (x.cpu() if x is not None and x.is_cuda else x for x in (sinks, slopes))
    return q, k, v, sinks, bias, visible, slopes, *numbers


def _forward(plan: Tensor, seed: Tensor | None, training: bool, *given: Any) -> tuple[Tensor, ...]:
    out, lse, *state = outputs = _forward_outputs(plan, seed, training, *given)
    number, threads = None if seed is None else int(seed), torch.get_num_threads()
    _plan(plan).forward(_for_engine(given), number, out, lse, state if training else None, threads)
    return outputs


def _backward_outputs(plan: Tensor, wanted: list[bool], *rest: Any) -> tuple[Tensor, ...]:
    """An operator cannot return `None`, so a gradient that is not wanted is empty."""
    q, k, v, sinks, bias = rest[3 + _STATE :][:_DIFFERENTIABLE]
    rows = [
        _rows_like(x, x.shape[3]) if on else q.new_empty(0) for x, on in zip((q, k, v), wanted, strict=False)
    ]
    sums = [
        x.new_empty(x.shape, dtype=torch.float32) if on else q.new_empty(0, dtype=torch.float32)
        for x, on in zip((sinks, bias), wanted[3:], strict=True)
    ]
    return *rows, *sums


def _backward(plan: Tensor, wanted: list[bool], *rest: Any) -> tuple[Tensor, ...]:
    grad_out, grad_lse, out, *state = rest[: 3 + _STATE]
    given, threads = _for_engine(rest[3 + _STATE :]), torch.get_num_threads()
    outputs = _backward_outputs(plan, wanted, *rest)
    gradients = [x if on else None for x, on in zip(outputs, wanted, strict=True)]
    if of_sinks_on_gpu := wanted[3] and outputs[3].is_cuda:
        gradients[3] = of_sinks = torch.empty_like(outputs[3], device="cpu")
    _plan(plan).backward(given, out, state, grad_out, grad_lse, gradients, threads)
    if of_sinks_on_gpu:
        outputs[3].copy_(of_sinks)
    return outputs


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    plan, _, _, *given = inputs
    out, _, *state = output
    # The plan is not among the saved tensors, because hooks that offload those keep only copies.
    ctx.plan, ctx.numbers = plan, given[_TENSORS:]
    ctx.save_for_backward(out if out.dtype == torch.float32 else None, *state, *given[:_TENSORS])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: None) -> tuple[Any, ...]:
    out, *saved = ctx.saved_tensors
    state, tensors = saved[:_STATE], saved[_STATE:]
    wanted = list(ctx.needs_input_grad[3 : 3 + _DIFFERENTIABLE])
    if grad_out is None:
        grad_out = _rows_like(tensors[0], tensors[2].shape[3]).zero_()
    is_direct = not torch.is_grad_enabled() and _is_unwatched(grad_out, grad_lse, *tensors)
    gradients = (_backward if is_direct else backward)(
        ctx.plan, wanted, grad_out, grad_lse, out, *state, *tensors, *ctx.numbers
    )
    own = [it.to(x.dtype) if on else None for it, x, on in zip(gradients, tensors, wanted, strict=False)]
    return None, None, None, *own, None, None, None, None, None


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = _forward(*inputs)
        _save_forward(ctx, inputs, outputs)
        return outputs

    backward = staticmethod(_differentiate)


def _is_unwatched(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing for these tensors but autograd and the kernel."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    ):
        return False
    for x in tensors:
        if x is not None and not (type(x) in _PLAIN and (x.is_cpu or x.is_cuda) and not x.is_neg()):
            return False
    return True


def attend(plan: Tensor, seed: Tensor | None, training: bool, wants_lse: bool, given: Given) -> Any:
    """The output of the operator `forward`, and its log-sum-exp if that is wanted."""
    if not _is_unwatched(*given[:_TENSORS]):
        outputs = forward(plan, seed, training, *given)
    elif training:
        outputs = _Direct.apply(plan, seed, training, *given)
    else:
        return infer(_plan(plan), seed, wants_lse, given)
    return outputs[:2] if wants_lse else outputs[0]


def infer(plan: _native.Attention, seed: Tensor | None, wants_lse: bool, given: Given) -> Any:
    """The same with no gradients and no dispatcher. Each tensor that is made and lent costs several µs."""
    q, number = given[0], None if seed is None else int(seed)
    out = _rows_like(q, given[2].shape[3])
    lse = q.new_empty(q.shape[:3], dtype=torch.float32) if wants_lse else None
    plan.forward(_for_engine(given), number, out, lse, None, torch.get_num_threads())
    return (out, lse) if wants_lse else out


def _differentiate_twice(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise RuntimeError("ring attention has no second derivative")


def _gather_output(plan: Tensor, x: Tensor, dim: int, keys: bool, positions: Tensor, tokens: int) -> Tensor:
    return x.new_empty((*x.shape[:dim], tokens, *x.shape[dim + 1 :]))


def _gather(plan: Tensor, x: Tensor, dim: int, keys: bool, positions: Tensor, tokens: int) -> Tensor:
    own = x.cpu() if x.is_cuda else x
    whole = _gather_output(plan, own, dim, keys, positions, tokens)
    _plan(plan).gather(own.contiguous(), dim, keys, whole)
    return whole.to(x.device)


def _save_gather(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.dim, _, ctx.positions, _ = inputs


def _differentiate_gather(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return None, gradient.index_select(ctx.dim, ctx.positions.to(gradient.device)), None, None, None, None


_library = torch.library.Library("ring_attention", "DEF")


def _define(name: str, schema: str, kernel: Any, shapes: Any, gradient: Any, save: Any = None) -> Any:
    # Any strides are read in place, so the compiler must keep those that gave the outputs' order.
    _library.define(name + schema, tags=[torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag])
    # This key takes every device, so that the kernel can name one that it does not support.
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.ring_attention, name).default
    torch.library.register_fake(operator, shapes, lib=_library)
    torch.library.register_autograd(operator, gradient, setup_context=save, lib=_library)
    return operator


forward = _define(
    "forward",
    f"(Tensor plan, Tensor? seed, bool training, {_GIVEN}) -> (Tensor out, Tensor lse, {_SAVED})",
    _forward,
    _forward_outputs,
    _differentiate,
    _save_forward,
)
backward = _define(
    "backward",
    f"(Tensor plan, bool[] wanted, Tensor grad_out, Tensor? grad_lse, Tensor? out, {_SAVED}, {_GIVEN})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_outputs,
    _differentiate_twice,
)
gather = _define(
    "gather",
    "(Tensor plan, Tensor x, int dim, bool keys, Tensor positions, SymInt tokens) -> Tensor",
    _gather,
    _gather_output,
    _differentiate_gather,
    _save_gather,
)
