"""Copies to the device that the host does not wait for.

A copy from pageable memory would wait for all the work that is queued. These go through torch's allocator of pinned
memory, which gives a staging buffer to nobody else until its copy has ended.
"""

from typing import Any

import numpy.typing as npt
import torch

_RESERVED_SIZES = [1 << shift for shift in range(3, 21)]  # the allocator rounds up to a power of two
_RESERVED_BUFFERS = 8  # of each size: enough for two steps in flight


def upload(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """The array on the device, after the work that is queued there. On CPU it shares the array's memory."""
    return _staged(array, device).to(device, non_blocking=True)


def upload_into(target: torch.Tensor, array: npt.NDArray[Any]) -> None:
    target.copy_(_staged(array, target.device), non_blocking=True)


def reserve_staging() -> None:
    """Fill the allocator's cache with 16 MiB, since pinning new memory in a step can wait for the device."""
    held = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in _RESERVED_SIZES * _RESERVED_BUFFERS]
    held.clear()


def _staged(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    values = torch.from_numpy(array)
    if device.type != "cuda":
        return values
    staging = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
    staging.numpy()[...] = array
    return staging
