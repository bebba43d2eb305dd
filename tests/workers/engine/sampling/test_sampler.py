import random
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvtier.core.sampling import Sampling
from kvtier_workers.engine.sampling import sampler, token_weights
from kvtier_workers.engine.sampling.sampler import Draws, _uniform, rehearse, sample

LOGITS = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((str(operator), args[0].numel() if args and isinstance(args[0], torch.Tensor) else 0))
        return operator(*args, **(kwargs or {}))


def without_cpu_shortcut():
    return mock.patch.object(token_weights, "keep_among_likeliest", return_value=False)


def random_batch(rows, vocab_size, dtype, seed):
    """Rows that are peaked, flat or full of ties, with every mix of options."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    logits = torch.randn(rows, vocab_size, generator=generator)
    requests, allowed = [], {}
    for row in range(rows):
        logits[row] *= rng.choice([0, 0.01, 1, 5, 30])
        if rng.random() < 0.3:
            logits[row].round_()
        if rng.random() < 0.3:
            allowed[row] = torch.rand(vocab_size, generator=generator) < rng.choice([0, 0.01, 0.9])
            allowed[row][rng.randrange(vocab_size)] = True
        cuts = rng.choice([1, 1, 1e-9, 0.5, 0.95]), rng.choice([0, 0, 1, 7, 400, 10**9])
        options = {"seed": rng.randrange(99), "logprobs": rng.choice([None, 0, 3])}
        requests.append((Sampling(1, rng.choice([0, 0.3, 1, 1, 2]), *cuts, **options), row))
    return logits.to(dtype), requests, allowed


def by_sorting(logits, sampling, position, flags):
    """The definition, for one row."""
    scores = logits.double() if flags is None else logits.double().masked_fill(~flags, -torch.inf)
    ranked = scores.sort(descending=True, stable=True).indices
    if not sampling.temperature:
        return int(ranked[0])
    weights = (scores / sampling.temperature).softmax(0)
    ranked = ranked[: sampling.top_k or None]
    sums = weights[ranked].cumsum(0)
    kept = ranked[: int((sums < sums[-1] * sampling.top_p * (1 - 1e-12)).sum()) + 1].sort().values
    sums = weights[kept].cumsum(0)
    return int(kept[(sums <= sums[-1] * _uniform(sampling.seed, position)).sum()])


def draws(count, logits=LOGITS, **options):
    requests = [(Sampling(1, **options), position) for position in range(count)]
    return [sampled.token_id for sampled in sample(logits.repeat(count, 1), requests)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1}, [10, 50, 15, 25]),
        ({"temperature": 0.5}, [100, 2500, 225, 625]),
        ({"temperature": 1e300}, [1, 1, 1, 1]),
        ({"temperature": 1, "top_k": 2}, [0, 50, 0, 25]),
        ({"temperature": 1, "top_p": 0.8}, [0, 50, 15, 25]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_asked_distribution(options, weights):
    counts = Counter(draws(3000, **options))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.03)


def test_top_p_over_a_flat_vocabulary_keeps_more_than_the_first_candidates():
    tokens = draws(300, -torch.arange(2000) / 1e6, temperature=1, top_p=0.5)
    assert 900 < max(tokens) <= 1000


def test_a_draw_depends_on_seed_and_position_and_not_on_the_batch():
    together = draws(40, temperature=1, seed=-7)
    assert together == [sample(LOGITS[None], [(Sampling(1, 1.0, seed=-7), at)])[0].token_id for at in range(40)]
    assert together != draws(40, temperature=1, seed=8)


def test_logprobs_are_the_models_own():
    (sampled,) = sample(LOGITS[None] + 3, [(Sampling(1, temperature=0.1, top_k=1, logprobs=2), 0)])
    assert sampled.logprob == pytest.approx(float(LOGITS[1]), abs=1e-6)
    assert [token for token, _ in sampled.top] == [1, 3]


def test_a_row_that_is_not_finite_gets_no_token_and_spoils_no_other():
    logits = torch.stack([LOGITS, LOGITS * torch.tensor([1, 1, torch.nan, 1])])
    assert [getattr(sampled, "token_id", None) for sampled in sample(logits, [(Sampling(1), 0)] * 2)] == [1, None]


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 1}, {"temperature": 1, "top_p": 0.1}])
def test_a_mask_limits_the_draw_of_its_row_and_leaves_logprobs_alone(options):
    requests = [(Sampling(1, logprobs=1, **options), 0)] * 2
    masked, free = sample(LOGITS.repeat(2, 1), requests, {0: torch.tensor([True, False, True, False])})
    assert (masked.token_id, free.token_id) == (2, 1)
    assert masked.logprob == pytest.approx(float(LOGITS[2]), abs=1e-6)
    assert masked.top == free.top


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("vocab_size", [5, 1000, 2048])
def test_a_row_gets_the_token_that_sorting_gives_alone_and_in_any_batch(vocab_size, dtype):
    logits, requests, allowed = random_batch(96, vocab_size, dtype, seed=vocab_size)
    expected = [by_sorting(logits[row], *request, allowed.get(row)) for row, request in enumerate(requests)]
    alone = [
        sample(logits[row : row + 1], [request], {0: allowed[row]} if row in allowed else None)[0]
        for row, request in enumerate(requests)
    ]
    with without_cpu_shortcut():
        together = sample(logits, requests, allowed)
    assert [sampled.token_id for sampled in alone] == [sampled.token_id for sampled in together] == expected
    for row, (sampled, (sampling, _)) in enumerate(zip(together, requests, strict=True)):
        logprobs = logits[row].float().log_softmax(0)
        assert sampled.logprob == (
            None if sampling.logprobs is None else pytest.approx(float(logprobs[sampled.token_id]))
        )
        assert [value for _, value in sampled.top] == pytest.approx(
            logprobs.topk(sampling.logprobs or 0).values.tolist()
        )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("vocab_size", [5, 1000])
def test_rows_that_are_not_finite_leave_valid_ids_for_the_next_step_and_spoil_no_other(vocab_size, bad):
    logits, requests, allowed = random_batch(40, vocab_size, torch.float32, seed=1)
    good = sample(logits, requests, allowed)
    logits[::2, 3] = bad
    launched = Draws(logits, requests, allowed)
    assert launched.read()[1::2] == good[1::2]
    assert all("not finite" in sampled.reason for sampled in launched.read()[::2])
    assert 0 <= launched.token_ids.min() <= launched.token_ids.max() < vocab_size


def every_option(rows, vocab_size):
    kinds = [Sampling(1), Sampling(1, 1.0), Sampling(1, 0.7, 0.9, logprobs=5), Sampling(1, 1.0, 0.9, 50)]
    allowed = dict.fromkeys(range(0, rows, 3), torch.arange(vocab_size) % 2 == 0)
    return [(kinds[row % 4], row) for row in range(rows)], allowed


@pytest.mark.parametrize(("device", "vocab_size"), [("cpu", 2048), ("meta", 128_256)])
def test_the_number_of_operators_does_not_grow_with_the_rows(device, vocab_size, monkeypatch):
    """A meta tensor has no values, so on that device any read by the host would raise."""
    monkeypatch.setattr(sampler, "upload", lambda array, device: torch.from_numpy(array).to(device))
    counts = []
    for rows in (4, 128):
        logits, arguments = torch.zeros(rows, vocab_size, device=device), every_option(rows, vocab_size)
        with Operators() as operators:
            Draws(logits, *arguments)
        counts.append(len(operators.calls))
        assert not [name for name, size in operators.calls if ".sort" in name and size >= rows * vocab_size / 4]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("options", [{}, {"top_k": 50}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}])
def test_on_cpu_a_usual_row_needs_neither_a_histogram_nor_a_long_sort_or_scan(options):
    logits = 6 * torch.randn(1, 49_152, generator=torch.Generator().manual_seed(0))
    with Operators() as operators:
        sample(logits, [(Sampling(1, 0.8, **options), 0)])
    costly = [
        size for name, size in operators.calls if any(kind in name for kind in (".sort", "cumsum", "scatter_add"))
    ]
    assert 0 < max(costly) < 1000


def test_a_greedy_batch_takes_one_pass_over_its_logits():
    logits = LOGITS.repeat(8, 1)
    with Operators() as operators:
        sample(logits, [(Sampling(1), 0)] * 8)
    assert [name for name, size in operators.calls if size > 8] == ["aten.max.dim"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_card_draws_without_waiting_and_as_for_each_row_alone(dtype):
    logits, requests, allowed = random_batch(128, 128_256, dtype, seed=0)
    on_card = logits.cuda()
    rehearse(on_card)
    torch.cuda.set_sync_debug_mode("error")
    try:
        launched = Draws(on_card, requests, allowed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    together = [sampled.token_id for sampled in launched.read()]
    for row, request in enumerate(requests):
        (alone,) = sample(on_card[row : row + 1], [request], {0: allowed[row]} if row in allowed else None)
        assert alone.token_id == together[row]
    on_cpu = [sampled.token_id for sampled in sample(logits, requests, allowed)]
    assert sum(a != b for a, b in zip(together, on_cpu, strict=True)) <= 2  # the devices' exp may round differently


@pytest.mark.gpu
def test_no_batch_takes_more_memory_than_the_rehearsal():
    logits, requests, allowed = random_batch(64, 128_256, torch.bfloat16, seed=1)
    logits, peaks = logits.cuda(), []
    for run in (lambda: rehearse(logits), lambda: sample(logits, requests, allowed)):
        torch.cuda.reset_peak_memory_stats()
        run()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[0] >= peaks[1]


def test_the_rehearsal_uses_every_operator_that_a_batch_does():
    logits, requests, allowed = random_batch(16, 1000, torch.bfloat16, seed=2)
    with without_cpu_shortcut():
        with Operators() as rehearsed:
            rehearse(logits)
        with Operators() as used:
            sample(logits, requests, allowed)
    assert dict(used.calls).keys() <= dict(rehearsed.calls).keys()
