"""The forward pass on CUDA, in 10 kernels for a Llama's layer where transformers launches over 30.

Even in a graph each kernel takes a few microseconds, and a decode step has little more than a hundred for a layer.
The modules, and so the weights and options, are still transformers', whose own pass goes on working.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear

from kvtier_workers.attention.plugin import ModelStep
from kvtier_workers.engine.architectures import gate_activation, window_of
from kvtier_workers.engine.cuda.fused_kernels import add_and_norm, gated, rotate_and_store

_Angles = tuple[torch.Tensor, torch.Tensor]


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


def norm_of(module: Any) -> tuple[torch.Tensor, float]:
    """An RMS norm's weight and epsilon."""
    if hasattr(module, "variance_epsilon"):
        return module.weight.data, float(module.variance_epsilon)
    return module.weight.data.float() + 1, float(module.eps)  # Gemma's are stored less one


def head_norms(attention: Any) -> tuple[torch.Tensor, torch.Tensor, float] | None:
    return (norm_of(attention.q_norm)[0], *norm_of(attention.k_norm)) if hasattr(attention, "q_norm") else None


def rotary_kind(attention: Any) -> tuple[str, ...]:
    """The further arguments of `rotary_emb`: Gemma rotates each type of layer in its own way."""
    return (attention.layer_type,) if attention.config.model_type == "gemma3_text" else ()


def rotary_angles(base: Any, x: torch.Tensor, step: ModelStep, kind: tuple[str, ...]) -> _Angles:
    cos, sin = base.rotary_emb(x, step.positions[None], *kind)
    if base.config.model_type == "gpt_oss":  # the others give each angle twice, once for each half
        cos, sin = cos.tile(2), sin.tile(2)
    return cos[0].contiguous(), sin[0].contiguous()


def _linears(parent: Any, joined: str, *apart: str) -> _Linears:
    """Phi's are one layer already."""
    return _Linears(*(getattr(parent, name) for name in ((joined,) if hasattr(parent, joined) else apart)))


def _feed_forward(mlp: Any, activation: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if hasattr(mlp, "experts"):
        route = mlp.router if hasattr(mlp, "router") else mlp.gate

        def mixture(x: torch.Tensor) -> Any:
            _, shares, chosen = route(x)
            return mlp.experts(x, chosen, shares)

        return mixture
    gate_and_up, down = _linears(mlp, "gate_up_proj", "gate_proj", "up_proj"), _Linears(mlp.down_proj)
    return lambda x: down(gated(gate_and_up(x), activation))


class _Layer:
    def __init__(self, module: Any, config: Any) -> None:
        attention = module.self_attn
        self.rotary_kind = rotary_kind(attention)
        self._index, self._scale = attention.layer_idx, attention.scaling
        self._window, self._sinks = window_of(attention, config), getattr(attention, "sinks", None)
        self._head_norms = head_norms(attention)
        self._qkv, self._out = _linears(attention, "qkv_proj", "q_proj", "k_proj", "v_proj"), _Linears(attention.o_proj)
        self._mlp = _feed_forward(module.mlp, gate_activation(config))
        self._before_attention, self._before_mlp = (
            norm_of(module.input_layernorm),
            norm_of(module.post_attention_layernorm),
        )
        self._after_attention = self._after_mlp = None
        if hasattr(module, "pre_feedforward_layernorm"):  # Gemma norms each update too, before it is added
            self._after_attention, self._before_mlp = self._before_mlp, norm_of(module.pre_feedforward_layernorm)
            self._after_mlp = norm_of(module.post_feedforward_layernorm)

    def __call__(self, residual: torch.Tensor, update: torch.Tensor, angles: _Angles, step: ModelStep) -> torch.Tensor:
        """The layer's input is `residual + update`. So is its output, with the update that it returns."""
        qkv = self._qkv(add_and_norm(residual, update, *self._before_attention))
        own, index = step.of_layer(self._index)
        query = rotate_and_store(qkv, angles, self._head_norms, own, index)
        update = self._out(own.attend(query, index, self._scale, self._window, self._sinks).flatten(1))
        if self._after_attention:
            update = add_and_norm(update, None, *self._after_attention)
        update = self._mlp(add_and_norm(residual, update, *self._before_mlp))
        return add_and_norm(update, None, *self._after_mlp) if self._after_mlp else update


class FusedPass:
    def __init__(self, network: Any) -> None:
        self._base = base = network.base_model
        self._layers = [_Layer(layer, network.config) for layer in base.layers]
        self._rotary_kinds = sorted({layer.rotary_kind for layer in self._layers})
        self._norm = norm_of(base.norm)

    def __call__(self, token_ids: torch.Tensor, step: ModelStep) -> torch.Tensor:
        update = self._base.embed_tokens(token_ids)
        residual = torch.zeros_like(update)
        angles = {kind: rotary_angles(self._base, update, step, kind) for kind in self._rotary_kinds}
        for layer in self._layers:
            update = layer(residual, update, angles[layer.rotary_kind], step)
        return add_and_norm(residual, update, *self._norm)
