"""Block keys of prompts seen before, so that a conversation's earlier turns are not hashed again.

A run of blocks is found by a quick digest of the whole prompt up to its end. A collision could only misroute the
tenant's own request: workers make their keys themselves.
"""

from collections.abc import Sequence

import xxhash

from kvtier.core.keys import TOKEN_BYTES, Key, block_keys
from kvtier.core.media import PlacedImage, image_extras
from kvtier.core.units import MIB
from kvtier.fairness.tenant_cache import CachePartition, TenantCache

_BUDGET_BYTES = 64 * MIB
_RUN_BLOCKS = 32
_KEY_BYTES = 88  # as a Python object in a list


class KeyCache:
    def __init__(self) -> None:
        self._runs: TenantCache[list[Key]] = TenantCache(_BUDGET_BYTES, unit_bytes=_KEY_BYTES)

    def forget(self, tenant: str | None) -> None:
        self._runs.clear(tenant)

    def block_keys(
        self,
        partition: CachePartition,
        root: Key,
        packed_tokens: bytes,
        block_size: int,
        lookahead: int = 0,
        images: Sequence[PlacedImage] = (),
    ) -> list[Key]:
        extras = _by_run(image_extras(root, images, block_size, lookahead)) if images else {}
        step = _RUN_BLOCKS * block_size * TOKEN_BYTES
        span = step + lookahead * TOKEN_BYTES
        starts = range(0, len(packed_tokens) - span + 1, step)
        digest, tokens, names = xxhash.xxh3_128(root), memoryview(packed_tokens), []
        for start in starts:
            digest.update(tokens[start : start + span])
            if extras:
                digest.update(b"".join(extras.get(start // step, {}).values()))
            names.append(digest.hexdigest())
        keys: list[Key] = []
        new = []

        def next_keys(packed: bytes) -> list[Key]:
            own_extras = extras.get(len(keys) // _RUN_BLOCKS)
            return block_keys(keys[-1] if keys else root, packed, block_size, own_extras, lookahead)

        for start, name, run in zip(starts, names, self._runs.get(partition, names), strict=True):
            if run is None:
                new.append((name, run := next_keys(packed_tokens[start : start + span])))
            keys += run
        if new:
            self._runs.put(partition, new)
        return keys + next_keys(packed_tokens[len(starts) * step :])


def _by_run(extras: dict[int, bytes]) -> dict[int, dict[int, bytes]]:
    runs: dict[int, dict[int, bytes]] = {}
    for depth, extra in extras.items():
        runs.setdefault(depth // _RUN_BLOCKS, {})[depth % _RUN_BLOCKS] = extra
    return runs
