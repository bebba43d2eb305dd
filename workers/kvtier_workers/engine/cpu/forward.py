"""The forward pass of the Llama-like models on packed fp32 weights, in fewer calls than transformers makes.

On CPU each call is paid for in full, with caches that the last matrix has just emptied.
The modules, and so the weights and options, are still transformers'.
"""

from typing import Any, Protocol

import torch

from kvtier_workers.attention.batch import Attend, Backend, Span
from kvtier_workers.engine.architectures import is_llama_like, window_of
from kvtier_workers.engine.cpu.compiled_layers import CompiledLayers
from kvtier_workers.engine.cpu.torch_layers import Norm, TorchLayers
from kvtier_workers.engine.cpu.weights import PackedPart


class Layers(Protocol):
    """What each layer does on either side of its attention."""

    def begin(self, slots: list[int], positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        """Start a step. Each argument has an entry for each token."""

    def store(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        """Write the tokens' keys and values to the pool, and return their queries."""

    def finish(self, layer: int, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        """The layer's output for any of the step's tokens. It may overwrite `x`."""


class CpuPass:
    def __init__(self, network: Any, pool: torch.Tensor, backend: Backend) -> None:
        self._base = base = network.base_model
        self._pool, self._backend = pool, backend
        self._heads = network.config.num_attention_heads
        self._layers: Layers = (CompiledLayers if CompiledLayers.fits(base) else TorchLayers)(base, pool)
        attentions = (layer.self_attn for layer in base.layers)
        self._options = [(each.scaling, window_of(each, network.config)) for each in attentions]
        self._norm = Norm(base.norm)

    @staticmethod
    def fits(network: Any) -> bool:
        return is_llama_like(network.config) and isinstance(network.base_model.layers[0].mlp.down_proj, PackedPart)

    def __call__(self, token_ids: torch.Tensor, spans: list[Span], rows: list[int]) -> torch.Tensor:
        """The input of the output layer, for those rows. Of the last layer, the others need only keys and values."""
        block_size, last = self._pool.shape[4], len(self._options) - 1
        tokens = [(position, span.slots) for span in spans for position in range(span.start, span.end)]
        positions = torch.tensor([position for position, _ in tokens])
        x: torch.Tensor = self._base.embed_tokens(token_ids)
        cos, sin = (angles[0] for angles in self._base.rotary_emb(x, positions[None]))
        self._layers.begin([slots[position // block_size] for position, slots in tokens], positions, cos, sin)
        attend = self._backend(self._pool, spans, self._heads)
        for layer in range(last):
            x = self._finish(layer, x, self._layers.store(layer, x), attend)
        query = self._layers.store(last, x)
        if not rows:
            return x[:0]
        if rows != list(range(len(x))):
            spans = [Span(position, position + 1, slots) for position, slots in (tokens[row] for row in rows)]
            x, query, attend = x[rows], query[rows], self._backend(self._pool, spans, self._heads)
        return self._norm(self._finish(last, x, query, attend))

    def _finish(self, layer: int, x: torch.Tensor, query: torch.Tensor, attend: Attend) -> torch.Tensor:
        return self._layers.finish(layer, x, attend(query, layer, *self._options[layer]))
