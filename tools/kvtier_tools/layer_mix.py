"""A model's mix of layers, written like `full=12,state:536=36`, and the equal pages that it is kept in."""

import re
from dataclasses import dataclass
from typing import Self

from kvtier.core.errors import quoted
from kvtier.core.groups import MAX_GROUPS, STATE, Groups, window
from kvtier_workers.engine.groups.paging import Paging

NAMED_MIXES = {
    "qwen3-next": "full=12,state:536=36",  # 80B: a layer's state has 1,097,728 bytes, and a token's KV 2,048
    "gemma-3": "full=10,window:1024=52",  # 27B
    "gpt-oss": "full=18,window:128=18",  # 120B
}
_PART = re.compile(r"(?:full|(window|state):([1-9][0-9]{0,6}))=([1-9][0-9]{0,3})")
_HOW = f"write it like full=12,state:536=36 or full=10,window:1024=52, or name one of {', '.join(NAMED_MIXES)}"


@dataclass(frozen=True, slots=True)
class LayerMix:
    """Counts of layers. A recurrent layer's state is as large as a full layer's KV of `state_tokens`."""

    full: int = 1
    window: int = 0
    window_tokens: int = 0
    state: int = 0
    state_tokens: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        fields: dict[str, int] = {}
        for part in NAMED_MIXES.get(text.strip().lower(), text).split(","):
            if not (match := _PART.fullmatch(part.strip().lower())):
                raise ValueError(f"{quoted(part)} is no kind of layer with a count; {_HOW}")
            if (kind := match[1] or "full") in fields:
                raise ValueError(f"it names {kind} layers twice")
            fields |= {kind: int(match[3])} | ({f"{kind}_tokens": int(match[2])} if match[2] else {})
        mix = cls(**{"full": 0} | fields)
        if mix.state and not mix.full:
            raise ValueError("recurrent layers need some full ones beside them, whose blocks the snapshots hang from")
        return mix

    def __str__(self) -> str:
        parts = {"full": self.full, f"window:{self.window_tokens}": self.window}
        parts[f"state:{self.state_tokens}"] = self.state
        return ",".join(f"{kind}={count}" for kind, count in parts.items() if count)

    @property
    def count(self) -> int:
        return self.full + self.window + self.state

    @property
    def resumes_anywhere(self) -> bool:
        """Without full layers, the windows are the spine, and all of their pages are kept."""
        return not (self.state or (self.window and self.full))

    def hit_share(self, tokens: int) -> float:
        """What a hit of so many tokens loads, as a share of what it would if every layer had full attention."""
        loaded = self.full * tokens + self.window * min(tokens, self.window_tokens) + self.state * self.state_tokens
        return loaded / (self.count * tokens)

    def paging(self, block_size: int) -> Paging:
        """A page holds as many layers as have full attention. The last group of a kind may have room left."""
        if not self.full:
            return Paging((), window(self.window_tokens, block_size))
        windows, states = -(-self.window // self.full), -(-self.state // self.full) * self._state_pages(block_size)
        if windows + states > MAX_GROUPS:
            raise ValueError(f"it needs {windows + states:,} groups of layers; the limit is {MAX_GROUPS}")
        groups: Groups = (window(self.window_tokens, block_size),) * windows + (STATE,) * states
        return Paging(groups)

    def page_share(self, block_size: int) -> float:
        """Of the bytes of a block in which every layer has full attention. All pages are padded to fit a snapshot."""
        padding = max(self.state_tokens / self._state_pages(block_size) / block_size, 1.0)
        return (self.full or self.window) / self.count * padding

    def _state_pages(self, block_size: int) -> int:
        return max(round(self.state_tokens / block_size), 1)


ALL_FULL = LayerMix()
