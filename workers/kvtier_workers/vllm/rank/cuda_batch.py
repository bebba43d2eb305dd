"""The CUDA driver's `cuMemcpyBatchAsync`: many copies for the price of one call. Torch does not offer it."""

import ctypes
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

Addresses = NDArray[numpy.int64]

_VERSION = 12080  # the first that has the call. Asking for it gets this signature from later drivers too
_IN_STREAM_ORDER, _IN_ANY_ORDER = 1, 3  # CUmemcpySrcAccessOrder
_USES_HOST_ADDRESSES = 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
_BLACKWELL = 10  # the major number of its compute capability
_MOST_COPIES = 8192  # in one call; 51,828 have crashed a driver (vllm#49276)
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
# dsts, srcs, sizes, count, attrs, attrsIdxs, numAttrs, failIdx, stream. The GIL is released during the call.
SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, *[_POINTER] * 3, _SIZE, _POINTER, _POINTER, _SIZE, _POINTER, _POINTER)


class _Attributes(ctypes.Structure):
    """CUmemcpyAttributes."""

    _fields_ = (("source_order", ctypes.c_int), ("location_hints", ctypes.c_int * 4), ("flags", ctypes.c_uint))


class BatchError(RuntimeError):
    pass


def load_driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _require_safe_card(driver: Any, device: torch.device) -> None:
    """No trial can find these faults, for they end the process."""
    if torch.cuda.get_device_capability(device)[0] >= _BLACKWELL:  # vllm#49276, lmdeploy#4838
        raise BatchError("cuMemcpyBatchAsync is known to crash or hang on Blackwell cards")
    card, usable = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(card), device.index or 0)
    driver.cuDeviceGetAttribute(ctypes.byref(usable), _USES_HOST_ADDRESSES, card)
    if not usable.value:  # sglang#40232
        raise BatchError("the card cannot reach the host pool by its host addresses")


class CudaBatch:
    """Raises BatchError if the call is missing or unsafe here, or if a trial copy on the current stream goes wrong."""

    def __init__(self, device: torch.device) -> None:
        address = _POINTER()
        try:
            driver = load_driver()
            find = driver.cuGetProcAddress_v2
        except (OSError, AttributeError) as error:
            raise BatchError(str(error)) from None
        if find(b"cuMemcpyBatchAsync", ctypes.byref(address), _VERSION, ctypes.c_uint64(0), None) or not address.value:
            raise BatchError("the driver is older than CUDA 12.8")
        _require_safe_card(driver, device)
        self._call = SIGNATURE(address.value)
        self._try_out(device)

    def to_device(self, targets: Addresses, sources: Addresses, sizes: Addresses) -> None:
        """The sources must be complete already, for the driver may read them before the stream gets here."""
        self._copy(targets, sources, sizes, _IN_ANY_ORDER)

    def to_host(self, targets: Addresses, sources: Addresses, sizes: Addresses) -> None:
        self._copy(targets, sources, sizes, _IN_STREAM_ORDER)

    def _copy(self, targets: Addresses, sources: Addresses, sizes: Addresses, source_order: int) -> None:
        attributes = (ctypes.byref(_Attributes(source_order)), ctypes.byref(_SIZE(0)), 1)
        stream = torch.cuda.current_stream().cuda_stream
        for first in range(0, len(sizes), _MOST_COPIES):
            arrays = (array[first:].ctypes.data for array in (targets, sources, sizes))
            count = min(len(sizes) - first, _MOST_COPIES)
            if status := self._call(*arrays, count, *attributes, ctypes.byref(_SIZE()), stream):
                raise BatchError(f"cuMemcpyBatchAsync failed with CUDA error {status}")

    def _try_out(self, device: torch.device) -> None:
        sent, back = host = torch.zeros(2, 256, dtype=torch.uint8, pin_memory=device.type == "cuda")
        sent.copy_(torch.arange(256))
        scratch = torch.zeros_like(host[0], device=device)
        halves, sizes = numpy.array([0, 128]), numpy.array([128, 128])
        try:
            self.to_device(scratch.data_ptr() + halves[::-1], sent.data_ptr() + halves, sizes)
            self.to_host(back.data_ptr() + halves, scratch.data_ptr() + halves, sizes)
        finally:
            torch.cuda.current_stream().synchronize()
        if not torch.equal(back, sent.roll(128)):
            raise BatchError("a trial of cuMemcpyBatchAsync gave wrong bytes")
