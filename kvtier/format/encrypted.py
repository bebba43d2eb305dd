"""Names, rows and records under a key: format 2. This is a released format: see docs/internals/formats.md.

    name     "KVTE" | key id | HMAC-SHA-256 of the plain name
    row      salt | nonce | AES-256-GCM of (length u8 | plain name | plain row)
    record   value bytes u8 | salt | nonce | AES-256-GCM of the payload

A block's key is a hash of its prompt, so names are hidden too. Each tag covers the name that its value is stored under.
"""

import functools
import hmac
import itertools
import os

import msgspec
import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kvtier.format import index_row
from kvtier.format.index_row import Stored
from kvtier.format.record import RecordError

FORMAT = 2
NAME_MAGIC = b"KVTE"
RAW = 0  # as a record's value bytes: its payload is not packed

_ID_BYTES = 8
_NAME_BYTES = len(NAME_MAGIC) + _ID_BYTES + 32
_SALT_BYTES, _NONCE_BYTES, _TAG_BYTES = 16, 12, 16
_HEAD_BYTES = _SALT_BYTES + _NONCE_BYTES
_DIGEST_BYTES = 8
# Random nonces allow an AES-GCM key 2**32 messages, which a fleet would pass. So each salt gives a key of its own.
_MESSAGES_EACH_SALT = 1 << 24
_CACHED_SALTS = 4096

RECORD_OVERHEAD_BYTES = 1 + _HEAD_BYTES + _TAG_BYTES


def key_id_in(stored_name: bytes) -> bytes | None:
    """None for a plain name."""
    is_hidden = len(stored_name) == _NAME_BYTES and stored_name.startswith(NAME_MAGIC)
    return stored_name[len(NAME_MAGIC) :][:_ID_BYTES] if is_hidden else None


class DiskKey:
    """What one line of the key file gives. Any thread may use it."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()
        self.id = self._derive(b"id")[:_ID_BYTES]
        self.name_prefix = NAME_MAGIC + self.id
        self.plain_permit = self._derive(b"plain")
        self._name_key = self._derive(b"name")
        self._cipher = functools.lru_cache(_CACHED_SALTS)(lambda salt: AESGCM(self._derive(b"cipher" + salt)))
        self._salt = os.urandom(_SALT_BYTES)
        self._messages = itertools.count(1)

    def hide(self, name: bytes) -> bytes:
        return self.name_prefix + hmac.digest(self._name_key, name, "sha256")

    def write_row(self, stored_name: bytes, stored: Stored) -> bytes:
        name, head = stored.namespace + stored.block.key, self._new_head()
        plain = bytes([len(name)]) + name + index_row.write_row(stored)
        return head + self._cipher(head[:_SALT_BYTES]).encrypt(head[_SALT_BYTES:], plain, b"row" + stored_name)

    def read_row(self, stored_name: bytes, row: bytes) -> Stored:
        try:
            cipher = self._cipher(row[:_SALT_BYTES])
            plain = cipher.decrypt(row[_SALT_BYTES:_HEAD_BYTES], row[_HEAD_BYTES:], b"row" + stored_name)
        except (InvalidTag, ValueError):
            raise RecordError("its row in the index is not authentic") from None
        return index_row.read_row(plain[1 : 1 + plain[0]], plain[1 + plain[0] :])

    def write_record(self, stored_name: bytes, payload: memoryview, value_bytes: int, into: memoryview) -> memoryview:
        """The record, at the start of `into`."""
        record, head = into[: len(payload) + RECORD_OVERHEAD_BYTES], self._new_head()
        record[: 1 + _HEAD_BYTES] = bytes([value_bytes]) + head
        bound = b"record" + stored_name + bytes([value_bytes])
        self._cipher(head[:_SALT_BYTES]).encrypt_into(head[_SALT_BYTES:], payload, bound, record[1 + _HEAD_BYTES :])
        return record

    def read_record(self, stored_name: bytes, record: memoryview, into: memoryview) -> memoryview:
        """The payload, at the start of `into`. After a RecordError, `into` holds rubbish."""
        if not 0 < (payload_bytes := len(record) - RECORD_OVERHEAD_BYTES) <= len(into):
            raise RecordError("it has the wrong size")
        head, payload = record[1 : 1 + _HEAD_BYTES].tobytes(), into[:payload_bytes]
        bound = b"record" + stored_name + bytes([value_bytes_of(record)])
        try:
            self._cipher(head[:_SALT_BYTES]).decrypt_into(head[_SALT_BYTES:], record[1 + _HEAD_BYTES :], bound, payload)
        except InvalidTag:
            raise RecordError("it is not authentic") from None
        return payload

    def _new_head(self) -> bytes:
        if not next(self._messages) % _MESSAGES_EACH_SALT:
            self._salt = os.urandom(_SALT_BYTES)
        return self._salt + os.urandom(_NONCE_BYTES)

    def _derive(self, purpose: bytes) -> bytes:
        return HKDF(SHA256(), 32, salt=None, info=b"kvtier disk " + purpose).derive(self._secret)


def value_bytes_of(record: memoryview) -> int:
    return record[0] if record else RAW


class KeyList(msgspec.Struct, frozen=True, array_like=True):
    """An environment's entry `keys`: what its records may be encrypted with.

    It may hold plain records only while it has a `plain_permit`, which nobody can make without a key.
    """

    ids: list[bytes]
    plain_permit: bytes | None = None


def write_key_list(keys: KeyList) -> bytes:
    body = msgspec.msgpack.encode(keys)
    return xxhash.xxh3_64_digest(body) + body


def read_key_list(entry: bytes) -> KeyList | None:
    """None if it is damaged, which must not pass for a wrong key."""
    body = entry[_DIGEST_BYTES:]
    try:
        is_whole = xxhash.xxh3_64_digest(body) == entry[:_DIGEST_BYTES]
        return msgspec.msgpack.decode(body, type=KeyList) if is_whole else None
    except (msgspec.DecodeError, RecursionError):
        return None
