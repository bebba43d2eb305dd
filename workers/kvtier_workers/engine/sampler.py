"""From logits to tokens. A draw depends on the logits, the seed and the position alone: not on the batch or device."""

import hashlib
import struct

import torch

from kvtier.sampling import Sampling
from kvtier_workers.messages import Drawn, NoToken

_GREEDY_BELOW = 1e-5  # dividing by less would overflow, and changes nothing
_FIRST_CANDIDATES = 256
_NOT_FINITE = NoToken("the model's logits are not finite; its dtype may be too narrow")


def sample(
    logits: torch.Tensor, requests: list[tuple[Sampling, int]], allowed: dict[int, torch.Tensor] | None = None
) -> list[Drawn | NoToken]:
    """A token for each row of logits and its (sampling, position).

    `allowed` flags, for some rows, the tokens that may be drawn. Log-probabilities take no account of it.
    """
    logits = scores = logits.float()
    if allowed:
        scores = logits.clone()
        for row, flags in allowed.items():
            scores[row] += torch.where(flags.to(logits.device), 0.0, -torch.inf)  # adding keeps a NaN in sight
    peaks, tokens = scores.max(dim=-1)
    finite = peaks.isfinite().tolist()
    for row, (sampling, position) in enumerate(requests):
        if finite[row] and sampling.temperature >= _GREEDY_BELOW:
            tokens[row] = _draw(scores[row] - peaks[row], sampling, _uniform(sampling.seed, position))
    return [
        _describe(logits[row], token, requests[row][0].logprobs) if finite[row] else _NOT_FINITE
        for row, token in enumerate(tokens.tolist())
    ]


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def _draw(logits: torch.Tensor, sampling: Sampling, uniform: float) -> torch.Tensor:
    """Inverts the distribution in vocabulary order, so that rounding which swaps two ranks seldom changes the token."""
    weights = (logits.double() / sampling.temperature).exp()
    if 0 < sampling.top_k < len(weights) or sampling.top_p < 1:
        kept = _candidates(weights, sampling)
        weights = torch.zeros_like(weights).index_copy_(0, kept, weights[kept])
    bounds = weights.cumsum(0)
    return torch.searchsorted(bounds, bounds[-1:] * uniform, right=True).clamp_(max=len(weights) - 1)[0]


def _candidates(weights: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """The top_k likeliest tokens, and of those the fewest that hold top_p of their weight."""
    if 0 < sampling.top_k < len(weights):
        top, ids = weights.topk(sampling.top_k)
        needed = top.sum() * sampling.top_p
    else:
        needed = weights.sum() * sampling.top_p
        top, ids = weights.topk(min(_FIRST_CANDIDATES, len(weights)))
        if top.sum() < needed:  # rare, so the whole vocabulary is seldom sorted
            top, ids = weights.sort(descending=True)
    return ids[: int((top.cumsum(0) < needed).sum()) + 1]


def _describe(logits: torch.Tensor, token: int, alternatives: int | None) -> Drawn:
    if alternatives is None:
        return Drawn(token)
    logprobs = logits.log_softmax(0)
    top, ids = logprobs.topk(min(alternatives, len(logprobs)))
    return Drawn(token, float(logprobs[token]), list(zip(ids.tolist(), top.tolist(), strict=True)))
