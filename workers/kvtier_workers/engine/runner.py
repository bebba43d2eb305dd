"""One forward pass over a flat batch of tokens from many sequences."""

import numpy as np
import torch

from kvtier_workers.attention.batch import Backend, Span
from kvtier_workers.attention.plugin import Forward, paged_step
from kvtier_workers.attention.upload import upload
from kvtier_workers.engine.cpu.forward import CpuPass
from kvtier_workers.engine.cuda.pass_choice import plain_pass
from kvtier_workers.engine.cuda.static_steps import StaticSteps
from kvtier_workers.engine.model.adapters import Adapter
from kvtier_workers.engine.model.loading import Model
from kvtier_workers.engine.model.lora import AdapterHooks
from kvtier_workers.engine.sampling.adjustments import Adjustments
from kvtier_workers.engine.sampling.grammar_masks import GrammarMasks
from kvtier_workers.engine.sampling.prompt_scores import ROWS_AT_ONCE, PromptScores
from kvtier_workers.engine.sampling.sampler import Draws
from kvtier_workers.engine.sequence import PageCopy, Sequence, Work
from kvtier_workers.messages import SampledToken, SamplingError


class LaunchedStep:
    """A step on the device. Sampling is launched apart from the pass, since masks and counts need the token before."""

    _draws: Draws

    def __init__(self, batch: list[Work], logits: torch.Tensor, masks: GrammarMasks, adjustments: Adjustments) -> None:
        self.prompt_scores: dict[Sequence, PromptScores] = {}
        self._sampling = [work for work in batch if work.samples]
        self._is_shared = any(work.sequence.caller != batch[0].sequence.caller for work in batch)
        self._logits: torch.Tensor | None = logits
        self._masks = masks
        self._adjustments = adjustments

    @torch.inference_mode()
    def sample(self) -> None:
        """Call it once, when the sequences have the tokens of all earlier steps."""
        logits, self._logits = self._logits, None
        assert logits is not None
        constrained, adjusting = {}, {}
        for row, work in enumerate(self._sampling):
            if work.sequence.adjusts and not work.sequence.ended:
                adjusting[row] = work.sequence
            if work.sequence.grammar and not work.sequence.ended:
                constrained[row] = work.sequence
        allowed = self._masks.allowed(constrained, for_others=self._is_shared) if constrained else None
        adjusted = self._adjustments.apply(logits, adjusting) if adjusting else None
        self._draws = Draws(logits, [(work.sequence.sampling, work.end) for work in self._sampling], allowed, adjusted)

    def ready(self) -> bool:
        return self._draws.ready()

    def read(self) -> list[SampledToken | SamplingError]:
        """A token for each work that samples. It waits for the step, so the KV is complete on return.

        Sequences get the log-probabilities of their prompts' tokens in this step.
        """
        sampled = self._draws.read()
        for sequence, scores in self.prompt_scores.items():
            sequence.prompt_logprobs.append(scores.read())
        return sampled

    def feed(self, token_ids: torch.Tensor, places: dict[Sequence, int]) -> None:
        """Put the tokens that this step draws for those sequences at those places, without reading them."""
        rows = {work.sequence: row for row, work in enumerate(self._sampling)}
        moves = np.array([[rows[sequence] for sequence in places], list(places.values())], np.int64)
        sources, targets = upload(moves, token_ids.device)
        token_ids.index_copy_(0, targets, self._draws.token_ids.index_select(0, sources))


def copy_page(pool: torch.Tensor, copy: PageCopy) -> None:
    """On the steps' own stream, so after those that were launched before, and before those that follow."""
    page, tokens = pool[copy.target], copy.tokens
    if tokens:
        page[..., :tokens, :] = pool[copy.source, ..., :tokens, :]
    page[..., tokens:, :].zero_()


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
        self._groups = model.groups_in(pool)
        self._backend = backend
        self._static = static
        self._hooked_pass = plain_pass(model)
        self._pass = forward or self._hooked_pass
        self._cpu_pass = CpuPass(model.network, pool, backend) if CpuPass.fits(model.network) else None
        self._adapters = {adapter.digest: adapter for adapter in model.adapters.values()}
        self._hooks = AdapterHooks(model.network, pool.device)
        self.masks = GrammarMasks(model.tokenizer_json, model.vocab_size, model.eos_token_ids)
        self._adjustments = Adjustments(model.vocab_size, model.eos_token_ids)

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
        rows, scoring = [], []
        for work in batch:
            if work.sequence.unscored:
                scoring.append((work, len(known)))
            if work.start < len(work.sequence.tokens):
                known += work.sequence.tokens[work.start : work.end]
            else:
                fed[work.sequence] = len(known)
                known.append(0)
            if work.samples:
                rows.append(len(known) - 1)
        token_ids = self._upload(known)
        for work in batch:
            for copy in work.copies:
                copy_page(self._pool, copy)
        if fed:
            assert previous
            previous.feed(token_ids, fed)
        spans = [Span(w.start, w.end, w.sequence.table.slots, w.sequence.table.group_slots) for w in batch]
        digests = [work.sequence.adapter_digest for work in batch]
        logits, hidden = self._forward(token_ids, spans, rows, digests, every_row=bool(scoring))
        step = LaunchedStep(batch, logits, self.masks, self._adjustments)
        for work, row in scoring:
            if scores := self._score(work, hidden[row:]):
                step.prompt_scores[work.sequence] = scores
        return step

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
        return self._forward(token_ids, spans, rows, adapter_digests or [], every_row=False)[0]

    def _forward(
        self, token_ids: torch.Tensor, spans: list[Span], rows: list[int], digests: list[bytes], *, every_row: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, and the input of the output layer, which is sure to have all rows only with `every_row`."""
        if any(digests):
            return self._adapted(token_ids, spans, rows, digests)
        if self._static and self._static.takes(spans):
            hidden = self._static.hidden(token_ids, spans)
        elif self._cpu_pass and every_row:
            hidden = self._cpu_pass(token_ids, spans, list(range(len(token_ids))))
        elif self._cpu_pass:
            hidden, rows = self._cpu_pass(token_ids, spans, rows), list(range(len(rows)))
        else:
            hidden = self._pass(
                token_ids, paged_step(self._pool, self._groups, spans, self._model.heads, self._backend)
            )
        return self._output(hidden, rows), hidden

    def _adapted(
        self, token_ids: torch.Tensor, spans: list[Span], rows: list[int], digests: list[bytes]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        step = paged_step(self._pool, self._groups, spans, self._model.heads, self._backend)
        adapters: list[Adapter | None] = []
        for span, digest in zip(spans, digests, strict=True):
            # The service admits only digests that we announced. Falling back to the base would poison their keys.
            adapters += [self._adapters[digest] if digest else None] * (span.end - span.start)
        with self._hooks.applied(adapters, rows):
            hidden = self._hooked_pass(token_ids, step)
            return self._output(hidden, rows), hidden

    def _score(self, work: Work, hidden: torch.Tensor) -> PromptScores | None:
        """`hidden` starts at the work's first token. What was scored before a preemption is not scored again."""
        sequence = work.sequence
        last = sequence.prompt_tokens - 1
        start, end = last - sequence.unscored, min(work.end, last)
        if start >= end:
            return None
        sequence.unscored = last - end
        adapter = self._adapters[sequence.adapter_digest] if sequence.adapter_digest else None
        rows, token_ids = hidden[start - work.start : end - work.start], sequence.tokens[start + 1 : end + 1]
        with self._hooks.applied([adapter] * ROWS_AT_ONCE, list(range(ROWS_AT_ONCE))):  # it may adapt the output layer
            return PromptScores(self._model.network.lm_head, rows, token_ids, sequence.sampling.logprobs or 0)

    def _output(self, hidden: torch.Tensor, rows: list[int]) -> torch.Tensor:
        if not rows:
            return hidden.new_empty(0, self._model.vocab_size)
        if len(rows) != len(hidden) or rows != list(range(len(rows))):
            hidden = hidden.index_select(0, self._upload(rows))
        logits: torch.Tensor = self._model.network.lm_head(hidden)
        return logits

    def _upload(self, numbers: list[int]) -> torch.Tensor:
        return upload(np.array(numbers, np.int64), self._pool.device)
