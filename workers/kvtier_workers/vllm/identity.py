"""What names a vLLM's blocks: the model's fingerprint and the storage namespace (docs/internals/formats.md)."""

import hashlib
import json
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError, quoted
from kvtier.core.keys import digest_fields
from kvtier_workers.checkpoint import reading, weight_digests
from kvtier_workers.vllm import drafts

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt")
_SIDE_FILES = ("*processor_config.json", "*quant*config.json", "*.safetensors.index.json", "params.json", "*.py")
_PLACES = ("_name_or_path", "_commit_hash", "transformers_version")
_LENGTH_BOUND_ROPE = ('"dynamic"', '"longrope"', '"su"')


def local_folder(source: str, revision: str | None = None, cache_dir: str | None = None) -> Path | None:
    """A folder, or the part of a hub repository that is here. vLLM downloads only the files that it reads."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                source, revision=revision, cache_dir=cache_dir, local_files_only=True, ignore_patterns="*"
            )
        )
    except (OSError, ValueError):
        return None


def files_in(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def weight_files(folder: Path, load_format: str = "auto") -> list[Path]:
    """Of the first kind that the folder has, as vLLM chooses."""
    kinds = _WEIGHTS[-1:] if load_format == "pt" else _WEIGHTS
    return next((files for kind in kinds if (files := files_in(folder, (kind,)))), [])


def model_fingerprint(config: Any, memo: Path) -> bytes:
    options = _options(config)
    if draft := drafts.draft_with_kv(config):
        load = draft.draft_load_config or config.load_config
        options["draft"] = _checkpoint_fingerprint(draft.draft_model_config, load, _draft_options(config), memo).hex()
    return _checkpoint_fingerprint(config.model_config, config.load_config, options, memo)


def _checkpoint_fingerprint(model: Any, load: Any, options: dict[str, Any], memo: Path) -> bytes:
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    folder = local_folder(model.model, revision, load.download_dir) or local_folder(model.model, revision)
    weights = weight_files(folder, load.load_format) if folder and load.load_format != "dummy" else []
    if not (folder and (weights or load.load_format == "dummy")):
        raise SetupError(f"cannot find the weight files of {quoted(model.model)}, whose content goes into every key")
    with reading("weights", folder):
        side_files = {file.name: file.read_bytes() for file in files_in(folder, _SIDE_FILES)}
        return fingerprint(weight_digests(weights, memo), side_files, options)


def fingerprint(digests: list[bytes], side_files: dict[str, bytes], options: dict[str, Any]) -> bytes:
    files = {name: hashlib.sha256(content).hexdigest() for name, content in side_files.items()}
    return digest_fields(engine=b"vllm", weights=b"".join(digests), files=canonical(files), config=canonical(options))


def namespace(model: bytes, vllm_version: str, layouts: list[str]) -> bytes:
    """A backend may order the bytes of a page as it likes, and differently in each release."""
    return digest_fields(model=model, vllm=vllm_version.encode(), shards=canonical(layouts))[:16]


def _options(config: Any) -> dict[str, Any]:
    model, cache, media = config.model_config, config.cache_config, config.model_config.multimodal_config
    effective = model.hf_config.to_dict()
    length_bound = any(kind.encode() in canonical(effective) for kind in _LENGTH_BOUND_ROPE)
    return {
        "model": effective,
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "quantization_config": model.quantization_config,
        "kv_dtype": cache.cache_dtype,
        "kv_dtype_skips": cache.kv_cache_dtype_skip_layers or None,
        "no_window": model.disable_sliding_window,
        "length": _keyed_length(model) if length_bound else None,
        "media": media and [media.mm_processor_kwargs, media.video_pruning_rate, media.video_pruning_method],
    }


def _draft_options(config: Any) -> dict[str, Any]:
    draft, model = config.speculative_config, config.speculative_config.draft_model_config
    return {
        "method": draft.method,
        "model": model.hf_config.to_dict(),
        "quantization": model.quantization,
        "kv_dtype": getattr(draft, "kv_cache_dtype", None),
        "parallel": bool(draft.parallel_drafting),
        "lookahead": drafts.lookahead_tokens(config),
    }


def yarn_base_tokens(model: Any) -> int | None:
    """The max_position_embeddings of a model with YaRN, from vLLM's config of it."""
    config = model.hf_text_config
    is_yarn = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "yarn"
    return getattr(config, "max_position_embeddings", None) if is_yarn else None


def _keyed_length(model: Any) -> int:
    """A context that a worker has stretched to YaRN's length has the same KV as before, and so the same keys."""
    base_tokens = yarn_base_tokens(model) if model.original_max_model_len == -1 else None
    return int(min(model.max_model_len, base_tokens or model.max_model_len))


def canonical(value: Any) -> bytes:
    return json.dumps(_plain(value), sort_keys=True, separators=(",", ":"), default=str).encode()


def _plain(value: Any) -> Any:
    """Without what is absent, or says only where the model came from."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items() if item is not None and name not in _PLACES}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
