"""One rank's KV tensors, seen as blocks of opaque bytes.

A backend may order the inside of a page as it likes, so pages are copied whole, in the order of their addresses.
Layers that lie at even steps in one allocation are joined into one view.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch

from kvtier_workers.vllm.support import refusal

_ALIGNMENT_BYTES = 16


@dataclass(slots=True)
class _Stack:
    first: torch.Tensor  # [block, ...]
    layers: int = 1
    step: int = 0

    def take(self, layer: torch.Tensor) -> bool:
        first, distance = self.first, int(layer.storage_offset() - self.first.storage_offset())
        alike = (layer.shape, layer.stride()) == (first.shape, first.stride())
        together = layer.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (alike and together and distance > 0 and distance == (self.step or distance) * self.layers):
            return False
        self.layers, self.step = self.layers + 1, self.step or distance
        return True

    def axes(self) -> list[tuple[int, int, int]]:
        """(number, size, stride) of the axes of a block, slowest first. The layers are number 0."""
        sizes, strides = [self.layers, *self.first.shape[1:]], [self.step, *self.first.stride()[1:]]
        axes = [axis for axis in zip(range(len(sizes)), sizes, strides, strict=True) if axis[1] > 1]
        return sorted(axes, key=lambda axis: -axis[2])

    def order(self) -> list[list[tuple[int, int]]]:
        """The same for layers whose bytes follow each other, whether or not they could be joined."""
        axes = [axis[:2] for axis in self.axes()]
        return [axes[1:]] * self.layers if axes[0][0] == 0 else [axes]

    def view(self) -> torch.Tensor:
        _, sizes, strides = zip(*self.axes(), strict=True)
        return self.first.as_strided((len(self.first), *sizes), (self.first.stride(0), *strides))


class _Layers:
    """Those of one of vLLM's groups. Together they have one page in a slot."""

    def __init__(self, caches: dict[str, Any], specs: dict[str, Any], block_count: int) -> None:
        layers = {name: _pages(name, caches.get(name), spec, block_count) for name, spec in specs.items()}
        stacks: list[_Stack] = []
        for layer in layers.values():
            if not (stacks and stacks[-1].take(layer)):
                stacks.append(_Stack(layer))
        self.views = [stack.view() for stack in stacks]
        self.layout = {
            "layers": [[name, str(caches[name].dtype), *layer.shape[1:]] for name, layer in layers.items()],
            "order": [axes for stack in stacks for axes in stack.order()],
        }
        # A recurrent layer's tensor is only bytes, so it does not show what they mean.
        if states := [[spec.shapes, list(map(str, spec.dtypes))] for spec in specs.values() if hasattr(spec, "dtypes")]:
            self.layout["states"] = states


class Shard:
    """`specs` has the layers of each group. Every page takes the room of the largest."""

    def __init__(self, caches: dict[str, Any], specs: dict[int, dict[str, Any]], block_count: int) -> None:
        groups = {number: _Layers(caches, layers, block_count) for number, layers in specs.items()}
        self.views = {number: layers.views for number, layers in groups.items()}
        self.device = next(iter(self.views.values()))[0].device
        self.size_bytes = max(map(page_bytes, self.views.values()))
        if list(groups) == [0]:
            self.layout = json.dumps(groups[0].layout)
        else:
            self.layout = json.dumps({number: layers.layout for number, layers in groups.items()})
            self.size_bytes += -self.size_bytes % _ALIGNMENT_BYTES
        sizes = [min(caches[name].element_size() for name in layers) for layers in specs.values()]
        self.value_bytes = max(sizes)  # a recurrent state is seen as bytes, whatever its values are


def page_bytes(views: list[torch.Tensor]) -> int:
    return sum(view[0].numel() for view in views)


def _pages(name: str, cache: Any, spec: Any, block_count: int) -> torch.Tensor:
    """A layer as [block, the kernel's blocks in it, ..., byte]."""
    if not isinstance(cache, torch.Tensor) or cache.dim() < 2 or len(cache) % block_count or cache.stride(-1) != 1:
        raise refusal(f"the layer {name}", "its KV is not one tensor whose first axis is the block")
    pages: torch.Tensor = cache.view(torch.uint8).unflatten(0, (block_count, -1))
    size_bytes = math.prod(pages.shape[1:])
    if size_bytes != spec.page_size_bytes and size_bytes != getattr(spec, "real_page_size_bytes", None):  # unpadded
        raise refusal(f"the layer {name}", f"its tensor shows {size_bytes} of a page's {spec.page_size_bytes} bytes")
    return pages
