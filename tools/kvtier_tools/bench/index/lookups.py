"""How long `Index.match` takes, for the ways in which a fleet can hold a prompt."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvtier.core.blocks import Tier
from kvtier.core.keys import KEY_BYTES, Key, split_keys
from kvtier.core.units import MIB
from kvtier_router.index.index import Index, Mirror

_FEW_WORKERS = 8
_SHARED_BLOCKS = 64
_FLIGHTS_EACH = 2
_EVICTING_BYTES = 128 * MIB

FIRST_BLOCKS, WHOLE, MIXED, IN_FLIGHT = "first blocks", "whole prompt", "mixed", "mixed, in flight"


def measure_lookups(
    index: Index, mirrors: list[Mirror], prompt_blocks: int, lookups: int, progress: Callable[[str], None]
) -> list[dict[str, Any]]:
    rng, ballast, cases = random.Random("lookups"), np.zeros(_EVICTING_BYTES // 8), []
    for shape in (FIRST_BLOCKS, WHOLE, MIXED, IN_FLIGHT):
        progress(f"lookups: {shape}")
        for some in [mirrors[:_FEW_WORKERS]] * (len(mirrors) > _FEW_WORKERS) + [mirrors]:
            with holding(shape, some, prompt_blocks, rng) as keys:
                for caches in ("warm", "cold"):
                    times_ms = []
                    for _ in range(lookups):
                        if caches == "cold":
                            ballast += 1
                        times_ms.append(_lookup_ms(index, some, keys))
                    cases.append({"shape": shape, "workers": len(some), "caches": caches} | percentiles(times_ms))
    return cases


@contextlib.contextmanager
def holding(shape: str, mirrors: list[Mirror], blocks: int, rng: random.Random) -> Iterator[list[Key]]:
    """The keys of a new prompt, which the mirrors hold meanwhile."""
    joined, flights = rng.randbytes(blocks * KEY_BYTES), []
    for mirror in mirrors:
        if shape in (MIXED, IN_FLIGHT):
            ends = sorted((rng.randint(1, blocks) for _ in range(3)), reverse=True)
        else:
            ends = [blocks if shape == WHOLE or mirror is mirrors[-1] else min(blocks, _SHARED_BLOCKS)] * 3
        for end, tiers in zip(
            ends, (Tier.DISK, Tier.DISK | Tier.HOST, Tier.DISK | Tier.HOST | Tier.DEVICE), strict=True
        ):
            mirror.apply(joined[: end * KEY_BYTES], tiers)
        for _ in range(_FLIGHTS_EACH * (shape == IN_FLIGHT)):
            shared = rng.randint(ends[-1], blocks)
            chain = joined[: shared * KEY_BYTES] + rng.randbytes((blocks - shared) * KEY_BYTES)
            flights.append(mirror.expect(split_keys(chain), ends[-1]))
    yield split_keys(joined)
    for expected in flights:
        expected.release()
    for mirror in mirrors:
        mirror.apply(joined, 0)


def percentiles(times_ms: list[float]) -> dict[str, float]:
    return {f"p{rank}_ms": round(float(np.percentile(times_ms, rank)), 3) for rank in (50, 99)}


def _lookup_ms(index: Index, mirrors: list[Mirror], keys: list[Key]) -> float:
    keys = keys.copy()  # a router has just made or collected its keys, so they are never cold
    started_s = time.perf_counter()
    index.match(mirrors, keys)
    return (time.perf_counter() - started_s) * 1000
