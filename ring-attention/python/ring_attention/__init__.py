"""Exact attention over a sequence that is split among ranks, for PyTorch and `transformers`.

    import ring_attention as ra

    model = ra.parallelize(model, ra.Ring())
    model(**batch).loss.backward()    # every rank is given the same whole batch

For a model of your own, `Ring.prepare` gives attention itself.
"""

from ring_attention import _native
from ring_attention._attention import Attention
from ring_attention._models import parallelize, shards_of
from ring_attention._native import CommError
from ring_attention._ring import Ring, Stats
from ring_attention._shards import Shards

__all__ = ["Attention", "CommError", "Ring", "Shards", "Stats", "parallelize", "shards_of"]
__version__: str = _native.VERSION
