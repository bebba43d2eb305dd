"""A matrix laid out for `linear.c`."""

import ctypes

import torch
from torch.nn.functional import pad

from kvtier_workers.cpu_kernels.build import Kernels, fields


class Linear(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "weights bias"), *fields(ctypes.c_int64, "inputs outputs"))


def packed_size(kernels: Kernels, outputs: int, inputs: int) -> int:
    return (outputs + -outputs % (2 * kernels.lanes)) * inputs


class CompiledProduct:
    """`linear(x, weight, bias)` in float32. `memory` takes the weights, and has `packed_size` elements."""

    def __init__(self, kernels: Kernels, weight: torch.Tensor, bias: torch.Tensor | None, memory: torch.Tensor) -> None:
        self._outputs, self._inputs = outputs, inputs = weight.shape
        panel = 2 * kernels.lanes
        padding = -outputs % panel
        panels = (pad(weight, (0, 0, 0, padding)) if padding else weight).unflatten(0, (-1, panel))
        self._weights = memory.view(-1, inputs, panel).copy_(panels.transpose(1, 2))
        self._bias = pad(weight.new_zeros(outputs) if bias is None else bias, (0, padding))
        self._linear = kernels.linear
        self.struct = Linear(self._weights.data_ptr(), self._bias.data_ptr(), inputs, outputs)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32 or x.shape[-1] != self._inputs:
            raise ValueError(f"a layer of {self._inputs} float32 inputs got {x.shape[-1]} of {x.dtype}")
        x, y = x.contiguous(), x.new_empty(*x.shape[:-1], self._outputs)
        tokens = x.numel() // self._inputs
        self._linear(ctypes.byref(self.struct), x.data_ptr(), y.data_ptr(), tokens, torch.get_num_threads())
        return y
