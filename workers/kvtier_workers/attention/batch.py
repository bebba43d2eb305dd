"""What attention works on: the paged pool, and one step's flat batch of tokens."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvtier.keys import digest_fields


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


# attend(query [token, head, dim], layer, scale, window) -> [token, head, dim].
# The step's own keys and values are in the pool by then. A query sees the last `window` tokens, itself included.
Attend = Callable[[torch.Tensor, int, float, int | None], torch.Tensor]

# Prepares one step: backend(pool, spans, query heads).
Backend = Callable[[torch.Tensor, list[Span], int], Attend]


class DecodeTables(NamedTuple):
    """A batch of one token for each row, described on the device alone. A row of length 0 is padding."""

    slots: torch.Tensor  # int32: the rows' block tables, in any order and with anything between them
    starts: torch.Tensor  # int64 [row]: where its table starts in `slots`
    lengths: torch.Tensor  # int64 [row]: its tokens, the new one included


# Like a Backend, but the host never reads the tables, so a graph can replay its work after they have changed.
StaticBackend = Callable[[torch.Tensor, DecodeTables, int], Attend]
