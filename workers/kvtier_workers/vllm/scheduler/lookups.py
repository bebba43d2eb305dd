"""Questions to the store about waiting requests. Its answers are hints, and hold nothing."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from kvtier.core.blocks import Tier
from kvtier.core.keys import Key
from kvtier_workers import messages as m
from kvtier_workers.vllm.scheduler.request import RequestChain
from kvtier_workers.vllm.versions import may_read

ANSWER_S = 0.004  # the store answers sooner, from what it knows; waiting so long saves a whole step
_LIMIT_S = 1.0
_FRESH_S = 0.5

Tail = tuple[int, list[Key]]  # where a partial block ends, and the keys of its pages


@dataclass(slots=True)
class _Lookup:
    lookup_id: int
    asked_at: float
    answered: bool = False
    held: m.Held | None = None  # the last answer, which may be to an earlier question
    depth: int = 0  # of `tails`
    tails: list[Tail] = field(default_factory=list)  # longest first


class Lookups:
    def __init__(self, send: Callable[[m.Lookup], None]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._chains: dict[str, _Lookup] = {}
        self._tails: dict[str, _Lookup] = {}
        self._asked: dict[int, _Lookup] = {}

    def ask(self, chain: RequestChain, now: float) -> None:
        """Unless there is a fresh answer, or one is on its way."""
        old = self._chains.get(chain.request_id)
        if not old or (old.answered and now - old.asked_at > _FRESH_S):
            keys = chain.reusable_keys
            if keys or (chain.layout.has_tails and may_read(chain.request)):
                self._chains[chain.request_id] = lookup = self._ask(keys, now)
                lookup.held = old.held if old else None

    def hear(self, held: m.Held) -> None:
        if lookup := self._asked.pop(held.lookup_id, None):
            lookup.answered, lookup.held = True, held

    def has_asked(self, chain: RequestChain) -> bool:
        return chain.request_id in self._chains

    def answer(self, chain: RequestChain) -> m.Held | None:
        return self._chains[chain.request_id].held

    def is_awaited(self, chain: RequestChain, now: float) -> bool:
        return now - self._chains[chain.request_id].asked_at < _LIMIT_S

    def wait_s(self, chain: RequestChain, now: float) -> float:
        lookups = filter(None, (self._chains.get(chain.request_id), self._tails.get(chain.request_id)))
        return max((one.asked_at + ANSWER_S - now for one in lookups if not one.answered), default=0.0)

    def tail(
        self, chain: RequestChain, depth: int, most_tokens: int, skip: tuple[Tier, ...], now: float
    ) -> Tail | None:
        """The longest partial block after `depth` blocks that can be loaded, or (0, []). None is "ask again".

        It takes a question of its own, since only the first answer tells which block to look in.
        """
        lookup = self._tails.get(chain.request_id)
        if not lookup or lookup.depth != depth:
            self._forget(self._tails, chain)
            start, step = depth * chain.block_size, chain.layout.hash_tokens
            ends = range(start + step, min(start + chain.block_size, most_tokens + 1), step)
            if not (tails := [(end, keys) for end in reversed(ends) if (keys := chain.tail_keys(end))]):
                return 0, []
            self._tails[chain.request_id] = lookup = self._ask([key for _, keys in tails for key in keys], now)
            lookup.depth, lookup.tails = depth, tails
        if not lookup.held:
            return None if now - lookup.asked_at < _LIMIT_S else (0, [])
        count = len(chain.layout.parts)
        peer = chain.params.peer if Tier.PEER not in skip else None
        at_peer = peer.blocks * chain.block_size + peer.partial_tokens if peer else 0
        for index, (end, keys) in enumerate(lookup.tails):
            tiers = lookup.held.tiers[index * count : (index + 1) * count]
            is_held = end == at_peer or all(tier and tier not in skip for tier in tiers)
            if is_held and keys == chain.tail_keys(end):  # a purge ends them
                return end, keys
        return 0, []

    def forget(self, chain: RequestChain) -> None:
        self._forget(self._chains, chain)
        self._forget(self._tails, chain)

    def _ask(self, keys: list[Key], now: float) -> _Lookup:
        lookup = _Lookup(next(self._ids), now)
        self._asked[lookup.lookup_id] = lookup
        self._send(m.Lookup(lookup.lookup_id, keys))
        return lookup

    def _forget(self, lookups: dict[str, _Lookup], chain: RequestChain) -> None:
        if lookup := lookups.pop(chain.request_id, None):
            self._asked.pop(lookup.lookup_id, None)
