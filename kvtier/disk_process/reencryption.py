"""Moves records that are plain, or under an older key, to the current key. Each moves within one commit."""

import contextlib
import os

import lmdb

from kvtier.core.units import GIB
from kvtier.disk_process.environment import Environment
from kvtier.disk_process.record_io import Found
from kvtier.format import encrypted, record
from kvtier.format.encrypted import DiskKey
from kvtier.format.index_row import Stored
from kvtier.format.record import PAGE_HEADER_BYTES, RecordError

_MAX_BLOCK_BYTES = GIB


def reencrypt(environment: Environment, key: DiskKey, batch: list[Stored]) -> None:
    """A damaged record is deleted, or it would come out authentic. The service learns of that when it next reads it."""
    records, damaged = [], []
    for stored in batch:
        name = stored.namespace + stored.block.key
        try:
            payload, value_bytes = _payload(environment.find(name), stored)
        except (RecordError, OSError):
            damaged.append(name)
            continue
        room = memoryview(bytearray(len(payload) + encrypted.RECORD_OVERHEAD_BYTES))
        records.append((stored, key.write_record(key.hide(name), payload, value_bytes, room)))
    if damaged:
        environment.delete(damaged)
    _put(environment, records)


def _put(environment: Environment, records: list[tuple[Stored, memoryview]]) -> None:
    try:
        environment.put(lambda: records)
    except lmdb.MapFullError:
        if half := len(records) // 2:
            _put(environment, records[:half])
            _put(environment, records[half:])
            return
        # With no room for a second copy, the record makes room for itself. A kill here loses that one block.
        environment.delete([stored.namespace + stored.block.key for stored, _ in records])
        with contextlib.suppress(lmdb.MapFullError):
            environment.put(lambda: records)


def _payload(found: Found, stored: Stored) -> tuple[memoryview, int]:
    """As it is, packed or raw. It may be of another model, with blocks of another size."""
    if isinstance(found.place, bytes):
        whole = memoryview(found.place)
    else:
        file, extent = found.place
        if extent.value_bytes > stored.size_bytes or extent.page_offset >= 1 << 62:
            raise RecordError("it is too long")
        whole = memoryview(os.pread(file.fd, extent.value_bytes, extent.page_offset + PAGE_HEADER_BYTES))
    if found.key:
        payload = found.key.read_record(found.stored_name, whole, memoryview(bytearray(len(whole))))
        return payload, encrypted.value_bytes_of(whole)
    header, _ = record.read_header(whole)
    if not 0 < header.block_bytes <= _MAX_BLOCK_BYTES:
        raise RecordError("its block has the wrong size")
    record.decode(whole, stored.block.key, stored.namespace, memoryview(bytearray(header.block_bytes)))
    return whole[len(whole) - header.payload_bytes :], header.value_bytes if header.codec == "zstd" else encrypted.RAW
