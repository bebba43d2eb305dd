import contextlib
import random
import struct

import msgpack
import numpy as np
import pytest
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvtier.disk_process.messages import Open
from kvtier.disk_process.record_io import RecordIo
from kvtier.format import codec, record
from kvtier.format.index_row import Stored, read_row, write_row
from tests.chains import chain

FIRST, BLOCK = chain("a", 2)
BLOCK = replace(BLOCK, created_at=12.5, expires_at=99.0)
NAMESPACE = b"n" * 16
NUMBERS = np.random.default_rng(0).normal(size=512).astype("<f4")
DATA = {
    "noise": (random.Random(0).randbytes(300), 1),
    "aligned noise": (random.Random(0).randbytes(4096), 2),
    "text": (b"abcdefghij" * 30, 1),
    "bf16": (NUMBERS.view("<u2")[1::2].tobytes(), 2),
    "fp32": (NUMBERS.tobytes(), 4),
}


def stored(name):
    data, value_bytes = DATA[name]
    io = RecordIo(Open([], NAMESPACE, 0, len(data), 0, value_bytes))
    return bytes(io.encode(BLOCK, memoryview(data), pack=True)[1])


def decoded(whole, size_bytes, key=BLOCK.key, namespace=NAMESPACE):
    record.decode(memoryview(whole), key, namespace, memoryview(into := bytearray(size_bytes)))
    return into


@pytest.mark.parametrize("name", DATA)
def test_a_record_gives_back_its_bytes_and_is_packed_only_if_that_is_smaller(name):
    assert record.read_header(stored(name))[0].codec == ("raw" if "noise" in name else "zstd")
    assert decoded(stored(name), len(DATA[name][0])) == DATA[name][0]


def test_every_16_bit_pattern_survives_packing():
    data = memoryview(np.arange(1 << 16, dtype="<u2").tobytes())
    packed, again = memoryview(bytearray(len(data))), memoryview(bytearray(len(data)))
    codec.unpack(packed[: codec.pack(data, 2, packed)], 2, again)
    assert again == data


@pytest.mark.parametrize("name", DATA)
def test_no_flipped_or_missing_byte_goes_unnoticed(name):
    whole = stored(name)
    for index in range(len(whole)):
        for damaged in (whole[:index], whole[:index] + bytes([whole[index] ^ 0xFF]) + whole[index + 1 :]):
            with pytest.raises(record.RecordError):
                decoded(damaged, len(DATA[name][0]))


@pytest.mark.parametrize("asked", [(300, FIRST.key), (300, BLOCK.key, b"m" * 16), (8,)])
def test_good_bytes_of_another_key_or_layout_are_refused(asked):
    with pytest.raises(record.RecordError, match="another key or layout"):
        decoded(stored("noise"), *asked)


def test_a_payload_under_another_blocks_head_is_refused():
    with pytest.raises(record.RecordError, match="checksum"):
        decoded(stored("noise")[:-300] + DATA["noise"][0][::-1], 300)


ANYTHING = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.integers(0, 5) | st.floats() | st.binary() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)
EDITS = st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 8), st.binary(max_size=8)), max_size=3)
FIELDS = st.dictionaries(st.sampled_from(record.Header.__struct_fields__), ANYTHING, max_size=2)


def edited(data, edits):
    for at, removed, inserted in edits:
        at %= len(data) + 1
        data = data[:at] + inserted + data[at + removed :]
    return data


@settings(max_examples=1000)
@given(st.sampled_from(list(DATA)), FIELDS, EDITS, EDITS)
@example("bf16", {"value_bytes": 4}, [], [])
@example("text", {}, [(0, 1, b"\xdd\xff\xff\xff\xff")], [])
def test_fuzzed_records_give_the_stored_bytes_or_a_record_error(name, fields, header_edits, payload_edits):
    """The header's checksum is mended, or no change would get past it."""
    whole, (data, _) = stored(name), DATA[name]
    end = record.read_header(whole)[1]
    header = edited(msgpack.packb(msgpack.unpackb(whole[18:end]) | fields), header_edits)
    head = struct.pack("<4sHI8s", b"KVTR", 1, len(header), xxhash.xxh3_64_digest(header)) + header
    with contextlib.suppress(record.RecordError):
        assert decoded(head + edited(whole[end:], payload_edits), len(data)) == data


@settings(max_examples=300)
@given(EDITS)
def test_fuzzed_index_rows_give_a_listing_or_a_record_error(edits):
    name, item = NAMESPACE + BLOCK.key, Stored(BLOCK, NAMESPACE, 4096, 50.0, 5.0)
    assert read_row(name, write_row(item)) == item
    body = edited(write_row(item)[8:], edits)
    with contextlib.suppress(record.RecordError):
        assert read_row(name, xxhash.xxh3_64_digest(name + body) + body).block.key == BLOCK.key
