"""One forward pass over a flat batch of tokens from many sequences."""

import torch

from kvtier_workers.attention.batch import Backend, Span
from kvtier_workers.attention.plugin import PagedStep, hidden_states
from kvtier_workers.engine.adapters import Adapter
from kvtier_workers.engine.cpu_pass import CpuPass
from kvtier_workers.engine.grammar_masks import GrammarMasks
from kvtier_workers.engine.lora import AdapterHooks
from kvtier_workers.engine.model import Model
from kvtier_workers.engine.sampler import sample
from kvtier_workers.engine.sequence import Work
from kvtier_workers.engine.static_decode import StaticDecode
from kvtier_workers.messages import Drawn, NoToken


class ModelRunner:
    def __init__(self, model: Model, pool: torch.Tensor, backend: Backend, static: StaticDecode | None = None) -> None:
        self._model = model
        self._pool = pool
        self._backend = backend
        self._static = static
        self._cpu_pass = CpuPass(model.network) if CpuPass.fits(model.network) else None
        self._adapters = {adapter.digest: adapter for adapter in model.adapters.values()}
        self._hooks = AdapterHooks(model.network, pool.device)
        self._masks = GrammarMasks(model.tokenizer_json, model.vocab_size, model.eos_token_ids)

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
        logits = self.logits(token_ids, spans, rows, [work.sequence.adapter_digest for work in batch])
        if rows:
            return self._sample(logits, [work for work in batch if work.samples])
        if self._pool.is_cuda:
            torch.cuda.current_stream().synchronize()
        return []

    @torch.inference_mode()
    def logits(
        self, token_ids: list[int], spans: list[Span], rows: list[int], adapter_digests: list[bytes] | None = None
    ) -> torch.Tensor:
        """The logits that follow the given rows of the batch. Each span has an adapter's digest, empty for the base."""
        if not adapter_digests or not any(adapter_digests):
            if self._static and self._static.takes(spans):
                return self._output(self._static.hidden(token_ids, spans), rows)
            if self._cpu_pass:
                step = PagedStep(self._pool, spans, self._model.heads, self._backend)
                return self._output(self._cpu_pass(torch.tensor(token_ids), step, rows), list(range(len(rows))))
            return self._forward(token_ids, spans, rows)
        adapters: list[Adapter | None] = []
        for span, digest in zip(spans, adapter_digests, strict=True):
            # The service admits only digests that we announced. Falling back to the base would poison their keys.
            adapters += [self._adapters[digest] if digest else None] * (span.end - span.start)
        with self._hooks.applied(adapters, rows):
            return self._forward(token_ids, spans, rows)

    def _sample(self, logits: torch.Tensor, batch: list[Work]) -> list[Drawn | NoToken]:
        masks = {row: self._masks.allowed(work.sequence) for row, work in enumerate(batch) if work.sequence.grammar}
        refused = {row: mask for row, mask in masks.items() if isinstance(mask, NoToken)}
        allowed = {row: mask for row, mask in masks.items() if not isinstance(mask, NoToken)}
        drawn = sample(logits, [(work.sequence.sampling, work.end) for work in batch], allowed)
        return [refused.get(row, token) for row, token in enumerate(drawn)]

    def _forward(self, token_ids: list[int], spans: list[Span], rows: list[int]) -> torch.Tensor:
        step = PagedStep(self._pool, spans, self._model.heads, self._backend)
        hidden = hidden_states(self._model.network, torch.tensor(token_ids, device=self._pool.device), step)
        return self._output(hidden, rows)

    def _output(self, hidden: torch.Tensor, rows: list[int]) -> torch.Tensor:
        if not rows:
            return hidden.new_empty(0, self._model.vocab_size)
        if len(rows) != len(hidden) or rows != list(range(len(rows))):  # uploading `rows` waits for the device
            hidden = hidden[rows]
        logits: torch.Tensor = self._model.network.lm_head(hidden)
        return logits
