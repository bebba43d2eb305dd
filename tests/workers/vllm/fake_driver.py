"""What stands in for CUDA under the vLLM connector: streams, events, pinning and batches, over CPU memory."""

import contextlib
import ctypes
import threading
from collections import deque
from types import SimpleNamespace

import torch

from kvtier_workers.engine import pinning
from kvtier_workers.vllm.rank import cuda_batch, shard_copier

CUDA = torch.device("cuda", 0)
_STREAM_ORDER, _ANY_ORDER = 1, 3


class Stream:
    def __init__(self, device=None):
        self.cuda_stream = len(self.driver.streams)
        self.queue = deque()  # callables that say whether they are done
        self.driver.streams.append(self)

    def record_event(self):
        passed = []
        self.queue.append(lambda: not passed.append(True))
        return SimpleNamespace(query=lambda: self.driver.run() or bool(passed))

    def wait_event(self, event):
        self.queue.append(event.query)

    def synchronize(self):
        self.driver.run(force=True)


class Driver:
    """A stream's work is done only when something asks after it, and never while `paused`.

    `batches` has (thread, source order, sizes) for each call, which waits for `room`, as on a full stream.
    """

    def __init__(self, monkeypatch):
        self.streams, self.batches, self.pinned = [], [], {}
        self.paused, self.has_batches, self.status, self.pin_status, self.drops_bytes = False, True, 0, 0, False
        self.capability, self.uses_host_addresses = (9, 0), True
        self.room = threading.Event()
        self.room.set()
        stream_type = type("Stream", (Stream,), {"driver": self})
        self.compute = stream_type()
        self._local, self._lock, self._running = threading.local(), threading.RLock(), False
        self._call = cuda_batch.SIGNATURE(self._batch)
        self._streams = []
        fakes = {
            "Stream": stream_type,
            "stream": self._on,
            "current_stream": lambda device=None: getattr(self._local, "stream", None) or self.compute,
            "set_device": lambda device: None,
            "get_device_capability": lambda device: self.capability,
            "cudart": lambda: self,
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(cuda_batch, "load_driver", lambda: self)
        monkeypatch.setattr(pinning, "_clear_last_error", lambda: None)
        stream = shard_copier._CudaStream
        monkeypatch.setattr(
            shard_copier, "_CudaStream", lambda *given: self._streams.append(stream(*given)) or self._streams[-1]
        )

    def cuGetProcAddress_v2(self, name, address, version, flags, status):
        assert (name, version, flags.value) == (b"cuMemcpyBatchAsync", 12080, 0)
        address._obj.value = ctypes.cast(self._call, ctypes.c_void_p).value if self.has_batches else None
        return 0

    def cuDeviceGet(self, card, index):
        card._obj.value = index
        return 0

    def cuDeviceGetAttribute(self, value, attribute, card):
        assert (attribute, card.value) == (91, 0)
        value._obj.value = self.uses_host_addresses
        return 0

    def cudaHostRegister(self, address, size, flags):
        if not self.pin_status:
            self.pinned[address] = size
        return self.pin_status

    def cudaHostUnregister(self, address):
        del self.pinned[address]

    def launched(self):
        """Waits until the copiers' threads have launched all that they were given."""
        for stream in self._streams:
            with contextlib.suppress(RuntimeError):  # it is closed
                stream._thread.submit(int).result()

    def run(self, *, force=False):
        with self._lock:
            if self._running or (self.paused and not force):
                return
            self._running = True
            for stream in self.streams:
                while stream.queue and stream.queue[0]():
                    stream.queue.popleft()
            self._running = False

    @contextlib.contextmanager
    def _on(self, stream):
        self._local.stream = stream
        yield
        self._local.stream = None

    def _batch(self, targets, sources, sizes, count, attributes, starts, attribute_count, failed, stream):
        self.room.wait()
        order, start = ctypes.c_int.from_address(attributes).value, ctypes.c_size_t.from_address(starts).value
        if (
            self.status
            or not (count and stream and order in (_STREAM_ORDER, _ANY_ORDER))
            or (attribute_count, start) != (1, 0)
        ):
            return self.status or 1
        arrays = [list((ctypes.c_uint64 * count).from_address(array)) for array in (targets, sources, sizes)]
        self.batches.append((threading.current_thread(), order, arrays[2]))
        copies = [] if self.drops_bytes else list(zip(*arrays, strict=True))
        self.streams[stream].queue.append(lambda: all(ctypes.memmove(*copy) for copy in copies))
        return 0


def on_cuda(shard):
    shard.device = CUDA
    return shard
