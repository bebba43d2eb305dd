"""Workers that differ under one name."""

from collections import Counter

import pytest
from grpc import StatusCode

from kvtier.core.sampling import Sampling
from kvtier.runtime.refusal import Refusal
from kvtier_router.fleet.connection import ServedModel
from kvtier_router.fleet.snapshot import WorkerGroup, ranked
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Chat, Request
from tests.router.asking import PROMPT, ask, ids, packed
from tests.router.mock_worker import MockWorker, continuation, serving_fleet

DEATH = StatusCode.UNAVAILABLE, "the worker is stopping"
CHANGES = [{"fingerprint": b"new"}, {"tokenizer_digest": b"new"}, {"block_size": 8}]


def chat(*turns):
    return Chat([{"role": "system", "content": "shared"}, *({"role": "user", "content": str(turn)} for turn in turns)])


def request_of(prompt):
    return Request("", packed(prompt), Sampling(1), [], "")


def on_new(workers, *later_turns):
    """Which of 2,000 conversations go to the new weights."""
    groups = [
        WorkerGroup(ServedModel("x", key, 4, 512, 258, b"t"), None, ready=[None] * n) for key, n in workers.items()
    ]
    return {n for n in range(2000) if ranked(groups, request_of(chat(n, *later_turns)))[0].model.fingerprint == b"new"}


def test_groups_share_conversations_by_their_workers_and_a_growing_one_only_gains():
    steps = [on_new({b"old": 10 - new, b"new": new}) for new in (0, 1, 5, 9, 10)]
    assert [len(step) / 2000 for step in steps] == pytest.approx([0, 0.1, 0.5, 0.9, 1], abs=0.03)
    assert steps[0] < steps[1] < steps[2] < steps[3] < steps[4]
    assert on_new({b"new": 5, b"old": 5}, "a second turn") == steps[2]


async def test_each_group_gets_prompts_in_its_own_template_and_frontends_get_its_tokenizer():
    workers = [MockWorker(), MockWorker(), MockWorker(tokenizer_digest=b"new")]
    async with serving_fleet(*workers) as fleet:
        pipeline, served = Pipeline(fleet), Counter()
        for number in range(10, 50):
            (delta,) = await ask(pipeline, chat(number), 1)
            new = delta.choice.tokenizer.chat_template.startswith("new")
            served[delta.choice.cache.worker == "2", new, delta.choice.prompt_tokens] += 1
        (old, _), (new, _) = served.most_common()
        assert (old[:2], new) == ((False, False), (True, True, old[2] + 2))


@pytest.mark.parametrize("change", CHANGES)
async def test_only_a_request_without_a_token_goes_to_the_other_group(change):
    workers, faults = [MockWorker(), MockWorker(**change)], {}
    async with serving_fleet(*workers) as fleet:
        for worker in workers:
            worker.fault = lambda request, sent: faults.pop(sent, None)
        pipeline = Pipeline(fleet, wait_s=0)
        faults[2] = DEATH
        with pytest.raises(Refusal, match=r"broke off after 2 tokens.*no worker with the same weights"):
            await ask(pipeline)
        (other,) = [worker for worker in workers if not worker.requests]
        faults[0] = DEATH
        deltas = await ask(pipeline)
        assert (deltas[0].choice.cache.worker, ids(deltas)) == (
            other.worker,
            continuation(PROMPT, 12, other.model.fingerprint),
        )
