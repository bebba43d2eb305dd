"""What stands in for a GPU: Triton's interpreter, attention without host reads, and graphs of torch's CPU operators."""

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


def masked_attention(pool, tables, heads):
    """A static backend in plain torch: every row takes as many tokens as the pool holds, and masks the excess."""
    blocks, _, _, kv_heads, block_size, _ = pool.shape

    def attend(query, layer, scale, window):
        columns = torch.arange(blocks * block_size)
        slots = tables.slots[(tables.starts[:, None] + columns // block_size).clamp(max=len(tables.slots) - 1)]
        distance = tables.lengths[:, None] - 1 - columns
        unseen = (distance < 0) | (distance >= (window or len(columns)))
        kv = pool[slots, layer, :, :, columns % block_size].float().masked_fill(unseen[..., None, None, None], 0)
        key, value = kv.repeat_interleave(heads // kv_heads, dim=3).unbind(2)
        scores = torch.einsum("rhd,rthd->rht", query.float(), key) * scale
        weights = scores.masked_fill(unseen[:, None], -1e30).softmax(-1)
        return torch.einsum("rht,rthd->rhd", weights, value).to(query.dtype)

    return attend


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


def recorded(step):
    """Captures as CUDA does: a replay runs the same operators on the same inputs, and none of the step's Python."""
    with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True), _Recording() as recording:
        step()

    def replay():
        fresh = {}
        for operator, arguments, result in recording.calls:
            args, kwargs = tree_map(lambda leaf: fresh.get(id(leaf), leaf), arguments)
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(operator(*args, **kwargs)), strict=True))

    return replay


def uncaptured(step):
    return step
