"""The ranks that share a sequence."""

from collections.abc import Sequence
from types import TracebackType
from typing import NamedTuple

import torch.distributed as dist

from ring_attention import _native, _rendezvous
from ring_attention._attention import Attention
from ring_attention._cache import Cache, CacheSettings, layer_windows
from ring_attention._options import Integers, Options, Window, count, flag, integers, sides


class Stats(NamedTuple):
    """What a rank's attention has done since its ring was formed."""

    pairs: int
    """Visible query-key pairs, over all heads, in both passes."""
    bytes_sent: int
    compute_seconds: float
    wait_seconds: float


class Ring:
    """The ranks that share a sequence. All of them make it together.

    Ranks use shared memory within a host, and encrypted TCP between hosts, and NCCL for CUDA tensors. A
    call on the CPU computes on `torch.get_num_threads()` threads. Use it as a context manager,
    or `close` it.

    Args:
        group: A `torch.distributed` group. The default is the whole job if that is initialised, else
            the processes of the launcher, such as torchrun, mpirun or srun, else this process alone.
        backend: "auto", or "nccl", "shm" or "tcp" to insist on one.
        timeout: The seconds to wait for the ring to form, and for a rank that shows no sign of life.
        deadline: The seconds to wait for a rank that lives but does not join a call.
        f32_products: Multiplies bfloat16 in float32. By default it runs on AMX or AVX512-BF16 where that
            is faster, which rounds the attention weights to bfloat16, as FlashAttention does.
        deterministic: Whether a GPU sums the gradient of q in a fixed order, so that every run gives the
            same bits. Without that its backward pass may be faster.

    Attributes:
        rank: This process's place in the ring, from 0.
        world_size: How many ranks the ring has.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        *,
        backend: str = "auto",
        timeout: float = 60.0,
        deadline: float = 1800.0,
        f32_products: bool = False,
        deterministic: bool = True,
    ) -> None:
        settings = _rendezvous.Settings(
            backend,
            timeout,
            deadline,
            flag("f32_products", f32_products),
            flag("deterministic", deterministic),
        )
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group is None:
            self._rank = _native.Rank.launched(settings)
            members = list(range(self._rank.world_size))
        elif isinstance(group, dist.ProcessGroup):
            self._rank = _rendezvous.join(group, settings)
            members = dist.get_process_group_ranks(group)
        else:
            raise ValueError(
                f"group is {group!r}, not a process group that has this rank: of a device mesh, pass "
                'mesh["cp"].get_group()'
            )
        # The numbers that its ranks have in the whole job.
        self._members = frozenset(members)
        self._nccl_group = group if group is not None and "nccl" in dist.get_backend_config(group) else None
        self.rank: int = self._rank.rank
        self.world_size: int = self._rank.world_size

    def prepare(
        self,
        tokens: int,
        *,
        queries: int | None = None,
        causal: bool = False,
        window: Window = None,
        first_tokens: int = 0,
        cu_seqlens: Integers | None = None,
        cu_seqlens_k: Integers | None = None,
        position_ids: Integers | None = None,
        key_lengths: Integers | None = None,
        left_padding: Integers | None = None,
        query_offset: Integers | None = None,
        key_ranges: Integers | None = None,
        token_ranks: Integers | None = None,
        layout: str = "auto",
        strategy: str = "auto",
    ) -> Attention:
        """Plans attention over a sequence. It sends nothing, and is cheap enough for each batch.

        Every rank describes the whole sequence. A key is visible if all the options allow it. A query
        that sees none has an output of 0.

        Args:
            tokens: How many keys there are.
            queries: How many queries, if that differs. The last query meets the last key, as in
                FlashAttention and unlike PyTorch's `is_causal`.
            causal: Hides the keys after a query.
            window: `(left, right)`: how far a query sees to each side, where -1 is unlimited. With
                `(4095, 0)` it sees 4,096 keys.
            first_tokens: So many keys at the start of each document stay visible behind a window.
            cu_seqlens: The boundaries of packed documents: `[0, 3, 10]` makes two.
            cu_seqlens_k: Their boundaries among the keys, if those differ.
            position_ids: `[tokens]` or `[batch or 1, tokens]`. A document starts wherever an id is not
                the one before it plus 1.
            key_lengths: `[batch]`: where each entry's real keys end.
            left_padding: `[batch]`: where they start.
            query_offset: `[batch]`: the key position of each entry's first query.
            key_ranges: `[batch or 1, queries, 2]` or `[batch or 1, queries, ranges, 2]`: the start and
                end of each range of keys that a query may see.
            token_ranks: `[tokens]`: the rank of each token, in place of a layout.
            layout: "auto", "contiguous", "zigzag", "striped" or "balanced".
            strategy: "auto", "ring", "all-gather", "ulysses", "hybrid" or "pass-q".
        """
        if token_ranks is not None and layout != "auto":
            raise ValueError(f"token_ranks is a layout of its own, but layout is {layout!r}")
        left, right = sides(window)
        options = Options(
            tokens=count("tokens", tokens),
            queries=count("queries", tokens if queries is None else queries),
            causal=flag("causal", causal),
            window_left=left,
            window_right=right,
            first_tokens=count("first_tokens", first_tokens),
            layout=str(layout),
            strategy=str(strategy),
            cu_seqlens=integers("cu_seqlens", cu_seqlens),
            cu_seqlens_k=integers("cu_seqlens_k", cu_seqlens_k),
            position_ids=integers("position_ids", position_ids),
            key_lengths=integers("key_lengths", key_lengths),
            left_padding=integers("left_padding", left_padding),
            query_offset=integers("query_offset", query_offset),
            key_ranges=integers("key_ranges", key_ranges),
            token_ranks=integers("token_ranks", token_ranks),
        )
        return Attention(self._rank, self._rank.prepare(_native.Sequence(options)), options)

    def cache(
        self,
        layers: int,
        *,
        window: int | None = None,
        windows: Sequence[int | None] | None = None,
        first_tokens: int = 0,
        rollback: int = 64,
        dtype: str | None = None,
        budget: int | None = None,
        strategy: str = "auto",
    ) -> Cache:
        """An empty cache. A layer's heads, dtype and device are those of its first call.

        Args:
            layers: How many layers of causal attention the model has.
            window: How many keys before its own a query sees. Older ones are dropped.
            windows: The same for each layer, with `None` for one that keeps every key.
            first_tokens: So many keys at the start of each sequence stay visible behind a window.
            rollback: How many tokens before its latest step a sequence can be truncated to under a window.
            dtype: "int8" or "fp8" stores keys and values in 8 bits, which changes the results.
            budget: The most bytes that each rank's pages may take.
            strategy: "auto", "ring", "all-gather" or "pass-q".
        """
        settings = CacheSettings(
            layers=count("layers", layers),
            windows=layer_windows(window, windows, first_tokens),
            rollback=count("rollback", rollback),
            dtype=None if dtype is None else str(dtype),
            budget=None if budget is None else count("budget", budget),
            strategy=str(strategy),
        )
        return Cache(self._rank, settings)

    def stats(self) -> Stats:
        """What this rank's attention has done so far."""
        return Stats(*self._rank.stats())

    def close(self) -> None:
        """Leaves the ring. Later calls raise `CommError`. Closing twice does no harm."""
        self._rank.close()

    def __enter__(self) -> "Ring":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """An exception ends the ring on every rank, and the others are told what it was."""
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._rank.abort(repr(error))
        self.close()

    def __deepcopy__(self, memo: object) -> "Ring":
        """A copy of a model runs on the same ring."""
        return self

    def __repr__(self) -> str:
        return f"Ring(rank {self.rank} of {self.world_size}, {self._rank.backend})"
