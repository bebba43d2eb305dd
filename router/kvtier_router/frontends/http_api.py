"""The router's HTTP application."""

from aiohttp import web

from kvtier_router.pipeline import Pipeline
from kvtier_router.tenants import Tenants


def http_app(tenants: Tenants, pipeline: Pipeline, max_body_bytes: int) -> web.Application:
    return web.Application(client_max_size=max_body_bytes)
