"""How a request may use the cache."""

from enum import IntEnum

from kvtier.core.errors import quoted

MAX_RETENTION_S = 86_400.0
_MAX_RETENTIONS = 8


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

    @classmethod
    def from_wire(cls, number: int) -> "CacheMode":
        """A mode of some later release may be stricter than any here, so it counts as off."""
        return cls(number or cls.ON) if 0 <= number <= cls.OFF else cls.OFF

    def __str__(self) -> str:
        return self.name.lower()


def retention_problem(ttls_s: list[float]) -> str | None:
    if len(ttls_s) > _MAX_RETENTIONS:
        return f"there are {len(ttls_s)} cache breakpoints; the limit is {_MAX_RETENTIONS}"
    for ttl_s in ttls_s:
        if not 0 < ttl_s <= MAX_RETENTION_S:
            return f"a retention is {ttl_s} s; it must be above 0 and at most {MAX_RETENTION_S:.0f} s"
    return None
