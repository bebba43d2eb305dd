"""Weights laid out for the CPU's matrix kernels, in memory of our own."""

import platform
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from kvtier.sizes import MIB

# A tied output layer shares the embedding's memory, so packing it makes a second copy.
_MAX_TIED_COPY_BYTES = 160 * MIB
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class PackedLinears:
    """Linear layers that take the same input, as one product on oneDNN's blocked layout.

    That spares each call a repacking of its weights, which is most of the time for a few tokens.
    """

    def __init__(self, layers: list[Any]) -> None:
        weights = [layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data for layer in layers]
        self._widths = [len(weight) for weight in weights]
        self._weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat(weights).contiguous(), 32)
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias.data for layer in layers])
        self._linear = torch.ops.mkldnn._linear_pointwise.default
        self._input: torch.Tensor | None = None
        self._outputs: dict[int, torch.Tensor] = {}

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """All their outputs, side by side."""
        product: torch.Tensor = self._linear(x, self._weight, self._bias, "none", [], "")
        return product

    def output(self, x: torch.Tensor, index: int) -> Any:
        if len(self._widths) == 1:
            return self(x)
        if x is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(self(x).split_with_sizes(self._widths, -1)))
        output = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return output


class PackedPart(torch.nn.Module):
    """Stands in for one of those layers."""

    def __init__(self, linears: PackedLinears, index: int) -> None:
        super().__init__()
        self.linears = linears
        self._index = index

    def forward(self, x: torch.Tensor) -> Any:
        return self.linears.output(x, self._index)


def prepare_for_cpu(network: Any) -> None:
    if network.dtype == torch.float32 and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available():
        embedding = network.get_input_embeddings().weight
        for parent in [module for module in network.modules() if any(module.children())]:
            _pack_children(parent, embedding)
    # Loaded weights can be a mapping of their file. Were it overwritten, new weights would run under the old keys.
    for parameter in network.parameters():
        parameter.data = parameter.data.clone()


def _pack_children(parent: torch.nn.Module, embedding: torch.Tensor) -> None:
    layers = {
        name: layer
        for name, layer in parent.named_children()
        if isinstance(layer, torch.nn.Linear | Conv1D)
        and (layer.weight is not embedding or embedding.nbytes <= _MAX_TIED_COPY_BYTES)
    }
    groups: list[tuple[str, ...]] = [names for names in _SAME_INPUT if layers.keys() >= set(names)]
    groups += [(name,) for name in layers.keys() - {name for names in groups for name in names}]
    for names in groups:
        linears = PackedLinears([layers[name] for name in names])
        for index, name in enumerate(names):
            setattr(parent, name, PackedPart(linears, index))
