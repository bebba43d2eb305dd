"""The kvtier client.

The names in `__all__` and the gRPC stubs in `kvtier.v1` are public, and keep working in later releases.
Every other module of this package is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvtier.answers import CacheReport, Chunk, Completion, Divergence, TokenLogprobs
    from kvtier.client import AsyncClient, Client, RequestError

__all__ = ["AsyncClient", "CacheReport", "Chunk", "Client", "Completion", "Divergence", "RequestError", "TokenLogprobs"]

_IN_CLIENT = ("AsyncClient", "Client", "RequestError")


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the engine and disk processes load no gRPC."""
    if name not in __all__:
        raise AttributeError(f"module 'kvtier' has no attribute {name!r}")
    return getattr(importlib.import_module("kvtier.client" if name in _IN_CLIENT else "kvtier.answers"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
