import pytest
import torch

from kvtier.core.blocks import Owner
from kvtier.core.keys import Key, pack_tokens
from kvtier.core.sampling import Sampling
from kvtier_workers.engine.sampling.adjustments import Adjustments
from kvtier_workers.engine.sampling.sampler import Draws, sample
from kvtier_workers.engine.sequence import Sequence
from kvtier_workers.messages import CacheParams, Submit
from tests import tiny
from tests.workers.engine.sampling.test_sampler import LOGITS, Operators, random_batch, without_cpu_shortcut
from tests.workers.real_engine import RealEngine
from tests.workers.sampling_checks import OPTIONS, PROMPT, plain_answer

EVERYTHING = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.3, "logit_bias": ((1, 4.0),)}


def sequence_of(tokens, answered=0, **options):
    cache = CacheParams(Key(bytes(32)), Owner("t", ""), 0)
    return Sequence(Submit("r", pack_tokens(tokens), Sampling(9999, **options), cache, answered_tokens=answered), 8)


@pytest.mark.parametrize("settle", [RealEngine.settle, RealEngine.settle_ahead])
def test_options_follow_their_definitions_in_a_batch_with_preemptions(tiny_model, tmp_path, settle):
    rig, prompt = RealEngine(tiny_model, tmp_path, device_tokens=72), PROMPT[:10]
    samplings = [Sampling(20, **options) for options in [{}, *OPTIONS]]
    requests = [rig.submit(prompt, sampling) for sampling in samplings]
    settle(rig)
    plain, *adjusted = answers = [rig.answers[request] for request in requests]
    assert answers == [plain_answer(tiny_model, prompt, sampling) for sampling in samplings]
    assert rig.engine.scheduler.preemptions and plain not in adjusted
    assert [rig.ends[request] for request in requests[-2:]] == ["stop", "stop"]


def test_a_sampled_answer_that_is_resumed_equals_the_unbroken_one(tiny_model, tmp_path):
    rig, options = RealEngine(tiny_model, tmp_path), EVERYTHING | {"min_p": 0.05, "min_tokens": 12}
    options |= {"seed": 3, "logit_bias": ((1, 6.0), (tiny.EOS, 50.0))}
    whole = rig.submit(PROMPT, Sampling(30, 1.0, **options))
    rig.settle()
    answer = rig.answers[whole]
    rests = {cut: rig.submit(PROMPT, Sampling(30 - cut, 1.0, **options), answered=answer[:cut]) for cut in (1, 7, 12)}
    rig.settle()
    assert len(answer) == 13 and all(rig.answers[rest] == answer[cut:] for cut, rest in rests.items())


def test_a_step_does_the_same_work_for_any_length_and_reads_nothing_from_the_device():
    def work(rows, length):
        adjustments = Adjustments(500, frozenset([0]))
        sequences = [sequence_of([at % 500 for at in range(length)], length // 2, **EVERYTHING) for _ in range(rows)]
        adjustments.apply(logits := torch.zeros(rows, 500), dict(enumerate(sequences)))
        for sequence in sequences:
            sequence.append(3)
        with Operators() as operators:
            adjustments.apply(logits, dict(enumerate(sequences)))
        return operators.calls

    assert work(4, 10) == work(4, 5000)
    names = [name for name, _ in work(32, 10)]
    assert names == [name for name, _ in work(2, 10)] and not [name for name in names if "scalar_dense" in name]


def test_counts_stay_right_while_sequences_come_go_and_return():
    adjustments, logits = Adjustments(20, frozenset()), torch.randn(5, 20)
    sequences = [sequence_of([number], **EVERYTHING) for number in range(5)]
    for step, batch in enumerate([[0], [0, 1], [1, 2], [0, 2], [4, 3, 2, 1, 0], [3], [1, 3]]):
        rows = {row: sequences[row] for row in batch}
        assert torch.equal(adjustments.apply(logits, rows), Adjustments(20, frozenset()).apply(logits, rows))
        for row in batch:
            sequences[row].append(10 + (step + row) % 3)


def test_an_adjusted_neighbour_changes_no_draw_and_no_logprob():
    logits, requests, allowed = random_batch(24, 700, torch.bfloat16, seed=1)
    with without_cpu_shortcut():
        adjusted = Adjustments(700, frozenset()).apply(logits, {0: sequence_of([1], logit_bias=((2, 100.0),))})
        assert Draws(logits, requests, allowed, adjusted).read()[1:] == sample(logits, requests, allowed)[1:]
    (token,) = Draws(LOGITS[None], [(Sampling(1, logprobs=1), 0)], None, -LOGITS[None]).read()
    assert (token.token_id, token.logprob, token.top[0][0]) == (0, pytest.approx(float(LOGITS[0])), 1)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 1.0, "min_p": 0.25}, {1, 2, 3}),
        ({"temperature": 0.5, "min_p": 0.2}, {1, 3}),
        ({"temperature": 1.0, "min_p": 0.4, "top_p": 0.6}, {1}),
        ({"temperature": 9.0, "top_p": 0.0}, {1}),
    ],
)
def test_min_p_follows_temperature_and_comes_before_top_p(options, kept):
    requests = [(Sampling(1, **options), position) for position in range(200)]
    assert {token.token_id for token in sample(LOGITS.expand(200, -1), requests)} == kept
