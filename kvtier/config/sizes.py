"""Cache budgets as users write them: `512MiB`, `2GB`, `4096tokens`, `3Mtokens` or `0`."""

import re
from dataclasses import dataclass
from fractions import Fraction

from kvtier.core.errors import SetupError, quoted
from kvtier.core.units import format_bytes

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([km])?\s*(tokens)|(?:([kmgt])(i)?)?b?)", re.ASCII)
_MAX_AMOUNT = 64 << 40  # what LMDB can map in a 47-bit address space, with room to spare


@dataclass(frozen=True, slots=True)
class Size:
    amount: int
    in_tokens: bool = False

    @classmethod
    def parse(cls, text: str, also: str = "") -> "Size":
        """`also` is a word that the caller takes too."""
        match = _SIZE.fullmatch(text.strip().lower())
        if not match:
            hint = f", or `{also}`" if also else ""
            raise ValueError(f"{quoted(text)} is not a size; write one like 512MiB, 2GB, 4096tokens or 0{hint}")
        number, tokens_prefix, tokens, bytes_prefix, binary = match.groups()
        prefix = tokens_prefix or bytes_prefix
        scale = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
        amount = int(Fraction(number) * scale)
        if amount > _MAX_AMOUNT:
            raise ValueError(f"{quoted(text)} is above the limit of {format_bytes(_MAX_AMOUNT)}")
        if not amount and Fraction(number):
            raise ValueError(f"{quoted(text)} is less than one byte or token; add a unit, as in 0.5GiB")
        return cls(amount, in_tokens=bool(tokens))

    def __str__(self) -> str:
        return f"{self.amount}{'tokens' if self.in_tokens else 'B'}"

    def blocks(self, flag: str, block_size: int, block_bytes: int) -> int:
        """Whole blocks in this budget: rounded up for tokens, down for bytes. Only a size of 0 gives none."""
        count = -(-self.amount // block_size) if self.in_tokens else self.amount // block_bytes
        if self.amount and not count:
            raise SetupError(
                f"{flag} is {format_bytes(self.amount)}, less than one block of this model "
                f"({format_bytes(block_bytes)}); raise it"
            )
        return count
