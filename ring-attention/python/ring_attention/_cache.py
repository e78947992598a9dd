"""The paged cache, for serving."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ring_attention import _native
from ring_attention._options import Integers, count, integers
from ring_attention._step import Step


class Tokens(NamedTuple):
    """New tokens of a sequence, for `Cache.step`. A plain pair of a sequence and a count does as well."""

    sequence: int
    tokens: int
    bidirectional: Sequence[tuple[int, int]] = ()
    """The start and end of each span of them whose tokens all see each other, as an image's may."""


class Drafts(NamedTuple):
    """A tree of drafts after a sequence, for `Cache.step`. None joins it until `Cache.keep`."""

    sequence: int
    parents: Integers
    """For each draft, the earlier one that it follows, or -1 if it follows the sequence itself."""


NewTokens: TypeAlias = tuple[int, int] | Tokens | Drafts


@dataclass(frozen=True)
class CacheSettings:
    layers: int
    windows: list[tuple[int, int] | None]
    rollback: int
    dtype: str | None
    budget: int | None
    strategy: str


def layer_windows(
    window: int | None, windows: Sequence[int | None] | None, first_tokens: int
) -> list[tuple[int, int] | None]:
    """The distance and the first tokens of each layer, or of all."""
    if window is not None and windows is not None:
        raise ValueError("window is for all layers and windows has one for each: give only one of them")
    if not isinstance(windows, Sequence | None):
        raise ValueError(f"windows is {windows!r}, but must be a list with an entry for each layer")
    given = [window] if windows is None else windows
    distances = [-1 if it is None else count("a window", it, -1) for it in given]
    return [None if it < 0 else (it, count("first_tokens", first_tokens)) for it in distances]


class Cache:
    """The keys and values of a model's layers, in pages that are sharded over the ring, from `Ring.cache`.

    Sequences are numbers, alike on every rank. All ranks make the same changes. Only `read` and `write`
    send anything; ranks that differ get an error from the next call. A change that raises leaves the
    cache as it was.
    """

    def __init__(self, rank: _native.Rank, settings: CacheSettings) -> None:
        self._rank, self._layers, self._cache = rank, settings.layers, _native.Cache(rank, settings)

    def __repr__(self) -> str:
        return f"Cache({self._layers} layers, {self.nbytes} bytes)"

    def add(self) -> int:
        """A new sequence, with no tokens."""
        return self._cache.add()

    def fork(self, sequence: int) -> int:
        """A new sequence with the tokens and drafts of another. They share pages until one writes."""
        return self._cache.fork(count("sequence", sequence))

    def remove(self, sequence: int) -> None:
        """Ends a sequence, and frees the pages that no other shares. It abandons an unfinished step."""
        self._cache.remove(count("sequence", sequence))

    def length(self, sequence: int) -> int:
        """The tokens that a sequence has had, with any that a window has dropped and without its drafts."""
        return self._cache.length(count("sequence", sequence))

    def step(self, tokens: Iterable[NewTokens]) -> Step:
        """Gives some sequences new tokens, packed in this order. Each layer must then call the step once.

        Raises:
            CacheFullError: The step is over the budget. Every rank raises it.
        """
        return Step(self._rank, self._cache.step([_native_tokens(new) for new in tokens], False))

    def padded_step(self, tokens: Iterable[NewTokens]) -> Step:
        """A `step` whose tensors have a batch entry for each sequence, padded on the right."""
        return Step(self._rank, self._cache.step([_native_tokens(new) for new in tokens], True))

    def keep(self, sequence: int, last: int) -> None:
        """Makes the branch that ends in the draft `last` a sequence's next tokens. -1 keeps no draft."""
        if count("last", last, -1) < 0:
            self.truncate(sequence, self.length(sequence))
        else:
            self._cache.keep(count("sequence", sequence), count("last", last))

    def truncate(self, sequence: int, length: int) -> None:
        """Drops a sequence's drafts, and its tokens from `length` on. It abandons an unfinished step.

        Under a window it can go back to `rollback` tokens before its latest step, or to its first tokens.
        """
        self._cache.shorten(count("sequence", sequence), count("length", length))

    def abandon(self) -> None:
        """Takes back the tokens of the latest step or `load`, unless all layers have stored them."""
        self._cache.abandon()

    def read(self, sequence: int, layer: int) -> tuple[Tensor, Tensor]:
        """One layer's keys and values, `[1, K/V heads, tokens, size]`, on every rank's CPU. It is collective.

        Under a window they are those that the next token would see: the first tokens, and then the most
        recent. A cache in 8 bits gives float32.
        """
        k, v = self._cache.read(self._agreed("sequence", sequence), self._agreed("layer", layer))
        return _tensor(*k), _tensor(*v)

    def load(self, length: int) -> int:
        """A new sequence of this `length`. Each of its layers must then be written."""
        return self._cache.load(count("length", length))

    def write(self, sequence: int, layer: int, k: Tensor, v: Tensor) -> None:
        """Puts in one layer of the sequence that is being loaded. Every rank passes the same.

        `k` and `v` have all its tokens, or those that `read` would give, on the layer's device. They may
        come from a ring of any size.
        """
        numbers = self._agreed("sequence", sequence), self._agreed("layer", layer)
        self._cache.write(*numbers, k, v, torch.get_num_threads())

    @property
    def nbytes(self) -> int:
        """What this rank's pages in use hold. It is the same on every rank."""
        return self._cache.bytes()[0]

    @property
    def free_bytes(self) -> int | None:
        """What is left of the budget, if there is one."""
        return self._cache.bytes()[1]

    @property
    def reserved_bytes(self) -> int:
        """The memory that this rank has allocated for pages, in use or not."""
        return self._cache.bytes()[2]

    def _agreed(self, name: str, value: object) -> int:
        """A number in a collective call, whose other ranks must hear if it is wrong."""
        try:
            return count(name, value)
        except ValueError as error:
            self._rank.refuse(str(error))


def _native_tokens(new: Any) -> tuple[Any, ...]:
    if isinstance(new, Drafts):
        parents = integers("parents", new.parents)
        if parents is None or parents.dim() != 1:
            raise ValueError(f"parents is {new.parents!r}, but must have one number for each draft")
        numbers = [count("a parent", parent, -1) for parent in parents.tolist()]
        return count("sequence", new.sequence), [None if it < 0 else it for it in numbers]
    try:
        sequence, tokens, spans = Tokens(*new)
        bounds = [(count("a span's start", span[0]), count("a span's end", span[1])) for span in spans]
    except (IndexError, TypeError):
        raise ValueError(f"a step takes (sequence, tokens), Tokens or Drafts, not {new!r}") from None
    return count("sequence", sequence), count("tokens", tokens), bounds


def _tensor(data: bytearray, name: str, shape: list[int]) -> Tensor:
    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[name]
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)
