"""LMCache's local disk backend, run by LMCache's own Python: `PYTHON lmcache_peer.py BLOCKS BLOCK_BYTES`.

It imports nothing of kvtier. Each line of stdin is a JSON command, answered by a line of stdout. Written for 0.5.7.
"""

# mypy: disable-error-code="import-not-found"

import asyncio
import importlib.metadata
import json
import os
import sys
import threading
import time
from typing import Any

_WRITE_PATIENCE_S = 600.0


class _Peer:
    def __init__(self, blocks: int, block_bytes: int) -> None:
        import torch
        from lmcache.inprocess.v1.metadata import LMCacheMetadata
        from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
        from lmcache.utils import CacheEngineKey

        self._shape = torch.Size([2, 1, 256, block_bytes // 1024])
        self._dtype = torch.bfloat16
        self._size_gib = (2 * blocks + 16) * block_bytes / 2**30
        self._keys = [CacheEngineKey("bench", 1, 0, index, self._dtype) for index in range(blocks)]
        self._data = torch.empty(blocks, block_bytes // 8, dtype=torch.int64).random_(-(2**63), None)
        metadata = LMCacheMetadata("bench", 1, 1, 0, 0, self._dtype, (1, 2, 256, 1, block_bytes // 1024))
        self._host = LocalCPUBackend(self._config(None, direct=True, threads=1), metadata, "cpu")
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._disk: Any = None

    def _config(self, folder: str | None, direct: bool, threads: int) -> Any:
        from lmcache.inprocess.v1.config import LMCacheEngineConfig

        return LMCacheEngineConfig.from_defaults(
            local_cpu=False,
            max_local_cpu_size=self._size_gib,
            local_disk=folder,
            max_local_disk_size=self._size_gib,
            extra_config={"use_odirect": direct, "disk_io_threads": threads, "local_cpu.pinned_align_bytes": 4096},
        )

    def _words(self, chunk: Any) -> Any:
        return chunk.tensor.flatten().view(self._data.dtype)

    def write(self, folder: str, direct: bool, threads: int) -> dict[str, float]:
        from lmcache.inprocess.v1.storage_backend.local_disk_backend import LocalDiskBackend
        from lmcache.v1.memory_management import MemoryFormat

        self._disk = LocalDiskBackend(self._config(folder, direct, threads), self._loop, self._host, "cpu")
        chunks = [self._host.allocate(self._shape, self._dtype, MemoryFormat.KV_2LTD) for _ in self._keys]
        for chunk, row in zip(chunks, self._data, strict=True):
            self._words(chunk).copy_(row)
        written = threading.Semaphore(0)
        started_at = time.perf_counter()
        self._disk.batched_submit_put_task(self._keys, chunks, on_complete_callback=lambda _: written.release())
        if not all(written.acquire(timeout=_WRITE_PATIENCE_S) for _ in chunks):
            raise TimeoutError("its writes did not finish")
        unsynced_s = time.perf_counter() - started_at
        os.sync()  # cheaper than an fsync of each file
        synced_s = time.perf_counter() - started_at
        for chunk in chunks:
            self._words(chunk).zero_()
            chunk.ref_count_down()
        return {"unsynced_s": unsynced_s, "synced_s": synced_s}

    def read(self) -> dict[str, float]:
        started_at = time.perf_counter()
        chunks = self._disk.batched_get_blocking(self._keys)
        read_s = time.perf_counter() - started_at
        for chunk, row in zip(chunks, self._data, strict=True):
            if chunk is None or not self._words(chunk).equal(row):
                raise ValueError("it did not give back the bytes that it took")
            chunk.ref_count_down()
        self._disk.close()
        return {"read_s": read_s}


def _serve(blocks: int, block_bytes: int) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever LMCache prints is no answer
    peer = _Peer(blocks, block_bytes)
    print(json.dumps({"version": importlib.metadata.version("lmcache")}), file=answers)
    for line in sys.stdin:
        command = json.loads(line)
        print(json.dumps(peer.write(**command) if command else peer.read()), file=answers)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
