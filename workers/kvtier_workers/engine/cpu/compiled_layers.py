"""The layers of `CpuPass` as calls to `cpu_kernels/layer.c`."""

import ctypes
from typing import Any

import torch

from kvtier_workers.cpu_kernels.build import compiled_kernels, fields
from kvtier_workers.cpu_kernels.linear import CompiledProduct, Linear


class _Layer(ctypes.Structure):
    _fields_ = (
        *fields(Linear, "qkv out gate_and_up down"),
        *fields(ctypes.c_void_p, "before_attention before_mlp query_norm key_norm"),
        *fields(ctypes.c_int64, "index heads"),
        ("epsilon", ctypes.c_float),
    )


class _Step(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "pool slots positions cos sin normed qkv gate_and_up gated"),
        *fields(ctypes.c_int64, "layers kv_heads block_size dim threads"),
    )


def _describe(module: Any, config: Any) -> _Layer:
    attention, mlp = module.self_attn, module.mlp
    parts = (attention.q_proj, attention.o_proj, mlp.gate_proj, mlp.down_proj)
    head_norms = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
    norms = (module.input_layernorm, module.post_attention_layernorm, *head_norms)
    return _Layer(
        *(part.linears.product.struct for part in parts),
        *(norm and norm.weight.data_ptr() for norm in norms),
        *(attention.layer_idx, config.num_attention_heads, config.rms_norm_eps),
    )


class CompiledLayers:
    def __init__(self, base: Any, pool: torch.Tensor) -> None:
        kernels = compiled_kernels()
        assert kernels
        self._kernels, self._pool = kernels, pool
        self._base = base  # it owns the memory that the layers point to
        self._layers = [_describe(module, base.config) for module in base.layers]
        shape = (
            len(self._layers),
            2,
            base.config.num_key_value_heads,
            pool.shape[4],
            base.layers[0].self_attn.head_dim,
        )
        if pool.shape[1:] != shape or pool.dtype != torch.float32 or not pool.is_contiguous():
            raise ValueError(f"the model needs a contiguous float32 pool with blocks of {shape}")

    @staticmethod
    def fits(base: Any) -> bool:
        return isinstance(base.layers[0].mlp.down_proj.linears.product, CompiledProduct)

    def begin(self, slots: list[int], positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        first, (blocks, layers, _, kv_heads, block_size, dim) = self._layers[0], self._pool.shape
        if min(slots) < 0 or max(slots) >= blocks or cos.shape != (len(slots), dim):
            raise ValueError(f"a step's slots or angles do not fit a pool of {tuple(self._pool.shape)}")
        widths = (first.qkv.inputs, first.qkv.outputs, first.gate_and_up.outputs, first.down.inputs)
        normed, qkv, gate_and_up, gated = (cos.new_empty(len(slots), width) for width in widths)
        inputs = (self._pool, torch.tensor(slots), positions, cos.contiguous(), sin.contiguous())
        self._tensors = (*inputs, normed, qkv, gate_and_up, gated)
        addresses = (tensor.data_ptr() for tensor in self._tensors)
        self._step = _Step(*addresses, layers, kv_heads, block_size, dim, torch.get_num_threads())
        self._tokens = len(slots)
        self._queries = qkv.view(len(slots), -1, dim)[:, : first.heads]

    def store(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        self._kernels.store(ctypes.byref(self._layers[layer]), ctypes.byref(self._step), x.data_ptr(), self._rows(x))
        return self._queries

    def finish(self, layer: int, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        attended = attended.contiguous()
        structs = ctypes.byref(self._layers[layer]), ctypes.byref(self._step)
        self._kernels.finish(*structs, x.data_ptr(), attended.data_ptr(), self._rows(x))
        return x

    def _rows(self, x: torch.Tensor) -> int:
        if (rows := x.shape[0]) > self._tokens:
            raise ValueError(f"{rows} rows do not fit a step of {self._tokens} tokens")
        return rows
