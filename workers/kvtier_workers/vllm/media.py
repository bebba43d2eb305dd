"""The images, sounds and videos of a vLLM request, as they enter its keys."""

import math
import re
from typing import Any

from kvtier.core.media import block_extras

# Any other name of an image is the client's own or a serial number, and may mean another image after a restart.
# Newer vLLMs say whether they or the client made the name. That stays in the key, so a client cannot forge vLLM's.
_CONTENT_DIGEST = re.compile(r"(?:content:|uuid:)?[0-9a-f]{64,128}")


def media_extras(features: list[Any], block_size: int, lookahead: int = 0) -> tuple[dict[int, bytes], float]:
    """For each block, the images, sounds and videos in it; and how many blocks can have keys."""
    media = []
    most_blocks = math.inf
    for feature in features:
        name, position = feature.mm_hash or feature.identifier or "", feature.mm_position
        if _CONTENT_DIGEST.fullmatch(name):
            media.append((name, position.offset, position.length))
        else:
            most_blocks = min(most_blocks, max(position.offset - lookahead, 0) // block_size)
    return block_extras(media, block_size, lookahead), most_blocks
