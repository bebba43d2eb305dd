"""`/metrics`, for Prometheus."""

from collections import Counter
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from kvtier_router.fleet import Fleet


class _Workers(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        counts: Counter[tuple[str, str]] = Counter()  # two workers may have the same name
        for session in self._fleet.sessions:
            counts.update({(session.view.name, kind): count for kind, count in session.view.incidents.items()})
        incidents = CounterMetricFamily(
            "kvtier_worker_incidents", "Faults and skipped work since the worker's start.", labels=["worker", "kind"]
        )
        for labels, count in sorted(counts.items()):
            incidents.add_metric(labels, count)
        yield incidents


def metrics_route(fleet: Fleet) -> web.RouteDef:
    registry = CollectorRegistry()
    registry.register(_Workers(fleet))

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return web.get("/metrics", metrics)
