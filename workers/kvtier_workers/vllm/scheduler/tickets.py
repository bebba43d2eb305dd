"""Whose a vLLM request is, and how it may use the cache."""

import time
from collections.abc import Iterable
from typing import Any, Protocol

from msgspec.structs import replace

from kvtier.core.blocks import Owner
from kvtier.core.keys import Key, Scope
from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import PurgeFence
from kvtier_workers.messages import CacheParams
from kvtier_workers.vllm.messages import TICKET, Ticket
from kvtier_workers.vllm.scheduler.adapters import AdapterDigests

_STANDALONE_OWNER = Owner("vllm", "")


class Tickets(Protocol):
    def take(self, request: Any) -> Ticket: ...


def _ticket(root: Key | None, ticket_id: str = "") -> Ticket:
    """Without a root, for a request that is not cached."""
    mode = CacheMode.ON if root else CacheMode.OFF
    return Ticket(ticket_id, CacheParams(root or Key(b""), _STANDALONE_OWNER, time.monotonic(), time.time(), mode))


class StandaloneTickets:
    """With no router there is one owner, whose salt is empty, and `cache_salt` is all that parts its requests."""

    def __init__(self, fingerprint: bytes, block_size: int, lora_config: Any) -> None:
        self._fingerprint = fingerprint
        self._block_size = block_size
        self._adapters = AdapterDigests(lora_config)

    def take(self, request: Any) -> Ticket:
        adapter = self._adapters.of(request.lora_request) if request.lora_request else b""
        if adapter is None or request.prompt_embeds is not None or request.resumable:  # tokens do not tell its KV
            return _ticket(None)
        return _ticket(Scope(self._fingerprint, self._block_size, b"", request.cache_salt or "", adapter).root())


class WorkerTickets:
    """They come ahead of their requests, on the same link as purges, so no purge can pass one."""

    def __init__(self) -> None:
        self.waiting: dict[str, Ticket] = {}
        self._latest = -1

    def add(self, ticket: Ticket) -> None:
        self.waiting[ticket.ticket_id], self._latest = ticket, int(ticket.ticket_id)

    def apply_fence(self, fence: PurgeFence, tickets: Iterable[Ticket]) -> None:
        """Their tokens are not here yet, so any that a purge could mean goes without the cache."""
        for ticket in tickets:
            if fence.may_block(ticket.params.owner):
                self.waiting[ticket.ticket_id] = replace(ticket, params=replace(ticket.params, mode=CacheMode.OFF))

    def has_seen(self, request: Any) -> bool:
        """Tickets are numbered in order. One that has been seen and is not waiting was cancelled."""
        return int(_name(request) or -1) <= self._latest

    def take(self, request: Any) -> Ticket:
        return self.waiting.pop(_name(request), None) or _ticket(None, _name(request))


def _name(request: Any) -> str:
    return str((request.kv_transfer_params or {}).get(TICKET, ""))
