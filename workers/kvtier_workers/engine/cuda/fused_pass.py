"""The forward pass of the Llama-like models on CUDA, in 10 kernels a layer where transformers launches over 30.

Even in a graph each kernel takes a few microseconds, and a decode step has little more than a hundred for a layer.
The modules, and so the weights and options, are still transformers', whose own pass goes on working.
"""

from typing import Any

import torch
from torch.nn.functional import linear

from kvtier_workers.attention.plugin import AttentionStep
from kvtier_workers.engine.architectures import window_of
from kvtier_workers.engine.cuda.fused_kernels import add_and_norm, gated, rotate_and_store


class _Linears:
    """Linear layers that take the same input, as one product. They are left with views of it, so nothing is doubled."""

    def __init__(self, *modules: Any) -> None:
        self._weight = _join([module.weight for module in modules])
        self._bias = None if modules[0].bias is None else _join([module.bias for module in modules])

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self._weight, self._bias)


def _join(parameters: list[torch.Tensor]) -> torch.Tensor:
    if len(parameters) == 1:
        return parameters[0].data
    joined = torch.cat([parameter.data for parameter in parameters])
    for parameter, part in zip(parameters, joined.split([len(each) for each in parameters]), strict=True):
        parameter.data = part
    torch.cuda.empty_cache()  # else the next one would take a part of this one's old memory, and strand the rest
    return joined


def _norm(module: Any) -> tuple[torch.Tensor, float]:
    return module.weight.data, float(module.variance_epsilon)


def head_norms(attention: Any) -> tuple[torch.Tensor, torch.Tensor, float] | None:
    return (attention.q_norm.weight.data, *_norm(attention.k_norm)) if hasattr(attention, "q_norm") else None


def rotary_angles(base: Any, x: torch.Tensor, step: AttentionStep) -> tuple[torch.Tensor, torch.Tensor]:
    cos, sin = base.rotary_emb(x, step.positions[None])
    return cos[0].contiguous(), sin[0].contiguous()


class _Layer:
    def __init__(self, module: Any, config: Any) -> None:
        attention, mlp = module.self_attn, module.mlp
        self._index, self._scale = attention.layer_idx, attention.scaling
        self._window = window_of(attention, config)
        self._before_attention, self._before_mlp = _norm(module.input_layernorm), _norm(module.post_attention_layernorm)
        self._head_norms = head_norms(attention)
        self._qkv, self._out = (
            _Linears(attention.q_proj, attention.k_proj, attention.v_proj),
            _Linears(attention.o_proj),
        )
        self._gate_and_up, self._down = _Linears(mlp.gate_proj, mlp.up_proj), _Linears(mlp.down_proj)

    def __call__(
        self,
        residual: torch.Tensor,
        update: torch.Tensor,
        angles: tuple[torch.Tensor, torch.Tensor],
        step: AttentionStep,
    ) -> torch.Tensor:
        """The layer's input is `residual + update`. So is its output, with the update that it returns."""
        qkv = self._qkv(add_and_norm(residual, update, *self._before_attention))
        query = rotate_and_store(qkv, angles, self._head_norms, step, self._index)
        update = self._out(step.attend(query, self._index, self._scale, self._window).flatten(1))
        return self._down(gated(self._gate_and_up(add_and_norm(residual, update, *self._before_mlp))))


class FusedPass:
    def __init__(self, network: Any) -> None:
        self._base = base = network.base_model
        self._layers = [_Layer(layer, network.config) for layer in base.layers]
        self._norm = _norm(base.norm)

    def __call__(self, token_ids: torch.Tensor, step: AttentionStep) -> torch.Tensor:
        update = self._base.embed_tokens(token_ids)
        residual, angles = torch.zeros_like(update), rotary_angles(self._base, update, step)
        for layer in self._layers:
            update = layer(residual, update, angles, step)
        return add_and_norm(residual, update, *self._norm)
