"""`kvtier worker --engine vllm -- VLLM_ARGS`: which side has the say on each setting. Imports no vLLM."""

import argparse
import re
from typing import Any

from pydantic import ValidationError

from kvtier.config.yamlfile import first_problem
from kvtier.core.errors import SetupError, quoted
from kvtier_workers.settings import WorkerSettings

_MAX_RUNNING = 256
# vLLM's flags that are settings of the worker too. They may stand on either side of the `--`.
_SHARED = {
    "--model": "model",
    "--revision": "revision",
    "--served-model-name": "served_model_name",
    "--block-size": "block_size",
    "--max-num-seqs": "max_running",
}
_OWN_ENGINE = {
    "device": "set CUDA_VISIBLE_DEVICES",
    "context_length": "give vLLM --max-model-len",
    "cuda_graphs": "give vLLM --enforce-eager",
    "threads": "set OMP_NUM_THREADS",
    "max_batch_tokens": "give vLLM --max-num-batched-tokens",
}
_REFUSED = {
    "--config": "give vLLM's settings as flags",
    "--kv-transfer-config": "the worker sets up its own connector",
    "--kv-offloading-size": "use --host-cache",
    "--kv-events-config": "the events carry tenants' tokens and salts, and routers need none of them",
    "--ec-transfer-config": "a purge could not reach the embeddings that it stores",
    "--lora-modules": "use --adapters",
    "--chat-template": "give it to the worker, before the `--`",
    "--tokenizer": "routers take the tokenizer from the model's folder; put it there",
    "--api-key": "routers check callers' keys; see --tenants",
    "--skip-tokenizer-init": "structured output needs the tokenizer",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise SetupError(f"in vLLM's arguments: {message}")


def resolve(settings: WorkerSettings) -> WorkerSettings:
    """With the shared flags moved from `vllm_args` to their settings."""
    for name, advice in _OWN_ENGINE.items():
        if getattr(settings, name) != WorkerSettings.model_fields[name].default:
            raise SetupError(f"--{name.replace('_', '-')} is for kvtier's own engine; with --engine vllm, {advice}")
    words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in settings.vllm_args]
    if words and not words[0].startswith("-"):  # as in `vllm serve MODEL`
        words.insert(0, "--model")
    flags = {re.split("[=.]", word)[0] for word in words}
    for flag in sorted(flags & _REFUSED.keys()):
        raise SetupError(f"vLLM's {flag} cannot be used in a worker: {_REFUSED[flag]}")
    if "--dtype" in flags and settings.dtype != "auto":
        raise SetupError("--dtype is given both to the worker and to vLLM; give it once")
    if settings.device_cache and flags & {"--kv-cache-memory-bytes", "--num-gpu-blocks-override"}:
        raise SetupError("--device-cache and vLLM's arguments both size its pool; give one")
    parser = _Parser(add_help=False, allow_abbrev=False)
    for flag, name in _SHARED.items():
        parser.add_argument(flag, dest=name, nargs="+")
    given, rest = parser.parse_known_args(words)
    values = {"max_running": _MAX_RUNNING} | settings.model_dump(mode="json", exclude_unset=True) | {"vllm_args": rest}
    for flag, name in _SHARED.items():
        if not (value := getattr(given, name)):
            continue
        if len(value) > 1:
            raise SetupError(f"vLLM's {flag} takes one value in a worker, and has {quoted(value)}")
        if name in settings.model_fields_set and str(values[name]) != value[0]:
            raise SetupError(
                f"vLLM's {flag} is {quoted(value[0])}, but the worker has {quoted(values[name])}; give one"
            )
        values[name] = value[0]
    try:
        return WorkerSettings.model_validate(values)
    except ValidationError as error:
        (field, *_), reason = first_problem(error)
        flag = next((flag for flag, name in _SHARED.items() if name == field), f"--{field}")
        raise SetupError(f"{flag}: {reason}") from None
