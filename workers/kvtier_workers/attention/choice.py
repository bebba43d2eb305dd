"""Which attention backend a worker uses."""

import logging

import torch

from kvtier.core.errors import one_line
from kvtier_workers.attention.batch import Backend, KvLayout, StaticBackend
from kvtier_workers.attention.compiled import compiled_attention, compiled_attention_fits
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.reference import TOLERANCE, sample_sinks, worst_error
from kvtier_workers.attention.split_check import worst_split_error

log = logging.getLogger(__name__)

_CHECKED_WINDOWS = (None, 24)


def choose_backend(layout: KvLayout, heads: int, device: torch.device, *, has_sinks: bool = False) -> Backend:
    if device.type == "cuda":
        return checked_kernel(layout, heads, device, has_sinks=has_sinks)
    return compiled_attention if compiled_attention_fits(layout) else gathered_attention


def static_backend(chosen: Backend) -> StaticBackend | None:
    """The chosen backend in a form that can be captured. Only the Triton kernels have one."""
    if chosen in (gathered_attention, compiled_attention):
        return None
    from kvtier_workers.attention.triton_kernel import StaticTritonAttention

    return StaticTritonAttention


def checked_kernel(layout: KvLayout, heads: int, device: torch.device, *, has_sinks: bool = False) -> Backend:
    """The Triton kernels if they agree with the reference here, at this model's shapes; else the slower fallback."""
    try:
        from kvtier_workers.attention.triton_kernel import StaticTritonAttention, triton_attention

        sinks = sample_sinks(heads, layout.dtype, device) if has_sinks else None
        errors = [worst_error(triton_attention, layout, heads, device, window, sinks) for window in _CHECKED_WINDOWS]
        errors.append(worst_split_error(triton_attention, StaticTritonAttention, layout, heads, device, sinks))
        if not (wrong := [error for error in errors if not error <= TOLERANCE[layout.dtype]]):
            return triton_attention
        problem = f"it differs from the reference by {wrong[0]:.3g}, above {TOLERANCE[layout.dtype]}"
    except Exception as error:  # a missing package or C compiler, a compile error, too little shared memory
        problem = f"{type(error).__name__}: {one_line(error)[:500]}"
    log.error("THE TRITON ATTENTION KERNEL FAILED ITS CHECK (%s). Using torch's attention: right, but slower.", problem)
    return gathered_attention
