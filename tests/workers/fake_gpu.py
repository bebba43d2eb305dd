"""What stands in for a GPU: Triton's interpreter, attention without host reads, and graphs of torch's CPU operators."""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton has no build for this system")
_UNCAPTURABLE = ("lift_fresh", "nonzero", "masked_select", "unique")  # an upload, or a shape that depends on data


def in_own_process(function, *arguments, **variables):
    code = f"from {function.__module__} import {function.__name__} as run; run(*{arguments!r})"
    environment, root = os.environ | variables, Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-c", code], env=environment, cwd=root, capture_output=True, text=True)


def in_interpreter(function, *arguments):
    """Triton decides whether to interpret when it is imported."""
    return in_own_process(function, *arguments, TRITON_INTERPRET="1")


def load_unpacked(folder, dtype=torch.float32):
    """A model on CPU with its layers as they are on CUDA."""
    from kvtier_workers.engine.model.loading import load_model

    with mock.patch("kvtier_workers.engine.model.loading.prepare_for_cpu"):
        return load_model(Path(folder), dtype, torch.device("cpu"), 8, Path(folder) / "digests")


class MaskedAttention:
    """A static backend in plain torch: every token takes as many keys as the pool holds, and masks the excess."""

    def __init__(self, pool, slots, bucket, heads):
        self.pool, self.slots, self.heads = pool, slots, heads
        self.starts, self.lengths = self.fields = torch.zeros(2, bucket.tokens, dtype=torch.int64)

    def load(self, spans, table_starts):
        rows = [(at, p + 1) for span, at in zip(spans, table_starts, strict=True) for p in range(span.start, span.end)]
        self.fields.zero_()[:, : len(rows)] = torch.tensor(rows).T

    def __call__(self, query, layer, scale, window, sinks=None):
        blocks, _, _, kv_heads, block_size, _ = self.pool.shape
        first = (self.lengths[:, None] - window).clamp(min=0) if window else 0  # a sequence may outgrow the pool
        columns = first + torch.arange(blocks * block_size)
        slots = self.slots[(self.starts[:, None] + columns // block_size).clamp(max=len(self.slots) - 1)]
        distance = self.lengths[:, None] - 1 - columns
        unseen = (distance < 0) | (distance >= (window or blocks * block_size))
        kv = self.pool[slots, layer, :, :, columns % block_size].float().masked_fill_(unseen[..., None, None, None], 0)
        scores = torch.einsum("rhgd,rthd->rhgt", query.float().unflatten(1, (kv_heads, -1)), kv[:, :, 0]) * scale
        scores = scores.masked_fill(unseen[:, None, None], -1e30)
        weights = scores.softmax(-1)
        if sinks is not None:
            weights = weights * (scores.logsumexp(-1) - sinks.view(kv_heads, -1)).sigmoid()[..., None]
        return torch.einsum("rhgt,rthd->rhgd", weights, kv[:, :, 1]).flatten(1, 2).to(query.dtype)


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        reads = not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result))
        if reads or any(name in str(operator) for name in _UNCAPTURABLE):
            raise RuntimeError(f"{operator} is not permitted when stream is capturing")
        self.calls.append((operator, (args, kwargs or {}), result))
        return result


@contextlib.contextmanager
def _recording_kernels(calls):
    """The interpreter works on tensors' memory, where torch does not see it. A launch keeps its grid and numbers."""
    if not os.environ.get("TRITON_INTERPRET"):
        yield
        return
    from triton.runtime.interpreter import InterpretedFunction

    def record(kernel, *args, run=InterpretedFunction.run, **kwargs):
        calls.append((functools.partial(run, kernel), (args, kwargs), None))

    with mock.patch.object(InterpretedFunction, "run", record):
        yield


def recorded(step):
    """Captures as CUDA does: a replay runs the same operators on the same inputs, and none of the step's Python."""
    capturing = mock.patch("torch.cuda.is_current_stream_capturing", return_value=True)
    with capturing, _Recording() as recording, _recording_kernels(recording.calls):
        step()

    def replay():
        fresh = {}
        for operator, arguments, result in recording.calls:
            args, kwargs = tree_map(lambda leaf: fresh.get(id(leaf), leaf), arguments)
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(operator(*args, **kwargs)), strict=True))

    return replay


def uncaptured(step):
    return step


@contextlib.contextmanager
def compiling_for(capability, multiprocessors=132):
    """A launch compiles for such a card, as Triton would there, and runs nothing. Gives the kernels, by their hash."""
    import triton
    from triton.backends.compiler import GPUTarget

    from kvtier_workers.attention.plan import Card

    driver = mock.Mock(get_current_device=lambda: capability, get_current_stream=lambda _: 0)
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    kernels, card = {}, Card(multiprocessors, capability // 10)

    def compile_only(function, *args, warmup, run=triton.JITFunction.run, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("kvtier_workers.attention.triton_kernel._card", return_value=card),
    ):
        yield kernels
