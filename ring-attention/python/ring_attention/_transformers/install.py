"""Making a model parallel.

Its methods are replaced on the instance. Hooks would not do, because PEFT calls `forward` directly.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from ring_attention._ring import Ring
from ring_attention._transformers import interface, positions, support
from ring_attention._transformers.model import Parallel

_ATTRIBUTE = "_ring_attention"


def _replace(module: nn.Module, name: str, run: Callable[[Parallel, dict[str, Any]], Any]) -> Any:
    """Has `run` take the calls of a method, with all their arguments by name. Returns the old method."""
    old = getattr(module, name)
    parameters = inspect.signature(old).parameters.values()
    names = [it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD]

    # `generate` and the Trainer read the signature.
    @functools.wraps(getattr(type(module), name))
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names) or any(given in kwargs for given in names[: len(args)]):
            raise TypeError(f"{name}() got too many positional arguments")
        return run(getattr(self, _ATTRIBUTE), dict(zip(names, args, strict=False), **kwargs))

    setattr(module, name, MethodType(method, module))
    return old


def install(module: nn.Module, ring: Ring, assume_tokenwise: bool) -> None:
    if not isinstance(ring, Ring):
        raise ValueError(f"ring is of type {type(ring).__name__}, not a ring_attention.Ring")
    model = support.check(module, assume_tokenwise)
    base = support.base_of(model)
    if hasattr(base, _ATTRIBUTE):
        raise ValueError(f"this {type(model).__name__} is parallel already")

    # Other models may have been made from the same configuration.
    shared, own = model.config, copy.deepcopy(model.config)
    part: Any
    for part in model.modules():
        if getattr(part, "config", None) is shared:
            part.config = own
    interface.register()
    own._attn_implementation = interface.NAME
    positions.adapt(model)

    methods = {"base": _replace(base, "forward", Parallel.run_base)}
    if base is not model:
        methods["head"] = _replace(model, "forward", Parallel.run_head)
        methods["generate"] = _replace(model, "generate", Parallel.generate)
    parallel = Parallel(model, ring, methods)
    for part in (base, model):
        setattr(part, _ATTRIBUTE, parallel)


def parallel_of(model: nn.Module) -> Parallel:
    for module in model.modules():
        if isinstance(parallel := vars(module).get(_ATTRIBUTE), Parallel):
            return parallel
    raise ValueError(f"this {type(model).__name__} was not given to parallelize")
