"""Which pages of windows and recurrent layers a request leaves behind: those that vLLM caches, and those at our points.

vLLM keeps them at a prompt's end, and at one `shared_prefix_boundary`, where it also ends a chunk so that there is a
snapshot. We move that boundary from point to point, and put into its cache what it leaves out.

Nobody knows where an answer will end. So the pages to resume after its latest full block are held until the next.
"""

from typing import Any

from kvtier.cache.entry import Entry
from kvtier.cache.hit_plan import HitPlan
from kvtier.core.keys import Key
from kvtier_workers.vllm.scheduler.device_cache import VllmCache
from kvtier_workers.vllm.scheduler.layout import PageHash
from kvtier_workers.vllm.scheduler.request import RequestChain

Snapshot = tuple[int, int, int]  # as vLLM hands one over: the number of its group, its slot, and the tokens before it
_Pages = dict[tuple[int, int], Any]  # vLLM's blocks, by part and depth


class Leaves:
    """The entries that it returns are those to write through, with their slots."""

    def __init__(self, manager: Any, device: VllmCache) -> None:
        self._manager = manager
        self._pool = manager.block_pool
        self._device = device

    def choose_points(self, chain: RequestChain, resumes_at: int) -> None:
        """Before vLLM cuts the request's first chunk. `admission.points` has where prompts are known to part."""
        request, admission, size = chain.request, chain.admission, chain.block_size
        parts_at = request.shared_prefix_boundary // size  # from what is on the device
        points = {*chain.resume_points(HitPlan(0, {}, False)), *admission.points, parts_at}
        admission.points = sorted(point for point in points if 0 < point <= len(chain.keys) and chain.writes)
        self.steer(chain, resumes_at)
        if not (admission.preemptions or chain.report.miss_reason):
            chain.report.unusable = max(chain.report.unusable, parts_at * size - resumes_at)

    def steer(self, chain: RequestChain, tokens: int) -> None:
        """To the next point after so many tokens. vLLM may get a prompt's last snapshot from inside a chunk."""
        size = chain.block_size
        its_own = chain.tail_end // size if chain.layout.hash_tokens == size else None
        if point := next((one for one in chain.admission.points if one * size > tokens and one != its_own), None):
            chain.request.shared_prefix_boundary = point * size

    def settle(self, chain: RequestChain, first: int, end: int, snapshots: list[Snapshot], now: float) -> list[Entry]:
        """The step that is being scheduled fills the blocks from `first` to `end`, or the hit has."""
        admission, layout, size = chain.admission, chain.layout, chain.block_size
        tables = self._manager.coordinator.get_blocks(chain.request_id)
        resumed, inside = divmod(admission.resumed_at or 0, size)
        pages: _Pages = {}
        for number, part in enumerate(layout.parts[1:], 1):
            table = tables[part.group.number]
            if part.group.kind == "state":
                own = (one for one in snapshots if one[0] == part.group.number and not one[2] % size)
                pages |= {(number, at // size - 1): self._pool.blocks[slot] for _, slot, at in own if at <= end * size}
            else:
                depths = range(max(first, layout.first_held(number, resumed)), end)
                found = ((depth, table[part.index(depth)]) for depth in depths)
                is_dense = part.rule.kind == "full"
                pages |= {(number, depth): block for depth, block in found if is_dense or block.block_hash}
        if first < resumed <= end and not inside:
            pages |= self._pages_at(chain, tables, resumed, with_state=True)
        is_exact = end * size >= admission.prefilled  # else a chunk has run past it, and left no state there
        for point in admission.points:
            if max(first, resumed) < point <= end:
                pages |= self._pages_at(chain, tables, point, with_state=point == end and is_exact)
        entries = self._keep(chain, pages, now)
        if chain.writes and end > resumed and (is_exact or not layout.has_state):
            self._hold(chain, tables, end)
        else:
            self.release(chain)
        return entries

    def settle_tail(self, chain: RequestChain, tokens: int, snapshots: list[Snapshot], now: float) -> list[Entry]:
        """The step ends at `tokens`. vLLM hands a partial block's state over once it has a slot of its own."""
        layout, request, size = chain.layout, chain.request, chain.block_size
        last = chain.tail_end
        if not (last % size and request.num_computed_tokens <= last <= tokens):
            return []
        tables, depth = self._manager.coordinator.get_blocks(chain.request_id), last // size
        handed = {group: slot for group, slot, at in snapshots if at == last}
        block_hash, entries = request.block_hashes[last // layout.hash_tokens - 1], []
        for key, part in zip(chain.tail_keys(last), layout.parts, strict=False):
            group = part.group.number
            entry = self._list(chain, key, depth, (block_hash, group), now)
            if entry and handed and chain.writes:
                slot = handed.get(group) if part.group.kind == "state" else tables[group][depth].block_id
                entries += [Entry(entry.block, layout.page(key, slot), now)] if slot else []
        return entries if len(entries) == len(layout.parts) else []

    def let_go(self, chain: RequestChain, now: float) -> list[Entry]:
        """Leave the held pages to vLLM's cache."""
        entries = self._keep(chain, chain.admission.held, now) if chain.writes else []
        self.release(chain)
        return entries

    def release(self, chain: RequestChain) -> None:
        admission = chain.admission
        self._pool.free_blocks(reversed(admission.held.values()))
        admission.held, admission.held_point = {}, 0

    @staticmethod
    def holds_spare_slots(chain: RequestChain) -> bool:
        return any(block.ref_cnt == 1 for block in chain.admission.held.values())

    @staticmethod
    def _pages_at(chain: RequestChain, tables: Any, point: int, *, with_state: bool, after: int = 0) -> _Pages:
        """Those that vLLM frees as the request goes on, from the depth `after`."""
        layout = chain.layout
        return {
            (number, depth): block
            for number, part in enumerate(layout.parts)
            if part.group.kind == "window" or (with_state and part.group.kind == "state")
            for depth in range(max(layout.first_held(number, point), after), point)
            if not (block := tables[part.group.number][part.index(depth)]).is_null
        }

    def _hold(self, chain: RequestChain, tables: Any, point: int) -> None:
        """It costs as much as the window has moved."""
        admission, layout, before = chain.admission, chain.layout, chain.admission.held_point
        new = self._pages_at(chain, tables, point, with_state=True, after=before)
        self._pool.touch(list(new.values()))
        old = (
            admission.held.pop((number, depth), None)
            for number, part in enumerate(layout.parts)
            for depth in range(layout.first_held(number, before), min(layout.first_held(number, point), before))
        )
        self._pool.free_blocks([block for block in old if block])
        admission.held |= new
        admission.held_point = point

    def _keep(self, chain: RequestChain, pages: _Pages, now: float) -> list[Entry]:
        admission, layout, entries = chain.admission, chain.layout, []
        resumed = (admission.resumed_at or 0) // chain.block_size
        for (number, depth), block in pages.items():
            key, part = chain.key(depth, number), layout.parts[number]
            if block.is_null or not (chain.writes or key in admission.loaded or self._device.get(key)):
                continue
            if not block.block_hash and self._pool.enable_caching:
                tokens = (part.index(depth) + 1) * part.group.page_tokens
                self._pool.cache_partial_block(chain.request, block, tokens, part.group.number, part.group.page_tokens)
            entry = self._list(chain, key, depth + bool(number), chain.page_hash(depth, number), now)
            if entry and number and key not in admission.leaves:
                admission.leaves[key] = entry
                if chain.writes and depth >= resumed:
                    entries.append(Entry(entry.block, layout.page(key, block.block_id), now))
        return entries

    def _list(self, chain: RequestChain, key: Key, depth: int, page_hash: PageHash, now: float) -> Entry | None:
        if entry := self._device.get(key):
            return entry
        if not (block := chain.admission.loaded.get(key) or (chain.block_of(key, depth) if chain.writes else None)):
            return None
        return self._device.add(block, page_hash, now, has_adapter=bool(chain.request.lora_request))
