"""The layers of `CpuPass` in torch's operators, for a machine without a C compiler."""

from typing import Any

import torch
from torch.nn.functional import rms_norm, silu

from kvtier_workers.attention.plugin import by_token
from kvtier_workers.engine.cpu.weights import Product


class Norm:
    def __init__(self, module: Any) -> None:
        self._arguments = (module.weight.shape, module.weight.data, module.variance_epsilon)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, *self._arguments)


class _Layer:
    def __init__(self, module: Any) -> None:
        attention, mlp = module.self_attn, module.mlp
        self.before_attention, self.before_mlp = Norm(module.input_layernorm), Norm(module.post_attention_layernorm)
        self.head_norms = [Norm(attention.q_norm), Norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        self.qkv: Product = attention.q_proj.linears.product
        self.out: Product = attention.o_proj.linears.product
        self.gate_and_up: Product = mlp.gate_proj.linears.product
        self.down: Product = mlp.down_proj.linears.product


class TorchLayers:
    def __init__(self, base: Any, pool: torch.Tensor) -> None:
        self._layers = [_Layer(module) for module in base.layers]
        self._by_token = by_token(pool)
        self._heads = base.config.num_attention_heads
        self._kv_heads, self._block_size, self._head_dim = pool.shape[3:]

    def begin(self, slots: list[int], positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        self._places = (torch.tensor(slots), positions % self._block_size)
        self._cos, self._sin = cos[:, None], sin[:, None].clone()
        self._sin[..., : self._head_dim // 2].neg_()

    def store(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        parts = self._layers[layer]
        heads = parts.qkv(parts.before_attention(x)).view(len(x), -1, self._head_dim)
        query, key_and_value = heads.split_with_sizes((self._heads, 2 * self._kv_heads), 1)
        if parts.head_norms:
            for norm, part in zip(parts.head_norms, (query, key_and_value[:, : self._kv_heads]), strict=True):
                part.copy_(norm(part))
        rotated = heads.narrow(1, 0, self._heads + self._kv_heads)
        swapped = rotated.roll(self._head_dim // 2, 2)
        rotated.mul_(self._cos).addcmul_(swapped, self._sin)
        self._by_token[layer].index_put_(self._places, key_and_value.unflatten(1, (2, -1)))
        return query

    def finish(self, layer: int, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        parts = self._layers[layer]
        x = parts.out(attended.flatten(1)).add_(x)
        gate, up = parts.gate_and_up(parts.before_mlp(x)).chunk(2, 1)
        return parts.down(silu(gate).mul_(up)).add_(x)
