"""The forward pass of the Llama-like models on packed fp32 weights, in fewer calls than transformers makes.

On CPU each call is paid for in full, with caches that the last matrix has just emptied.
The modules, and so the weights and options, are still transformers'.
"""

from typing import Any

import torch
from torch.nn.functional import rms_norm, silu

from kvtier_workers.attention.plugin import PagedStep
from kvtier_workers.engine.cpu_weights import PackedLinears, PackedPart

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


class _Norm:
    def __init__(self, module: Any) -> None:
        self._arguments = (module.weight.shape, module.weight.data, module.variance_epsilon)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, *self._arguments)


class _Layer:
    def __init__(self, module: Any, config: Any) -> None:
        attention, mlp = module.self_attn, module.mlp
        self._index, self._scale = attention.layer_idx, attention.scaling
        self._window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._head_dim = attention.head_dim
        self._before_attention, self._before_mlp = _Norm(module.input_layernorm), _Norm(module.post_attention_layernorm)
        self._head_norms = [_Norm(attention.q_norm), _Norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        self._qkv: PackedLinears = attention.q_proj.linears
        self._out: PackedLinears = attention.o_proj.linears
        self._gate_and_up: PackedLinears = mlp.gate_proj.linears
        self._down: PackedLinears = mlp.down_proj.linears

    def store(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, step: PagedStep) -> torch.Tensor:
        """Write the tokens' keys and values to the pool, and return their queries."""
        heads = self._qkv(self._before_attention(x)).view(len(x), -1, self._head_dim)
        query, key_and_value = heads.split_with_sizes((self._heads, 2 * self._kv_heads), 1)
        if self._head_norms:
            for norm, part in zip(self._head_norms, (query, key_and_value[:, : self._kv_heads]), strict=True):
                part.copy_(norm(part))
        rotated = heads.narrow(1, 0, self._heads + self._kv_heads)
        swapped = rotated.roll(self._head_dim // 2, 2)
        rotated.mul_(cos).addcmul_(swapped, sin)
        step.write_pairs(self._index, key_and_value.unflatten(1, (2, -1)))
        return query

    def attend(self, query: torch.Tensor, step: PagedStep) -> torch.Tensor:
        return step.attend(query, self._index, self._scale, self._window).flatten(1)

    def finish(self, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        x = self._out(attended).add_(x)
        gate, up = self._gate_and_up(self._before_mlp(x)).chunk(2, 1)
        return self._down(silu(gate).mul_(up)).add_(x)


class CpuPass:
    def __init__(self, network: Any) -> None:
        self._base = base = network.base_model
        self._layers = [_Layer(layer, network.config) for layer in base.layers]
        self._norm = _Norm(base.norm)

    @staticmethod
    def fits(network: Any) -> bool:
        config = network.config
        return (
            config.model_type in _MODEL_TYPES
            and config.hidden_act == "silu"
            and isinstance(network.base_model.layers[0].mlp.down_proj, PackedPart)
        )

    def __call__(self, token_ids: torch.Tensor, step: PagedStep, rows: list[int]) -> torch.Tensor:
        """The input of the output layer, for those rows. Of the last layer, the others need only keys and values."""
        x = self._base.embed_tokens(token_ids)
        cos, sin = (angles.transpose(0, 1) for angles in self._base.rotary_emb(x, step.positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()
        *layers, last = self._layers
        for layer in layers:
            x = layer.finish(x, layer.attend(layer.store(x, cos, sin, step), step))
        query = last.store(x, cos, sin, step)
        return self._norm(last.finish(x[rows], last.attend(query, step)[rows])) if rows else x[:0]
