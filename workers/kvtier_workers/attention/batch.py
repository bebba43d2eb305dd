"""What attention works on: the paged pool, and one step's flat batch of tokens."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch

from kvtier.core.keys import digest_fields


@dataclass(frozen=True, slots=True)
class KvLayout:
    """A block is [layer, key or value, KV head, token, head dimension], so one block is one contiguous copy."""

    layers: int
    kv_heads: int
    block_size: int
    head_dim: int
    dtype: torch.dtype

    @property
    def block_shape(self) -> tuple[int, int, int, int, int]:
        return self.layers, 2, self.kv_heads, self.block_size, self.head_dim

    @property
    def block_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.block_size * self.head_dim * self.dtype.itemsize

    def namespace(self, fingerprint: bytes) -> bytes:
        """Names what stored bytes mean. It covers the model too, so that an old model's blocks can be told apart."""
        return digest_fields(
            model=fingerprint,
            layout=b"layer,kv,head,token,dim",
            shape=struct.pack("<5I", *self.block_shape),
            dtype=dtype_name(self.dtype).encode(),
            shard=b"0/1",
        )[:16]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Span(NamedTuple):
    """Tokens [start, end) of one sequence, whose KV lives in `slots` of the pool."""

    start: int
    end: int
    slots: list[int]
    group_slots: tuple[list[int], ...] = ()  # for the model's other groups of layers: see `layer_groups`


# For each query head, a logit that takes its share of the softmax and has no value. It is not scaled.
Sinks = torch.Tensor | None


class Attend(Protocol):
    def __call__(
        self, query: torch.Tensor, layer: int, scale: float, window: int | None, sinks: Sinks = None, /
    ) -> torch.Tensor:
        """Query and result are [token, head, dim]. The step's own keys and values are in the pool by then.

        A query sees the last `window` tokens, itself included.
        """


# Prepares one step: backend(pool, spans, query heads).
Backend = Callable[[torch.Tensor, list[Span], int], Attend]


class Bucket(NamedTuple):
    """The fixed shape of a replayed step. A smaller batch is padded up to `tokens`."""

    tokens: int
    spans: int  # at most
    prefill: bool  # whether a span may have more than one token


class StaticAttention(Attend, Protocol):
    """Attention for one bucket. A call launches the same work whatever was loaded, so a graph can replay it.

    Padding reads no KV, and comes out as zeros.
    """

    def load(self, spans: list[Span], table_starts: list[int]) -> None:
        """Describe the next batch to the device. Each span's block table starts at that index of `slots`."""


# static(pool, slots: int32 block tables on the device, bucket, query heads).
StaticBackend = Callable[[torch.Tensor, torch.Tensor, Bucket, int], StaticAttention]


def token_places(spans: list[Span], block_size: int) -> npt.NDArray[np.int64]:
    """Two rows: each token's position in its sequence, and the slot that gets its KV."""
    slots: list[int] = []
    shifts, tokens = [], 0
    for start, end, table, _ in spans:
        first_block = start // block_size
        shifts.append((end - start, start - tokens, len(slots) - first_block))
        slots += table[first_block : (end - 1) // block_size + 1]
        tokens += end - start
    by_span = np.array(shifts, np.int64).T
    places = by_span[1:].repeat(by_span[0], axis=1)
    places[0] += np.arange(tokens)
    places[1] = np.array(slots)[places[1] + places[0] // block_size]
    return places
