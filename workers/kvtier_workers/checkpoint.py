"""A model's files: where they are, and what is in them. Imports no torch."""

import contextlib
import hashlib
import json
import logging
import sys
from pathlib import Path

from kvtier.datadir import write_whole
from kvtier.errors import SetupError, quoted

_HUB_FILES = ["*.json", "model*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]


def find_model(model: str) -> Path:
    """The folder of a model, downloaded if `model` is a hub name."""
    folder = Path(model).expanduser() if model.startswith("~/") else Path(model)
    with contextlib.suppress(OSError):
        if folder.is_dir():
            return _checked(folder.absolute())
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise SetupError(f"--model {quoted(model)} is not a folder")
    return _checked(_download(model))


def _download(model: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(snapshot_download(model, allow_patterns=_HUB_FILES, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client lets the errors of its HTTP library through
        with contextlib.suppress(Exception):
            return Path(snapshot_download(model, allow_patterns=_HUB_FILES, local_files_only=True))
        reason = str(error).strip().partition("\n")[0][:200]
        raise SetupError(
            f"--model {quoted(model)} is not a folder, and the model hub did not supply it ({reason}); "
            "check the name, the network and HF_TOKEN"
        ) from None


def _checked(folder: Path) -> Path:
    if not (folder / "config.json").is_file():
        raise SetupError(f"the model folder {folder} has no config.json")
    weight_files(folder)
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers reads, by its own order of preference."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        raise SetupError(f"the model folder {folder} has no model.safetensors; pickled weights are never loaded")
    try:
        files = [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise SetupError(f"{index} is not a readable index of weight files") from None
    if missing := [file for file in files if not file.is_file()]:
        raise SetupError(f"the weight file {missing[0]} is missing")
    return files


def file_state(path: Path) -> str:
    """Changes with the content. Unlike the modification time, the change time cannot be set back."""
    stat = path.stat()
    return f"{path.resolve()}:{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def weight_digests(files: list[Path], memo: Path) -> list[bytes]:
    """SHA-256 of each file. `memo` remembers them, so that a restart does not read unchanged weights twice."""
    try:
        known = {state: bytes.fromhex(digest) for state, digest in json.loads(memo.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        known = {}
    states = [file_state(file) for file in files]
    digests = [known.get(state) or _digest(file) for state, file in zip(states, files, strict=True)]
    if (now := dict(zip(states, digests, strict=True))) != known:
        with contextlib.suppress(OSError):
            write_whole(memo, json.dumps({state: digest.hex() for state, digest in now.items()}).encode())
    return digests


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
