"""The same blocks from memory to disk and back: through the disk tier, and through plain files."""

import mmap
import os
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from kvtier.core.blocks import Block, Tier
from kvtier.core.errors import SetupError
from kvtier_tools.probes.driver import Rows, TierDriver, TierPlan, chain
from kvtier_tools.probes.folders import drop_page_cache, scratch_folders
from kvtier_tools.probes.profile import TierSpeeds
from kvtier_tools.probes.turns import take_turns

TIER = "kvtier"
ENCRYPTED = "kvtier, encrypted"
PLAIN = "plain file"

_LATENCY_SAMPLES = 7
_DISK_ROUNDS = 3
_DISK_ROUNDS_S = 6.0  # no further round begins after this
_LATENCY_BLOCKS = 32


@dataclass(frozen=True)
class Trip:
    """The times for some blocks to reach the disk, and to come back."""

    write_s: float  # until the bytes would survive a power cut
    read_s: float
    cached_share: float  # of the files, when the read began
    unsynced_write_s: float | None = None


# Makes one trip, in empty folders.
MakeTrip = Callable[[list[Path]], Trip]


def random_blocks(count: int, block_bytes: int) -> Rows:
    """Bytes that do not compress, so that every contender moves as many."""
    words = np.random.PCG64(0).random_raw(-(-count * block_bytes // 8))
    return np.asarray(words).view(np.uint8)[: count * block_bytes].reshape(count, block_bytes)


def plan_for(data: Rows) -> TierPlan:
    return TierPlan(block_bytes=data.shape[1], batch_blocks=len(data), disk_blocks=len(data))


def require_same(name: str, memory: Rows, slots: list[int], data: Rows) -> None:
    if wrong := sum(not np.array_equal(memory[slot], row) for slot, row in zip(slots, data, strict=True)):
        raise SetupError(f"{name} changed the bytes of {wrong:,} of {len(data):,} blocks")


def write_and_restart(driver: TierDriver, blocks: list[Block], data: Rows) -> tuple[float, float]:
    """Leaves the blocks on disk alone. Returns the time to write them, and the share that stays in the page cache."""
    driver.start()
    driver.host[driver.offer(blocks)] = data
    started_at = time.perf_counter()
    driver.release()
    write_s = time.perf_counter() - started_at
    cached_share = driver.restart_cold()
    driver.expect_on_disk(len(blocks))
    return write_s, cached_share


def tier_trip(data: Rows, folders: list[Path], *, encrypted: bool = False) -> Trip:
    blocks = chain(0, len(data))
    with TierDriver(folders, replace(plan_for(data), encrypted=encrypted)) as driver:
        write_s, cached_share = write_and_restart(driver, blocks, data)
        started_at = time.perf_counter()
        slots = driver.fetch(blocks, Tier.DISK)
        read_s = time.perf_counter() - started_at
        require_same("the disk tier", driver.host, slots, data)
    return Trip(write_s, read_s, cached_share)


def _tier_latency_s(data: Rows, folders: list[Path]) -> float:
    """The time for one block alone, from disk into the host pool."""
    blocks = chain(0, len(data))
    samples = []
    with TierDriver(folders, plan_for(data)) as driver:
        write_and_restart(driver, blocks, data)
        for block in blocks[:: -(-len(blocks) // _LATENCY_SAMPLES)]:
            drop_page_cache(folders)
            started_at = time.perf_counter()
            driver.fetch([block], Tier.DISK)
            samples.append(time.perf_counter() - started_at)
            driver.release()
    return statistics.median(samples)


def plain_trip(data: Rows, folders: list[Path]) -> Trip:
    """One file in each folder, all at once: written in order with one fsync at the end, then read in order."""
    paths = [folder / "plain" for folder in folders]
    target: Rows = np.frombuffer(mmap.mmap(-1, data.nbytes), np.uint8).reshape(data.shape)
    target.fill(0)  # every page is in place, as in the host pool
    with ThreadPoolExecutor(len(paths)) as threads:

        def timed(move: Callable[[Path, Rows], None], rows: Rows) -> float:
            started_at = time.perf_counter()
            list(threads.map(move, paths, np.array_split(rows, len(paths))))
            return time.perf_counter() - started_at

        try:
            write_s = timed(_write_file, data)
            cached_share = drop_page_cache(folders)
            read_s = timed(_read_file, target)
        except OSError as error:
            raise SetupError(f"a plain file in {folders[0].parent} failed: {error.strerror}") from None
    require_same("a plain file", target, list(range(len(data))), data)
    return Trip(write_s, read_s, cached_share)


def _write_file(path: Path, rows: Rows) -> None:
    with path.open("wb") as file:
        for row in rows:
            file.write(row.data)
        file.flush()
        os.fsync(file.fileno())


def _read_file(path: Path, rows: Rows) -> None:
    with path.open("rb") as file:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        for row in rows:
            file.readinto(row.data)


def disk_trips(contenders: dict[str, MakeTrip], parents: list[Path], rounds: Iterable[int]) -> dict[str, list[Trip]]:
    def make_trip(name: str, _round: int) -> Trip:
        with scratch_folders(parents) as folders:
            return contenders[name](folders)

    return take_turns(contenders, rounds, make_trip)


def tier_and_plain(data: Rows) -> dict[str, MakeTrip]:
    return {TIER: partial(tier_trip, data), PLAIN: partial(plain_trip, data)}


def measure_disk(block_bytes: int, blocks: int, parents: list[Path]) -> tuple[TierSpeeds, float]:
    """The speeds, and the largest share of the files that stayed in the page cache."""
    data, deadline = random_blocks(blocks, block_bytes), time.monotonic() + _DISK_ROUNDS_S
    rounds = (number for number in range(_DISK_ROUNDS) if not number or time.monotonic() < deadline)
    trips = disk_trips(tier_and_plain(data), parents, rounds).values()
    read = [data.nbytes / statistics.median(trip.read_s for trip in made) for made in trips]
    write = [data.nbytes / statistics.median(trip.write_s for trip in made) for made in trips]
    with scratch_folders(parents) as folders:
        latency_s = _tier_latency_s(data[:_LATENCY_BLOCKS], folders)
    return TierSpeeds(latency_s, *read, *write), max(trip.cached_share for made in trips for trip in made)
