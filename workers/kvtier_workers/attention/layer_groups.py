"""Which layers share a page of the pool, for a model that has both full attention and sliding windows.

    layers   w w w w w F w w w w w F      a page holds as many layers as have full attention: here two
    groups   1 1 2 2 3 0 3 4 4 5 5 0      each group has a block table of its own, and group 0 is the spine

Keys are rotated before they are stored, so attention needs only distances. A window group's spans are shifted to begin
at the first page that they read, and so a step's work for them does not grow with the context.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

from kvtier.core.groups import MAX_GROUPS
from kvtier.core.keys import digest_fields
from kvtier_workers.attention.batch import KvLayout, Span


@dataclass(frozen=True, slots=True)
class LayerGroups:
    """By default there is one group, whose page holds every layer."""

    places: tuple[tuple[int, int], ...] = ()  # each layer's group, and its index in that group's page
    windows: tuple[int, ...] = ()  # in tokens, of each group after the spine

    @classmethod
    def of(cls, layer_windows: list[int | None]) -> Self:
        """The last group of a window's size may have room left in its page."""
        page_layers = layer_windows.count(None)
        if page_layers in (0, len(layer_windows)):
            return cls()
        places: dict[int, tuple[int, int]] = {}
        windows: list[int | None] = []
        for window in sorted(set(layer_windows), key=lambda window: window or 0):
            layers = [layer for layer, own in enumerate(layer_windows) if own == window]
            places |= {layer: (len(windows) + i // page_layers, i % page_layers) for i, layer in enumerate(layers)}
            windows += [window] * -(-len(layers) // page_layers)
        if len(windows) - 1 > MAX_GROUPS:
            return cls()
        return cls(tuple(places[layer] for layer in sorted(places)), tuple(filter(None, windows)))

    def __len__(self) -> int:
        return 1 + len(self.windows)

    def page(self, layout: KvLayout) -> KvLayout:
        """From the layout of a block with all the model's layers."""
        return replace(layout, layers=sum(group == 0 for group, _ in self.places)) if self.windows else layout

    def short_pages(self, page: KvLayout) -> dict[int, int]:
        """The bytes of each group that leaves room in its page."""
        counts = Counter(group for group, _ in self.places)
        return {group: replace(page, layers=n).block_bytes for group, n in counts.items() if n < page.layers}

    def namespace(self, layout: KvLayout, fingerprint: bytes) -> bytes:
        whole = layout.namespace(fingerprint)
        places = ",".join(f"{group}.{index}" for group, index in self.places)
        return digest_fields(whole=whole, places=places.encode())[:16] if self.windows else whole

    def split(self, spans: list[Span], block_size: int) -> list[list[Span]]:
        """Each group's spans, the spine's first."""
        groups = [spans]
        for index, window in enumerate(self.windows):
            groups.append([])
            for start, end, _, tables in spans:
                first = max(start + 1 - window, 0) // block_size
                shift = first * block_size
                groups[-1].append(Span(start - shift, end - shift, tables[index][first : -(-end // block_size)]))
        return groups

    def span(self, start: int, end: int, slots: list[int], stride: int = 0) -> Span:
        """For a trial step. Each group's slots are those of the group before, plus `stride`."""
        return Span(start, end, slots, tuple([slot + i * stride for slot in slots] for i in range(1, len(self))))


ONE_GROUP = LayerGroups()
