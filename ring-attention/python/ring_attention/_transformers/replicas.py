"""Keeping the ranks' copies of a model alike: their weights at first, and then their gradients.

Once a backward pass is over, each gradient is replaced by its mean over the ring. What earlier passes
have accumulated is the same on all ranks, so the mean leaves it as it is. For the same reason, a
gradient that DDP or FSDP2 averages over ranks that include the ring's needs nothing more.
"""

import array
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ring_attention import _collectives
from ring_attention._ring import Ring

_engine = torch.autograd.Variable._execution_engine


class Replicas:
    def __init__(self, model: nn.Module, ring: Ring) -> None:
        self._model, self._ring = model, ring
        # The parameters that have been compared with rank 0's.
        self._aligned = WeakIdKeyDictionary()
        self._sharded: dict[FSDPModule, list[nn.Parameter]] = {}
        self._latest_pass = -1

    def align_weights(self) -> None:
        """Gives new parameters the values that they have on rank 0. Ranks that draw a model or an
        adapter at random would otherwise compute with different ones.
        """
        new = [p for p in _outside_fsdp(self._model) if type(p) is nn.Parameter and p not in self._aligned]
        if not new:
            return
        weights = [p.data.contiguous().view(-1).view(torch.uint8) for p in new]
        own = array.array("Q", map(_collectives.fingerprint, weights)).tobytes()
        intent = f"a comparison of {len(new)} parameters"
        hashes = [array.array("Q", data) for data in self._ring._rank.all_gather(intent, own)]
        differing = [index for index, of_one in enumerate(zip(*hashes, strict=True)) if len(set(of_one)) > 1]
        _collectives.broadcast(self._ring, "rank 0's weights", [weights[index] for index in differing])
        for index in differing:
            data = new[index].data
            data.copy_(weights[index].view(data.dtype).view(data.shape))
        self._aligned.update((p, True) for p in new)

    def watch(self, outputs: Any) -> None:
        """Has any backward pass that reaches these outputs end with the mean of the gradients."""
        ddp = DistributedDataParallel._get_active_ddp_module()
        for tensor in tree_leaves(outputs):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self._begin_pass(ddp))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin_pass(self, ddp: DistributedDataParallel | None) -> None:
        if self._latest_pass == torch._C._current_graph_task_id():
            return
        self._latest_pass = torch._C._current_graph_task_id()
        if not torch.autograd._is_checkpoint_valid():
            self._refuse_returned_gradients()
        # DDP and FSDP2 write their gradients in callbacks too. One that a callback queues runs last.
        _engine.queue_callback(lambda: _engine.queue_callback(lambda: self._average(ddp)))

    def _refuse_returned_gradients(self) -> None:
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad:
                try:
                    torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
                except RuntimeError:
                    # PyTorch says so of a leaf whose gradient is to be returned.
                    raise ValueError(
                        f"torch.autograd.grad would give only this rank's part for {name}: use backward()"
                    ) from None

    def _average(self, ddp: DistributedDataParallel | None) -> None:
        done = set()
        if ddp is not None and self._ring._members <= set(dist.get_process_group_ranks(ddp.process_group)):
            done = {
                id(p) for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore
            }
        parameters = [p for p in self._parameters() if p.requires_grad and id(p) not in done]
        parameters = [p for p in parameters if not self._is_averaged_by_its_mesh(p)]
        if not parameters:
            return

        # An expert that no token of this rank chose has no gradient here.
        rank, own = self._ring._rank, bytes(p.grad is not None for p in parameters)
        present = rank.all_gather(f"the gradients of {len(own)} parameters", own)
        gradients = []
        for parameter, *flags in zip(parameters, *present, strict=True):
            if any(flags):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradient = parameter.grad.detach()
                gradients.append(gradient.to_local() if isinstance(gradient, DTensor) else gradient)
        contiguous = [gradient.contiguous() for gradient in gradients]
        _collectives.all_reduce(self._ring, "the mean of the gradients", contiguous, True)
        for gradient, mean in zip(gradients, contiguous, strict=True):
            if mean is not gradient:
                gradient.copy_(mean)

    def _parameters(self) -> list[nn.Parameter]:
        """Those that an optimiser holds. FSDP2 may have put whole ones in their place for a while."""
        new = [it for it in self._model.modules() if isinstance(it, FSDPModule) and it not in self._sharded]
        for module in new:
            module.reshard()
        self._sharded |= {module: list(module.parameters()) for module in new}
        sharded = [p for parameters in self._sharded.values() for p in parameters]
        return list({id(p): p for p in [*sharded, *_outside_fsdp(self._model)]}.values())

    def _is_averaged_by_its_mesh(self, parameter: Tensor) -> bool:
        if not isinstance(parameter, DTensor):
            return False
        mesh, ring = set(parameter.device_mesh.mesh.flatten().tolist()), self._ring._members
        if len(mesh & ring) == 1:
            return False
        if ring <= mesh and self._sharded:
            return True
        raise ValueError(
            f"a parameter is sharded over the ranks {sorted(mesh)}, and the ring has {sorted(ring)}: they "
            "may have several in common only under fully_shard, and then its mesh must have the whole ring"
        )


def _outside_fsdp(module: nn.Module) -> Iterator[nn.Parameter]:
    if not isinstance(module, FSDPModule):
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _outside_fsdp(child)
