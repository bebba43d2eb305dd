"""From logits to tokens, for a whole batch at once. A draw depends on its logits, seed and position alone.

The number of operators depends on a batch's options, and not on its rows. Only `Draws.read` waits for the device.
"""

import hashlib
import math
import struct

import numpy as np
import torch
from torch.nn.functional import pad

from kvtier.core.sampling import Sampling
from kvtier_workers.attention.upload import upload
from kvtier_workers.engine.sampling import token_weights
from kvtier_workers.engine.sampling.adjustments import penalize
from kvtier_workers.messages import SampledToken, SamplingError

_GREEDY_BELOW = 1e-5  # dividing by less would overflow, and changes nothing
_FLAT_ABOVE = 1e30  # the inverse of more would be 0 in float32, and changes nothing
_TOP_P_CANDIDATES = 256
_TIED_CANDIDATES = 16  # beyond top_k
_NOT_FINITE = SamplingError("the model's logits are not finite; its dtype may be too narrow")

Requests = list[tuple[Sampling, int]]  # for each row of logits: how to sample, and the token's position
Allowed = dict[int, torch.Tensor]  # for some rows: a flag on the CPU for each token that may be sampled


class Draws:
    """A token for each row, launched on the device. Log-probabilities take no account of `allowed` or `adjusted`.

    `token_ids` stays on the device, for the next step. Even a row that gets no token has a valid id there.
    """

    def __init__(
        self,
        logits: torch.Tensor,
        requests: Requests,
        allowed: Allowed | None = None,
        adjusted: torch.Tensor | None = None,
    ) -> None:
        scores = logits if adjusted is None else adjusted
        self._wanted = {row: each.logprobs for row, (each, _) in enumerate(requests) if each.logprobs is not None}
        peaks, self.token_ids = _choose(scores, _masked(scores, allowed) if allowed else scores, requests)
        self._results = [peaks, self.token_ids, *(self._logprobs(logits) if self._wanted else ())]
        self._copied: torch.cuda.Event | None = None
        if logits.is_cuda:  # each copy gets pinned memory of its own from torch's allocator
            self._results = [result.to("cpu", non_blocking=True) for result in self._results]
            self._copied = torch.cuda.current_stream().record_event()

    def ready(self) -> bool:
        """Whether these draws, and all that was launched before them, are complete."""
        return not self._copied or self._copied.query()

    def read(self) -> list[SampledToken | SamplingError]:
        if self._copied:
            self._copied.synchronize()
        peaks, token_ids, *logprobs = (result.tolist() for result in self._results)
        sampled = [SampledToken(token_id) for token_id in token_ids]
        for (row, count), (own,), top, ids in zip(self._wanted.items(), *logprobs, strict=True):
            sampled[row] = SampledToken(token_ids[row], own, list(zip(ids[:count], top[:count], strict=True)))
        return [token if math.isfinite(peak) else _NOT_FINITE for token, peak in zip(sampled, peaks, strict=True)]

    def _logprobs(self, logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rows = _Rows(list(self._wanted), logits)
        logprobs = rows.of(logits).log_softmax(1, dtype=torch.float32)
        top, ids = logprobs.topk(min(max(self._wanted.values()), logits.shape[1]))
        return logprobs.gather(1, rows.of(self.token_ids)[:, None]), top, ids


def sample(
    logits: torch.Tensor, requests: Requests, allowed: Allowed | None = None
) -> list[SampledToken | SamplingError]:
    return Draws(logits, requests, allowed).read()


def rehearse(logits: torch.Tensor) -> None:
    """Sample in the way that takes most memory and every kernel, so that neither is new to a request."""
    rows, vocab_size = logits.shape
    costly = Sampling(1, temperature=1.0, top_p=0.5, top_k=vocab_size - 1, logprobs=5, min_p=1e-9)
    allowed = dict.fromkeys(range(rows), torch.ones(vocab_size, dtype=torch.bool))
    counts = logits.new_zeros(2 * rows, vocab_size, dtype=torch.int32)  # the table of them is up to twice a batch
    adjusted = penalize(logits.to(torch.float32, copy=True), counts[:rows], logits.new_ones(3, rows, 1).float())
    for others in ([], [Sampling(1), Sampling(1, temperature=1.0)]):  # with others, the costly rows are copied out
        requests = [(each, 0) for each in ([costly] * rows + others)[-rows:]]
        sample(logits, requests, allowed)
        Draws(logits, requests, allowed, adjusted).read()


class _Rows:
    """Some rows of a batch, in order. If they are all, nothing is copied."""

    def __init__(self, rows: list[int], batch: torch.Tensor) -> None:
        self._index = None if len(rows) == len(batch) else upload(np.array(rows, np.int64), batch.device)

    def of(self, batch: torch.Tensor) -> torch.Tensor:
        return batch if self._index is None else batch.index_select(0, self._index)

    def put(self, batch: torch.Tensor, values: torch.Tensor) -> None:
        """`values` came from `of`, and have been changed in place."""
        if self._index is not None:
            batch.index_copy_(0, self._index, values)


def _masked(logits: torch.Tensor, allowed: Allowed) -> torch.Tensor:
    rows, scores = _Rows(sorted(allowed), logits), logits.clone()
    flags = upload(torch.stack([allowed[row] for row in sorted(allowed)]).numpy(), logits.device)
    rows.put(scores, rows.of(scores).add_(torch.where(flags, 0.0, -math.inf)))  # adding keeps a NaN in sight
    return scores


def _choose(logits: torch.Tensor, scores: torch.Tensor, requests: Requests) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's highest score, and its token."""
    drawing = [row for row, (each, _) in enumerate(requests) if each.temperature >= _GREEDY_BELOW and each.top_p]
    if drawing and len(drawing) == len(requests):
        peaks = scores.amax(1)
        return peaks, _draw(logits, scores, peaks, requests)
    peaks, token_ids = scores.max(1)
    if drawing:
        rows = _Rows(drawing, logits)
        own_logits = rows.of(logits)
        own_scores = own_logits if scores is logits else rows.of(scores)
        rows.put(token_ids, _draw(own_logits, own_scores, rows.of(peaks), [requests[row] for row in drawing]))
    return peaks, token_ids


def _draw(logits: torch.Tensor, scores: torch.Tensor, peaks: torch.Tensor, requests: Requests) -> torch.Tensor:
    vocab_size = logits.shape[1]
    if padding := -vocab_size % token_weights.CHUNK:
        logits, scores = (pad(each, (0, padding), value=-math.inf) for each in (logits, scores))
    numbers = [(1 / min(each.temperature, _FLAT_ABOVE), _uniform(each.seed, at)) for each, at in requests]
    inverse_temperatures, uniforms = _columns(numbers, logits.device)
    weights = token_weights.weigh(scores - peaks[:, None].float(), inverse_temperatures.float())
    if any(each.min_p for each, _ in requests):
        token_weights.keep_min_p(
            weights, upload(np.array([[each.min_p] for each, _ in requests], np.float64), logits.device)
        )
    cuts = {
        row: (each.top_k if 0 < each.top_k < vocab_size else math.inf, each.top_p)
        for row, (each, _) in enumerate(requests)
        if 0 < each.top_k < vocab_size or each.top_p < 1
    }
    if cuts:
        _cut(logits, scores, weights, cuts)
    return token_weights.draw(weights, uniforms)[:, 0].clamp_(max=vocab_size - 1)


def _cut(
    logits: torch.Tensor, scores: torch.Tensor, weights: torch.Tensor, cuts: dict[int, tuple[float, float]]
) -> None:
    """Apply (top_k, top_p) to the weights of those rows."""
    rows = _Rows(list(cuts), logits)
    kept = rows.of(weights)
    top_k, top_p = _columns(list(cuts.values()), logits.device)
    candidates = max(int(k) + _TIED_CANDIDATES if k < math.inf else _TOP_P_CANDIDATES for k, _ in cuts.values())
    if not (logits.is_cpu and token_weights.keep_among_likeliest(rows.of(scores), kept, top_k, top_p, candidates)):
        logits = rows.of(logits)  # masked tokens would all fall in one bin of a histogram, and queue for it
        if any(k < math.inf for k, _ in cuts.values()):
            token_weights.keep_top_k(logits, kept, top_k)
        if any(p < 1 for _, p in cuts.values()):
            token_weights.keep_top_p(logits, kept, top_p)
    rows.put(weights, kept)


def _columns(numbers: list[tuple[float, float]], device: torch.device) -> tuple[torch.Tensor, ...]:
    """Each as float64 [row, 1], in one upload."""
    return upload(np.array(numbers, np.float64).T[..., None].copy(), device).unbind()


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)
