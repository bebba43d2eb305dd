"""One forward pass over a flat batch of tokens from many sequences."""

import numpy as np
import torch

from kvtier_workers.attention.batch import Backend, Span
from kvtier_workers.attention.plugin import Forward, PagedStep
from kvtier_workers.attention.upload import upload
from kvtier_workers.engine.cpu.forward import CpuPass
from kvtier_workers.engine.cuda.pass_choice import plain_pass
from kvtier_workers.engine.cuda.static_steps import StaticSteps
from kvtier_workers.engine.model.adapters import Adapter
from kvtier_workers.engine.model.loading import Model
from kvtier_workers.engine.model.lora import AdapterHooks
from kvtier_workers.engine.sampling.grammar_masks import GrammarMasks
from kvtier_workers.engine.sampling.sampler import Draws
from kvtier_workers.engine.sequence import Sequence, Work
from kvtier_workers.messages import SampledToken, SamplingError


class LaunchedStep:
    """A step on the device. Sampling is launched apart from the pass, since a grammar's mask needs the token before."""

    _draws: Draws

    def __init__(self, batch: list[Work], logits: torch.Tensor, masks: GrammarMasks) -> None:
        self._sampling = [work for work in batch if work.samples]
        self._logits: torch.Tensor | None = logits
        self._masks = masks
        self._refused: dict[int, SamplingError] = {}

    @torch.inference_mode()
    def sample(self) -> None:
        """Call it once, when the sequences have the tokens of all earlier steps."""
        logits, self._logits = self._logits, None
        assert logits is not None
        allowed = {}
        for row, work in enumerate(self._sampling):
            if work.sequence.grammar and not work.sequence.ended:
                if isinstance(mask := self._masks.allowed(work.sequence), SamplingError):
                    self._refused[row] = mask
                else:
                    allowed[row] = mask
        self._draws = Draws(logits, [(work.sequence.sampling, work.end) for work in self._sampling], allowed)

    def ready(self) -> bool:
        return self._draws.ready()

    def read(self) -> list[SampledToken | SamplingError]:
        """A token for each work that samples. It waits for the step, so the KV is complete on return."""
        return [self._refused.get(row, token) for row, token in enumerate(self._draws.read())]

    def feed(self, token_ids: torch.Tensor, places: dict[Sequence, int]) -> None:
        """Put the tokens that this step draws for those sequences at those places, without reading them."""
        rows = {work.sequence: row for row, work in enumerate(self._sampling)}
        moves = np.array([[rows[sequence] for sequence in places], list(places.values())], np.int64)
        sources, targets = upload(moves, token_ids.device)
        token_ids.index_copy_(0, targets, self._draws.token_ids.index_select(0, sources))


class ModelRunner:
    def __init__(
        self,
        model: Model,
        pool: torch.Tensor,
        backend: Backend,
        static: StaticSteps | None = None,
        forward: Forward | None = None,
    ) -> None:
        self.asynchronous = pool.is_cuda  # whether a step goes on after `launch` has returned
        self._model = model
        self._pool = pool
        self._backend = backend
        self._static = static
        self._hooked_pass = plain_pass(model)
        self._pass = forward or self._hooked_pass
        self._cpu_pass = CpuPass(model.network, pool, backend) if CpuPass.fits(model.network) else None
        self._adapters = {adapter.digest: adapter for adapter in model.adapters.values()}
        self._hooks = AdapterHooks(model.network, pool.device)
        self._masks = GrammarMasks(model.tokenizer_json, model.vocab_size, model.eos_token_ids)

    def run(self, batch: list[Work]) -> list[SampledToken | SamplingError]:
        """Compute the batch's KV, and a token for each work that samples. The KV is complete on return."""
        step = self.launch(batch)
        step.sample()
        return step.read()

    @torch.inference_mode()
    def launch(self, batch: list[Work], previous: LaunchedStep | None = None) -> LaunchedStep:
        """Queue the batch's pass without waiting. A token that a sequence lacks is the one that `previous` draws."""
        known: list[int] = []
        fed: dict[Sequence, int] = {}
        rows = []
        for work in batch:
            if work.start < len(work.sequence.tokens):
                known += work.sequence.tokens[work.start : work.end]
            else:
                fed[work.sequence] = len(known)
                known.append(0)
            if work.samples:
                rows.append(len(known) - 1)
        token_ids = self._upload(known)
        if fed:
            assert previous
            previous.feed(token_ids, fed)
        spans = [Span(work.start, work.end, work.sequence.table.slots) for work in batch]
        logits = self.logits(token_ids, spans, rows, [work.sequence.adapter_digest for work in batch])
        return LaunchedStep(batch, logits, self._masks)

    @torch.inference_mode()
    def logits(
        self,
        token_ids: torch.Tensor | list[int],
        spans: list[Span],
        rows: list[int],
        adapter_digests: list[bytes] | None = None,
    ) -> torch.Tensor:
        """The logits that follow the given rows of the batch. Each span has an adapter's digest, empty for the base."""
        if isinstance(token_ids, list):
            token_ids = self._upload(token_ids)
        digests = adapter_digests or []
        if not any(digests) and self._static and self._static.takes(spans):
            return self._output(self._static.hidden(token_ids, spans), rows)
        if not any(digests) and self._cpu_pass:
            return self._output(self._cpu_pass(token_ids, spans, rows), list(range(len(rows))))
        step = PagedStep(self._pool, spans, self._model.heads, self._backend)
        if not any(digests):
            return self._output(self._pass(token_ids, step), rows)
        adapters: list[Adapter | None] = []
        for span, digest in zip(spans, digests, strict=True):
            # The service admits only digests that we announced. Falling back to the base would poison their keys.
            adapters += [self._adapters[digest] if digest else None] * (span.end - span.start)
        with self._hooks.applied(adapters, rows):
            return self._output(self._hooked_pass(token_ids, step), rows)

    def _output(self, hidden: torch.Tensor, rows: list[int]) -> torch.Tensor:
        if not rows:
            return hidden.new_empty(0, self._model.vocab_size)
        if len(rows) != len(hidden) or rows != list(range(len(rows))):
            hidden = hidden.index_select(0, self._upload(rows))
        logits: torch.Tensor = self._model.network.lm_head(hidden)
        return logits

    def _upload(self, numbers: list[int]) -> torch.Tensor:
        return upload(np.array(numbers, np.int64), self._pool.device)
