"""Whose a vLLM request is, and how it may use the cache."""

import time
from typing import Any, Protocol

from msgspec.structs import replace

from kvtier.core.blocks import Owner
from kvtier.core.keys import Key, Scope
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier_workers.messages import Submit
from kvtier_workers.vllm.messages import TICKET
from kvtier_workers.vllm.scheduler.adapters import AdapterDigests

_STANDALONE_OWNER = Owner("vllm", "")


class Tickets(Protocol):
    def take(self, request: Any) -> Submit: ...


def _ticket(root: Key | None) -> Submit:
    """Without a root, for a request that is not cached."""
    mode = CacheMode.ON if root else CacheMode.OFF
    times: dict[str, Any] = {"arrived_at": time.monotonic(), "arrived_s": time.time()}
    return Submit("", b"", root or Key(b""), _STANDALONE_OWNER, Sampling(1), cache_mode=mode, **times)


class StandaloneTickets:
    """With no router there is one owner, whose salt is empty, and `cache_salt` is all that parts its requests."""

    def __init__(self, fingerprint: bytes, block_size: int, lora_config: Any) -> None:
        self._fingerprint = fingerprint
        self._block_size = block_size
        self._adapters = AdapterDigests(lora_config)

    def take(self, request: Any) -> Submit:
        adapter = self._adapters.of(request.lora_request) if request.lora_request else b""
        if adapter is None or request.prompt_embeds is not None or request.resumable:  # tokens do not tell its KV
            return _ticket(None)
        return _ticket(Scope(self._fingerprint, self._block_size, b"", request.cache_salt or "", adapter).root())


class WorkerTickets:
    """They come ahead of their requests, on the same link as purges, so no purge can pass one."""

    def __init__(self) -> None:
        self.waiting: dict[str, Submit] = {}
        self._latest = -1

    def add(self, ticket: Submit) -> None:
        self.waiting[ticket.request_id], self._latest = ticket, int(ticket.request_id)

    def has_seen(self, request: Any) -> bool:
        """Tickets are numbered in order. One that has been seen and is not waiting was cancelled."""
        return int(_name(request) or -1) <= self._latest

    def take(self, request: Any) -> Submit:
        return self.waiting.pop(_name(request), None) or replace(_ticket(None), request_id=_name(request))


def _name(request: Any) -> str:
    return str((request.kv_transfer_params or {}).get(TICKET, ""))
