"""What becomes of the blocks that a request fills: they are listed on the device and written through, or dropped.

They are sealed when their step is scheduled, as vLLM shares them. Ranks copy only after the steps before have run.
"""

from collections.abc import Callable

from kvtier.core.blocks import Block
from kvtier_workers.bridge.transfers import Transfers
from kvtier_workers.vllm.scheduler.chain import Chain
from kvtier_workers.vllm.scheduler.device import DeviceCache


class Saves:
    def __init__(
        self,
        device: DeviceCache,
        transfers: Transfers,
        slots_of: Callable[[str], list[int]],
        store_is_up: Callable[[], bool],
        block_size: int,
    ) -> None:
        self._device = device
        self._transfers = transfers
        self._slots_of = slots_of
        self._store_is_up = store_is_up
        self._block_size = block_size

    def settle(self, chain: Chain, tokens: int, now: float) -> None:
        """After the step being scheduled, the request's slots hold the KV of so many tokens."""
        request, stay = chain.request, chain.stay
        first, full = stay.settled, min(tokens, request.num_tokens) // self._block_size
        if full <= first:
            return
        chain.grow()
        hashes, stay.settled = request.block_hashes, full
        for depth in range(first, min(full, len(chain.keys))):
            key = chain.keys[depth]
            if depth < stay.device_blocks and request.lora_request and not self._device.agrees(key, hashes[depth]):
                chain.writes = False  # vLLM knows an adapter by its name, so its hit may be of other weights
            if entry := self._device.get(key):
                stay.sealed.append(entry)
            elif block := stay.loaded.get(key) or (chain.block(depth) if chain.writes else None):
                stay.sealed.append(self._device.add(block, hashes[depth], now, has_adapter=bool(request.lora_request)))
                is_new = key not in stay.loaded and stay.device_blocks <= depth
                if is_new and depth < request.num_prompt_tokens // self._block_size:
                    chain.report.written += self._block_size
        self._device.drop_unlisted(hashes[first:full])
        if chain.writes:
            start = max(first, stay.device_blocks + len(stay.loaded))
            self._offer_sealed(chain, start, self._slots_of(chain.request_id), now)

    def end_stay(self, chain: Chain, slots: list[int], now: float) -> None:
        """Offering the whole chain mends it below, where a tier has lost or declined a part."""
        if chain.writes:
            self._offer_sealed(chain, 0, slots, now)
        self._device.drop_unlisted(chain.request.block_hashes[chain.stay.settled :])

    def preempt(self, chain: Chain) -> None:
        """By priority, vLLM can preempt a request that it has just scheduled, and keep blocks that nothing filled."""
        self._device.drop(chain.request.block_hashes[chain.stay.settled :])

    def offer(self, blocks: list[tuple[Block, int]], retention: tuple[tuple[int, float], ...], now: float) -> None:
        if blocks and self._store_is_up():
            self._device.use((block.key for block, _ in blocks), now)
            self._transfers.offer(self._device.pin(blocks, now), retention, now)

    def _offer_sealed(self, chain: Chain, start: int, slots: list[int], now: float) -> None:
        blocks = [(entry.block, slots[entry.block.depth]) for entry in chain.stay.sealed[start:] if entry.listed]
        self.offer(blocks, chain.ticket.retention, now)
