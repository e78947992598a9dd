"""Exact attention over a sequence that is split among ranks, for PyTorch and `transformers`.

    import ring_attention as ra

    model = ra.parallelize(model, ra.Ring())
    model(**batch).loss.backward()    # every rank is given the same whole batch

For a model of your own, `Ring.prepare` gives attention itself, and `Ring.cache` a cache to serve from.
"""

from ring_attention import _native
from ring_attention._attention import Attention
from ring_attention._cache import Cache, Drafts, Tokens
from ring_attention._models import parallelize, shards_of
from ring_attention._native import CacheFullError, CommError
from ring_attention._ring import Ring, Stats
from ring_attention._shards import Shards
from ring_attention._step import Step

__all__ = [
    "Attention",
    "Cache",
    "CacheFullError",
    "CommError",
    "Drafts",
    "Ring",
    "Shards",
    "Stats",
    "Step",
    "Tokens",
    "parallelize",
    "shards_of",
]
__version__: str = _native.VERSION
