"""How vLLM's groups of layers map to ours (see `kvtier.core.groups`).

Our block is vLLM's scheduling unit, which every group's own block divides. So a vLLM group with smaller blocks is
several *parts*, each with one page for each of our blocks. Part 0 is the spine, and the others are our groups.

    our block      |       0       |       1       |
    full, 32       |       a       |       a       |    the spine
    window, 16     |   b   |   c   |   b   |   c   |    two parts
    state, 16      |   -   |   d   |   -   |   d   |    one part, since nothing resumes inside a block

The order of the parts is a stored format (docs/internals/formats.md).
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from kvtier.core.groups import FULL, MAX_GROUPS, PARTIAL, STATE, Group, Groups, group_of
from kvtier.core.keys import Key
from kvtier_workers.vllm.pages import page_number
from kvtier_workers.vllm.support import Kind, is_cacheable, kind_of, refusal

PageHash = tuple[bytes, int]  # what vLLM caches a page under: a block hash, and the number of a vLLM group

_FAR = 1 << 40  # tokens, beyond any window


@dataclass(frozen=True, slots=True)
class VllmGroup:
    number: int
    kind: Kind
    page_tokens: int
    reach: int = 0  # the tokens before a window's next one that it keeps, or those of a chunk
    most_slots: int = _FAR  # of one request

    def first_page(self, tokens: int) -> int:
        """The first that it needs to go on after so many tokens."""
        match self.kind:
            case "window" | "scratch":
                return max(tokens - self.reach, 0) // self.page_tokens
            case "chunks":
                return (tokens - tokens % self.reach) // self.page_tokens
            case "state":
                return max(tokens - 1, 0) // self.page_tokens
        return 0

    def slots(self, tokens: int, computed: int) -> int:
        if self.kind == "scratch" and not self.reach:  # a ring
            return min(tokens, 1)
        pages = -(-tokens // self.page_tokens) - self.first_page(computed)
        if self.kind == "state":  # the one before, the running one, and those for drafts
            return pages and self.most_slots - (pages == 1)
        return min(pages, self.most_slots)


@dataclass(frozen=True, slots=True)
class Part:
    group: VllmGroup
    pages: int  # that its vLLM group has for one of our blocks
    offset: int  # which of those it is
    rule: Group  # which of its pages a hit needs

    def index(self, depth: int) -> int:
        """Of its page for one of our blocks, in a request's table of its vLLM group."""
        return depth * self.pages + self.offset


@dataclass(frozen=True)
class GroupLayout:
    block_size: int
    hash_tokens: int
    vllm_groups: tuple[VllmGroup, ...]
    has_tails: bool = False  # vLLM can resume inside a block, at a multiple of `hash_tokens`

    @classmethod
    def of(cls, manager: Any) -> Self:
        """From vLLM's `KVCacheManager`. Raises SetupError if we cannot store its groups."""
        coordinator = manager.coordinator
        pairs = zip(manager.kv_cache_config.kv_cache_groups, coordinator.single_type_managers, strict=True)
        groups = tuple(_read_group(number, *pair) for number, pair in enumerate(pairs))
        if all(group.kind in ("state", "scratch") for group in groups):
            raise refusal("a model without attention layers", "serve it with vLLM alone")
        size = coordinator.scheduler_block_size
        has_tails = coordinator.enable_partial_hash_hits and all(
            group.page_tokens == size for group in groups if group.kind != "scratch"
        )
        layout = cls(size, manager.block_pool.hash_block_size, groups, has_tails)
        if len(layout.groups) > MAX_GROUPS:
            why = f"a block has {len(layout.parts)} pages, over {MAX_GROUPS + 1}; give a smaller --block-size"
            raise refusal("this model's KV", why)
        return layout

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """Without full attention, a window is the spine: all its pages are stored, though only the last are loaded."""
        stored = [group for group in self.vllm_groups if group.kind != "scratch"]
        spine = min(stored, key=lambda group: (group.kind != "full", group.kind == "state", -group.page_tokens))
        parts = []
        for group in [spine, *(group for group in stored if group is not spine)]:
            pages = self.block_size // group.page_tokens
            for offset in range(pages):
                if rule := FULL if group is spine else _rule(group, pages, offset):
                    parts.append(Part(group, pages, offset, rule))
        return tuple(parts)

    @cached_property
    def groups(self) -> Groups:
        return tuple(part.rule for part in self.parts[1:])

    @cached_property
    def is_plain(self) -> bool:
        return [group.kind for group in self.vllm_groups] == ["full"]

    @cached_property
    def has_state(self) -> bool:
        return any(group.kind == "state" for group in self.vllm_groups)

    @cached_property
    def description(self) -> list[str]:
        """For the namespace. A plain model has none."""
        parts = [(part.group.number, part.group.kind, part.pages, part.offset) for part in self.parts]
        return [] if self.is_plain else [f"{self.block_size} {parts}"]

    def slots(self, tokens: int, computed: int) -> int:
        """The most that a request holds on its way from `computed` tokens to `tokens`."""
        if self.is_plain:
            return -(-tokens // self.block_size)
        return sum([group.slots(tokens, computed) for group in self.vllm_groups])

    def longest_tokens(self, slots: int) -> int:
        """Of one request, in a pool of so many slots."""
        lengths = range(slots * self.block_size + 1)
        return bisect.bisect(lengths, slots, key=lambda tokens: self.slots(tokens, 0)) - 1

    def more_slots(self, tokens: int, computed: int) -> int:
        """How many of those it does not hold yet."""
        return max(self.slots(tokens, computed) - self.slots(computed, computed), 0)

    def pages_to_resume(self, end: int) -> Iterator[tuple[int, int]]:
        """The part and depth of each page that vLLM holds to go on after `end` blocks, those of the spine first."""
        for number in range(len(self.parts)):
            yield from ((number, depth) for depth in range(self.first_held(number, end), end))

    def first_held(self, number: int, end: int) -> int:
        part = self.parts[number]
        return -(-(part.group.first_page(end * self.block_size) - part.offset) // part.pages)

    def page(self, key: Key, slot: int) -> int:
        """The number under which the ranks copy the block of that key, in that slot."""
        return page_number(self.parts[group_of(key) & ~PARTIAL].group.number, slot)

    def page_hash(self, block_hashes: Sequence[bytes], number: int, depth: int) -> PageHash:
        part = self.parts[number]
        tokens = (part.index(depth) + 1) * part.group.page_tokens
        return block_hashes[tokens // self.hash_tokens - 1], part.group.number

    def page_hashes(self, block_hashes: Sequence[bytes], first: int = 0, end: int | None = None) -> list[PageHash]:
        """All under which vLLM may cache pages of these blocks of a request."""
        per_block = self.block_size // self.hash_tokens
        hashes = block_hashes[first * per_block : None if end is None else end * per_block]
        found: list[PageHash] = []
        for group in self.vllm_groups:
            if group.kind != "scratch":
                step = 1 if self._may_cache_inside_pages else group.page_tokens // self.hash_tokens
                found += [(block_hash, group.number) for block_hash in hashes[step - 1 :: step]]
        return found

    @cached_property
    def _may_cache_inside_pages(self) -> bool:
        """vLLM caches a prompt's last page then, whether or not it could ever hit that."""
        return self.hash_tokens < self.block_size


def _read_group(number: int, config: Any, manager: Any) -> VllmGroup:
    name, size = type(manager).__name__, manager.block_size
    most_slots = getattr(manager, "max_admission_blocks_per_request", None) or _FAR
    if not is_cacheable(config):  # vLLM fills it anew after a hit
        is_window = name == "SlidingWindowManager"
        reach = _FAR - manager.get_num_skipped_tokens(_FAR) if is_window else 0
        return VllmGroup(number, "scratch", size, reach, most_slots)
    match kind := kind_of(type(manager)):
        case "window":
            return VllmGroup(number, kind, size, _FAR - manager.get_num_skipped_tokens(_FAR), most_slots)
        case "chunks":
            return VllmGroup(number, kind, size, manager.attention_chunk_size, most_slots)
        case "state":
            return VllmGroup(number, kind, size, most_slots=2 + manager.num_speculative_blocks)
    return VllmGroup(number, kind, size)


def _rule(group: VllmGroup, pages: int, offset: int) -> Group | None:
    """None if no hit needs the part. What a hit needs of chunks depends on where it ends, so all are stored."""
    if group.kind == "state":
        return STATE if offset == pages - 1 else None
    if group.kind == "window":
        blocks = (-(-group.reach // group.page_tokens) + offset) // pages
        return Group("window", blocks) if blocks else None
    return FULL
