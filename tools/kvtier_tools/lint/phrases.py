"""Text as phrases, the units by which two prompts are compared. They need no spaces, so Chinese has them too."""

import re
import sys
from collections.abc import Iterable

from msgspec import Struct

_PHRASE = re.compile(r"\w[\w ]{3,}\w")
_LONG_CHARS = 160
# Where a long run without punctuation is cut. That depends on the text there alone, so equal texts get equal cuts.
_CUT = re.compile("[es7] |[" + "".join(map(chr, range(0x3040, 0xD7A4, 24))) + "]")


class Phrase(Struct, frozen=True, gc=False):
    start: int
    end: int
    key: str


def phrases(text: str, start: int = 0, stop: int = sys.maxsize) -> list[Phrase]:
    found = []
    for match in _PHRASE.finditer(text, start, stop):
        at, end = match.span()
        if end - at > _LONG_CHARS:
            for cut in _CUT.finditer(text, at, end):
                if cut.end() - at >= 8 and end - cut.end() >= 4:
                    found.append(Phrase(at, cut.end(), text[at : cut.end()].replace(" ", "")))
                    at = cut.end()
        found.append(Phrase(at, end, text[at:end].replace(" ", "")))
    return found


def key_bytes(keys: Iterable[str]) -> int:
    """Bytes, unlike characters, say about as much in any language."""
    return len("".join(keys).encode())
