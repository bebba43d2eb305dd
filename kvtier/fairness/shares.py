"""How tenants share something of which there is a limited amount, so that none can shut out another."""

from collections import Counter


def has_room(held: float, total: float, holders: float, limit: float, reserve: float, more: float = 1) -> bool:
    """Whether a tenant that has `held` of the `total` may take `more`.

    Anyone may, up to `limit`. The `reserve` beyond it is for tenants that hold less than an even part of what would
    be left of it. So the tenant that holds most is refused, and n tenants together leave about 2/(n+1) of the reserve.
    """
    return total + more <= limit or held * holders <= limit + reserve - total - more


class ByteShares:
    """The bytes that each tenant holds, against a limit and a reserve of the same size."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.total_bytes = 0
        self._held: Counter[str] = Counter()

    def held_bytes(self, tenant: str) -> int:
        return self._held[tenant]

    def has_room(self, tenant: str, more_bytes: int) -> bool:
        limit = self.limit_bytes
        return has_room(self._held[tenant], self.total_bytes, len(self._held), limit, limit, more_bytes)

    def add(self, tenant: str, more_bytes: int) -> None:
        self.total_bytes += more_bytes
        self._held[tenant] += more_bytes
        if not self._held[tenant]:
            del self._held[tenant]
