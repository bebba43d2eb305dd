"""Weights laid out for the CPU's matrix kernels, in memory of our own."""

import ctypes
import platform
import sys
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from kvtier.sizes import MIB

# A tied output layer shares the embedding's memory, so packing it makes a second copy.
_MAX_TIED_COPY_BYTES = 160 * MIB


class _PackedLinear(torch.nn.Module):
    """A linear layer on oneDNN's blocked layout, which spares each call a repacking: much faster for few tokens."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32)
        self._bias = None if bias is None else bias.clone()
        self._linear = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, x: torch.Tensor) -> Any:
        return self._linear(x, self._weight, self._bias, "none", [], "")


def prepare_for_cpu(network: Any) -> None:
    if network.dtype == torch.float32 and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available():
        _pack_linear_layers(network)
    # Loaded weights can be a mapping of their file. Were it overwritten, new weights would run under the old keys.
    for parameter in network.parameters():
        parameter.data = parameter.data.clone()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _pack_linear_layers(network: Any) -> None:
    embedding = network.get_input_embeddings().weight
    for name in [name for name, module in network.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]:
        layer = network.get_submodule(name)
        if layer.weight is not embedding or embedding.nbytes <= _MAX_TIED_COPY_BYTES:
            weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
            network.set_submodule(name, _PackedLinear(weight, layer.bias))
