"""Loading a checkpoint: weights, adapters, fingerprint, and the tokenizer that routers get from us."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from kvtier.core.errors import SetupError
from kvtier_workers import checkpoint, generation_config
from kvtier_workers.attention.batch import KvLayout, dtype_name
from kvtier_workers.attention.plugin import ATTENTION_NAME
from kvtier_workers.engine import architectures
from kvtier_workers.engine.cpu.weights import prepare_for_cpu
from kvtier_workers.engine.model import random_weights
from kvtier_workers.engine.model.adapters import Adapter, load_adapter
from kvtier_workers.engine.model.tokenizer import export_tokenizer, load_tokenizer
from kvtier_workers.random_model import is_random
from kvtier_workers.templates import Templates


@dataclass(frozen=True)
class Model:
    network: Any
    adapters: dict[str, Adapter]  # by name
    fingerprint: bytes
    layout: KvLayout
    heads: int
    has_sinks: bool
    vocab_size: int
    context_tokens: int
    eos_token_ids: frozenset[int]
    pair_cost: float  # the arithmetic of one query-key pair, as a share of one token's linear layers
    tokenizer_json: str
    special_tokens: dict[str, str]
    templates: Templates
    sampling_defaults: dict[str, float]


def load_model(
    folder: Path,
    dtype: torch.dtype,
    device: torch.device,
    block_size: int,
    digest_memo: Path,
    adapter_folders: dict[str, Path] | None = None,
) -> Model:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with checkpoint.reading("config", folder):
        architectures.check_model_type(json.loads((folder / "config.json").read_bytes()).get("model_type"))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    options = architectures.effective_config(config)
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
            network = _load_network(folder, config, dtype)
        linear_weights = network.num_parameters(exclude_embeddings=True)
        adapters = {name: load_adapter(name, path, network, device) for name, path in (adapter_folders or {}).items()}
        if device.type == "cpu":
            prepare_for_cpu(network)
        else:
            network.to(device)
        if states != [checkpoint.file_state(file) for file in files]:
            raise SetupError(f"the weights in {folder} changed while they were read; start again")
    heads, head_dim = config.num_attention_heads, architectures.head_dim(config)
    kv_heads = options.get("num_key_value_heads", heads)
    return Model(
        network=network,
        adapters=adapters,
        fingerprint=architectures.fingerprint(digests, options, dtype_name(dtype)),
        layout=KvLayout(config.num_hidden_layers, kv_heads, block_size, head_dim, dtype),
        heads=heads,
        has_sinks=architectures.has_sinks(config),
        vocab_size=config.vocab_size,
        context_tokens=architectures.context_tokens(config),
        eos_token_ids=eos_token_ids,
        pair_cost=2 * config.num_hidden_layers * heads * head_dim / linear_weights,
        tokenizer_json=tokenizer.json,
        special_tokens=tokenizer.special_tokens,
        templates=tokenizer.templates,
        sampling_defaults=sampling_defaults,
    )


def _load_network(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        generation_config=transformers.GenerationConfig(),  # it would refuse files that only `generate` cannot use
        dtype=dtype,
        attn_implementation=ATTENTION_NAME,
        experts_implementation="eager",
        use_safetensors=True,
        use_kernels=False,  # else it may fetch code from the hub
        output_loading_info=True,
    )
    network, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers fills these at random, under an unchanged fingerprint
        raise SetupError(f"the weights in {folder} lack {missing[0]}, and {len(missing) - 1} more")
    return network.eval().requires_grad_(False)
