"""The way in for `transformers` models. That library is imported only when one is given."""

from typing import TypeVar

from torch import nn

from ring_attention._ring import Ring
from ring_attention._shards import Shards

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, ring: Ring, *, assume_tokenwise: bool = False) -> Model:
    """Makes a `transformers` language model split each sequence over the ring, in place, and returns it.

    Give every rank of the ring the same whole batch. Each runs the layers on its own tokens. The loss
    is that of the whole batch, and after `backward()` every rank has one process's gradients. Logits
    and hidden states stay sharded: see `shards_of`. `generate` keeps its cache sharded, and returns the
    same tokens on every rank.

    Call it before DDP, `fully_shard`, PEFT or `torch.compile`. At the first call, every rank takes
    rank 0's weights, as under DDP.

    Args:
        model: A `...ForCausalLM`, or its base model.
        ring: The ranks that share each sequence.
        assume_tokenwise: Takes a type of model that is not known here. You vouch that outside attention
            a token's result depends on that token and its `position_ids` alone.

    Raises:
        ValueError: The model mixes tokens outside attention, or is not known not to.
    """
    from ring_attention._transformers.install import install

    install(model, ring, assume_tokenwise)
    return model


def shards_of(model: nn.Module) -> Shards:
    """How the latest call of a parallel model split its tokens. The model may be wrapped, as by DDP.

    logits = ra.shards_of(model).gather(outputs.logits)
    """
    from ring_attention._transformers.install import parallel_of

    shards = parallel_of(model).latest
    if shards is None:
        raise ValueError("the model has not been called yet")
    return shards
