"""Whose requests a worker has, and whose is refused when it is full. A request waits until its first token."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class _Tenant:
    waiting: dict[str, None] = field(default_factory=dict)  # oldest first
    requests: int = 0


class Seats:
    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant] = {}
        self._tenant_of: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._tenant_of)

    def add(self, request_id: str, tenant: str, *, waiting: bool) -> None:
        self._tenant_of[request_id] = tenant
        own = self._tenants.setdefault(tenant, _Tenant())
        own.requests += 1
        if waiting:
            own.waiting[request_id] = None

    def answered(self, request_id: str) -> None:
        self._tenants[self._tenant_of[request_id]].waiting.pop(request_id, None)

    def remove(self, request_id: str) -> None:
        if (tenant := self._tenant_of.pop(request_id, None)) is not None:
            own = self._tenants[tenant]
            own.waiting.pop(request_id, None)
            own.requests -= 1
            if not own.requests:
                del self._tenants[tenant]

    def to_refuse_for(self, tenant: str) -> str | None:
        """The newest request of the larger tenant with most waiting, unless `tenant` would then have more waiting."""
        own = self._tenants.get(tenant) or _Tenant()
        larger = (each for each in self._tenants.values() if each.requests > own.requests + 1)
        most = max(larger, key=lambda each: (len(each.waiting), each.requests), default=own)
        if (len(most.waiting), most.requests) > (len(own.waiting) + 1, own.requests + 1):
            return next(reversed(most.waiting))
        return None

    def may_exceed(self, tenant: str) -> bool:
        """If all of a larger tenant's requests have tokens, none can be refused. The engine makes one of them wait."""
        own = self._tenants.get(tenant) or _Tenant()
        others = (each for each in self._tenants.values() if not each.waiting)
        return any(each.requests > own.requests + 1 for each in others)
