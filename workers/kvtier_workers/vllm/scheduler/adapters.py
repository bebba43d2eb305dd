"""Adapters by their content. vLLM knows them by a number, and reads their files when it sees fit."""

import hashlib
import logging
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtier.core.errors import quoted
from kvtier.core.keys import digest_fields
from kvtier_workers.checkpoint import file_state
from kvtier_workers.vllm.identity import canonical, files_in, local_folder

log = logging.getLogger(__name__)

_FILES = ("adapter_config.json", "adapter_model.*", "new_embeddings.*")
_CAPACITIES = ("max_loras", "max_cpu_loras", "max_lora_rank", "default_mm_loras")
_MAX_KNOWN = 65_536
_FILE_CLOCK_LAG_NS = 20_000_000  # files are stamped by a coarse clock


def adapter_states(folder: Path) -> list[str]:
    return [file_state(file) for file in files_in(folder, _FILES)]


def adapter_digest(folder: Path, lora_config: Any) -> bytes:
    """A stored format (docs/internals/formats.md). vLLM's settings decide which of the weights apply, and how."""
    parts = []
    for path in files_in(folder, _FILES):
        with path.open("rb") as file:
            parts.append(digest_fields(name=path.name.encode(), content=hashlib.file_digest(file, "sha256").digest()))
    settings = {name: value for name, value in getattr(lora_config, "__dict__", {}).items() if name not in _CAPACITIES}
    return digest_fields(vllm_lora=b"".join(parts), settings=canonical(settings))


def _replaced_since(folder: Path, since_ns: int) -> bool:
    """Whether the path may have led to other content then: by a write, a rename or a new link.

    A folder on the way changes with every entry made in it, but only a rename leaves its modification time behind.
    """
    if any(
        max(path.stat().st_ctime_ns, path.lstat().st_ctime_ns) > since_ns
        for path in [folder, *files_in(folder, _FILES)]
    ):
        return True
    ways = [(path.is_symlink(), path.lstat()) for path in {*folder.absolute().parents, *folder.resolve().parents}]
    return any(stat.st_ctime_ns > max(since_ns, 0 if is_link else stat.st_mtime_ns) for is_link, stat in ways)


@dataclass(frozen=True, slots=True)
class _Known:
    path: str
    folder: Path
    states: list[str]
    digest: bytes


class AdapterDigests:
    """For the adapters that requests to a standalone vLLM name."""

    def __init__(self, lora_config: Any) -> None:
        self._lora_config = lora_config
        self._started_ns = time.time_ns() - _FILE_CLOCK_LAG_NS
        self._known: dict[int, _Known | None] = {}

    def of(self, lora: Any) -> bytes | None:
        """None if we cannot tell which weights vLLM runs under this number."""
        number = lora.lora_int_id
        if number not in self._known and len(self._known) >= _MAX_KNOWN:
            return None
        if (known := self._known.get(number)) is None and number in self._known:
            return None
        try:
            known = known or self._read(lora.lora_path)
            if known and (known.path, known.states) != (lora.lora_path, adapter_states(known.folder)):
                known = None
        except OSError:
            known = None
        if not known:
            log.warning("the adapter %s is not cached: its files are unreadable or changed", quoted(lora.lora_name))
        self._known[number] = known
        return known.digest if known else None

    def _read(self, path: str) -> _Known | None:
        if not (folder := local_folder(path)) or len(states := adapter_states(folder)) < 2:
            return None
        digest = adapter_digest(folder, self._lora_config)
        if _replaced_since(folder, self._started_ns):
            # vLLM may have loaded what was there before, so these blocks must not be found after a restart.
            digest = digest_fields(adapter=digest, run=secrets.token_bytes(16))
        return _Known(path, folder, states, digest)
