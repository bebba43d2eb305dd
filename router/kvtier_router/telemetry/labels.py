"""The sets of labels that have series in `/metrics`.

Callers choose routes and prompt versions, so rows with those are limited, for each tenant and in all. At the limit, a
tenant with few takes a row from the tenant with the most. Traffic that gets no row of its own counts as `OTHER`.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

OTHER = "(other)"
IDLE_S = 3600.0

_Row = TypeVar("_Row")


class Labels(NamedTuple):
    tenant: str = ""
    model: str = ""
    route: str = ""
    prompt_version: str = ""
    cache_mode: str = ""
    rollout_group: str = ""

    @property
    def has_route(self) -> bool:
        return self.route != self.prompt_version or self.route not in ("", OTHER)


@dataclass(frozen=True, slots=True)
class LabelLimits:
    tenants: int
    routes: int
    tenant_routes: int


class LabelTable(Generic[_Row]):
    """A row for each set of labels. One that has not been used for `IDLE_S` is dropped."""

    def __init__(self, limits: LabelLimits, new_row: Callable[[], _Row]) -> None:
        self._limits = limits
        self._new_row = new_row
        self._rows: OrderedDict[Labels, tuple[_Row, float]] = OrderedDict()  # with its last use, the oldest first
        self._tenant_rows: Counter[str] = Counter()
        self._route_rows: Counter[str] = Counter()  # by tenant

    def row(self, wanted: Labels, now: float) -> tuple[Labels, _Row]:
        """The row and its labels, which are those wanted unless a limit is reached."""
        self._expire(now)
        labels = wanted if wanted in self._rows else self._allowed(wanted)
        if labels in self._rows:
            row, _ = self._rows.pop(labels)
        else:
            row = self._new_row()
            self._count(labels, 1)
        self._rows[labels] = row, now
        return labels, row

    def rows(self, now: float) -> list[tuple[Labels, _Row]]:
        self._expire(now)
        return [(labels, row) for labels, (row, _) in self._rows.items()]

    def _allowed(self, wanted: Labels) -> Labels:
        tenant = wanted.tenant
        if tenant not in self._tenant_rows and len(self._tenant_rows) >= self._limits.tenants:
            return wanted._replace(tenant=OTHER, route=OTHER, prompt_version=OTHER)
        if wanted.has_route and not self._make_room(tenant):
            return wanted._replace(route=OTHER, prompt_version=OTHER)
        return wanted

    def _make_room(self, tenant: str) -> bool:
        held = self._route_rows[tenant]
        if held >= min(self._limits.tenant_routes, self._limits.routes):
            return False
        if self._route_rows.total() < self._limits.routes:
            return True
        ((largest, most),) = self._route_rows.most_common(1)
        if most < held + 2:  # else the two would keep taking a row from each other
            return False
        self._drop(next(labels for labels in self._rows if labels.tenant == largest and labels.has_route))
        return True

    def _expire(self, now: float) -> None:
        while self._rows and self._rows[oldest := next(iter(self._rows))][1] <= now - IDLE_S:
            self._drop(oldest)

    def _drop(self, labels: Labels) -> None:
        del self._rows[labels]
        self._count(labels, -1)

    def _count(self, labels: Labels, change: int) -> None:
        if (tenant := labels.tenant) != OTHER:
            self._tenant_rows[tenant] += change
            self._route_rows[tenant] += change * labels.has_route
            if not self._tenant_rows[tenant]:
                del self._tenant_rows[tenant], self._route_rows[tenant]
