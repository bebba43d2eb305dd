"""One request of a trace, and the prompt that it stands for."""

import hashlib

import numpy as np
from msgspec import Struct

from kvtier.core.keys import TOKEN_BYTES

TRACE_BLOCK_TOKENS = 512
_SMALL_VOCABULARY = 256  # Python keeps these numbers ready, which halves the cost of a prompt


class Row(Struct, frozen=True):
    """As a line of a Mooncake trace. Equal ids mean an equal prefix; the last id may cover a partial block."""

    timestamp: float  # ms
    input_length: int
    output_length: int
    hash_ids: list[int]


def prompt_length(row: Row, block_tokens: int) -> int:
    """With `block_tokens` for each whole id. A partial last block keeps at least a token, and never rounds up."""
    whole, rest = divmod(row.input_length, TRACE_BLOCK_TOKENS)
    return whole * block_tokens + (rest and max(1, rest * block_tokens // TRACE_BLOCK_TOKENS))


def simulated_prompt(row: Row) -> bytes:
    """Each id's first token is its own, since an engine would hit one that two blocks share by chance."""
    tokens = np.frombuffer(packed_prompt(row, TRACE_BLOCK_TOKENS, _SMALL_VOCABULARY), "<u4").copy()
    firsts = tokens[::TRACE_BLOCK_TOKENS]
    firsts[:] = [_SMALL_VOCABULARY + block % (2**31 - 1) for block in row.hash_ids[: len(firsts)]]
    return tokens.tobytes()


def packed_prompt(row: Row, block_tokens: int, vocab_size: int) -> bytes:
    """As `pack_tokens` gives. Each id seeds its own tokens, so prompts part where their ids do."""
    noise = b"".join(hashlib.shake_128(b"%x" % block).digest(block_tokens * TOKEN_BYTES) for block in row.hash_ids)
    tokens = np.frombuffer(noise, "<u4", prompt_length(row, block_tokens)) % np.uint32(vocab_size)
    return np.asarray(tokens, "<u4").tobytes()
