"""CUDA tensors without a card, for the driver of `cargo xtask simulate`.

PyTorch's own kernels cannot run there. So a tensor that says `is_cuda` wraps one on the CPU, whose memory the
simulated driver is told of. PyTorch's operators wait for the current stream, run on the CPU, and refuse
tensors on two devices as they would on a card. Ours get the addresses and the stream.
"""

import ctypes
import types

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ring_attention import _operators

aten = torch.ops.aten
# These take tensors on the CPU beside those on a GPU.
MIXING = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These touch no elements, so they do not wait.
LAZY = {
    aten.empty,
    aten.empty_like,
    aten.lift_fresh,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}


class Gpu:
    """The one that this process uses."""

    current: "Gpu"

    def __init__(self, ordinal):
        self.driver, self.device = ctypes.CDLL("libcuda.so"), torch.device("simulated", 0)
        self.ordinal = ordinal
        self.context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), ordinal)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 1)
        # By address. None is freed, so the driver never has two at one address.
        self.storages = {}
        # How often the native module has asked for memory.
        self.allocations = 0

    def call(self, name, *arguments):
        assert self.driver.cuCtxSetCurrent(self.context) == 0
        assert getattr(self.driver, name)(*arguments) == 0, name

    def synchronize(self, *_):
        self.call("cuStreamSynchronize", self.stream)

    def register(self, storage):
        address, size = storage.data_ptr(), storage.nbytes()
        if size and address not in self.storages:
            self.storages[address] = storage
            self.call("cuMemHostRegister_v2", ctypes.c_void_p(address), ctypes.c_size_t(size), 0)


class OnGpu(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        x = Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=Gpu.current.device
        )
        x.host = host
        return x

    is_cuda = True

    def get_device(self):
        return Gpu.current.ordinal

    def data_ptr(self):
        Gpu.current.register(self.host.untyped_storage())
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnGpu({self.cpu()})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


class Factories(TorchDispatchMode):
    """Catches the operators that put a tensor on the GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


def dispatch(operator, args, kwargs):
    if operator.namespace == "ring_attention":
        with Factories():
            return getattr(_operators, f"_{operator._opname}")(*args, **kwargs)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    from_gpu, target = any(isinstance(x, OnGpu) for x in tensors), kwargs.get("device")
    to_gpu = from_gpu if target is None else target.type in ("cuda", "simulated")
    if not from_gpu and not to_gpu:
        return operator(*args, **kwargs)

    # Within our operators, `to` and the like arrive whole, and would pass for views.
    if operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        with Factories():
            return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    kind = operator.overloadpacket
    on_cpu = [x for x in tensors if not isinstance(x, OnGpu) and x.dim()]
    if from_gpu and on_cpu and not (kind is aten.copy_ or (kind in MIXING and isinstance(args[0], OnGpu))):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device")
    Gpu.current.allocations += kind is aten.empty and target.type == "cuda"
    if kind not in LAZY and not operator.is_view:
        Gpu.current.synchronize()
    own_args, own_kwargs = tree_map_only(OnGpu, lambda x: x.host, (args, kwargs))
    result = operator(*own_args, **(own_kwargs if target is None else own_kwargs | {"device": "cpu"}))
    if not to_gpu or (kind is aten.copy_ and not isinstance(args[0], OnGpu)):
        return result
    result = tree_map(lambda x: OnGpu(x) if isinstance(x, Tensor) else x, result)
    return return_and_correct_aliasing(operator, args, kwargs, result) if from_gpu else result


def is_present():
    try:
        return hasattr(ctypes.CDLL("libcuda.so"), "standInDelay")
    except OSError:
        return False


def use_gpu(ordinal):
    """The simulated GPU of this number. Tensors go there by `to(gpu.device)`."""
    # Autograd asks CUDA's runtime about any tensor whose device has the type "cuda".
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("simulated")
    gpu = Gpu.current = Gpu(ordinal)
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_stream = lambda *_: types.SimpleNamespace(cuda_stream=gpu.stream.value)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.synchronize = gpu.synchronize
    # The CPU's generator draws for it.
    torch.cuda.get_rng_state = lambda _: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, _: torch.set_rng_state(state)
    Factories().__enter__()
    return gpu
