"""Makes vLLM read a model's folder as kvtier's own engine does: its context, its tokenizer and its end tokens."""

import copy
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import transformers

from kvtier.core.errors import SetupError
from kvtier_workers import generation_config
from kvtier_workers.checkpoint import read_object
from kvtier_workers.engine.architectures import context_tokens
from kvtier_workers.vllm import identity

log = logging.getLogger(__name__)

_AUTO_FIT = -1  # as `--max-model-len`: the longest context that fits the pool


def engine_config(arguments: Any, folder: Path, usage: Any) -> Any:
    """vLLM takes max_position_embeddings for the whole context under YaRN, though its rotary table is longer."""
    asked, longest = arguments.max_model_len, _yarn_context(arguments, folder)
    if not longest or (asked or 0) > longest:
        return arguments.create_engine_config(usage)
    os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    if asked not in (None, _AUTO_FIT):
        return arguments.create_engine_config(usage)
    log.info("YaRN gives the model a context of %d tokens, so vLLM's warning about that length does not apply", longest)
    arguments.max_model_len = longest
    config = arguments.create_engine_config(usage)
    config.model_config.original_max_model_len = _AUTO_FIT  # else vLLM would refuse a pool that holds less
    return config


def _yarn_context(arguments: Any, folder: Path) -> int | None:
    """The context that YaRN gives, if that is more than vLLM finds."""
    if "yarn" not in f"{read_object(folder / 'config.json')}{arguments.hf_overrides}":
        return None  # which saves building the model's config twice
    plain = copy.deepcopy(arguments)
    plain.max_model_len = None
    model = plain.create_model_config()
    if identity.yarn_base_tokens(model) != model.max_model_len:
        return None
    longest = context_tokens(model.hf_text_config)
    return longest if longest > model.max_model_len else None


def use_tokenizer(arguments: Any, tokenizer: Any, model_folder: Path, copy_folder: Path) -> None:
    """vLLM enforces grammars by its own tokenizer, so that must be the one that routers have."""
    is_native_mistral = (model_folder / "tekken.json").is_file() and any(model_folder.glob("consolidated*.safetensors"))
    if arguments.tokenizer_mode != "hf" and (arguments.tokenizer_mode != "auto" or is_native_mistral):
        return  # vLLM does not ask `AutoTokenizer` then
    shutil.rmtree(copy_folder, ignore_errors=True)
    try:
        tokenizer.save_pretrained(copy_folder)
        # vLLM wants a config here. The model's own type could make transformers choose the wrong class again.
        transformers.LlamaConfig().save_pretrained(copy_folder)
    except OSError as error:
        raise SetupError(f"cannot write the tokenizer for vLLM to {copy_folder}: {error.strerror}") from None
    arguments.tokenizer = str(copy_folder)


def add_end_tokens(engine: Any, token_ids: frozenset[int]) -> None:
    """vLLM passes over those of config.json. Given here, they obey `ignore_eos` and `min_tokens` as the others do."""
    fields = engine.input_processor.generation_config_fields
    known = fields.get("eos_token_id")
    fields["eos_token_id"] = sorted(token_ids.union([known] if isinstance(known, int) else known or ()))


def sampling_defaults(model: Any, folder: Path) -> dict[str, float]:
    """For routers, as `--generation-config` and its override say. vLLM applies defaults only in its HTTP server."""
    source, overrides = model.generation_config, model.override_generation_config
    if source not in ("auto", "vllm") and not ((folder := Path(source)) / "generation_config.json").is_file():
        raise SetupError(f"vLLM's --generation-config is {source}, which is no folder with a generation_config.json")
    if unused := sorted(overrides.keys() - generation_config.DEFAULT_KEYS):
        log.warning("these parts of --override-generation-config do nothing in a worker: %s", ", ".join(unused))
    defaults = {} if source == "vllm" else generation_config.sampling_defaults(folder)
    return defaults | generation_config.defaults_in(overrides, "vLLM's --override-generation-config")
