"""The device cache of kvtier's own engine: a pool whose directory and eviction are ours."""

from collections.abc import Callable

from kvtier.cache.directory import Directory, Lease
from kvtier.cache.entry import Entry
from kvtier.cache.runway import Runway
from kvtier.core.blocks import RemovalCause
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeTarget
from kvtier.core.steps import at_once
from kvtier_workers.bridge.transfers import Transfers


class PoolCache:
    """Its owner sets `on_purge` and `worth_spilling`, which take the tokens of blocks to decide (see `tails.cache`)."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.on_purge: Callable[[PurgeTarget], None] = lambda _: None
        self.worth_spilling: Callable[[list[Entry]], list[Entry]] = lambda entries: entries
        self._runway = Runway(directory)
        self._put_off_for: int | None = None  # the load that spills wait for; they never wait for two in a row

    def match(self, keys: list[Key]) -> list[Entry]:
        return self._directory.match(keys)

    def hold(self, entries: list[Entry], used_at: float) -> Lease:
        self._directory.keep([entry.block.key for entry in entries])
        return self._lease(entries)

    def purge(self, target: PurgeTarget) -> int:
        self.on_purge(target)
        blocks = at_once(target.select(list(self._directory)))
        for block in blocks:
            if entry := self._directory.get(block.key):
                self._directory.remove(entry, RemovalCause.PURGED)
        return sum(not target.is_precaution(block) for block in blocks)

    def limit_age(self, tenant: str, max_age_s: float) -> None:
        self._directory.limit_age(tenant, max_age_s)

    def spill(self, transfers: Transfers) -> None:
        """Offer the next victims, so that the tiers below have them by the time they are evicted.

        A load that is alone goes first: a spill would delay its first token, and it frees host slots for the spill.
        """
        if (load_id := transfers.only_load_id) is not None and self._put_off_for in (None, load_id):
            self._put_off_for = load_id
            return
        self._put_off_for = None
        for stretch in filter(None, map(self.worth_spilling, self._runway.extend(transfers.spill_blocks))):
            transfers.offer(self._lease(stretch), (), stretch[0].used_at, spill=True)

    def _lease(self, entries: list[Entry]) -> Lease:
        self._directory.update_ages(entries)
        return Lease(self._directory, entries)
