"""A model's shape, without its weights: built in, or from a config.json."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier_tools.layer_mix import LayerMix
from kvtier_tools.model_config import read_layers
from kvtier_workers.attention.batch import KvLayout
from kvtier_workers.attention.plugin import ATTENTION_NAME
from kvtier_workers.engine import architectures
from kvtier_workers.random_model import PREFIX, SHAPES, shape_folder

SAMPLE_VOCAB_SIZE = 256


@dataclass(frozen=True)
class ModelShape:
    name: str
    config: Any
    layout: KvLayout
    heads: int
    context_tokens: int
    layer_weights: int  # those of one layer that a token meets
    stored_layer_weights: int  # with all its experts
    output_weights: int

    @property
    def token_bytes(self) -> int:
        return self.layout.block_bytes // self.layout.block_size


@dataclass(frozen=True)
class CachedModel:
    """What the tiers hold of a model, whichever engine runs it."""

    name: str
    mix: LayerMix
    token_bytes: int  # if every layer had full attention
    page: KvLayout
    context_tokens: int
    shape: ModelShape | None  # None if only vLLM runs it


def find_cached_model(name: str, block_size: int, dtype: torch.dtype) -> CachedModel:
    """`block_size` is raised as vLLM would raise it."""
    with _reading_config(name):
        config = (whole := _config(name)).get_text_config()
        layers, context_tokens = read_layers(config, dtype.itemsize), architectures.context_tokens(config)
        mix, shape = layers.mix, None
        if _is_ours(whole) or not (_is_decoder(config) and (mix.full or (mix.window and not mix.state))):
            shape = find_shape(name, block_size, dtype)
            context_tokens = shape.context_tokens
    block_size = max(block_size, layers.vllm_block_size or 0)
    if mix.state and not mix.state_tokens:
        mix = replace(mix, state_tokens=block_size)
    page = shape.layout if shape else KvLayout(mix.count, 1, block_size, layers.token_values // 2, dtype)
    token_bytes = mix.count * layers.token_values * dtype.itemsize
    return CachedModel(name, mix, token_bytes, replace(page, layers=mix.full or mix.window), context_tokens, shape)


def _is_ours(config: Any) -> bool:
    try:
        architectures.effective_config(architectures.served_config(config))
    except SetupError:
        return False
    return True


def _is_decoder(config: Any) -> bool:
    """transformers has a causal class even for BERT, so a checkpoint's own class or its KV heads must say so."""
    is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ())
    return not config.is_encoder_decoder and (is_causal or hasattr(config.per_layer_config[0], "num_key_value_heads"))


def find_shape(name: str, block_size: int, dtype: torch.dtype) -> ModelShape:
    """Refuses a model that our own engine would refuse."""
    with _reading_config(name):
        config = architectures.served_config(_config(name))
        options = architectures.effective_config(config)
        heads, head_dim = config.num_attention_heads, architectures.head_dim(config)
        kv_heads = options.get("num_key_value_heads", heads)
        layout = KvLayout(config.num_hidden_layers, kv_heads, block_size, head_dim, dtype)
        one, two = (random_network(config, layers, dtype, torch.device("meta")) for layers in (1, 2))
    if min(layout.block_shape) < 1 or architectures.context_tokens(config) < 4:
        raise SetupError(f"the config of --model {quoted(name)} has no layers, heads or context")
    output_weights = config.vocab_size * config.hidden_size
    active, stored = (count(two) - count(one) for count in (architectures.active_weights, type(one).num_parameters))
    return ModelShape(name, config, layout, heads, architectures.context_tokens(config), active, stored, output_weights)


@contextlib.contextmanager
def _reading_config(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # transformers reports a broken or missing config in many ways
        reason = one_line(str(error).strip().partition("\n")[0])[:200]
        raise SetupError(
            f"cannot read the config of --model {quoted(name)} ({reason}); "
            f"give {', '.join(SHAPES)}, a folder with a config.json, or a hub name"
        ) from None


def _config(name: str) -> Any:
    if name.startswith(PREFIX) or name.lower() in SHAPES:
        return transformers.AutoConfig.from_pretrained(shape_folder(name))
    folder = Path(name).expanduser() if name.startswith("~/") else Path(name)
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise SetupError(f"the model folder {folder} has no config.json")
    if not folder.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1 or folder.exists()):
        raise SetupError(f"--model {quoted(name)} is not a folder")
    return transformers.AutoConfig.from_pretrained(folder if folder.is_dir() else name, trust_remote_code=False)


def random_network(config: Any, layers: int, dtype: torch.dtype, device: torch.device) -> Any:
    """The model's first layers with random weights, and a vocabulary too small to count.

    Of mixed layers, they are those with full attention.
    """
    config = copy.deepcopy(config)
    config.num_hidden_layers, config.vocab_size = layers, SAMPLE_VOCAB_SIZE
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    if getattr(config, "layer_types", None):
        config.layer_types = ["full_attention"] * layers
    with device:
        network = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=ATTENTION_NAME, experts_implementation="eager"
        )
    return network.eval().requires_grad_(False)
