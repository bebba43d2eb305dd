"""Where a model with windows or recurrent layers can resume: only at the points at which earlier prompts kept state."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from kvtier.cache.hit_plan import HitPlan
from kvtier.cache.resume_points import resume_points
from kvtier.core.groups import window
from kvtier.core.modes import CacheMode
from kvtier_router.request import Chat
from kvtier_tools.layer_mix import LayerMix
from kvtier_tools.lint.log.prompts import Prompt
from kvtier_tools.lint.model import Model
from kvtier_tools.lint.prefixes import Prefixes

_STEP_BYTES = 1024
MAX_POINTS = 500_000


class Snapshots:
    """A point is known by the text before it: the hash of its whole steps, and the length and hash of the rest."""

    def __init__(self, model: Model, mix: LayerMix, block_size: int) -> None:
        self._model = model
        self._block_size = block_size
        self._points: OrderedDict[int, dict[int, dict[int, int]]] = OrderedDict()  # to the point's depth in blocks
        self._count = 0
        self.forgot = False
        # A window that reaches back to the prompt's start serves every point before its end too.
        self._window_blocks = 0 if mix.state else window(mix.window_tokens, block_size).last_blocks
        self._first_windows = Prefixes()

    def resume(self, prompt: Prompt, data: bytes, tokens: int, shared_bytes: int, kv_blocks: int) -> int:
        """How many of the `kv_blocks` that it shares the prompt hits. It then keeps its own points."""
        cache, size = (prompt.cache, isinstance(prompt.content, bytes)), self._block_size
        kept = (blocks for blocks in self._shared_points(cache, data[:shared_bytes]) if blocks <= kv_blocks)
        blocks = max(kept, default=0)
        if blocks < min(kv_blocks, self._window_blocks):
            within = self._model.count(prompt.content, data, self._first_windows.match(cache, data)).shared_tokens
            blocks = max(blocks, min(within // size, kv_blocks))
        if prompt.mode == CacheMode.ON:
            hit = HitPlan(blocks * size, {}, skipped=False, unusable_blocks=kv_blocks - blocks)
            breakpoints = [end // size for end in self._breakpoints(prompt, data)]
            for point in resume_points(tokens, size, hit, breakpoints):
                self._keep(cache, data[: self._model.bytes_of(prompt.content, data, point * size)], point)
        return blocks

    def _shared_points(self, cache: Hashable, text: bytes) -> Iterator[int]:
        for node, start in _steps(cache, text):
            for length, points in self._points.get(node, {}).items():
                if start + length <= len(text) and (blocks := points.get(hash(text[start : start + length]))):
                    self._points.move_to_end(node)
                    yield blocks

    def _keep(self, cache: Hashable, text: bytes, blocks: int) -> None:
        *_, (node, start) = _steps(cache, text)
        points, rest = self._points.setdefault(node, {}).setdefault(len(text) - start, {}), hash(text[start:])
        self._count += rest not in points
        points[rest] = blocks
        if self._count > MAX_POINTS:
            self._count -= sum(map(len, self._points.popitem(last=False)[1].values()))
            self.forgot = True
        if blocks <= self._window_blocks:
            self._first_windows.add(cache, text)

    def _breakpoints(self, prompt: Prompt, data: bytes) -> Iterator[int]:
        for end in (item.end for item in prompt.request.retention):
            if isinstance(end, int):
                yield end
            elif end is not None and isinstance(chat := prompt.content, Chat):
                yield self._model.count(chat, data, self._model.bytes_before(end, chat, data)).shared_tokens


def _steps(cache: Hashable, text: bytes) -> Iterator[tuple[int, int]]:
    """The start of each step, with a hash of all that comes before it."""
    node = hash(cache)
    for start in range(0, len(text) + 1, _STEP_BYTES):
        yield node, start
        node = hash((node, text[start : start + _STEP_BYTES]))
