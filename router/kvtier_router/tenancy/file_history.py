"""What a router knows of the tenants file's versions, so that no edit starts from one that is out of date."""

from typing import NamedTuple

_MAX_VERSIONS = 10_000


class PendingChange(NamedTuple):
    """A new file that a router could not write, and returned to its caller to install."""

    base_version: str
    version: str


class FileHistory:
    """The versions that this router has had in force, and the last change that it knows to have been returned."""

    def __init__(self) -> None:
        self.change: PendingChange | None = None
        self._versions: dict[str, None] = {}  # the one in force is last

    def __contains__(self, version: str) -> bool:
        return version in self._versions

    def loaded(self, version: str) -> None:
        self._versions.pop(version, None)
        self._versions[version] = None
        if len(self._versions) > _MAX_VERSIONS:
            del self._versions[next(iter(self._versions))]
        if not self.pending_version:  # or it would be pending again if someone put the old file back
            self.change = None

    @property
    def pending_version(self) -> str:
        """Empty once the change is in force here, or another file has replaced the one that it started from."""
        current = next(reversed(self._versions), "")
        if not (change := self.change) or change.version == current:
            return ""
        return "" if change.base_version != current and change.base_version in self else change.version
