"""What a parallel model does around its own methods: the two `forward`s, and `generate`."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils.generic import ModelOutput

from ring_attention import _collectives
from ring_attention._ring import Ring
from ring_attention._shards import Shards, pad, reduced, with_whole_gradient
from ring_attention._transformers import inputs as model_inputs
from ring_attention._transformers import interface
from ring_attention._transformers.batch import Batch, current
from ring_attention._transformers.cache import sharded_layers
from ring_attention._transformers.replicas import Replicas


class Call:
    """What the head's `forward` tells the base model's, beyond the arguments that it hands on."""

    def __init__(self, batch: Batch, cache: DynamicCache | None) -> None:
        self.batch, self.cache = batch, cache
        self.logits_to_keep: int | Tensor | None = None


class Parallel:
    """What `parallelize` adds to a model."""

    def __init__(self, model: PreTrainedModel, ring: Ring, methods: dict[str, Callable[..., Any]]) -> None:
        self.model, self.ring, self.methods = model, ring, methods
        self.replicas = Replicas(model, ring)
        self.latest: Shards | None = None
        self.is_generating = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parallel":
        twin = memo[id(self)] = Parallel.__new__(Parallel)
        Parallel.__init__(twin, copy.deepcopy(self.model, memo), self.ring, copy.deepcopy(self.methods, memo))
        return twin

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def begin(self, inputs: dict[str, Any]) -> Call:
        """Plans a call, once all ranks have agreed on it. The cache is taken out of the `inputs`."""
        try:
            cache = self._cache(inputs)
            layers = None
            if cache is not None:
                layers = sharded_layers(cache, self.ring, self.model.config.num_hidden_layers)
            past = layers[0].length if layers else 0
            shape = model_inputs.check(inputs, past)
            if self.model.config._attn_implementation != interface.NAME:
                raise ValueError("the attention of a parallel model cannot be replaced")
            mask, ids = inputs.get("attention_mask"), inputs.get("position_ids")
            device = model_inputs.device(inputs)
            batch = Batch(self.ring, shape, device, mask, ids, layers, may_be_packed=not self.is_generating)
            signature = model_inputs.signature(inputs, past)
        except ValueError as error:
            self.ring._rank.refuse(str(error))
        self.ring._rank.agree(signature)
        self.replicas.align_weights()
        self.latest = batch.shards
        return Call(batch, cache)

    def _cache(self, inputs: dict[str, Any]) -> DynamicCache | None:
        old_name, cache = inputs.pop("past_key_values", None), inputs.pop("cache", None)
        cache = old_name if cache is None else cache
        is_training = self.model.training and torch.is_grad_enabled()
        use_cache = inputs.pop("use_cache", None)
        if is_training and self.model.is_activation_checkpointing:
            if cache is not None:
                raise ValueError(
                    "a cache cannot be used with gradient checkpointing, which would fill it twice"
                )
            return None
        # A cache fixes the layout, so training has one only if it asks.
        if use_cache is None:
            use_cache = getattr(self.model.config, "use_cache", False) and not is_training
        return DynamicCache() if cache is None and use_cache else cache

    def _forward(self, method: str, inputs: dict[str, Any]) -> Any:
        try:
            return self.methods[method](**inputs, return_dict=True)
        except (IndexError, MemoryError, RuntimeError) as error:
            # It may have struck this rank alone, as a token outside the vocabulary does.
            self.ring._rank.abort(repr(error))
            raise

    def run_base(self, inputs: dict[str, Any]) -> Any:
        call: Call = inputs.pop("ring_call", None) or self.begin(inputs)
        wants_tuple = self._wants_tuple(inputs)
        token = self._enter_layers(call.batch, inputs)
        try:
            outputs = self._forward("base", inputs)
        finally:
            self._leave_layers(token)
        outputs = self._base_outputs(call, outputs)
        return outputs.to_tuple() if wants_tuple else outputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter_layers(self, batch: Batch, inputs: dict[str, Any]) -> Any:
        """Cuts the `inputs` down to this rank's tokens."""
        inputs["position_ids"] = batch.position_ids
        for name in ("input_ids", "inputs_embeds", "position_ids", "token_type_ids", "per_layer_inputs"):
            if inputs.get(name) is not None:
                whole = with_whole_gradient(self.ring, f"the gradient of {name}", inputs[name])
                inputs[name] = batch.to_run(whole)
        if "logits_to_keep" in inputs:
            # Gemma 4 would drop all but the last tokens of the shard.
            inputs["logits_to_keep"] = None
        # With a mask, transformers does not take a shard's jumps in position for new documents.
        inputs["attention_mask"] = torch.ones(
            batch.size, max(batch.own, 1), dtype=torch.bool, device=batch.device
        )
        inputs["use_cache"] = False
        batch.passed = frozenset(inputs)
        return current.set(batch)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave_layers(self, token: Any) -> None:
        current.reset(token)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _base_outputs(self, call: Call, outputs: ModelOutput) -> ModelOutput:
        batch, fields = call.batch, dict(outputs)

        def own(x: Tensor) -> Tensor:
            return x if batch.own else x[:, :0]

        def whole(logits: Tensor) -> Tensor:
            return batch.shards.gather(own(logits.view(batch.size, -1, logits.shape[-1]))).flatten(0, 1)

        fields["last_hidden_state"] = own(fields["last_hidden_state"])
        if call.logits_to_keep is not None:
            fields["last_hidden_state"] = self._kept(batch, fields["last_hidden_state"], call.logits_to_keep)
        if "hidden_states" in fields:
            fields["hidden_states"] = tuple(x if x is None else own(x) for x in fields["hidden_states"])
        if "router_logits" in fields:
            # The head computes the balancing loss of a mixture of experts from these, over all tokens.
            fields["router_logits"] = tuple(map(whole, fields["router_logits"]))
        self.replicas.watch(fields)
        return type(outputs)(**fields, cache=call.cache)

    def _kept(self, batch: Batch, hidden: Tensor, logits_to_keep: int | Tensor) -> Tensor:
        """The hidden states of the tokens whose logits are wanted, on every rank."""
        # Each rank takes its own rows, and a row of zeros for those of the others.
        rows = torch.full((batch.tokens,), batch.own)
        rows[batch.shards.positions] = torch.arange(batch.own)
        rows = rows + (batch.own + 1) * torch.arange(batch.size)[:, None]
        rows = slice_logits_to_keep(rows[..., None].to(hidden.device), logits_to_keep)[..., 0]
        own = pad(hidden, 1, 0, 1).flatten(0, 1)[torch.atleast_2d(rows)]
        return reduced(self.ring, "the hidden states for logits_to_keep", own, mean=False)

    def run_head(self, inputs: dict[str, Any]) -> Any:
        call, wants_tuple = self.begin(inputs), self._wants_tuple(inputs)
        self._aim_head(call, inputs)
        outputs = self._head_outputs(call, self._forward("head", inputs | {"ring_call": call}))
        return outputs.to_tuple() if wants_tuple else outputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _aim_head(self, call: Call, inputs: dict[str, Any]) -> None:
        """Has the head work on the tokens that are kept, or else on this rank's and their labels."""
        batch, keep = call.batch, inputs.pop("logits_to_keep", 0)
        if isinstance(keep, Tensor) or keep or self.is_generating:
            call.logits_to_keep = keep
            if isinstance(keep, Tensor) and keep.dim() == 2 and keep.dtype == torch.bool:
                # The kept tokens come as one row, from which the head drops the batch axis.
                inputs["logits_to_keep"] = keep[keep][None]
        elif inputs.get("labels") is not None:
            labels = model_inputs.shifted_labels(inputs, (batch.size, batch.tokens))
            items = inputs.get("num_items_in_batch")
            items = (labels != inputs.get("ignore_index", -100)).sum() if items is None else items
            # A loss that read `labels` would shift them within the shard. These make it fail.
            inputs["labels"], inputs["shift_labels"] = labels[:0], batch.shards.shard(labels)
            # The mean of the ranks' losses is then the whole loss, with any term that they all add.
            inputs["num_items_in_batch"] = torch.as_tensor(items) / self.ring.world_size

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _head_outputs(self, call: Call, outputs: Any) -> Any:
        if outputs.loss is not None and call.logits_to_keep is None:
            outputs.loss = reduced(self.ring, "the loss", outputs.loss, mean=True)
        if self.is_generating:
            # Every rank then picks rank 0's token, whatever its own rounding and generator.
            outputs.logits = outputs.logits.contiguous()
            self._take_rank_0s_generator(outputs.logits)
        self.replicas.watch(outputs)
        return outputs

    def _take_rank_0s_generator(self, *more: Tensor) -> None:
        gpus = self._gpus()
        states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
        _collectives.broadcast(self.ring, "the state of generate", [*states, *more])
        torch.set_rng_state(states[0])
        for gpu, state in zip(gpus, states[1:], strict=True):
            torch.cuda.set_rng_state(state, gpu)

    def _gpus(self) -> list[torch.device]:
        """The one whose generator samples the tokens, if the model is on a GPU."""
        weight = next(self.model.parameters())
        return [weight.device] if weight.is_cuda else []

    def _wants_tuple(self, inputs: dict[str, Any]) -> bool:
        given = inputs.pop("return_dict", None)
        return not (self.model.config.return_dict if given is None else given)

    def generate(self, inputs: dict[str, Any]) -> Any:
        configs = (inputs.get("generation_config"), self.model.generation_config)
        if inputs.get("max_time") or any(getattr(config, "max_time", None) for config in configs):
            raise ValueError("with max_time, the ranks would stop at different tokens: use max_new_tokens")
        was_generating, self.is_generating = self.is_generating, True
        try:
            with torch.random.fork_rng(self._gpus(), enabled=self.ring.rank > 0, device_type="cuda"):
                # A draft model samples before this one has run.
                self._take_rank_0s_generator()
                return self.methods["generate"](**inputs)
        finally:
            self.is_generating = was_generating
