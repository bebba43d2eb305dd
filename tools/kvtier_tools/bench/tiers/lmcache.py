"""LMCache's local disk backend as a contender. It runs in a process of its own, from its own environment."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from kvtier.core.errors import SetupError
from kvtier_tools.bench.children import child
from kvtier_tools.probes.disk import MakeTrip, Trip
from kvtier_tools.probes.folders import drop_page_cache

LMCACHE = "LMCache"

_PEER = Path(__file__).with_name("lmcache_peer.py")
_THREADS = (4, 16)  # its default, and more
_QUIET = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "LMCACHE_LOG_LEVEL": "ERROR"}


class LmcachePeer:
    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self._process = process
        self._log = log
        self.version = str(self._answer()["version"])

    def contenders(self, folder: Path) -> dict[str, MakeTrip]:
        """One for each setting that may be its best."""
        modes = {"buffered": False, "O_DIRECT": True} if _allows_direct(folder) else {"buffered": False}
        return {
            f"{LMCACHE}, {mode}, {threads} threads": partial(self._trip, direct, threads)
            for mode, direct in modes.items()
            for threads in _THREADS
        }

    def _trip(self, direct: bool, threads: int, folders: list[Path]) -> Trip:
        written = self._ask({"folder": str(folders[0]), "direct": direct, "threads": threads})
        cached_share = drop_page_cache(folders)
        return Trip(written["synced_s"], self._ask({})["read_s"], cached_share, written["unsynced_s"])

    def _ask(self, command: dict[str, Any]) -> Any:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), json.dumps(command).encode() + b"\n")
        return self._answer()

    def _answer(self) -> Any:
        assert self._process.stdout
        try:
            return json.loads(self._process.stdout.readline())
        except ValueError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)  # for its last words
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2][:300] or "no answer"
            raise SetupError(f"LMCache has stopped ({last}); --lmcache must be a Python with lmcache 0.5.7") from None


@contextlib.contextmanager
def lmcache_peer(python: Path, blocks: int, block_bytes: int) -> Iterator[LmcachePeer]:
    command = [str(python.absolute()), "-I", str(_PEER), str(blocks), str(block_bytes)]
    with (
        tempfile.TemporaryFile() as log,
        child(f"--lmcache {python}", command, stdout=subprocess.PIPE, stderr=log, env=os.environ | _QUIET) as process,
    ):
        yield LmcachePeer(process, log)


def _allows_direct(folder: Path) -> bool:
    with tempfile.NamedTemporaryFile(dir=folder) as file, contextlib.suppress(AttributeError, OSError):
        os.close(os.open(file.name, os.O_RDONLY | os.O_DIRECT))
        return True
    return False
