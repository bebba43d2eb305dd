"""Before a stop: the hottest chains go to disk, from their heads, so that a restart is warm.

An exclusive disk lacks just those, since the device and the host hold them.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from kvtier.cache.entry import Entry
from kvtier.core.groups import is_leaf
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS, Steps, portions
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.store import Store


def persist(store: Store, *, with_device: bool) -> Steps[None]:
    """Without the device, it asks nothing of the engine."""
    host, disk = store.tiers.host, store.tiers.disk
    if not (disk.is_open and disk.directory.is_exclusive):
        return
    held = {entry.block.key: entry for entry in host.directory}
    if with_device:
        held |= {entry.block.key: entry for entry in store.device}
    hottest = sorted(held.values(), key=lambda entry: (-entry.used_at, entry.block.depth))
    with contextlib.ExitStack() as needs:
        for some in portions(list(held)):
            needs.enter_context(disk.directory.needing(list(some)))
            yield None
        batch_blocks = min(max(host.slot_count // 4, 1), STEP_BLOCKS)  # each block from the device takes a host slot
        for start in range(0, len(hottest), batch_blocks):
            batch = [entry for entry in hottest[start : start + batch_blocks] if _is_wanted(entry, store.tiers)]
            on_device = []
            for entry in batch:
                if in_host := host.directory.get(entry.block.key):
                    if store.tiers.may_write(in_host):
                        disk.write(in_host)
                elif with_device:
                    on_device.append(entry)
            yield from store.flush_all(list(_stretches(on_device)))
            yield from disk.outlast_writes([entry.block.key for entry in batch])
            yield None


def _is_wanted(entry: Entry, tiers: LocalTiers) -> bool:
    if entry.block.key in tiers.disk.directory or not tiers.may_write(entry):
        return False
    return not tiers.disk.space.declines(entry.block, entry.used_at, retained=False)


def _stretches(entries: Sequence[Entry]) -> Iterator[tuple[list[Key], float]]:
    for used_at, alike in itertools.groupby(entries, key=lambda entry: entry.used_at):
        by_last: dict[Key | None, list[Key]] = {}
        leaves = []
        for entry in alike:
            if is_leaf(entry.block.key):
                leaves.append(entry.block.key)
                continue
            keys = by_last[entry.block.key] = by_last.pop(entry.block.parent, [])
            keys.append(entry.block.key)
        yield from ((keys, used_at) for keys in (*by_last.values(), leaves) if keys)
