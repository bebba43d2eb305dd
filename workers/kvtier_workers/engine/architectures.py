"""The models and config options that the engine computes rightly, and the fingerprint that they go into.

The lists are fixed rather than read from transformers, whose defaults gain keys between versions: an upgrade of
that library must not change a key.
"""

import copy
import json
from typing import Any

from kvtier.core.errors import SetupError, quoted
from kvtier.core.keys import digest_fields
from kvtier_workers.model_support import check_support

_ROTARY = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "hidden_act", "max_position_embeddings", "rms_norm_eps",
    "tie_word_embeddings", "rope_parameters",
)  # fmt: skip
_QWEN = (*_ROTARY, "sliding_window", "layer_types")
_EXPERTS = ("num_local_experts", "num_experts_per_tok")
_OPTIONS = {
    "llama": (*_ROTARY, "attention_bias", "mlp_bias"),
    "mistral": (*_ROTARY, "sliding_window"),
    "qwen2": _QWEN,
    "qwen3": (*_QWEN, "attention_bias"),
    "qwen3_moe": (
        *_ROTARY, *_EXPERTS, "sliding_window", "attention_bias", "moe_intermediate_size", "norm_topk_prob",
        "decoder_sparse_step", "mlp_only_layers",
    ),
    "mixtral": (*_ROTARY, *_EXPERTS, "sliding_window"),
    "gpt_oss": (*_QWEN, *_EXPERTS, "attention_bias"),
    "gemma3_text": (*_QWEN, "attention_bias", "hidden_activation", "query_pre_attn_scalar"),
    "phi3": (*_ROTARY, "sliding_window"),
    "phi": (*_ROTARY, "layer_norm_eps", "qk_layernorm"),
    "gpt2": (
        "vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "n_inner", "activation_function",
        "layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx", "tie_word_embeddings",
    ),
}  # fmt: skip

# Options that change no logit, or only by way of one above.
_HARMLESS = {
    "_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache", "return_dict",
    "output_attentions", "output_hidden_states", "id2label", "label2id", "problem_type", "initializer_range",
    "bos_token_id", "eos_token_id", "pad_token_id", "attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop",
    "summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout",
    "pretraining_tp", "reorder_and_upcast_attn", "chunk_size_feed_forward", "use_sliding_window", "max_window_layers",
    "output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "_sliding_window_pattern",
    "partial_rotary_factor", "original_max_position_embeddings",
}  # fmt: skip

# Options that transformers reads without declaring them, with the only value that we support.
_UNDECLARED = {
    "quantization_config": None,
    "is_causal": True,
    "transformers_weights": None,
    "sliding_window": None,
    "attention_chunk_size": None,
    "layer_types": None,
    "swiglu_alpha": 1.702,  # older versions of transformers have these two built in
    "swiglu_limit": 7.0,
}

# `dynamic` depends on the length of the batch, so a cached key would differ from a fresh one.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
_LAYER_TYPES = {"full_attention", "sliding_attention"}


def served_config(config: Any, context_length: int | None = None) -> Any:
    """The config of the network that we build: a multimodal checkpoint's text model, with LongRoPE held to one side.

    transformers takes LongRoPE's long factors once a batch passes the trained length, so a cached key could differ from
    a fresh one. Like vLLM, we choose once, by the context that is served. The fingerprint has the factors.
    """
    check_support(config.to_dict())
    served = copy.deepcopy(config)
    if config.model_type == "gemma3":
        served = served.text_config
        served.tie_word_embeddings = config.tie_word_embeddings
    if context_length and context_length > (longest := longest_context(served)):
        raise SetupError(f"--context-length is {context_length}, but the model has at most {longest} tokens")
    if has_longrope(served):
        served.standardize_rope_params()  # an option outside the RoPE's own may override one of them
        rope = served.rope_parameters
        factors = rope["long_factor" if (context_length or 0) > context_tokens(served) else "short_factor"]
        rope.update(short_factor=factors, long_factor=factors)
    return served


def effective_config(config: Any) -> dict[str, Any]:
    """The options that decide the logits. Raises SetupError for any of a served config that we would get wrong."""
    names = _OPTIONS[config.model_type]
    for name, default in (type(config)().to_dict() | _UNDECLARED).items():
        value = getattr(config, name, default)
        if name not in names and name not in _HARMLESS and value != default:
            raise SetupError(f"the model's config sets {name} to {quoted(value)}; only {default} is supported")
    options = {name: getattr(config, name, None) for name in ("model_type", *names)}
    if rope := options.get("rope_parameters"):
        by_layer_type = config.model_type == "gemma3_text"
        options["rope_parameters"] = (
            {kind: _rope(rope[kind]) for kind in _LAYER_TYPES} if by_layer_type else _rope(rope)
        )
    if unknown := set(options.get("layer_types") or ()) - _LAYER_TYPES:
        raise SetupError(f"the model has layers of type {quoted(min(unknown))}, which are not supported")
    if "head_dim" in options:
        options["head_dim"] = head_dim(config)
    return options


def _rope(parameters: dict[str, Any]) -> dict[str, Any]:
    is_fixed = parameters.get("short_factor") == parameters.get("long_factor")
    if parameters.get("rope_type") not in _ROPE_TYPES or (parameters["rope_type"] == "longrope" and not is_fixed):
        raise SetupError(
            f"the model's RoPE scaling is {quoted(parameters.get('rope_type'))}; "
            f"only {', '.join(_ROPE_TYPES)} give the same keys in every batch"
        )
    return {name: value for name, value in parameters.items() if name != "type"}


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def has_longrope(config: Any) -> bool:
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"


def context_tokens(config: Any) -> int:
    """What is served unless the user gives a length. LongRoPE's long factors would cost short prompts quality."""
    if has_longrope(config):
        return int(min(config.rope_parameters["original_max_position_embeddings"], longest_context(config)))
    return longest_context(config)


def longest_context(config: Any) -> int:
    """The longest sequence. Linear and YaRN scaling stretch it; under `llama3` the config's length is the whole."""
    length, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    trained = {"linear": length, "yarn": rope.get("original_max_position_embeddings") or length}
    return int(max(length, trained.get(rope.get("rope_type", ""), 0) * (rope.get("factor") or 1)))


def is_llama_like(config: Any) -> bool:
    """Whether its layers are those that the CPU's own pass computes: RMS norms, rotary attention and a SiLU gate."""
    return config.model_type in ("llama", "mistral", "qwen2", "qwen3") and config.hidden_act == "silu"


def gate_activation(config: Any) -> str:
    return str(config.hidden_activation if config.model_type == "gemma3_text" else config.hidden_act)


def expert_modules(network: Any) -> list[Any]:
    """Each holds the weights of all of one layer's experts."""
    return [module for name, module in network.named_modules() if name.endswith(".experts")]


def active_weights(network: Any) -> int:
    """The weights that one token is multiplied by. Of a layer's experts, it meets only a few."""
    total = int(network.num_parameters(exclude_embeddings=True))
    for module in expert_modules(network):
        experts, weights = len(module.down_proj), sum(each.numel() for each in module.parameters())
        total -= weights // experts * (experts - network.config.num_experts_per_tok)
    return total


def pair_cost(config: Any, weights: int) -> float:
    """The arithmetic of one query-key pair in all layers, as a share of one token's other work."""
    windows, pair = short_windows(config), 2 * config.num_attention_heads * head_dim(config)
    return float(pair * (config.num_hidden_layers - len(windows)) / (weights + pair * sum(windows)))


def short_windows(config: Any) -> list[int]:
    """Those that most of the context lies beyond. Such a layer costs each token the same, wherever it stands."""
    return [window for window in layer_windows(config) if window and 8 * window <= context_tokens(config)]


def has_sinks(config: Any) -> bool:
    return bool(config.model_type == "gpt_oss")


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window in tokens, or None for full attention."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [getattr(config, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]


def only_window(config: Any) -> int | None:
    """The window of a model that has it in every layer."""
    windows = set(layer_windows(config))
    return windows.pop() if len(windows) == 1 else None


def window_of(attention: Any, config: Any) -> int | None:
    """The sliding window of one layer's attention module."""
    return getattr(attention, "sliding_window", getattr(config, "sliding_window", None))


def fingerprint(weight_digests: list[bytes], options: dict[str, Any], dtype: str) -> bytes:
    config = json.dumps(_canonical(options), sort_keys=True, separators=(",", ":"))
    return digest_fields(weights=b"".join(weight_digests), config=config.encode(), dtype=dtype.encode())


def _canonical(value: Any) -> Any:
    """10000 and 10000.0 are one value, and None is the same as absent."""
    if isinstance(value, dict):
        return {name: _canonical(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
