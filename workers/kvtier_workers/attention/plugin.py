"""Our attention as transformers calls it. The model passes no cache and no mask: an `AttentionStep` is both."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from transformers import AttentionInterface

from kvtier_workers.attention.batch import Attend, Backend, Sinks, Span, token_places
from kvtier_workers.attention.upload import upload

ATTENTION_NAME = "kvtier_paged"
_UNSUPPORTED_ARGUMENTS = ("softcap", "head_mask", "position_bias")


class AttentionStep(Protocol):
    pool: torch.Tensor
    positions: torch.Tensor  # int64 [token]
    slots: torch.Tensor  # int64 [token]: the block that gets its KV; negative for padding
    attend: Attend

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        """Store keys and values, each [1, head, token, dim]."""


# forward(token ids, step) -> the input of the output layer, [token, width].
Forward = Callable[[torch.Tensor, AttentionStep], torch.Tensor]


def by_token(pool: torch.Tensor) -> torch.Tensor:
    """The pool as [layer, slot, token, key or value, head, dim]."""
    return pool.permute(1, 0, 4, 2, 3, 5)


class PagedStep:
    def __init__(self, pool: torch.Tensor, spans: list[Span], heads: int, backend: Backend) -> None:
        self.pool = pool
        self.positions, self.slots = upload(token_places(spans, pool.shape[4]), pool.device)
        self._offsets = self.positions % pool.shape[4]
        self._by_token = by_token(pool)
        self.attend = backend(pool, spans, heads)

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        self._by_token[layer].index_put_((self.slots, self._offsets), torch.cat((key, value)).permute(2, 0, 1, 3))


def hidden_states(network: Any, token_ids: torch.Tensor, step: AttentionStep) -> torch.Tensor:
    """The input of the output layer, [token, width]."""
    hidden: torch.Tensor = network.base_model(
        input_ids=token_ids[None],
        position_ids=step.positions[None],
        use_cache=False,
        return_dict=True,
        output_attentions=False,
        output_hidden_states=False,
        kvtier_step=step,
    ).last_hidden_state
    return hidden[0]


def _paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    kvtier_step: AttentionStep,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Sinks = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or any(others.get(name) is not None for name in _UNSUPPORTED_ARGUMENTS):
        raise NotImplementedError("this model's attention needs more than causality, a scale, a window and sinks")
    kvtier_step.write(module.layer_idx, key, value)
    return kvtier_step.attend(query[0].transpose(0, 1), module.layer_idx, scaling, sliding_window, s_aux)[None], None


# No mask function has this name. With one, transformers would search the positions for packed sequences, which waits
# for the device and cannot be captured.
AttentionInterface.register(ATTENTION_NAME, _paged_attention)
