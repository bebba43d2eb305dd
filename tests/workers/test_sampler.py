from collections import Counter

import pytest
import torch

from kvtier.sampling import Sampling
from kvtier_workers.engine.sampler import sample

LOGITS = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()


def draws(count, logits=LOGITS, **options):
    requests = [(Sampling(1, **options), position) for position in range(count)]
    return [drawn.token_id for drawn in sample(logits.repeat(count, 1), requests)]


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
    (drawn,) = sample(LOGITS[None] + 3, [(Sampling(1, temperature=0.1, top_k=1, logprobs=2), 0)])
    assert drawn.logprob == pytest.approx(float(LOGITS[1]), abs=1e-6)
    assert [token for token, _ in drawn.top] == [1, 3]


def test_a_row_that_is_not_finite_gets_no_token_and_spoils_no_other():
    logits = torch.stack([LOGITS, LOGITS * torch.tensor([1, 1, torch.nan, 1])])
    assert [getattr(drawn, "token_id", None) for drawn in sample(logits, [(Sampling(1), 0)] * 2)] == [1, None]


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 1}, {"temperature": 1, "top_p": 0.1}])
def test_a_mask_limits_the_draw_of_its_row_and_leaves_logprobs_alone(options):
    requests = [(Sampling(1, logprobs=1, **options), 0)] * 2
    masked, free = sample(LOGITS.repeat(2, 1), requests, {0: torch.tensor([True, False, True, False])})
    assert (masked.token_id, free.token_id) == (2, 1)
    assert masked.logprob == pytest.approx(float(LOGITS[2]), abs=1e-6)
    assert masked.top == free.top
