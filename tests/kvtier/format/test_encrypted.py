from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtier.disk_process.messages import Open
from kvtier.format import encrypted
from kvtier.format.encrypted import DiskKey
from kvtier.format.index_row import Stored
from kvtier.format.record import RecordError
from tests.chains import chain

SECRET = "k" * 32
KEY = DiskKey(SECRET)
NAME = KEY.hide(b"name")
PAYLOAD = bytes(range(100))
STORED = Stored(chain("a", 2)[1], b"n" * 16, 4096, 50.0, 5.0)


def record_of(payload=PAYLOAD, key=KEY):
    return bytes(key.write_record(NAME, memoryview(payload), 2, memoryview(bytearray(len(payload) + 99))))


def payload_of(record, name=NAME, key=KEY):
    return bytes(key.read_record(name, memoryview(record), memoryview(bytearray(len(record)))))


def changed(whole):
    for at in range(len(whole)):
        yield from (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    yield whole + b"\0"


def test_no_changed_byte_of_a_record_or_a_row_goes_unnoticed():
    record, row = record_of(), KEY.write_row(NAME, STORED)
    assert (payload_of(record), KEY.read_row(NAME, row)) == (PAYLOAD, STORED)
    for read, whole in ((payload_of, record), (lambda row: KEY.read_row(NAME, row), row)):
        for damaged in changed(whole):
            with pytest.raises(RecordError):
                read(damaged)


def test_a_record_opens_only_under_its_own_name_and_key_and_never_as_a_row():
    for wrong in ({"name": KEY.hide(b"other")}, {"key": DiskKey("o" * 32)}):
        with pytest.raises(RecordError, match="not authentic"):
            payload_of(record_of(), **wrong)
    with pytest.raises(RecordError, match="not authentic"):
        KEY.read_row(NAME, record_of()[1:])


def test_no_nonce_repeats_and_a_salt_serves_a_limited_number_of_messages(monkeypatch):
    monkeypatch.setattr(encrypted, "_MESSAGES_EACH_SALT", 10)
    key = DiskKey(SECRET)
    records = [record_of(key=key) for _ in range(95)]
    assert [len({record[part] for record in records}) for part in (slice(1, 17), slice(17, 29))] == [10, 95]
    assert {payload_of(record) for record in records} == {PAYLOAD}


def test_threads_may_share_a_key():
    payloads = [bytes([number]) * (1 << 18) for number in range(64)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda payload: payload_of(record_of(payload)), payloads)) == payloads


def test_the_disk_tiers_settings_print_without_their_secrets():
    assert SECRET not in str(Open([], b"", 0, 0, 0, secrets=[SECRET]))
