"""Which keys an environment is read and written with, given the key file and what the environment says. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kvtier.core.errors import SetupError
from kvtier.format import encrypted, index_row
from kvtier.format.encrypted import DiskKey, KeyList
from kvtier.format.index_row import Stored
from kvtier.format.record import RecordError


@dataclass(frozen=True, slots=True)
class KeyUse:
    """What an environment shows of its encryption."""

    entry: bytes | None = None  # its `keys`
    first_id: bytes | None = None  # the key of its first encrypted record
    records: int = 0

    @property
    def listed(self) -> KeyList | None:
        return encrypted.read_key_list(self.entry) if self.entry else None

    def permits_plain(self, keys: Sequence[DiskKey]) -> bool:
        return (listed := self.listed) is not None and any(listed.plain_permit == key.plain_permit for key in keys)

    def require(self, keys: Sequence[DiskKey], folder: Path) -> None:
        if not keys and (self.entry is not None or self.first_id):
            raise missing_key(folder)
        needed = listed.ids if (listed := self.listed) else filter(None, [self.first_id])
        if set(needed) - {key.id for key in keys}:
            raise SetupError(
                f"the disk tier in {folder} is encrypted with a key that is not in --disk-key-file; "
                "add that key as a later line, or delete the folder to start with an empty cache"
            )


def missing_key(folder: Path) -> SetupError:
    return SetupError(
        f"the disk tier in {folder} is encrypted; "
        "give its key with --disk-key-file, or delete the folder to start with an empty cache"
    )


def was_never_encrypted(uses: Sequence[KeyUse], keys: Sequence[DiskKey]) -> bool:
    """Whether this is a plain store. A first start with a key may have been killed while it gave out permits."""
    untouched = (not use.first_id and (use.entry is None or use.permits_plain(keys)) for use in uses)
    return all(untouched) and any(use.records for use in uses)


@dataclass(frozen=True, slots=True)
class Keyring:
    """In place of a key, None stands for plain records."""

    current: DiskKey | None = None
    older: tuple[DiskKey | None, ...] = ()  # read, until their records are encrypted again

    @classmethod
    def choose(cls, keys: Sequence[DiskKey], use: KeyUse, *, is_plain_store: bool) -> Self:
        if not keys:
            return cls()
        listed = use.listed
        older = [key for key in keys[1:] if (key.id in listed.ids if listed else use.first_id)]
        return cls(keys[0], (*older, None) if is_plain_store or use.permits_plain(keys) else tuple(older))

    @property
    def entry(self) -> bytes | None:
        if not self.current:
            return None
        ids = [key.id for key in (self.current, *self.older) if key]
        return encrypted.write_key_list(KeyList(ids, self.current.plain_permit if None in self.older else None))

    def stored_names(self, name: bytes) -> list[tuple[DiskKey | None, bytes]]:
        """Under each key, the current one first."""
        return [(key, key.hide(name) if key else name) for key in (self.current, *self.older)]

    def key_of(self, stored_name: bytes) -> DiskKey | None:
        key_id = encrypted.key_id_in(stored_name)
        for key in (self.current, *self.older):
            if (key.id if key else None) == key_id:
                return key
        raise RecordError("it is not encrypted with a key in use")

    def read_row(self, stored_name: bytes, row: bytes) -> Stored:
        key = self.current and self.key_of(stored_name)
        return key.read_row(stored_name, row) if key else index_row.read_row(stored_name, row)


def write_row(key: DiskKey | None, stored_name: bytes, stored: Stored) -> bytes:
    return key.write_row(stored_name, stored) if key else index_row.write_row(stored)
