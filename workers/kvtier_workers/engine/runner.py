"""One forward pass over a flat batch of tokens from many sequences."""

import torch

from kvtier_workers.attention.batch import Backend, Span
from kvtier_workers.attention.plugin import PagedStep
from kvtier_workers.engine.model import Model
from kvtier_workers.engine.sampler import sample
from kvtier_workers.engine.sequence import Work
from kvtier_workers.messages import Drawn, NoToken


class ModelRunner:
    def __init__(self, model: Model, pool: torch.Tensor, backend: Backend) -> None:
        self._model = model
        self._pool = pool
        self._backend = backend

    @torch.inference_mode()
    def run(self, batch: list[Work]) -> list[Drawn | NoToken]:
        """Compute the batch's KV, and a token for each work that samples. The KV is complete on return."""
        token_ids: list[int] = []
        rows = []
        for work in batch:
            token_ids += work.sequence.tokens[work.start : work.end]
            if work.samples:
                rows.append(len(token_ids) - 1)
        spans = [Span(work.start, work.end, work.sequence.table.slots) for work in batch]
        logits = self.logits(token_ids, spans, rows)
        if rows:
            return sample(logits, [(work.sequence.sampling, work.end) for work in batch if work.samples])
        if self._pool.is_cuda:
            torch.cuda.current_stream().synchronize()
        return []

    @torch.inference_mode()
    def logits(self, token_ids: list[int], spans: list[Span], rows: list[int]) -> torch.Tensor:
        """The logits that follow the given rows of the batch."""
        network = self._model.network
        step = PagedStep(self._pool, spans, self._model.heads, self._backend)
        hidden = network.base_model(
            input_ids=torch.tensor([token_ids], device=self._pool.device),
            position_ids=step.positions[None],
            use_cache=False,
            return_dict=True,
            output_attentions=False,
            output_hidden_states=False,
            kvtier_step=step,
        ).last_hidden_state
        logits: torch.Tensor = network.lm_head(hidden[0, rows]) if rows else hidden.new_empty(0, self._model.vocab_size)
        return logits
