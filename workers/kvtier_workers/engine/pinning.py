"""Pins the host pool in place, in pieces: one `cudaHostRegister` of 512 GiB fails, and `pin_memory` would round up.

CUDA refuses a copy that spans two registrations. So pieces hold whole slots, and a copy of neighbouring slots must
start anew at each slot whose number is a multiple of `piece_slots`.
"""

import contextlib
import math
import mmap

import torch

from kvtier.core.errors import SetupError
from kvtier.core.units import GIB, format_bytes

_PIECE_BYTES = 64 * GIB


class PinError(SetupError):
    def __init__(self, size_bytes: int, status: int) -> None:
        super().__init__(
            f"cannot pin the host pool of {format_bytes(size_bytes)} (CUDA error {status}); lower --host-cache"
        )


def piece_slots(block_bytes: int) -> int:
    """The slots in each piece but the last. Pieces end on page boundaries, so that no page is registered twice."""
    aligned = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, block_bytes)
    slots = max(_PIECE_BYTES // block_bytes, 1)
    return slots - slots % aligned or slots


def pin(pool: torch.Tensor) -> None:
    """All of a pool of [slot, byte], or nothing. It takes about 0.1 s a GB, so never call it within a step."""
    cudart, step = torch.cuda.cudart(), piece_slots(pool.shape[1])
    for first in range(0, len(pool), step):
        piece = pool[first : first + step]
        if status := int(cudart.cudaHostRegister(piece.data_ptr(), piece.nbytes, 0)):
            unpin(pool[:first])
            _clear_last_error()
            raise PinError(pool.nbytes, status)


def unpin(pool: torch.Tensor) -> None:
    for first in range(0, len(pool), piece_slots(pool.shape[1])):
        torch.cuda.cudart().cudaHostUnregister(pool[first].data_ptr())


def _clear_last_error() -> None:
    """Else the next kernel would raise it. torch has no `cudaGetLastError`, but calls that after each launch."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")
