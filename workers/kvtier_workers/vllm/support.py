"""The set-ups whose KV we can store rightly. Any other is refused at the start."""

from typing import Any

from kvtier.core.errors import SetupError, quoted
from kvtier_workers.vllm import drafts
from kvtier_workers.vllm.messages import WORKER_SCHEDULERS

_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "runai_streamer")
_SPECS = ("FullAttentionSpec", "AttentionSpec", "MLAAttentionSpec")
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
    if model.runner_type != "generate" or model.is_encoder_decoder or getattr(model, "is_diffusion", False):
        raise refusal("this model", "it is no causal, decoder-only language model")
    if model.is_hybrid or model.is_attention_free:
        raise refusal("this model", "it has layers with a recurrent state, such as Mamba")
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


def _may_forbid_reuse(config: Any) -> bool:
    """Whether it can have been vLLM, and not its user, that turned prefix caching off."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    return config.model_config.architecture in MODELS_CONFIG_MAP or not config.scheduler_config.enable_chunked_prefill


def check_manager(manager: Any) -> None:
    kinds = [type(one).__name__ for one in manager.coordinator.single_type_managers]
    if kinds != ["FullAttentionManager"]:
        advice = "every layer must keep the KV of all its tokens; --disable-sliding-window may help"
        raise refusal(f"this model's KV, which vLLM keeps in {', '.join(kinds) or 'no cache'}", advice)
    if manager.block_pool.hash_block_size != manager.coordinator.single_type_managers[0].block_size:
        raise refusal("prefixes that end inside a block", "leave vLLM's unit of matching at its block size")


def layer_specs(kv_cache_config: Any) -> dict[str, Any]:
    """For each layer with KV of its own, how vLLM lays that out."""
    if len(kv_cache_config.kv_cache_groups) != 1:
        raise refusal("this model's KV", f"vLLM keeps it in {len(kv_cache_config.kv_cache_groups)} groups, not in one")
    (group,) = kv_cache_config.kv_cache_groups
    shared = getattr(group, "kv_cache_spec", group)  # until 0.32, unless its layers differ
    specs = getattr(shared, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, shared)
    for name, spec in specs.items():
        if type(spec).__name__ not in _SPECS or getattr(spec, "non_causal", False) or spec.tokens_per_state != 1:
            raise refusal(f"the layer {name}", f"its {type(spec).__name__} is not causal attention over every token")
    return dict(specs)
