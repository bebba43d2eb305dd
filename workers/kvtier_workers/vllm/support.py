"""The set-ups whose KV we can store rightly. Any other is refused at the start."""

import copy
from typing import Any, Literal

from kvtier.core.errors import SetupError, quoted
from kvtier_workers.vllm import drafts
from kvtier_workers.vllm.messages import WORKER_SCHEDULERS

Kind = Literal["full", "window", "chunks", "state", "scratch"]

_KINDS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunks",
    "MambaManager": "state",
}
_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "runai_streamer")
_NOT_KV = ("HiddenStateCacheSpec", "CrossAttentionSpec", "EncoderOnlyAttentionSpec")
_PARALLELISMS = {
    "decode_context_parallel_size": "use --tensor-parallel-size",
    "prefill_context_parallel_size": "use --tensor-parallel-size",
    "nnodes": "all shards must be on the machine that has the host pool",
}


def refusal(what: str, why: str) -> SetupError:
    return SetupError(f"kvtier cannot cache {what}: {why}")


def check_config(config: Any) -> None:
    """What is known before the model is loaded."""
    model = config.model_config
    for name, advice in _PARALLELISMS.items():
        if (size := getattr(config.parallel_config, name, 1)) > 1:
            raise refusal(f"with --{name.replace('_', '-')} {size}", advice)
    is_causal = getattr(model.hf_text_config, "is_causal", True) and not getattr(model, "is_diffusion", False)
    if model.runner_type != "generate" or model.is_encoder_decoder or not is_causal:
        raise refusal("this model", "it is no causal, decoder-only language model")
    _check_layers(config)
    if (scheduler := config.scheduler_config.scheduler_cls) and scheduler not in WORKER_SCHEDULERS:
        raise refusal(f"under the scheduler {quoted(scheduler)}", "it may have rules of its own for what can be reused")
    if not config.cache_config.enable_prefix_caching and _may_forbid_reuse(config):
        raise refusal(
            "this model with vLLM's prefix caching off", "vLLM turns that off where KV depends on later tokens"
        )
    if (draft := config.speculative_config) and draft.method not in drafts.METHODS:
        advice = f"what its KV depends on is not known; use one of {', '.join(drafts.METHODS)}"
        raise refusal(f"with the speculative method {quoted(draft.method)}", advice)
    if model.enable_sleep_mode or config.weight_transfer_config:
        raise refusal("with sleep mode or weight transfer", "the weights could change under the stored keys")
    if getattr(config.cache_config, "calculate_kv_scales", False):
        raise refusal("with --calculate-kv-scales", "the scales would differ after a restart")
    if model.model_weights or config.load_config.load_format not in (*_LOAD_FORMATS, "dummy"):
        source = model.model_weights or config.load_config.load_format
        raise refusal(f"weights from {quoted(source)}", "keys cover their content, so give a folder or a hub name")


def _check_layers(config: Any) -> None:
    model, alone = config.model_config, "serve it with vLLM alone"
    if model.is_attention_free:
        raise refusal("a model without attention layers", alone)
    if model.is_hybrid and not config.cache_config.enable_prefix_caching:
        why = "vLLM keeps no snapshots of them then; give --enable-prefix-caching"
        raise refusal("recurrent layers with vLLM's prefix caching off", why)
    if getattr(model, "rswa_window", None):
        raise refusal(
            "reference sliding windows", f"an answer's KV is not that of the same tokens in a prompt; {alone}"
        )
    if getattr(model.hf_text_config, "param_sink_number", 0):
        raise refusal("attention with learnt sink tokens", f"vLLM keeps those in its pool; {alone}")
    if getattr(config.attention_config, "hisparse_config", None):
        raise refusal("with HiSparse", "it keeps KV in a host pool of its own; turn it off")


def _may_forbid_reuse(config: Any) -> bool:
    """Whether it can have been vLLM, and not its user, that turned prefix caching off."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    return config.model_config.architecture in MODELS_CONFIG_MAP or not config.scheduler_config.enable_chunked_prefill


def is_cacheable(group: Any) -> bool:
    """Whether vLLM shares a group's pages between requests. If not, they are a request's scratch."""
    return bool(getattr(group, "kv_cache_spec", group).prefix_cacheable)  # until 0.32, a group has one spec


def layer_specs(kv_cache_config: Any) -> dict[int, dict[str, Any]]:
    """By the number of each group that is stored: how vLLM lays out each of its layers in this rank."""
    groups = enumerate(kv_cache_config.kv_cache_groups)
    return {number: _group_specs(group) for number, group in groups if group.layer_names and is_cacheable(group)}


def _group_specs(group: Any) -> dict[str, Any]:
    shared = getattr(group, "kv_cache_spec", group)  # until 0.32, unless its layers differ
    by_layer = getattr(shared, "kv_cache_specs", {})
    specs = {name: by_layer.get(name, shared) for name in by_layer or group.layer_names if name in group.layer_names}
    for name, spec in specs.items():
        _check_spec(name, spec)
    return specs


def _check_spec(name: str, spec: Any) -> None:
    if type(spec).__name__ in _NOT_KV or getattr(spec, "non_causal", False):
        raise refusal(f"the layer {name}", f"its {type(spec).__name__} does not follow from the tokens before it")


def kind_of(manager_class: type) -> Kind:
    """Of the cacheable layers that vLLM keeps in such a manager."""
    if not (kind := _KINDS.get(name := manager_class.__name__)):
        raise refusal(f"this model's KV, which vLLM keeps in a {name}", "serve it with vLLM alone")
    return kind


def check_built_layers(config: Any) -> None:
    """In a rank whose model is built, and has no weights yet."""
    for name, layer in config.compilation_config.static_forward_context.items():
        try:
            cached = _cached_as(copy.copy(layer), config)  # a few layers note the block size, which is not final yet
        except Exception:  # it has no KV, or cannot say so early. The finished groups are checked too
            continue
        if cached:
            _check_spec(name, cached[0])
            kind_of(cached[1])


def _cached_as(layer: Any, config: Any) -> tuple[Any, type] | None:
    """A layer's spec and the class of its manager, if it has pages of its own that vLLM shares between requests."""
    if getattr(layer, "kv_sharing_target_layer_name", None):
        return None
    if hasattr(layer, "get_kv_cache_config"):
        own = layer.get_kv_cache_config(config)
        return (own.spec, own.manager_cls) if own and own.manager_cls.prefix_cacheable(own.manager_config) else None
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry  # until 0.32

    spec = layer.get_kv_cache_spec(config)
    manager_class = spec and spec.prefix_cacheable and KVCacheSpecRegistry.get_manager_class(spec)
    return (spec, manager_class) if manager_class else None
