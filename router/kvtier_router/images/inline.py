"""The images that a request carries, within limits. In a message's content, a marker stands for each."""

import binascii
import hashlib
import re

from kvtier.core.media import MAX_PROMPT_IMAGE_BYTES
from kvtier.core.units import MIB, format_bytes
from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.request import Image, Json
from kvtier_router.tenancy.tally import current_tally

MAX_IMAGES = 1500
MAX_IMAGE_BYTES = 20 * MIB
_OPEN, _CLOSE = "\U0010fff0", "\U0010fff1"  # private use
MARKER = re.compile(f"{_OPEN}[a-p]{{32}}{_CLOSE}")

_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_SIGNATURE = re.compile(rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)


class RequestImages:
    """Collects them. Errors count the images from 1, in the request's order."""

    def __init__(self) -> None:
        self.by_marker: dict[str, Image] = {}
        self._count = 0
        self._size_bytes = 0

    def add_url(self, url: str) -> str:
        if url[:5].lower() != "data:":
            if "://" in url[:32]:
                raise self.not_inline("a URL")
            raise self._refusal("has no data: URL; write it as data:image/png;base64,...")
        if not (header := _DATA_URL.match(url)):
            raise self._refusal("has a data: URL without base64; write it as data:image/png;base64,...")
        return self.add_base64(url[header.end() :])

    def add_base64(self, text: str) -> str:
        """As in a browser, it may have line breaks, spaces around it, and no padding."""
        text = text.strip().replace("\n", "").replace("\r", "")
        try:
            data = binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
        except ValueError:
            raise self._refusal("is not valid base64") from None
        return self.add(data)

    def add(self, data: bytes) -> str:
        """Returns the image's marker. Equal files have the same one, on every router."""
        if self._count >= MAX_IMAGES:
            raise invalid(f"the request has more than {MAX_IMAGES} images, the limit")
        if len(data) > MAX_IMAGE_BYTES:
            raise self._refusal(f"has {len(data):,} bytes; the limit is {format_bytes(MAX_IMAGE_BYTES)}")
        if self._size_bytes + len(data) > MAX_PROMPT_IMAGE_BYTES:
            raise invalid(f"the images have more than {format_bytes(MAX_PROMPT_IMAGE_BYTES)} together, the limit")
        if not _SIGNATURE.match(data):
            raise self._refusal("is no PNG, JPEG, WebP or GIF file; convert it to one of those")
        self._count += 1
        self._size_bytes += len(data)
        current_tally().text_bytes += len(data)
        digest = hashlib.sha256(data).digest()
        marker = _OPEN + digest.hex()[:32].translate(_LETTERS) + _CLOSE
        self.by_marker[marker] = Image(digest, data)
        return marker

    def not_inline(self, what: str) -> Refusal:
        return self._refusal(f"is given as {what}, but the router fetches nothing; send the file inline, in base64")

    def check(self, messages: list[Json]) -> None:
        if not self._count:
            return
        check_markers(markers_in(messages), self._count)
        if any(message["role"] == "assistant" and _OPEN in message["content"] for message in messages):
            raise invalid("an image cannot be in a message with the role assistant")

    def _refusal(self, problem: str) -> Refusal:
        return invalid(f"image {self._count + 1} {problem}")


def check_markers(found: list[str], images: int) -> None:
    if len(found) != images:
        raise invalid("the chat's text has the characters U+10FFF0 and U+10FFF1, which mark images here")


def markers_in(messages: list[Json]) -> list[str]:
    return [marker for message in messages for marker in MARKER.findall(message["content"])]


def ends_with_marker(text: str) -> bool:
    return text.endswith(_CLOSE)
