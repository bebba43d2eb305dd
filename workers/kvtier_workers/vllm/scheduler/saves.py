"""What becomes of the blocks that a request fills: they are listed on the device and written through, or dropped.

They are sealed when their step is scheduled, as vLLM shares them. Ranks copy only after the steps before have run.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from kvtier.cache.entry import Entry
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.vllm.pages import page_number
from kvtier_workers.vllm.scheduler.device_cache import VllmCache
from kvtier_workers.vllm.scheduler.layout import PageHash
from kvtier_workers.vllm.scheduler.leaves import Leaves, Snapshot
from kvtier_workers.vllm.scheduler.request import RequestChain


class Saves:
    def __init__(self, manager: Any, device: VllmCache, store: StoreClient) -> None:
        self._manager = manager
        self._device = device
        self._store = store
        self._late: list[PageHash] = []  # vLLM may cache a state as it frees a request, after it has told us of the end
        self._barred_tails: dict[str, list[PageHash]] = {}  # vLLM caches a prompt's last page anew at every step
        self.leaves = Leaves(manager, device)

    def settle(self, chain: RequestChain, tokens: int, snapshots: list[Snapshot], now: float) -> int:
        """After the step being scheduled, the request's slots hold the KV of so many tokens. Returns its new leaves."""
        admission, layout, start = chain.admission, chain.layout, chain.request.num_computed_tokens
        if admission.resumed_at is None:
            admission.resumed_at = start
            if chain.request.lora_request and not self._is_own_hit(chain, start):
                chain.writes = False
        first, full = admission.settled, min(tokens, chain.known_tokens) // chain.block_size
        if layout.is_plain and full <= first:
            return 0
        if layout.has_state and tokens > chain.token_count:
            # The state at a block's end among drafts is written once they are judged. A pipeline's earlier stages
            # hear of that only with the request's next step, and never if it has none.
            full = min(full, start // chain.block_size)
        if start < chain.token_count - 1:
            admission.prefilled = tokens
            self.leaves.steer(chain, tokens)
        leaves: list[Entry] = []
        if full > first:
            chain.grow()
            admission.settled, end = full, min(full, len(chain.keys))
            self._seal(chain, first, end, now)
            if not layout.is_plain and end > first:
                leaves = self.leaves.settle(chain, first, end, snapshots, now)
        if layout.has_tails:
            leaves += self.leaves.settle_tail(chain, tokens, snapshots, now)
        if full > first:
            self._device.drop_unlisted(chain.page_hashes(first, full))
        if not (layout.is_plain or (chain.writes and chain.uses_partials)) and (end := chain.tail_end):
            block_hash = chain.request.block_hashes[end // layout.hash_tokens - 1]
            self._barred_tails[chain.request_id] = [(block_hash, group.number) for group in layout.vllm_groups]
        if chain.writes and (full > first or leaves):
            self._offer(chain, max(first, chain.hit_blocks), leaves, now)
        return len(leaves)

    def end_admission(self, chain: RequestChain, now: float) -> None:
        """Offering the whole chain mends it below, where a tier has lost or declined a part."""
        request, admission = chain.request, chain.admission
        if chain.layout.has_state and admission.resumed_at is None:
            request.num_computed_tokens = 0  # or vLLM, as it frees the slots, caches a state that was never loaded
        elif chain.layout.has_state:
            for one in self._manager.coordinator.single_type_managers:
                if hasattr(one, "cache_blocks_on_free"):  # ahead of us, since it ranks the snapshots that it caches
                    one.cache_blocks_on_free(request)
        self._offer_all(chain, 0, now)
        self._device.drop_unlisted(chain.page_hashes(admission.settled))
        self._barred_tails.pop(chain.request_id, None)
        if not chain.layout.is_plain:
            self._late += chain.page_hashes(chain.tail_depth)

    def preempt(self, chain: RequestChain, now: float) -> None:
        """By priority, vLLM can preempt a request that it has just scheduled, and keep blocks that nothing filled."""
        self._device.drop(chain.page_hashes(chain.admission.settled))
        if not chain.layout.is_plain:
            self._offer_all(chain, len(chain.admission.sealed), now)
            self._device.drop_unlisted(chain.page_hashes(chain.tail_depth))

    def drop_late(self) -> None:
        """What vLLM may have cached since we last looked, and we may not keep."""
        if self._late or self._barred_tails:
            late, self._late = self._late, []
            self._device.drop_unlisted(itertools.chain(late, *self._barred_tails.values()))

    def make_room(self, chains: Iterable[RequestChain], now: float) -> bool:
        """Whether it gives up slots that were held for answers' ends. They are saved, for a preemption is near."""
        holders = [chain for chain in chains if self.leaves.holds_spare_slots(chain)]
        for chain in holders:
            self._store.save(self.leaves.let_go(chain, now), (), now)
        return bool(holders)

    def _is_own_hit(self, chain: RequestChain, tokens: int) -> bool:
        """vLLM knows an adapter by its name, so the pages that it has found may be of other weights."""
        layout, (end, inside) = chain.layout, divmod(tokens, chain.block_size)
        pages = {
            chain.key(depth, part): chain.page_hash(depth, part)
            for part, depth in layout.pages_to_resume(min(end, len(chain.keys)))
            if not (inside and layout.parts[part].group.kind == "state")
        }
        if inside and layout.has_tails:
            block_hash = chain.request.block_hashes[tokens // layout.hash_tokens - 1]
            tail = zip(chain.tail_keys(tokens), layout.parts, strict=False)
            pages |= {key: (block_hash, part.group.number) for key, part in tail}
        return all(key in chain.admission.loaded or self._device.agrees(key, one) for key, one in pages.items())

    def _seal(self, chain: RequestChain, first: int, end: int, now: float) -> None:
        request, admission = chain.request, chain.admission
        new_depths = range(chain.hit_blocks, request.num_prompt_tokens // chain.block_size)
        for depth in range(first, end):
            if entry := self._device.get(key := chain.keys[depth]):
                admission.sealed.append(entry)
            elif block := admission.loaded.get(key) or (chain.block(depth) if chain.writes else None):
                has_adapter = bool(request.lora_request)
                admission.sealed.append(self._device.add(block, chain.page_hash(depth), now, has_adapter=has_adapter))
                if depth in new_depths:
                    chain.report.written += chain.block_size

    def _offer_all(self, chain: RequestChain, start: int, now: float) -> None:
        admission = chain.admission
        leaves = {entry.block.key: entry for entry in self.leaves.let_go(chain, now)}
        if chain.writes:
            chain.allow_disk([*admission.sealed, *admission.leaves.values()])
            earlier = self._device.match_announced(key for key in admission.leaves if key not in leaves)
            self._offer(chain, start, [*earlier, *leaves.values()], now)

    def _offer(self, chain: RequestChain, start: int, leaves: list[Entry], now: float) -> None:
        """The spine's sealed blocks from `start`, as far as the request holds them, and these leaves."""
        spine, entries = chain.layout.parts[0], []
        table = self._manager.coordinator.get_blocks(chain.request_id)[spine.group.number]
        for block in [entry.block for entry in chain.admission.sealed[start:] if entry.listed]:
            if slot := table[spine.index(block.depth)].block_id:
                entries.append(Entry(block, page_number(spine.group.number, slot), now))
        self._store.save(entries + leaves, chain.params.retention, now)
