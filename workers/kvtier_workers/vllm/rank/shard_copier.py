"""A rank's copier between its shard and the host pool. It needs no vLLM."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

from kvtier_workers.bridge.transfers import Copy
from kvtier_workers.engine.copiers import Finished, on_stream
from kvtier_workers.vllm.rank.cuda_batch import BatchError, CudaBatch
from kvtier_workers.vllm.rank.shard import Shard
from kvtier_workers.vllm.rank.shard_copies import (
    STAGING_BYTES,
    BatchedCopies,
    DirectCopies,
    GroupCopies,
    ShardCopies,
    StagedCopies,
    extents,
)

log = logging.getLogger(__name__)

_SMALL_EXTENT_BYTES = 28 << 10  # below this, vLLM found a kernel faster than a batch on an H100


class _CpuStream:
    """Copies at once. A thread of its own would only take the model's cores."""

    def __init__(self, shard: Shard, host: torch.Tensor) -> None:
        self.copies = GroupCopies(shard.views, host, DirectCopies)

    def start(self, copy: Callable[[], None]) -> Copy:
        with torch.inference_mode():  # vLLM's tensors may have been made in it
            copy()
        return Finished()

    def close(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class _QueuedCopy:
    launched: Future[Copy]

    def query(self) -> bool:
        """Raises what the launch raised."""
        return self.launched.done() and self.launched.result().query()


class _CudaStream:
    """A stream, and a thread that launches on it: a launch takes time, and blocks while the stream's queue is full."""

    def __init__(self, shard: Shard, host: torch.Tensor) -> None:
        self._device = shard.device
        self._stream = torch.cuda.Stream(shard.device)
        self._thread = ThreadPoolExecutor(1, "kvtier-copies", partial(torch.cuda.set_device, shard.device))
        self._staging_bytes = STAGING_BYTES // len(shard.views)
        self.copies = self._thread.submit(GroupCopies, shard.views, host, self._choose_copies).result()

    def start(self, copy: Callable[[], None]) -> Copy:
        after = torch.cuda.current_stream(self._device).record_event()
        return _QueuedCopy(self._thread.submit(self._launch, copy, after))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._stream.synchronize()

    def _launch(self, copy: Callable[[], None], after: torch.cuda.Event) -> Copy:
        self._stream.wait_event(after)
        with torch.inference_mode():
            return on_stream(self._stream, copy)

    def _choose_copies(self, views: list[torch.Tensor], host: torch.Tensor) -> ShardCopies:
        with torch.cuda.stream(self._stream):
            if len(views) > 1 or extents(views[0])[1] >= min(_SMALL_EXTENT_BYTES, host.shape[1]):
                try:
                    return BatchedCopies(views, host, CudaBatch(views[0].device))
                except BatchError as error:
                    log.warning("cannot copy blocks in batches (%s), so they go through a staging buffer", error)
            return StagedCopies(views, host, self._staging_bytes)


class ShardCopier:
    """`host` is the shard's bytes of the host pool, as [slot, byte].

    A copy follows the kernels that were launched before it. Those of one direction end in the order that they began.
    """

    def __init__(self, shard: Shard, host: torch.Tensor) -> None:
        stream_type = _CudaStream if shard.device.type == "cuda" else _CpuStream
        self._up: _CudaStream | _CpuStream = stream_type(shard, host)
        self._down: _CudaStream | _CpuStream = stream_type(shard, host)
        self.method = self._up.copies.method

    def to_device(self, host_slots: list[int], device_slots: list[int]) -> Copy:
        return self._up.start(partial(self._up.copies.load, host_slots, device_slots))

    def to_host(self, device_slots: list[int], host_slots: list[int]) -> Copy:
        return self._down.start(partial(self._down.copies.save, host_slots, device_slots))

    def close(self) -> None:
        """Copies that are launched run to their end, and the others never do."""
        self._up.close()
        self._down.close()
