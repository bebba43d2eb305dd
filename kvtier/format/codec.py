"""Lossless compression of floating-point numbers by byte planes. A stored format: see docs/internals/formats.md.

Only a number's highest byte, with its sign and exponent, is predictable. It goes through zstd; the rest is noise,
and is stored as it is:

    the first byte of every number | the second | ... | a zstd frame of the highest bytes
"""

import numpy as np
import zstandard

# Exponents repeat, but seldom in runs, so the search for matches is cut short and entropy coding does the work.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6, write_content_size=True)


def pack(data: memoryview, value_bytes: int, into: memoryview) -> int | None:
    """The packed length, or None if it does not fit `into`, which is as long as `data`."""
    values = np.frombuffer(data, f"<u{value_bytes}")
    planes = np.frombuffer(into, np.uint8).reshape(value_bytes, -1)
    for index, plane in enumerate(planes):
        np.right_shift(values, 8 * index, out=plane, casting="unsafe")
    frame = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compress(planes[-1].data)
    start = len(data) - len(values)
    if len(frame) >= len(values):
        return None
    into[start : start + len(frame)] = frame
    return start + len(frame)


def unpack(payload: memoryview, value_bytes: int, into: memoryview) -> None:
    """Fill `into`, or raise ValueError."""
    values = np.frombuffer(into, f"<u{value_bytes}")
    start = len(into) - len(values)
    try:
        if zstandard.frame_content_size(payload[start:]) != len(values):  # checked first: it decides the allocation
            raise ValueError("the frame has the wrong size")
        highest = zstandard.ZstdDecompressor().decompress(payload[start:], allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(error) from None
    values[:] = np.frombuffer(highest, np.uint8)
    for plane in np.frombuffer(payload[:start], np.uint8).reshape(-1, len(values))[::-1]:
        values <<= 8
        values |= plane
