"""`/healthz` and `/readyz`."""

from collections.abc import Callable
from typing import Protocol

from aiohttp import web


class Workers(Protocol):
    @property
    def serving(self) -> int:
        """How many take requests."""


def probe_routes(workers: Workers, min_workers: int, silent: Callable[[], list[int]] = list) -> list[web.RouteDef]:
    """`silent` gives the numbers of the router's processes that hang."""

    async def healthz(_: web.Request) -> web.Response:
        if numbers := silent():
            return web.Response(text=f"silent processes: {', '.join(map(str, numbers))}\n", status=503)
        return web.Response(text="ok\n")

    async def readyz(http: web.Request) -> web.Response:
        if silent():
            return await healthz(http)
        serving = workers.serving
        text = f"workers serving: {serving}; needed: {min_workers}\n"
        return web.Response(text=text, status=200 if serving >= min_workers else 503)

    return [web.get("/healthz", healthz), web.get("/readyz", readyz)]
