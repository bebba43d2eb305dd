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
    has_records: bool = False  # or cannot be looked into

    @property
    def listed(self) -> KeyList | None:
        return encrypted.read_key_list(self.entry) if self.entry else None

    @property
    def is_untouched(self) -> bool:
        return self.entry is None and not self.first_id

    @property
    def needs_permit(self) -> bool:
        return self.is_untouched and self.has_records

    def permits_plain(self, keys: Sequence[DiskKey]) -> bool:
        return (listed := self.listed) is not None and any(listed.plain_permit == key.plain_permit for key in keys)

    def require(self, keys: Sequence[DiskKey], folder: Path) -> None:
        if not keys and not self.is_untouched:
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


def permits_are_due(uses: Sequence[KeyUse], keys: Sequence[DiskKey]) -> bool:
    """Whether a folder has plain records that lack a permit and deserve one.

    They do if it was never encrypted, or if a sibling's permit vouches that they only missed the first keyed start.
    """
    is_genuine = all(use.is_untouched for use in uses) or any(use.permits_plain(keys) for use in uses)
    return is_genuine and any(use.needs_permit for use in uses)


@dataclass(frozen=True, slots=True)
class Keyring:
    """In place of a key, None stands for plain records."""

    current: DiskKey | None = None
    older: tuple[DiskKey | None, ...] = ()  # read, until their records are encrypted again
    vouches: bool = False  # it keeps a permit, for a sibling that has yet to get its own

    @classmethod
    def choose(cls, keys: Sequence[DiskKey], use: KeyUse, *, permits_due: bool) -> Self:
        if not keys:
            return cls()
        listed = use.listed
        older = [key for key in keys[1:] if (key.id in listed.ids if listed else use.first_id)]
        reads_plain = use.permits_plain(keys) or (permits_due and use.is_untouched)
        return cls(keys[0], (*older, None) if reads_plain else tuple(older), vouches=permits_due)

    @property
    def entry(self) -> bytes | None:
        if not self.current:
            return None
        ids = [key.id for key in (self.current, *self.older) if key]
        permit = self.current.plain_permit if None in self.older or self.vouches else None
        return encrypted.write_key_list(KeyList(ids, permit))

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
