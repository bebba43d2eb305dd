"""What a model's layers keep, read from its config: KV for every token, a window of it, or a recurrent state."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from kvtier_tools.layer_mix import LayerMix

_BLOCK_STEP = 16  # vLLM's attention kernels take multiples of it
_LATENT = "kv_lora_rank"
_WINDOWED = "sliding_attention"
_RECURRENT = ("linear_attention", "mamba", "conv", "hybrid")  # a hybrid layer has attention too
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "mlp", "moe")


@dataclass(frozen=True, slots=True)
class ModelLayers:
    mix: LayerMix  # its `state_tokens` is 0 if we do not know this kind of recurrent layer
    token_values: int  # in the KV of one full layer
    is_latent: bool

    @property
    def vllm_block_size(self) -> int | None:
        """vLLM makes a block of attention large enough to hold a recurrent layer's state in its place."""
        return -(-self.mix.state_tokens // _BLOCK_STEP) * _BLOCK_STEP or None


def read_layers(config: Any, value_bytes: int = 2) -> ModelLayers:
    """`config` is transformers' own, of the text model.

    Chunked attention counts as full, since all its blocks are stored. So does a window that holds the whole context.
    """
    types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or []
    layers = config.per_layer_config
    window_tokens = _first(layers[types.index(_WINDOWED) if _WINDOWED in types else 0], "sliding_window")
    if 0 < _first(config, "max_position_embeddings") <= window_tokens:
        window_tokens = 0
    kinds = Counter(types)
    if not kinds:
        kinds[_WINDOWED if window_tokens else "full_attention"] = config.num_hidden_layers
    windowed = kinds[_WINDOWED] if window_tokens else 0
    full = kinds.total() - windowed - sum(kinds[kind] for kind in _WITHOUT_ATTENTION)
    recurrent = sum(kinds[kind] for kind in _RECURRENT)
    full_layer = layers[types.index("full_attention") if "full_attention" in types else 0]
    token_values = _token_values(full_layer)
    state_tokens = -(-_state_bytes(config, value_bytes) // (token_values * value_bytes)) if recurrent else 0
    mix = LayerMix(full, windowed, window_tokens, recurrent, state_tokens)
    return ModelLayers(mix, token_values, bool(_first(full_layer, _LATENT)))


def _token_values(layer: Any) -> int:
    if latent := _first(layer, _LATENT):
        return latent + _first(layer, "qk_rope_head_dim")
    heads = _first(layer, "num_attention_heads") or 1
    head_size = _first(layer, "attention_head_dim", "head_dim") or layer.hidden_size // heads
    return int(2 * (_first(layer, "num_key_value_heads") or heads) * head_size)


def _state_bytes(config: Any, value_bytes: int) -> int:
    """A convolution's last inputs and a matrix for each head, for Gated DeltaNet and for Mamba."""
    if heads := _first(config, "linear_num_value_heads"):
        width, matrix = heads * config.linear_value_head_dim, config.linear_key_head_dim
        inputs = width + 2 * config.linear_num_key_heads * matrix
    elif matrix := _first(config, "ssm_state_size", "mamba_d_state"):
        width = _first(config, "mamba_num_heads") * _first(config, "mamba_head_dim")
        width = width or _first(config, "mamba_d_ssm") or config.mamba_expand * config.hidden_size
        inputs = width + 2 * _first(config, "n_groups", "mamba_n_groups", "mamba_ngroups") * matrix
    else:
        return 0
    kernel = _first(config, "linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv")
    is_wide = "float32" in (getattr(config, "mamba_ssm_dtype", None), getattr(config, "mamba_ssm_cache_dtype", None))
    return int(inputs * (kernel - 1) * value_bytes + width * matrix * (4 if is_wide else value_bytes))


def _first(config: Any, *names: str) -> int:
    """Families name one thing differently. 0 if it has none of these."""
    return int(next(filter(None, (getattr(config, name, None) for name in names)), 0))
