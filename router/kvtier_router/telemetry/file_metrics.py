"""The metrics of the files that an operator must keep good: the tenants file, and certificates."""

import math
from collections.abc import Iterable, Iterator

from kvtier.runtime.tls import Identity
from kvtier_router.fleet.view import WorkerView
from kvtier_router.telemetry.exposition import Family, label_text
from kvtier_router.tenancy.tenants import Tenants

_BROKEN = Family("kvtier_tenants_file_broken", "1 while the file cannot be loaded, and the last good one is in force.")
_EXPIRY = Family("kvtier_certificate_expiry_timestamp_seconds", "When a certificate that is in use ends.")


class FileMetrics:
    def __init__(self, tenants: Tenants, *identities: Identity | None) -> None:
        self._tenants = tenants
        self._identities = [identity for identity in identities if identity]

    def lines(self, workers: Iterable[WorkerView]) -> Iterator[str]:
        yield _BROKEN.head() + _BROKEN.line("", bool(self._tenants.problem))
        holders = [("", identity.current().expires_at) for identity in self._identities]
        holders += [(view.name, view.certificates_expire_at) for view in workers]
        earliest: dict[str, float] = {}  # two workers may have the same name
        for worker, ends in holders:
            for flag, end in ends.items():
                labels = label_text([("certificate", flag), ("worker", worker)])
                earliest[labels] = min(earliest.get(labels, math.inf), end)
            yield ""
        yield _EXPIRY.head()
        yield from (_EXPIRY.line(labels, end) for labels, end in earliest.items())
