"""What an engine must offer of the KV blocks on its device. `StoreClient` does the rest."""

from typing import Protocol

from kvtier.cache.entry import Entry
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeTarget


class DeviceLease(Protocol):
    """Keeps blocks in their device slots until it is released."""

    entries: list[Entry]

    def release(self) -> None: ...


class DeviceCache(Protocol):
    """It also announces each block that enters or leaves it, as a `Change`."""

    def match(self, keys: list[Key]) -> list[Entry]:
        """The entries of these keys, with their slots, up to the first that is not here."""

    def hold(self, entries: list[Entry], used_at: float) -> DeviceLease:
        """Lease blocks that are about to be copied down. If they were among the next victims, they no longer are."""

    def purge(self, target: PurgeTarget) -> int:
        """No request hits the target's blocks from now on. Returns how many there were."""

    def limit_age(self, tenant: str, max_age_s: float) -> None:
        """The tenant's blocks go when they are this old."""
