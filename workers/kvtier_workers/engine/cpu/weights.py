"""Weights laid out for the CPU's matrix kernels, in memory of our own."""

import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from kvtier.core.units import MIB
from kvtier.runtime.process_memory import map_huge_pages
from kvtier_workers.cpu_kernels.build import compiled_kernels
from kvtier_workers.cpu_kernels.linear import CompiledProduct, packed_size

# A tied output layer shares the embedding's memory, so packing it makes a second copy.
_MAX_TIED_COPY_BYTES = 160 * MIB
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

Product = Callable[[torch.Tensor], torch.Tensor]
_Group = tuple[torch.nn.Module, tuple[str, ...]]  # a module, and those of its linear layers that take the same input


class PackedLinears:
    """Linear layers that take the same input, as one `product` that gives their outputs side by side.

    Its weights are packed once. Packing them in each call would be most of the time for a few tokens.
    """

    def __init__(self, product: Product, widths: list[int]) -> None:
        self.product = product
        self._widths = widths
        self._input: torch.Tensor | None = None
        self._outputs: dict[int, torch.Tensor] = {}

    def output(self, x: torch.Tensor, index: int) -> Any:
        if len(self._widths) == 1:
            return self.product(x)
        if x is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(self.product(x).split_with_sizes(self._widths, -1)))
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
        groups = list(_groups(network))
        if kernels := compiled_kernels():
            shapes = [[weight.shape for weight in _weights(group)] for group in groups]
            sizes = [packed_size(kernels, sum(outputs for outputs, _ in parts), parts[0][1]) for parts in shapes]
            memory = iter(torch.frombuffer(map_huge_pages(4 * sum(sizes)), dtype=torch.float32).split(sizes))
            _pack(groups, lambda weight, bias: CompiledProduct(kernels, weight, bias, next(memory)))
        else:
            _pack(groups, _onednn_product)
    # Loaded weights can be a mapping of their file. Were it overwritten, new weights would run under the old keys.
    for parameter in network.parameters():
        parameter.data = parameter.data.clone()


def _groups(network: Any) -> Iterator[_Group]:
    embedding = network.get_input_embeddings().weight
    for parent in network.modules():
        names = [
            name
            for name, layer in parent.named_children()
            if isinstance(layer, torch.nn.Linear | Conv1D)
            and (layer.weight is not embedding or embedding.nbytes <= _MAX_TIED_COPY_BYTES)
        ]
        shared = [group for group in _SAME_INPUT if set(names) >= set(group)]
        alone = [(name,) for name in names if not any(name in group for group in shared)]
        yield from ((parent, group) for group in (*shared, *alone))


def _weights(group: _Group) -> list[torch.Tensor]:
    """Each [output, input]."""
    layers: list[Any] = [group[0].get_submodule(name) for name in group[1]]
    return [layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data for layer in layers]


def _pack(groups: list[_Group], make_product: Callable[[torch.Tensor, torch.Tensor | None], Product]) -> None:
    for parent, names in groups:
        weights, biases = _weights((parent, names)), [getattr(parent, name).bias for name in names]
        bias = None if biases[0] is None else torch.cat([bias.data for bias in biases])
        linears = PackedLinears(make_product(torch.cat(weights), bias), [len(weight) for weight in weights])
        for index, name in enumerate(names):
            setattr(parent, name, PackedPart(linears, index))


def _onednn_product(weight: torch.Tensor, bias: torch.Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, packed, bias, "none", [], "")
