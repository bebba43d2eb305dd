"""Which forward pass a worker uses on CUDA: the fused one if its kernels agree with transformers' modules here."""

import functools
import inspect
import logging
from typing import Any

import torch
from transformers.activations import ACT2FN

from kvtier.core.errors import one_line
from kvtier_workers.attention.batch import Span
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.plugin import Forward, PagedStep, hidden_states
from kvtier_workers.attention.reference import TOLERANCE
from kvtier_workers.engine.architectures import gate_activation
from kvtier_workers.engine.model.loading import Model

log = logging.getLogger(__name__)

_CHECKED_TOKENS = 37
_FUSED_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "gpt_oss", "phi3")
_FUSED_ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


def choose_pass(model: Model, device: torch.device) -> Forward | None:
    """None leaves the pass to the runner."""
    return checked_fused_pass(model, device) if device.type == "cuda" else None


def plain_pass(model: Model) -> Forward:
    return functools.partial(hidden_states, model.network)


def checked_fused_pass(model: Model, device: torch.device) -> Forward | None:
    """None for a model that it does not fit, or after one log line if its kernels fail."""
    config, tolerance = model.network.config, TOLERANCE[model.layout.dtype]
    if config.model_type not in _FUSED_TYPES or gate_activation(config) not in _FUSED_ACTIVATIONS:
        return None
    try:
        from kvtier_workers.engine.cuda.fused_pass import FusedPass

        if (error := worst_kernel_error(model, device)) <= tolerance:
            return FusedPass(model.network)
        problem = f"they differ from transformers by {error:.3g}, above {tolerance}"
    except Exception as error:  # a missing package or C compiler, a compile error, no memory to join weights
        problem = f"{type(error).__name__}: {one_line(error)[:500]}"
    log.error("THE FUSED KERNELS FAILED THEIR CHECK (%s). Using transformers' layers: right, but slower.", problem)
    return None


@torch.inference_mode()
def worst_kernel_error(model: Model, device: torch.device) -> float:
    """The largest difference in a row, relative to its norm, from the first layer's modules on random input.

    Whole passes are not compared: over many layers, bf16's rounding alone can pass any tolerance that finds faults.
    """
    from kvtier_workers.engine.cuda.fused_kernels import add_and_norm, gated, rotate_and_store
    from kvtier_workers.engine.cuda.fused_pass import head_norms, norm_of, rotary_angles, rotary_kind

    base, layout, generator = model.network.base_model, model.layout, torch.Generator().manual_seed(0)
    norm, attention, activation = base.layers[0].input_layernorm, base.layers[0].self_attn, gate_activation(base.config)
    family: Any = inspect.getmodule(base)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(_CHECKED_TOKENS, *shape, generator=generator).to(device, layout.dtype)

    residual, update = random(len(norm.weight)), random(len(norm.weight))
    gate_and_up = random(2, base.config.intermediate_size)
    total = residual + update
    pairs = [
        (add_and_norm(residual, update, *norm_of(norm)), norm(total)),
        (residual, total),
        (gated(gate_and_up.flatten(1), activation), ACT2FN[activation](gate_and_up[:, 0]) * gate_and_up[:, 1]),
    ]
    if hasattr(base.layers[0], "post_feedforward_layernorm"):
        pairs.append((add_and_norm(update, None, *norm_of(norm)), norm(update)))

    slots = list(range(-(-_CHECKED_TOKENS // layout.block_size), 0, -1))
    pools = torch.ones(2, len(slots) + 1, 2, *layout.block_shape[1:], dtype=layout.dtype, device=device)
    ours, theirs = (
        PagedStep(pool, [Span(0, _CHECKED_TOKENS, slots)], model.heads, gathered_attention) for pool in pools
    )
    qkv = random(model.heads + 2 * layout.kv_heads, layout.head_dim)
    query, key, value = qkv.transpose(0, 1)[None].split((model.heads, layout.kv_heads, layout.kv_heads), 1)
    if norms := head_norms(attention):
        query, key = attention.q_norm(query), attention.k_norm(key)
    kind = rotary_kind(attention)
    query, key = family.apply_rotary_pos_emb(query, key, *base.rotary_emb(qkv, theirs.positions[None], *kind))
    theirs.write(1, key, value)
    found = rotate_and_store(qkv.flatten(1), rotary_angles(base, qkv, ours, kind), norms, ours, 1)
    pairs += [(found, query[0].transpose(0, 1)), (ours.pool, theirs.pool)]
    errors = [(a.float() - b.float()).norm(dim=-1) / b.float().norm(dim=-1).clamp(min=1e-6) for a, b in pairs]
    return float(torch.stack([error.max() for error in errors]).max())
