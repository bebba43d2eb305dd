"""What becomes of the blocks that a request fills: they are listed on the device and written through, or dropped.

They are sealed when their step is scheduled, as vLLM shares them. Ranks copy only after the steps before have run.
"""

from collections.abc import Callable

from kvtier.cache.entry import Entry
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.vllm.scheduler.device_cache import VllmCache
from kvtier_workers.vllm.scheduler.request import RequestChain


class Saves:
    def __init__(self, device: VllmCache, store: StoreClient, slots_of: Callable[[str], list[int]]) -> None:
        self._device = device
        self._store = store
        self._slots_of = slots_of

    def settle(self, chain: RequestChain, tokens: int, now: float) -> None:
        """After the step being scheduled, the request's slots hold the KV of so many tokens."""
        request, admission = chain.request, chain.admission
        first, full = admission.settled, min(tokens, chain.known_tokens) // chain.block_size
        if full <= first:
            return
        chain.grow()
        hashes, admission.settled = request.block_hashes, full
        for depth in range(first, min(full, len(chain.keys))):
            key = chain.keys[depth]
            if depth < admission.device_blocks and request.lora_request and not self._device.agrees(key, hashes[depth]):
                chain.writes = False  # vLLM knows an adapter by its name, so its hit may be of other weights
            if entry := self._device.get(key):
                admission.sealed.append(entry)
            elif block := admission.loaded.get(key) or (chain.block(depth) if chain.writes else None):
                admission.sealed.append(
                    self._device.add(block, hashes[depth], now, has_adapter=bool(request.lora_request))
                )
                is_new = key not in admission.loaded and admission.device_blocks <= depth
                if is_new and depth < request.num_prompt_tokens // chain.block_size:
                    chain.report.written += chain.block_size
        self._device.drop_unlisted(hashes[first:full])
        if chain.writes:
            start = max(first, admission.device_blocks + len(admission.loaded))
            self._offer_sealed(chain, start, self._slots_of(chain.request_id), now)

    def end_admission(self, chain: RequestChain, slots: list[int], now: float) -> None:
        """Offering the whole chain mends it below, where a tier has lost or declined a part."""
        if chain.writes:
            chain.allow_disk(chain.admission.sealed)
            self._offer_sealed(chain, 0, slots, now)
        self._device.drop_unlisted(chain.request.block_hashes[chain.admission.settled :])

    def preempt(self, chain: RequestChain) -> None:
        """By priority, vLLM can preempt a request that it has just scheduled, and keep blocks that nothing filled."""
        self._device.drop(chain.request.block_hashes[chain.admission.settled :])

    def _offer_sealed(self, chain: RequestChain, start: int, slots: list[int], now: float) -> None:
        sealed = [entry.block for entry in chain.admission.sealed[start:] if entry.listed]
        self._store.save([Entry(block, slots[block.depth], now) for block in sealed], chain.params.retention, now)
