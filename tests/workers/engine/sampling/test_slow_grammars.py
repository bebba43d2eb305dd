"""Grammars whose work does not end, in the real engine with its real mask processes."""

import os
import signal
from pathlib import Path

import pytest
from llguidance import LLMatcher

from kvtier.core.sampling import Sampling
from kvtier_workers import messages as m
from tests.waiting import wait_for
from tests.workers.real_engine import RealEngine

ENDLESS = LLMatcher.grammar_from_json_schema({"type": "integer", "multipleOf": 100000007})
WORDS = "start: /[a-z]{30}/"
SAMPLING = Sampling(40, 1.0, seed=3, presence_penalty=0.5)


@pytest.fixture(scope="module")
def rig(tiny_model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvtier_workers.grammars.messages.CPU_S", 0.7)
        rig = RealEngine(tiny_model, tmp_path_factory.mktemp("data"))
        request = rig.submit([1, 2], SAMPLING, grammar=WORDS)
        rig.settle()
        rig.words = rig.answers[request]
        assert len(rig.words) == 31
        yield rig


def test_an_endless_grammar_fails_with_its_twins_while_other_tenants_and_its_own_go_on(rig):
    own = rig.submit([1, 2], SAMPLING, grammar=WORDS, tenant="noisy")
    rig.settle(until=lambda: len(rig.answers[own]) > 3)
    endless = [rig.submit([1], Sampling(9), grammar=ENDLESS, tenant="noisy") for _ in range(70)]
    free = rig.submit([3, 4], Sampling(10, ignore_eos=True), tenant="noisy")
    other = rig.submit([1, 2], SAMPLING, grammar=WORDS, tenant="quiet")
    rig.settle(until=lambda: rig.ends.get(other) and rig.ends.get(free))
    assert not rig.ends.keys() & endless
    rig.settle()
    assert rig.answers[own] == rig.answers[other] == rig.words
    (cause,) = {rig.ends[request] for request in endless}
    assert cause.bad_request and "compiling it takes more than 0.7 s" in cause.reason


def process_id(rig, tenant):
    return rig.setup.runner.masks._all._processes[tenant].pid


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("how", [signal.SIGCONT, signal.SIGKILL])
def test_steps_go_on_without_a_mask_that_is_late_and_its_answer_stays_the_same(rig, ahead, how):
    late = rig.submit([1, 2], SAMPLING, grammar=WORDS, tenant="slow")
    rig.settle(until=lambda: len(rig.answers[late]) > 4)
    os.kill(pid := process_id(rig, "slow"), signal.SIGSTOP)
    other = rig.submit([1, 2], SAMPLING, grammar=WORDS, tenant="quiet")
    try:
        (rig.settle_ahead if ahead else rig.settle)(until=lambda: rig.ends.get(other))
        assert len(rig.answers[late]) < 8
    finally:
        os.kill(pid, how)
    rig.settle()
    assert rig.answers[late] == rig.answers[other] == rig.words


def test_an_engine_that_only_waits_for_a_grammar_shows_signs_of_life_and_a_cancel_ends_the_work(rig):
    request = rig.submit([1], Sampling(9), grammar=ENDLESS, tenant="leaves")
    for now in (100.0, 101.0):
        assert not rig.engine.plan(now, 0.0) and rig.engine.wait_s([], now) <= 0.001
        assert any(isinstance(message, m.Progress) for message in rig.engine.take_messages())
    wait_for(lambda: rig.engine.plan(101.0, 0.0) or process_id(rig, "leaves"))
    pid = process_id(rig, "leaves")
    rig.engine.handle(m.Cancel(request), 101.0)
    wait_for(lambda: not Path(f"/proc/{pid}").exists())
