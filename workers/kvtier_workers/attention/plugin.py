"""Our attention as transformers calls it. The model passes no cache and no mask: an `AttentionStep` is both."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from transformers import AttentionInterface

from kvtier_workers.attention.batch import Attend, Backend, Sinks, Span, token_places
from kvtier_workers.attention.layer_groups import LayerGroups
from kvtier_workers.attention.upload import upload

ATTENTION_NAME = "kvtier_paged"
_UNSUPPORTED_ARGUMENTS = ("softcap", "head_mask", "position_bias")


class AttentionStep(Protocol):
    """One step for the layers that share a page. It numbers them as the page does."""

    pool: torch.Tensor
    positions: torch.Tensor  # int64 [token]
    slots: torch.Tensor  # int64 [token]: the block that gets its KV; negative for padding
    attend: Attend

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        """Store keys and values, each [1, head, token, dim]."""


class ModelStep(Protocol):
    positions: torch.Tensor

    def of_layer(self, layer: int) -> tuple[AttentionStep, int]:
        """The step of that layer's group, and the layer's index in its page."""


# forward(token ids, step) -> the input of the output layer, [token, width].
Forward = Callable[[torch.Tensor, ModelStep], torch.Tensor]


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

    def of_layer(self, layer: int) -> tuple[AttentionStep, int]:
        return self, layer


class GroupedStep:
    """From a step for each group, the spine's first."""

    def __init__(self, groups: LayerGroups, steps: Sequence[AttentionStep]) -> None:
        self.steps = steps
        self.positions = steps[0].positions
        self._places = groups.places

    def of_layer(self, layer: int) -> tuple[AttentionStep, int]:
        group, index = self._places[layer] if self._places else (0, layer)
        return self.steps[group], index


def paged_step(pool: torch.Tensor, groups: LayerGroups, spans: list[Span], heads: int, backend: Backend) -> GroupedStep:
    return GroupedStep(groups, [PagedStep(pool, own, heads, backend) for own in groups.split(spans, pool.shape[4])])


def hidden_states(network: Any, token_ids: torch.Tensor, step: ModelStep) -> torch.Tensor:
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
    kvtier_step: ModelStep,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Sinks = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or any(others.get(name) is not None for name in _UNSUPPORTED_ARGUMENTS):
        raise NotImplementedError("this model's attention needs more than causality, a scale, a window and sinks")
    step, layer = kvtier_step.of_layer(module.layer_idx)
    step.write(layer, key, value)
    return step.attend(query[0].transpose(0, 1), layer, scaling, sliding_window, s_aux)[None], None


# No mask function has this name. With one, transformers would search the positions for packed sequences, which waits
# for the device and cannot be captured.
AttentionInterface.register(ATTENTION_NAME, _paged_attention)
