"""The weights by which tokens are sampled, and the top-k and top-p cuts on them. Every tensor is [row, ...].

Weights are whole numbers, held as float64, that add up to less than 2**53. So a sum is exact in any order, and no row's
result depends on how a kernel divides a batch among its threads. Nothing here sorts a vocabulary.

Tokens rank by logit, and equal ones by id. Rows must be padded to a multiple of `CHUNK` tokens.
"""

import torch

CHUNK = 128
_EXACT_BITS = 53
_DIGIT_VALUES = 1 << 16


def weigh(below_peak: torch.Tensor, inverse_temperatures: torch.Tensor) -> torch.Tensor:
    """It overwrites its float32 input. In a vocabulary of 128k, the likeliest token weighs 2**36."""
    return below_peak.mul_(inverse_temperatures).exp_().mul_(_peak_weight(below_peak)).floor_().double()


def keep_min_p(weights: torch.Tensor, min_p: torch.Tensor) -> None:
    """Zero the weights below `min_p` times that of the likeliest token."""
    weights.masked_fill_(weights < min_p * _peak_weight(weights), 0.0)


def draw(weights: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """Inverts the distribution in vocabulary order, so that rounding which swaps two ranks seldom changes the token."""
    sums = _RunningSums(weights)
    return sums.reach((sums.total * uniforms).floor_().add_(1))[0]


def keep_top_k(logits: torch.Tensor, weights: torch.Tensor, top_k: torch.Tensor) -> None:
    """Zero the weights of all but the `top_k` likeliest tokens that have any."""
    counts = weights.sign()
    _keep_first(logits, weights, counts, torch.minimum(top_k, counts.sum(1, keepdim=True)))


def keep_top_p(logits: torch.Tensor, weights: torch.Tensor, top_p: torch.Tensor) -> None:
    """Zero the weights of all but the fewest tokens that hold `top_p` of the weight."""
    _keep_first(logits, weights, weights, weights.sum(1, keepdim=True) * top_p)


def keep_among_likeliest(
    scores: torch.Tensor, weights: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor, candidates: int
) -> bool:
    """Both cuts at once, if every row's falls among its likeliest `candidates`; else False, and nothing has changed.

    It reads a value, so it is for CPU. `scores` are the logits, masked. `top_k` is infinite where there is none.
    """
    top, ids = scores.topk(min(candidates, scores.shape[1]), sorted=False)
    ids, by_id = ids.sort()
    top, by_rank = top.gather(1, by_id).sort(descending=True, stable=True)
    ids = ids.gather(1, by_rank)
    ranks = torch.arange(ids.shape[1])
    amounts = weights.gather(1, ids).mul_(ranks < top_k)
    sums = amounts.cumsum(1)
    totals = torch.where(top_k.isinf(), weights.sum(1, keepdim=True), sums[:, -1:])
    last = torch.searchsorted(sums, totals * top_p).clamp_(max=len(ranks) - 1)
    if len(ranks) < scores.shape[1] and not (top.gather(1, last) > top[:, -1:]).all():  # others may tie with the last
        return False
    weights.zero_().scatter_(1, ids, amounts.mul_(ranks <= last))
    return True


def _peak_weight(rows: torch.Tensor) -> float:
    return float(2 ** (_EXACT_BITS - rows.shape[1].bit_length()))


def _keep_first(logits: torch.Tensor, weights: torch.Tensor, amounts: torch.Tensor, needed: torch.Tensor) -> None:
    """Keep tokens in order of rank until their amounts reach `needed`.

    This is a radix select: a histogram of the logits' 16 leading bits shows where the cut falls. For a float32, one of
    the other 16 follows. What is left then are equal logits.
    """
    for digits in _rank_digits(logits):
        histogram = amounts.new_zeros(len(amounts), _DIGIT_VALUES).scatter_add_(1, digits, amounts)
        digit, needed = _RunningSums(histogram).reach(needed)
        amounts = torch.where(digits == digit, amounts, 0.0)
    last, _ = _RunningSums(amounts).reach(needed)
    least = logits.gather(1, last)
    later = torch.arange(logits.shape[1], device=logits.device) > last
    weights.masked_fill_(torch.where(later, logits <= least, logits < least), 0.0)


def _rank_digits(logits: torch.Tensor) -> list[torch.Tensor]:
    """The digits, leading one first, of a number that grows as the logit falls."""
    integers = torch.int16 if logits.itemsize == 2 else torch.int32
    bits = (logits + 0.0).view(integers)  # which turns -0 into 0
    keys = torch.where(bits < 0, bits, bits ^ torch.iinfo(integers).max)
    parts = [keys] if logits.itemsize == 2 else [keys >> 16, keys]
    return [part.long().bitwise_and_(_DIGIT_VALUES - 1) for part in parts]


class _RunningSums:
    """Sums along rows, by chunk and then within one chunk. A scan of whole rows would leave a card mostly idle."""

    def __init__(self, amounts: torch.Tensor) -> None:
        self._chunks = amounts.view(len(amounts), -1, CHUNK)
        self._sizes = self._chunks.sum(2)
        self._ends = self._sizes.cumsum(1)
        self.total = self._ends[:, -1:]

    def reach(self, needed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The first place at which the sum is at least `needed`, and how much was still needed before that place.

        The place is within the row even if the row holds NaN.
        """
        chunk, needed = _reach(self._sizes, self._ends, needed)
        amounts = self._chunks.gather(1, chunk[..., None].expand(-1, 1, CHUNK))[:, 0]
        place, needed = _reach(amounts, amounts.cumsum(1), needed)
        return place.add_(chunk, alpha=CHUNK), needed


def _reach(amounts: torch.Tensor, ends: torch.Tensor, needed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    place = torch.searchsorted(ends, needed).clamp_(max=ends.shape[1] - 1)
    return place, needed - (ends - amounts).gather(1, place)
