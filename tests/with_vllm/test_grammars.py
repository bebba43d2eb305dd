"""Our masks in the place of vLLM's, driven by its real engine core."""

from unittest import mock

import numpy as np
import psutil
import pytest
from llguidance import LLMatcher

from kvtier_workers import messages as m
from tests import tiny
from tests.waiting import wait_for
from tests.with_vllm.lockstep.link import paused
from tests.with_vllm.worker_rig import running_worker

A, B, STOP = map(tiny.byte_tokenizer().token_to_id, "ab.")
ENDLESS = LLMatcher.grammar_from_json_schema({"type": "integer", "multipleOf": 100000007})
SPELLED = 'start: "abababababab"'
ANSWER = [A, B] * 6


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "async"])
def worker(request, tiny_model, tmp_path_factory):
    deadline = mock.patch("kvtier_workers.grammars.messages.CPU_S", 1.5)
    priority = mock.patch("kvtier_workers.grammars.constraints._HOG_NICENESS", 0)  # or a busy machine starves it
    with deadline, priority, running_worker(tiny_model, tmp_path_factory.mktemp("data"), request.param) as worker:
        yield worker


def mask_process(worker, tenant):
    process = worker.rig.scheduler._grammars._all._processes[tenant]
    worker.rig.until(lambda: process.pid)
    return psutil.Process(process.pid)


def test_an_endless_grammar_is_refused_with_its_reason_while_another_tenants_goes_on(worker):
    endless = worker.add("noisy", [1, 2], grammar=ENDLESS)
    with paused(mask_process(worker, "noisy")):  # as it compiles, so that its CPU time does not run out first
        good = worker.add("quiet", [3, 4], 12, grammar=SPELLED)
        worker.rig.until(lambda: good.done)
        signs_of_life = len(worker.heard(m.Progress))
        worker.rig.until(lambda: len(worker.heard(m.Progress)) > signs_of_life)
        assert (good.tokens, worker.heard(m.Aborted)) == (ANSWER, [])
    worker.rig.until(lambda: worker.heard(m.Aborted))
    (aborted,) = worker.heard(m.Aborted)
    assert aborted.request_id == endless.ticket and aborted.cause.bad_request and "takes more" in aborted.cause.reason
    assert not endless.computed
    worker.rig.core.abort_requests([endless.request.request_id])
    worker.rig.settle()


def test_steps_go_on_without_a_late_mask_and_the_token_drawn_without_it_is_thrown_away(worker):
    late = worker.add("slow", [3, 4], 12, grammar=SPELLED)
    with mock.patch("kvtier_workers.grammars.constraints.GRACE_S", 60):  # no mask is late yet
        worker.rig.until(lambda: len(late.tokens) > 2)
    assert not late.request.num_preemptions
    with paused(mask_process(worker, "slow")):
        good = worker.add("quiet", [3, 4], 12, grammar=SPELLED)
        worker.rig.until(lambda: good.done and late.request.num_preemptions)
        assert not late.done
    worker.rig.settle()
    assert late.tokens == good.tokens == ANSWER


def test_each_token_of_a_draft_gets_its_mask_as_far_as_the_draft_is_allowed(worker):
    if not worker.rig.scheduler.num_spec_tokens:
        pytest.skip("vLLM drafts n-grams only without async scheduling")
    call = worker.add("t", [3], 9, grammar='start: <[256]> "a" | "b."', stop_token_ids=[STOP])
    request, grammars = call.request, worker.rig.scheduler._grammars

    def allowed(draft):
        drafts = {request.request_id: draft}
        wait_for(lambda: not (grammars.poll() or grammars.wait([request], drafts, for_others=False)))
        manager = worker.rig.scheduler.structured_output_manager
        rows = manager.grammar_bitmask({"r": request}, ["r"], {"r": draft})
        return [np.unpackbits(row.view(np.uint8), bitorder="little").nonzero()[0].tolist()[:3] for row in rows]

    assert allowed([256, A])[:3] == [[B, 256], [A], [STOP, tiny.EOS]]
    assert allowed([256, B])[:2] == [[B, 256], [A]]
    assert allowed([B, A])[0] == [256]  # after "b" only a stop token could follow
    worker.rig.core.abort_requests([request.request_id])
