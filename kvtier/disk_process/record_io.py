"""A block's way between its slot and its record, with the buffers of one thread."""

import threading
import time
from typing import NamedTuple

import numpy as np

from kvtier.core.blocks import Block
from kvtier.core.keys import Key
from kvtier.disk_process.data_file import DataFile, aligned_buffer
from kvtier.disk_process.layout import footprint_bytes
from kvtier.disk_process.lmdb_pages import Extent
from kvtier.disk_process.messages import Open
from kvtier.disk_process.packing import Packing
from kvtier.format import codec as planes
from kvtier.format import encrypted, record
from kvtier.format.encrypted import DiskKey
from kvtier.format.index_row import Stored
from kvtier.format.record import ALIGNMENT, PAGE_HEADER_BYTES
from kvtier.runtime.process_memory import map_huge_pages


class Found(NamedTuple):
    key: DiskKey | None
    stored_name: bytes
    place: tuple[DataFile, Extent] | bytes  # where a large record lies, or else the record itself


class ReadClock:
    """Times a folder's drive while any read is under way, so that parallel reads count as the one stream they are."""

    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        self._lock = threading.Lock()
        self._reads = 0
        self._since = 0.0

    def read(self, file: DataFile, buffers: list[memoryview], offset: int) -> int:
        with self._lock:
            if not self._reads:
                self._since = time.monotonic()
            self._reads += 1
        moved_bytes = 0
        try:
            return (moved_bytes := file.read(buffers, offset, direct=True))
        finally:
            with self._lock:
                now = time.monotonic()
                self._packing.read.add(now - self._since, moved_bytes)
                self._reads, self._since = self._reads - 1, now


class RecordIo:
    def __init__(self, settings: Open, key: DiskKey | None = None) -> None:
        self._key = key
        self._namespace = settings.namespace
        self._value_bytes = settings.value_bytes
        buffer_bytes = settings.block_bytes + 2 * ALIGNMENT
        # With a key every read fills this buffer, and a huge page is one segment to the drive, not 512.
        self._buffer = memoryview(map_huge_pages(buffer_bytes))[:buffer_bytes] if key else aligned_buffer(buffer_bytes)
        self._packed = aligned_buffer(settings.block_bytes)  # takes no memory until a packed block is encrypted
        if key:  # a first hit should not wait for its pages
            np.frombuffer(self._buffer, np.uint8).fill(0)

    def encode(self, block: Block, data: memoryview, *, pack: bool) -> tuple[Stored, memoryview]:
        """The record is valid until the next call."""
        if self._key:
            return self._encrypt(self._key, block, data, pack=pack)
        payload = self._buffer[ALIGNMENT : ALIGNMENT + len(data)]
        packed_bytes = planes.pack(data, self._value_bytes, payload) if pack else None
        if packed_bytes is None:
            _copy(data, payload)
        head = record.write_head(block, self._namespace, data, packed_bytes, self._value_bytes)
        self._buffer[ALIGNMENT - len(head) : ALIGNMENT] = head
        payload_bytes = packed_bytes or len(data)
        stored = Stored(block, self._namespace, footprint_bytes(payload_bytes))
        return stored, self._buffer[ALIGNMENT - len(head) : ALIGNMENT + payload_bytes]

    def decode(self, found: Found, key: Key, into: memoryview, clock: ReadClock) -> None:
        aligned_bytes = record.ALIGNED_HEAD_BYTES + len(into) if len(into) % ALIGNMENT == 0 else None
        if found.key:
            self._decrypt(found.key, found.stored_name, self._load(found, clock), into)
        elif isinstance(found.place, bytes) or found.place[1].value_bytes != aligned_bytes:
            record.decode(self._load(found, clock), key, self._namespace, into)
        else:
            self._read(*found.place, [self._buffer[:ALIGNMENT], into], clock)
            record.check(self._buffer[PAGE_HEADER_BYTES:ALIGNMENT], key, self._namespace, into)

    def measure(self, found: Found, data: memoryview, packing: Packing, clock: ReadClock) -> None:
        """Time the drive on a block's record, and the codec on its bytes."""
        if isinstance(found.place, bytes):
            return
        file, extent = found.place
        clock.read(file, [self._pages_for(extent)], extent.page_offset)
        payload, again = self._buffer[: len(data)], memoryview(bytearray(data))
        started_at = time.thread_time()
        packed_bytes = planes.pack(data, self._value_bytes, payload)
        packed_at = time.thread_time()
        if packed_bytes:
            planes.unpack(payload[:packed_bytes], self._value_bytes, again)
            packing.unpack.add(time.thread_time() - packed_at, len(data))
            packing.pack.add(packed_at - started_at, len(data))
        packing.size.add(packed_bytes or len(data), len(data))

    def _encrypt(self, key: DiskKey, block: Block, data: memoryview, *, pack: bool) -> tuple[Stored, memoryview]:
        packed_bytes = planes.pack(data, self._value_bytes, self._packed) if pack else None
        payload, width = (self._packed[:packed_bytes], self._value_bytes) if packed_bytes else (data, encrypted.RAW)
        whole = key.write_record(key.hide(self._namespace + block.key), payload, width, self._buffer)
        return Stored(block, self._namespace, footprint_bytes(len(payload))), whole

    def _decrypt(self, key: DiskKey, stored_name: bytes, whole: memoryview, into: memoryview) -> None:
        if (width := encrypted.value_bytes_of(whole)) == encrypted.RAW:
            if len(key.read_record(stored_name, whole, into)) != len(into):
                raise record.RecordError("its payload has the wrong size")
            return
        try:
            planes.unpack(key.read_record(stored_name, whole, self._packed), width, into)
        except ValueError:
            raise record.RecordError("its payload is damaged") from None

    def _load(self, found: Found, clock: ReadClock) -> memoryview:
        if isinstance(found.place, bytes):
            return memoryview(found.place)
        file, extent = found.place
        self._read(file, extent, [self._pages_for(extent)], clock)
        return self._buffer[PAGE_HEADER_BYTES:][: extent.value_bytes]

    def _pages_for(self, extent: Extent) -> memoryview:
        size_bytes = -(-(PAGE_HEADER_BYTES + extent.value_bytes) // ALIGNMENT) * ALIGNMENT
        if size_bytes > len(self._buffer):
            raise record.RecordError("it is too long")
        return self._buffer[:size_bytes]

    @staticmethod
    def _read(file: DataFile, extent: Extent, buffers: list[memoryview], clock: ReadClock) -> None:
        end = extent.page_offset + PAGE_HEADER_BYTES + extent.value_bytes
        if end >= 1 << 62:
            raise record.RecordError("it lies outside the file")
        if file.is_cached(end - 1):
            moved_bytes = file.read(buffers, extent.page_offset, direct=False)
        else:
            moved_bytes = clock.read(file, buffers, extent.page_offset)
        if extent.page_offset + moved_bytes < end:
            raise record.RecordError("it is truncated")


def _copy(source: memoryview, target: memoryview) -> None:
    """Unlike assigning to a slice, this lets other threads run."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
