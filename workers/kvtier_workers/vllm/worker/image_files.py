"""An image's file, to its pixels, by vLLM's own decoding. What would take too long is refused first."""

import io
import re
from typing import Any

import numpy as np
from PIL import Image
from vllm.multimodal.media.image import ImageMediaIO

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200  # a processor that scales the short side up would make a thinner image huge
_MAX_SCANS = 256  # each is a pass over all pixels; encoders write about ten
_START_OF_SCAN = b"\xff\xda"
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_GREY_16_BIT_PNG = re.compile(rb"\x89PNG.{8}IHDR.{8}\x10\x00", re.DOTALL)


def pixels_in(data: bytes) -> int:
    """From the header. A ValueError completes "the image ..."."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            (width, height), is_progressive = image.size, image.info.get("progressive")
    except Image.DecompressionBombError:
        raise ValueError(f"has more than {MAX_PIXELS:,} pixels, the limit; scale it down") from None
    except Exception:  # Pillow fails in many ways
        raise ValueError("is corrupt: its header cannot be read") from None
    if width * height > MAX_PIXELS:
        raise ValueError(f"has {width} x {height} pixels; the limit is {MAX_PIXELS:,}, so scale it down")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"has {width} x {height} pixels; one side may be at most {MAX_ASPECT_RATIO} times the other")
    if is_progressive and data.count(_START_OF_SCAN) > _MAX_SCANS:
        raise ValueError(f"is a progressive JPEG of more than {_MAX_SCANS} scans, the limit; encode it again")
    return width * height


def load_image(data: bytes) -> Any:
    pixels_in(data)
    try:
        if _GREY_16_BIT_PNG.match(data):
            return _from_16_bits(ImageMediaIO(image_mode=None).load_bytes(data).media)
        return ImageMediaIO().load_bytes(data).media
    except Exception as error:
        raise ValueError(f"is corrupt: {error.__cause__ or error}") from None


def _from_16_bits(image: Image.Image) -> Image.Image:
    """Pillow's conversion clips at 255 instead of scaling, so a scan or a depth map would come out white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey).convert("RGB")
