"""Adapters within one step: each adds its low-rank product to its own rows of the flat batch.

They are hooks on the base's layers, packed or not, and exist only for that step. A step without adapters has none.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from kvtier_workers.attention.upload import upload
from kvtier_workers.engine.model.adapters import Adapter, LowRank

_OUTPUT_LAYER = "lm_head"  # it sees only the rows that need logits
_Rows = slice | torch.Tensor


class AdapterHooks:
    def __init__(self, network: Any, device: torch.device) -> None:
        self._modules = dict(network.named_modules())
        self._device = device

    @contextlib.contextmanager
    def applied(self, adapters: list[Adapter | None], logit_rows: list[int]) -> Iterator[None]:
        """`adapters` has an entry for each token of the batch."""
        updates: dict[str, list[tuple[_Rows, LowRank]]] = defaultdict(list)
        at_output = self._rows([adapters[row] for row in logit_rows])
        for adapter, rows in self._rows(adapters).items():
            for name, layer in adapter.layers.items():
                if name != _OUTPUT_LAYER:
                    updates[name].append((rows, layer))
                elif adapter in at_output:
                    updates[name].append((at_output[adapter], layer))
        with contextlib.ExitStack() as hooks:
            for name, layers in updates.items():
                hooks.enter_context(self._modules[name].register_forward_hook(functools.partial(_add, layers)))
            yield

    def _rows(self, adapters: list[Adapter | None]) -> dict[Adapter, _Rows]:
        """Adjacent rows become a slice, which needs no gathering."""
        found, row = defaultdict(list), 0
        for adapter, run in itertools.groupby(adapters):
            first, row = row, row + len(list(run))
            if adapter:
                found[adapter].append((first, row))
        return {
            adapter: slice(*runs[0])
            if len(runs) == 1
            else upload(np.concatenate([np.arange(*run) for run in runs]), self._device)
            for adapter, runs in found.items()
        }


def _add(layers: list[tuple[_Rows, LowRank]], _module: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    for rows, layer in layers:
        output[..., rows, :] += linear(linear(inputs[0][..., rows, :], layer.down), layer.up)
