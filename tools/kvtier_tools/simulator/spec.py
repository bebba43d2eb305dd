"""What to simulate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kvtier.cache.eviction.lru import DEFAULT_EVICTION, Eviction
from kvtier_tools.simulator.hardware import REFERENCE, Hardware
from kvtier_tools.traces.rows import TRACE_BLOCK_TOKENS
from kvtier_workers.engine.groups.paging import Paging
from kvtier_workers.engine.scheduler import BATCH_TOKENS

PolicyName = Literal["kvtier", "round-robin", "longest-match", "sglang", "dynamo", "llm-d", "lmetric"]
_CONTEXT_TOKENS = 1 << 30  # if every layer has a window, no pool limits a prompt


@dataclass(frozen=True, slots=True)
class SimRequest:
    at_s: float
    packed_prompt: Callable[[], bytes]  # made when it is needed: a trace's tokens would fill the memory
    output_tokens: int


@dataclass(frozen=True, slots=True)
class FleetSpec:
    """By default, the reference fleet. Tier sizes are for each worker, in tokens of full attention in every layer."""

    workers: int = 8
    routers: int = 1
    hardware: Hardware = REFERENCE
    block_size: int = TRACE_BLOCK_TOKENS
    device_tokens: int = 420_000
    host_tokens: int = 1_000_000
    disk_tokens: int = 4_000_000
    policy: PolicyName = "kvtier"
    peer_fetch: bool = True
    eviction: Eviction = DEFAULT_EVICTION
    queueing: bool = True
    cheap_first: bool = True
    max_running: int = 64
    max_batch_tokens: int | None = None
    worker_speeds: tuple[float, ...] = (1.0,)  # repeated over the workers
    join_at_s: float = 0.0  # when the last worker joins

    def blocks(self, tokens: int) -> int:
        """The pages of a tier of that size. It has the same bytes, whatever the model's layers."""
        return -(-tokens // self.block_size) * self.block_size * self.hardware.token_bytes // self.page_bytes

    @property
    def page_bytes(self) -> int:
        return self.hardware.page_bytes(self.block_size)

    @property
    def batch_tokens(self) -> int:
        return self.max_batch_tokens or BATCH_TOKENS["cpu" if self.hardware.on_cpu else "cuda"]

    @property
    def paging(self) -> Paging:
        paging = self.hardware.layers.paging(self.block_size)
        return paging.fitted(self.blocks(self.device_tokens), self.block_size, self.batch_tokens)

    @property
    def max_prompt_tokens(self) -> int:
        return self.paging.longest_tokens(self.blocks(self.device_tokens), self.block_size, _CONTEXT_TOKENS)

    @property
    def fleet_tokens(self) -> int:
        """All tiers of all workers together."""
        tiers = (self.device_tokens, self.host_tokens, self.disk_tokens)
        return self.workers * sum(map(self.blocks, tiers)) * self.block_size
