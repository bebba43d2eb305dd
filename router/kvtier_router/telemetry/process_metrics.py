"""The usual `process_*` metrics, of all of a router's processes together."""

import functools
from collections.abc import Iterator, Sequence

from prometheus_client import ProcessCollector

from kvtier_router.telemetry.exposition import Family

_PROCESSES = Family("kvtier_router_processes", "The processes of this router.")


class ProcessMetrics:
    """Of this process, and of those with the pids `others`."""

    def __init__(self, others: Sequence[int]) -> None:
        pids = ["self", *others]
        self._collectors = [ProcessCollector(pid=functools.partial(str, pid), registry=None) for pid in pids]

    def lines(self) -> Iterator[str]:
        found: dict[tuple[str, str], list[float]] = {}
        for collector in self._collectors:
            for metric in collector.collect():
                (sample,) = metric.samples
                found.setdefault((sample.name, metric.documentation), []).append(sample.value)
        yield _PROCESSES.head() + _PROCESSES.line("", len(self._collectors))
        for (name, text), values in found.items():
            family, join = Family(name, text), min if name == "process_start_time_seconds" else sum
            yield family.head() + family.line("", join(values))
