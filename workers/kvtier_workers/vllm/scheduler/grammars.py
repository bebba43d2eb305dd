"""A worker's grammars, enforced in vLLM's scheduler by the same processes as in our own engine.

vLLM's backend knows one end token and no stop tokens, takes a control token such as [THINK] for text, and cannot be
interrupted. So a request comes with a placeholder for vLLM to compile, and our masks are put in that one's place.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from kvtier_workers.grammars.constraints import Constraint, Constraints
from kvtier_workers.messages import SamplingError
from kvtier_workers.vllm.messages import GRAMMAR

PLACEHOLDER = 'start: "?"'


class WorkerGrammars:
    """vLLM applies `min_tokens` itself, and as we do: an end token is allowed early only if nothing else is."""

    def __init__(self, model_config: Any, abort: Callable[[Any, SamplingError], None]) -> None:
        tokenizer_json = _tokenizer_json(Path(model_config.model))  # now, for it takes too long between two steps
        self._all = Constraints(lambda: tokenizer_json, model_config.get_vocab_size())
        self._abort = abort
        self._masks: dict[Any, _Masks] = {}

    def add(self, request: Any, tenant: str) -> None:
        if request.structured_output_request and (grammar := (request.sampling_params.extra_args or {}).get(GRAMMAR)):
            constraint = self._all.open(tenant, grammar, request.sampling_params.all_stop_token_ids)
            self._all.ask(constraint, [], may_end=True)
            request.structured_output_request.grammar = self._masks[request] = _Masks(constraint)

    def poll(self) -> set[Any]:
        """The requests that must stay out of the next step."""
        for request, masks in list(self._masks.items()):
            if request.is_finished():
                self._all.close(self._masks.pop(request).constraint)
            elif not request.num_output_placeholders:
                if masks.constraint.is_wary:
                    request.spec_token_ids = []
                self._ask(request, request.spec_token_ids)
        self._all.poll()
        held = set()
        for request, masks in self._masks.items():
            constraint = masks.constraint
            if constraint.error and not masks.is_aborted:
                masks.is_aborted = True
                self._abort(request, constraint.error)
            is_ready = constraint.masks and not request.num_output_placeholders
            if constraint.error or (constraint.is_wary and not is_ready):
                held.add(request)
        return held

    def wait(self, requests: list[Any], drafts: dict[str, list[int]], *, for_others: bool) -> list[Any]:
        """For the masks of a step that samples for these requests. Returns those whose tokens must be thrown away."""
        own = {request: self._masks[request] for request in requests if request in self._masks}
        for _ in range(2):  # the first may be for an ask that was under way, with another draft
            asked = [request for request in own if self._ask(request, drafts.get(request.request_id, []))]
            constraints = [masks.constraint for masks in own.values() if not masks.constraint.is_late]
            self._all.wait(constraints, for_others=for_others)
            if len(asked) == len(own):
                break
        for masks in own.values():
            masks.reset()
        return [request for request, masks in own.items() if not (masks.constraint.masks and request in asked)]

    def _ask(self, request: Any, draft: list[int]) -> bool:
        """Whether the latest ask is now for the request's next token and that draft, which vLLM pads with -1."""
        constraint = self._masks[request].constraint
        tokens = request.output_token_ids[len(constraint.tokens) :]
        draft = draft[: draft.index(-1)] if -1 in draft else draft
        if tokens or draft != constraint.draft[: len(draft)]:
            if not constraint.masks:
                return False
            self._all.ask(constraint, tokens, may_end=True, draft=draft)
        return True


class _Masks(StructuredOutputGrammar):
    """Shows vLLM the masks that are in hand. A draft's token that its mask forbids is rejected by vLLM's sampler."""

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint
        self.is_aborted = False
        self._drafted = 0

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        row, masks = bitmask[batch_index].numpy().view(np.uint8), self.constraint.masks or []
        if self._drafted < len(masks):
            bits = np.frombuffer(masks[self._drafted], np.uint8)[: len(row)]
            row[: len(bits)], row[len(bits) :] = bits, 0
        else:  # this token will be thrown away
            row[:] = 0xFF

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        self._drafted += len(tokens)
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: tokens.index(-1)] if -1 in tokens else tokens

    def rollback(self, num_tokens: int) -> None:
        self._drafted -= num_tokens

    def is_terminated(self) -> bool:
        return False

    def reset(self) -> None:
        self._drafted = 0


def _tokenizer_json(folder: Path) -> str:
    from kvtier_workers.engine.model.tokenizer import load_tokenizer

    return str(load_tokenizer(folder).backend_tokenizer.to_str())
