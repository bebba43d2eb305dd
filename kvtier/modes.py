"""How a request may use the cache."""

from enum import IntEnum

from kvtier.errors import quoted

MAX_RETENTION_S = 86_400.0


class CacheMode(IntEnum):
    """Of several that apply, the greatest wins. The values are those of the proto enum."""

    ON = 1
    READ_ONLY = 2
    OFF = 3

    @classmethod
    def parse(cls, text: object) -> "CacheMode":
        """From `on`, `read_only` (or `read-only`) or `off`."""
        if isinstance(text, cls):
            return text
        name = str(text).strip().upper().replace("-", "_")
        if name not in cls.__members__:
            raise ValueError(f"{quoted(text)} is not on, read_only or off")
        return cls[name]

    def __str__(self) -> str:
        return self.name.lower()
