"""The files of a model or an adapter: where they are, and what is in them. Imports no torch."""

import contextlib
import hashlib
import json
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier.core.text import read_text
from kvtier.runtime.datadir import write_whole
from kvtier_workers import random_model

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
NAMED_TEMPLATES = "additional_chat_templates"  # a subfolder
_MODEL_FILES = ["*.json", "model*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]


def find_model(model: str, revision: str | None = None, more_files: Sequence[str] = ()) -> Path:
    """The folder of a model, downloaded if `model` is a hub name. A folder has no revisions."""
    if model.startswith(random_model.PREFIX):
        if revision:
            raise SetupError(f"--model {quoted(model)} has no revisions; leave --revision out")
        return random_model.shape_folder(model)
    return _checked(_find(model, _setting(model, revision), [*_MODEL_FILES, *more_files], revision))


def find_config(model: str, revision: str | None = None) -> Path:
    """The config.json of a model. Nothing else is downloaded."""
    if model.startswith(random_model.PREFIX):
        return find_model(model, revision) / "config.json"
    return _config_in(_find(model, _setting(model, revision), ["config.json"], revision))


def _setting(model: str, revision: str | None) -> str:
    return f"--model {quoted(model)}" + (f" at --revision {quoted(revision)}" if revision else "")


def find_adapter(name: str, source: str) -> Path:
    """The folder of an adapter, downloaded if `source` is a hub name."""
    folder = _find(source, f"--adapters {quoted(f'{name}={source}')}", [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    for file, hint in (
        (ADAPTER_CONFIG, "it must be in PEFT's format"),
        (ADAPTER_WEIGHTS, "pickled weights are never loaded"),
    ):
        if not (folder / file).is_file():
            raise SetupError(f"the adapter {quoted(name)} in {folder} has no {file}; {hint}")
    return folder


def _find(source: str, setting: str, hub_files: list[str], revision: str | None = None) -> Path:
    folder = Path(source).expanduser() if source.startswith("~/") else Path(source)
    with contextlib.suppress(OSError):
        if folder.is_dir():
            return folder.absolute()
    if source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise SetupError(f"{setting} is not a folder")
    with _ended_by_signals():
        return _download(source, setting, hub_files, revision)


@contextlib.contextmanager
def _ended_by_signals() -> Iterator[None]:
    """Unwinding would wait for the file in progress, which can take minutes. Nothing has been started yet."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _download(name: str, setting: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    download = partial(snapshot_download, name, revision=revision, allow_patterns=files)
    # A `*` matches slashes too. Subfolders hold other formats of the model, of which we want only named templates.
    nested = [f"*/*{Path(pattern).suffix}" for pattern in files if not pattern.endswith(".jinja")]
    try:
        return Path(download(ignore_patterns=nested))
    except Exception as error:  # the hub client lets the errors of its HTTP library through
        with contextlib.suppress(Exception):
            return Path(download(local_files_only=True, ignore_patterns=["*/*"]))
        reason = str(error).strip().partition("\n")[0][:200]
        raise SetupError(
            f"{setting} is not a folder, and the model hub did not supply it ({reason}); "
            "check the name, the network and HF_TOKEN"
        ) from None


def _config_in(folder: Path) -> Path:
    if not (folder / "config.json").is_file():
        raise SetupError(f"the model folder {folder} has no config.json")
    return folder / "config.json"


def _checked(folder: Path) -> Path:
    _config_in(folder)
    if not random_model.is_random(folder):
        weight_files(folder)
    return folder


@contextlib.contextmanager
def reading(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # transformers reports a broken file in many ways
        raise SetupError(f"cannot load the model's {what} from {folder}: {one_line(error)[:400]}") from None


def read_object(file: Path) -> dict[str, Any]:
    """One of a model's JSON files. Empty if the model lacks it."""
    if not file.is_file():
        return {}
    try:
        values = json.loads(read_text(file, "file"))
    except ValueError as error:
        raise SetupError(f"{file} is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise SetupError(f"{file} must hold a JSON object")
    return values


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
