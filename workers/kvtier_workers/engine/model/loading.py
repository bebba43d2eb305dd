"""Loading a checkpoint: weights, adapters, fingerprint, and the tokenizer that routers get from us."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from kvtier.core.errors import SetupError
from kvtier_workers import checkpoint, generation_config, model_support
from kvtier_workers.attention.batch import KvLayout, dtype_name
from kvtier_workers.attention.layer_groups import ONE_GROUP, LayerGroups
from kvtier_workers.attention.plugin import ATTENTION_NAME
from kvtier_workers.engine import architectures
from kvtier_workers.engine.cpu.weights import prepare_for_cpu
from kvtier_workers.engine.model import random_weights
from kvtier_workers.engine.model.adapters import Adapter, load_adapter
from kvtier_workers.engine.model.tokenizer import export_tokenizer, load_tokenizer
from kvtier_workers.random_model import is_random
from kvtier_workers.templates import Templates

log = logging.getLogger(__name__)

# Where a multimodal checkpoint has its text model's weights, in transformers' older and newer names.
_TEXT_WEIGHTS = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^model\.language_model\.": "model.",
}


@dataclass(frozen=True)
class Model:
    network: Any
    adapters: dict[str, Adapter]  # by name
    fingerprint: bytes
    layout: KvLayout  # of a block with every layer
    heads: int
    has_sinks: bool
    vocab_size: int
    context_tokens: int
    eos_token_ids: frozenset[int]
    pair_cost: float  # the arithmetic of one query-key pair, as a share of one token's other work
    tokenizer_json: str
    special_tokens: dict[str, str]
    templates: Templates
    sampling_defaults: dict[str, float]
    groups: LayerGroups = ONE_GROUP
    only_window: int | None = None  # in tokens, if every layer has it and the context is longer

    def groups_in(self, pool: torch.Tensor) -> LayerGroups:
        """A pool of blocks with every layer takes one table a sequence."""
        return ONE_GROUP if pool.shape[1] == self.layout.layers else self.groups


def load_model(
    folder: Path,
    dtype: torch.dtype,
    device: torch.device,
    block_size: int,
    digest_memo: Path,
    adapter_folders: dict[str, Path] | None = None,
    context_length: int | None = None,
) -> Model:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with checkpoint.reading("config", folder):
        model_support.check_support(saved := checkpoint.read_object(folder / "config.json"))
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = architectures.served_config(whole, context_length)
    if dtype == torch.float16 and model_support.overflows_in_float16(saved):
        raise SetupError("this model's activations overflow in float16; give --dtype bfloat16 or float32")
    options = architectures.effective_config(config)
    context_tokens = context_length or architectures.context_tokens(config)
    if not context_length and context_tokens < (longest := architectures.longest_context(config)):
        log.info(
            "the context is %d tokens; --context-length raises it to at most %d, with the model's factors for long "
            "prompts, which cost short ones some quality", context_tokens, longest,
        )  # fmt: skip
    tokenizer = export_tokenizer(load_tokenizer(folder), folder)
    sampling_defaults = generation_config.sampling_defaults(folder)
    eos_token_ids = generation_config.end_token_ids(folder, tokenizer.eos_token_id, config.vocab_size)
    with checkpoint.reading("weights", folder):
        files = [] if is_random(folder) else checkpoint.weight_files(folder)
        states = [checkpoint.file_state(file) for file in files]
        if is_random(folder):
            digests = [random_weights.weights_digest(device)]
            network = random_weights.random_network(folder, dtype, device, ATTENTION_NAME)
        else:
            digests = checkpoint.weight_digests(files, digest_memo)
            network = _load_network(
                folder, config, dtype, _TEXT_WEIGHTS if whole.model_type != config.model_type else None
            )
        pair_cost = architectures.pair_cost(config, architectures.active_weights(network))
        adapters = {name: load_adapter(name, path, network, device) for name, path in (adapter_folders or {}).items()}
        if device.type == "cpu":
            prepare_for_cpu(network)
        else:
            network.to(device)
        if states != [checkpoint.file_state(file) for file in files]:
            raise SetupError(f"the weights in {folder} changed while they were read; start again")
    heads, head_dim = config.num_attention_heads, architectures.head_dim(config)
    kv_heads = options.get("num_key_value_heads", heads)
    window = architectures.only_window(config)
    return Model(
        network=network,
        adapters=adapters,
        fingerprint=architectures.fingerprint(digests, options, dtype_name(dtype)),
        layout=KvLayout(config.num_hidden_layers, kv_heads, block_size, head_dim, dtype),
        groups=layer_groups(config),
        only_window=window if window and window < context_tokens else None,
        heads=heads,
        has_sinks=architectures.has_sinks(config),
        vocab_size=config.vocab_size,
        context_tokens=context_tokens,
        eos_token_ids=eos_token_ids,
        pair_cost=pair_cost,
        tokenizer_json=tokenizer.json,
        special_tokens=tokenizer.special_tokens,
        templates=tokenizer.templates,
        sampling_defaults=sampling_defaults,
    )


def _load_network(folder: Path, config: Any, dtype: torch.dtype, renames: dict[str, str] | None) -> Any:
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        key_mapping=renames,
        generation_config=transformers.GenerationConfig(),  # it would refuse files that only `generate` cannot use
        dtype=dtype,
        attn_implementation=ATTENTION_NAME,
        experts_implementation="eager",  # it takes any shape; on CUDA our kernel replaces it
        use_safetensors=True,
        use_kernels=False,  # else it may fetch code from the hub
        output_loading_info=True,
    )
    network, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers fills these at random, under an unchanged fingerprint
        raise SetupError(f"the weights in {folder} lack {missing[0]}, and {len(missing) - 1} more")
    if architectures.has_longrope(config):
        network.base_model.rotary_emb.rope_type = "default"  # else it would look for the batch's length in each step
    return network.eval().requires_grad_(False)


def layer_groups(config: Any) -> LayerGroups:
    """Qwen's windows share a page with its full layers, for that is the format of the stores that hold them."""
    return ONE_GROUP if config.model_type in ("qwen2", "qwen3") else LayerGroups.of(architectures.layer_windows(config))
