"""The servers of one run: those at given URLs and the benchmark's own cluster, all reached over HTTP."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kvtier.core.errors import SetupError, quoted
from kvtier_tools.bench.endpoint import Address, Endpoint
from kvtier_tools.bench.local import Local
from kvtier_tools.bench.prompts import Prompts

_T = TypeVar("_T")

OWN_NAME = "kvtier"
_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Servers:
    local: Local
    with_own: bool
    addresses: list[Address]
    served_model_name: str | None
    api_key: str | None = field(repr=False)

    def __post_init__(self) -> None:
        names = Counter([address.name for address in self.addresses] + [OWN_NAME] * self.with_own)
        if twice := [name for name, count in names.items() if count > 1]:
            raise SetupError(f"two servers are named {quoted(twice[0])}; tell them apart with --url NAME=URL")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise SetupError("--api-key must be printable ASCII")

    def describe(self) -> dict[str, Any]:
        return self.local.describe() | {"urls": {address.name: address.url for address in self.addresses}}

    @contextlib.contextmanager
    def opened(self, prompts: Prompts, progress: Callable[[str], None], **settings: Any) -> Iterator[list[Endpoint]]:
        """Each has answered once. The URLs are tried before the cluster starts, which `settings` are for."""
        endpoints = []
        for address in self.addresses:
            endpoint = Endpoint(address, self.api_key, self.served_model_name)
            if not endpoint.model:
                endpoint.choose_model(self.local.model)
            endpoint.warm_up(prompts.prefix(_WARM_UP_TOKENS), prompts.text)
            progress(f"{endpoint.name} serves {quoted(endpoint.model)}")
            endpoints.append(endpoint)
        with contextlib.ExitStack() as stack:
            if self.with_own:
                progress("starting a cluster")
                cluster = stack.enter_context(stack.enter_context(self.local.site()).cluster(**settings))
                endpoints.insert(0, Endpoint(Address(OWN_NAME, f"http://{cluster.http_address}/v1")))
                endpoints[0].complete(prompts.prefix(_WARM_UP_TOKENS))
            yield endpoints


def in_turn(servers: list[_T], number: int) -> list[_T]:
    """All of them, with another one first in each round."""
    first = number % len(servers)
    return servers[first:] + servers[:first]
