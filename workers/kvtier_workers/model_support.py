"""Which checkpoints our own engine serves, told from config.json alone. Imports no torch."""

from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError, quoted
from kvtier_workers.checkpoint import find_config, find_model, read_object

MODEL_TYPES = (
    "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "gemma3_text", "gpt_oss", "phi", "phi3",
    "gpt2",
)  # fmt: skip
_WITH_VLLM = "serve it with the vLLM engine: `kvtier worker --engine vllm -- MODEL`, behind `kvtier router`"

# How the names of recurrent families start, and those of the options that such layers have in any family.
_RECURRENT_TYPES = (
    "qwen3_next", "qwen3_5", "nemotron_h", "mamba", "falcon_mamba", "jamba", "bamba", "zamba", "lfm2", "falcon_h1",
    "granitemoehybrid", "recurrent_gemma", "rwkv", "xlstm", "kimi_linear",
)  # fmt: skip
_RECURRENT_OPTIONS = ("mamba_", "ssm_", "linear_conv_", "linear_attn_", "hybrid_override_pattern")
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv", "recurrent")


def find_supported_model(model: str, revision: str | None = None) -> Path:
    """As `find_model`, but a model that would be refused is not downloaded first."""
    check_support(read_object(find_config(model, revision)))
    return find_model(model, revision)


def check_support(config: dict[str, Any]) -> None:
    """`config` is the content of config.json."""
    model_type, text = config.get("model_type"), config.get("text_config")
    options = config | text if isinstance(text, dict) else config
    if model_type not in MODEL_TYPES:
        if kind := _foreign_layers(str(model_type), options):
            raise SetupError(
                f"the model's type is {quoted(model_type)}, and kvtier's own engine does not run its {kind}; "
                f"{_WITH_VLLM}"
            )
        raise SetupError(
            f"the model's type is {quoted(model_type)}; the supported types are {', '.join(MODEL_TYPES)}. "
            f"If vLLM knows the model, {_WITH_VLLM}"
        )
    if quantization := config.get("quantization_config") or options.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise SetupError(
            f"the model's weights are quantized (its quantization_config is {quoted(method or quantization)}), which "
            f"kvtier's own engine does not run; give an unquantized checkpoint, or {_WITH_VLLM}"
        )


def overflows_in_float16(config: dict[str, Any]) -> bool:
    """Gemma's activations pass 65,504."""
    return config.get("model_type") in ("gemma3", "gemma3_text")


def _foreign_layers(model_type: str, options: dict[str, Any]) -> str | None:
    layers = options.get("layer_types")
    if (
        model_type.startswith(_RECURRENT_TYPES)
        or any(name.startswith(_RECURRENT_OPTIONS) for name in options)
        or (isinstance(layers, list) and any(kind in _RECURRENT_LAYERS for kind in layers))
    ):
        return "recurrent layers"
    return "latent attention (MLA)" if options.get("kv_lora_rank") else None
