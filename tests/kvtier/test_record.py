import random

import pytest
from msgspec.structs import replace

from kvtier.tiers import record
from tests.chains import chain

FIRST, BLOCK = chain("a", 2)
BLOCK = replace(BLOCK, created_s=12.5, expires_s=99.0)
NAMESPACE = b"n" * 16
DATA = {"raw": random.Random(0).randbytes(300), "zstd": b"abc" * 100}


def stored(data):
    return b"".join(record.encode(BLOCK, NAMESPACE, data))


@pytest.mark.parametrize("codec", DATA)
def test_a_record_gives_back_its_bytes_and_is_compressed_only_where_that_pays(codec):
    header, _ = record.read_head(stored(DATA[codec]))
    assert (header.codec, header.block()) == (codec, BLOCK)
    assert record.decode(stored(DATA[codec]), BLOCK.key, NAMESPACE, 300) == DATA[codec]


@pytest.mark.parametrize("codec", DATA)
def test_no_flipped_or_missing_byte_goes_unnoticed(codec):
    whole = stored(DATA[codec])
    for index in range(len(whole)):
        for damaged in (whole[:index], whole[:index] + bytes([whole[index] ^ 0xFF]) + whole[index + 1 :]):
            with pytest.raises(record.RecordError):
                record.decode(damaged, BLOCK.key, NAMESPACE, 300)


@pytest.mark.parametrize("asked", [(FIRST.key, NAMESPACE, 300), (BLOCK.key, b"m" * 16, 300), (BLOCK.key, NAMESPACE, 8)])
def test_good_bytes_of_another_key_or_layout_are_refused(asked):
    with pytest.raises(record.RecordError, match="another key or layout"):
        record.decode(stored(DATA["raw"]), *asked)


def test_a_payload_under_another_blocks_head_is_refused():
    head, _ = record.encode(BLOCK, NAMESPACE, DATA["raw"])
    with pytest.raises(record.RecordError, match="checksum"):
        record.decode(head + DATA["raw"][::-1], BLOCK.key, NAMESPACE, 300)
