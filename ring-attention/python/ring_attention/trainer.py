"""The `Trainer` of `transformers`, for a parallel model."""

import functools
import io
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import seed_worker

from ring_attention._models import shards_of
from ring_attention._ring import Ring
from ring_attention._transformers.install import parallel_of

__all__ = ["RingTrainer"]


class RingTrainer(Trainer):
    """A `Trainer` that gives the ranks of a ring the same batches.

    A ring counts as one device, so `per_device_train_batch_size` is the batch of each ring. To use a
    subclass of `Trainer`, list both as bases, this one first.
    """

    def _ring(self) -> Ring:
        assert self.model is not None
        return parallel_of(self.model).ring

    def get_tp_size(self) -> int:
        """The Trainer's count of ranks that share a batch and each report its whole loss."""
        return super().get_tp_size() * self._ring().world_size

    def get_train_dataloader(self) -> DataLoader[Any]:
        accelerator = self.accelerator
        # The Trainer has no way to say which ranks share a batch, but for this method of its own accelerator.
        accelerator.prepare_data_loader = self._split_among_rings
        try:
            return super().get_train_dataloader()
        finally:
            del accelerator.prepare_data_loader

    def _split_among_rings(self, loader: DataLoader[Any], **_: Any) -> Any:
        accelerator, first = self.accelerator, min(self._ring()._members)
        firsts = [first] * accelerator.num_processes
        if accelerator.num_processes > 1:
            dist.all_gather_object(firsts, first)
        rings = sorted(set(firsts))
        # A collator may draw random numbers, and the ranks of a ring must draw the same.
        loader.worker_init_fn = functools.partial(
            seed_worker, num_workers=loader.num_workers, rank=rings.index(first)
        )
        prepared = prepare_data_loader(
            loader,
            accelerator.device,
            num_processes=len(rings),
            process_index=rings.index(first),
            split_batches=accelerator.split_batches,
            put_on_device=True,
            rng_types=accelerator.rng_types.copy(),
            dispatch_batches=False,
            even_batches=accelerator.even_batches,
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
        )
        accelerator._dataloaders.append(prepared)
        return prepared

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """A loss that the Trainer computes itself needs the logits of all tokens."""
        if self.label_smoother is not None or self.compute_loss_func is not None:
            inputs = {**inputs, "logits_to_keep": inputs["labels"].shape[1]}
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> Any:
        """In evaluation each rank has a batch of its own, as the Trainer's metrics expect. The ring takes
        them in turn.
        """
        ring, saved = self._ring(), io.BytesIO()
        torch.save(dict(inputs), saved)
        results = []
        for rank, data in enumerate(ring._rank.all_gather("the batches to evaluate", saved.getvalue())):
            batch = {**torch.load(io.BytesIO(data), "cpu", weights_only=True), "use_cache": False}
            loss, logits, labels = super().prediction_step(model, batch, prediction_loss_only, ignore_keys)
            whole = None if logits is None else self._whole(model, logits)
            if rank == ring.rank:
                results.append((loss, whole, labels))
        return results[0]

    def _whole(self, model: nn.Module, outputs: Any) -> Any:
        """Logits and hidden states, as `[batch, tokens, ...]`, are sharded unless the loss needed them."""
        if not isinstance(outputs, Tensor):
            return tuple(self._whole(model, output) for output in outputs)
        shards = shards_of(model)
        is_whole = outputs.dim() != 3 or self.label_smoother is not None or self.compute_loss_func is not None
        return outputs if is_whole else shards.gather(outputs)
