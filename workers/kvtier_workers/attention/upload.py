"""Copies to the device that the host does not wait for."""

from typing import Any

import numpy.typing as npt
import torch


def upload(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """The array on the device, after the work that is queued there. On CPU it shares the array's memory.

    A copy from pageable memory would wait for that work. torch's allocator of pinned memory gives the staging buffer
    to nobody else until the copy has ended.
    """
    values = torch.from_numpy(array)
    if device.type != "cuda":
        return values
    staging = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
    staging.numpy()[...] = array
    return staging.to(device, non_blocking=True)
