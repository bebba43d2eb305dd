"""Images' embeddings in vLLM's encoder cache, with its real scheduler. The ranks keep them as vLLM's runners do."""

import contextlib
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from kvtier.core.blocks import Policy
from kvtier.core.keys import Key
from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import PurgeTarget
from kvtier.fairness.tenant_cache import MAX_IDLE_S
from kvtier.store import messages as tiers
from kvtier_workers.vllm.scheduler import half
from tests import tiny
from tests.with_vllm import worker_rig
from tests.with_vllm.rig import BLOCK

CAT, DOG, BIRD = "ca" * 32, "d0" * 32, "b1" * 32
IMAGE_TOKENS = 20
TENANT = PurgeTarget(tenants=frozenset(["acme"]))
PREFIX = PurgeTarget(keys=frozenset([Key(b"k" * 32)]), key_tenants=frozenset(["acme"]))  # of another prompt


class EncodingRanks(worker_rig.MaskedRanks):
    def _init_executor(self):
        super()._init_executor()
        self.tensors, self.encoded = {}, []

    def _run(self, step, work):
        for name in step.free_encoder_mm_hashes:
            self.tensors.pop(name, None)
        for request_id, (_, start, end, _) in work.items():
            call = self.rig.calls[request_id]
            for index, feature in enumerate(call.request.mm_features):
                first = feature.mm_position.offset
                if (
                    index in step.scheduled_encoder_inputs.get(request_id, ())
                    and feature.identifier not in self.tensors
                ):
                    self.tensors[feature.identifier] = call.inputs[first]
                    self.encoded.append(call.inputs[first])
                if start < first + IMAGE_TOKENS and first < end:
                    assert self.tensors[feature.identifier] == call.inputs[first]
        return super()._run(step, work)

    def reset_encoder_cache(self):
        self.tensors.clear()


def with_encoder(rig, images):
    """The tiny model has none, so vLLM has made no room for embeddings."""
    rig.scheduler.max_num_encoder_input_tokens = images * IMAGE_TOKENS
    rig.scheduler.encoder_cache_manager = type(rig.scheduler.encoder_cache_manager)(images * IMAGE_TOKENS)
    return rig.core.model_executor


class Worker:
    def __init__(self, worker):
        self.link, self.rig, self.ranks = worker, worker.rig, with_encoder(worker.rig, images=2)
        self._seed, self._skipped_s = 0, 0.0

    def add(self, image, tenant="acme", new_tokens=2, prompt=None, **cache):
        """Each prompt starts otherwise, so only the image's embeddings can be reused."""
        self._seed += 1
        prompt = prompt or tiny.random_tokens(3 * BLOCK + 10, self._seed)
        images = [(image, 2 * BLOCK, IMAGE_TOKENS, image)]
        return self.link.add(tenant, prompt, new_tokens, cache=cache, images=images)

    def encodes(self, image, tenant="acme", **cache):
        before = len(self.ranks.encoded)
        self.add(image, tenant, **cache)
        self.rig.settle()
        return len(self.ranks.encoded) > before

    def purge(self, target=TENANT):
        """Returns what the ranks have when the purge is confirmed."""
        self.link.send(tiers.Purge(1, target))
        assert self.rig.busy or self.link.heard(tiers.Done)
        self.rig.until(lambda: self.link.heard(tiers.Done))
        self.link.send(tiers.EndPurge(1))
        return self.on_device

    def wait(self, seconds):
        self._skipped_s += seconds
        self.rig.settle()

    def now(self):
        return time.monotonic() + self._skipped_s

    @property
    def on_device(self):
        return sorted(self.ranks.tensors.values())


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def worker(request, tiny_model, tmp_path):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(worker_rig, "MaskedRanks", EncodingRanks))
        running = worker_rig.running_worker(tiny_model, tmp_path, request.param, ranks={"weights": ""})
        worker = Worker(stack.enter_context(running))
        for module in (half, worker_rig):
            stack.enter_context(
                mock.patch.object(module, "time", SimpleNamespace(monotonic=worker.now, time=time.time))
            )
        yield worker


def test_a_step_that_encodes_an_image_does_not_count_in_the_speed_of_prefill(worker):
    with mock.patch.object(worker.rig.scheduler.connector.scheduler_half._meters, "add_step") as add_step:
        assert worker.encodes(CAT) and not add_step.called
        assert not worker.encodes(CAT) and add_step.call_count == 1


@pytest.mark.parametrize("target", [TENANT, PREFIX], ids=["tenant", "prefix"])
def test_an_idle_worker_frees_the_tenants_embeddings_before_it_confirms_a_purge(worker, target):
    assert [worker.encodes(DOG, "zenith"), worker.encodes(CAT), worker.encodes(CAT)] == [True, True, False]
    assert worker.purge(target) == [DOG]
    assert [worker.encodes(DOG, "zenith"), worker.encodes(CAT), worker.encodes(CAT)] == [False, True, False]


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_a_request_that_a_purge_meets_shares_its_embeddings_with_no_later_one_and_leaves_none(worker, steps):
    rig, early = worker.rig, worker.add(CAT, new_tokens=40)
    for _ in range(steps):
        rig.step()
    worker.purge()
    late = worker.add(CAT)
    rig.until(lambda: late.done)
    assert worker.ranks.encoded == [CAT, CAT]
    rig.scheduler.running.remove(early.request)
    rig.scheduler._preempt_request(early.request, time.monotonic())  # so it needs its image again
    rig.settle()
    assert len(early.tokens) == 40 and list(worker.ranks.tensors) == [late.request.mm_features[0].identifier]


def test_blocks_with_an_image_still_hit_when_a_purge_has_taken_only_its_embeddings(worker):
    first = worker.add(CAT, new_tokens=2 * BLOCK)  # its answer completes the image's last block
    worker.rig.settle()
    worker.purge(PREFIX)
    turn = worker.add(CAT, prompt=list(first.request.all_token_ids))
    worker.rig.settle()
    assert turn.first_start == 5 * BLOCK


def test_a_request_that_may_not_write_leaves_no_embeddings_and_one_without_the_cache_uses_none(worker):
    for mode in (CacheMode.READ_ONLY, CacheMode.OFF):
        assert worker.encodes(CAT, mode=mode) and worker.on_device == []
    worker.encodes(CAT)
    assert not worker.encodes(CAT, mode=CacheMode.READ_ONLY) and worker.encodes(CAT, mode=CacheMode.OFF)
    assert worker.on_device == [CAT]


def test_embeddings_expire_when_idle_and_no_use_extends_their_maximum_age(worker):
    worker.encodes(DOG, "zenith")
    for encodes in (True, False):
        assert worker.encodes(CAT, policy=Policy(max_age_s=MAX_IDLE_S * 0.7)) == encodes
        worker.wait(MAX_IDLE_S * 0.4)
    assert worker.on_device == [DOG]
    worker.wait(MAX_IDLE_S * 0.4)
    assert worker.on_device == []


def test_a_lowered_maximum_age_reaches_embeddings_without_a_request(worker):
    worker.encodes(CAT)
    worker.link.send(tiers.Rules({"acme": Policy(max_age_s=60)}))
    worker.wait(61)
    assert worker.on_device == []


def test_what_vllm_evicts_is_forgotten_and_a_purge_with_nothing_to_free_takes_no_step(worker):
    assert all(worker.encodes(image) for image in (CAT, DOG, BIRD, CAT))
    assert len(worker.rig.scheduler.connector.scheduler_half._embeddings._by_name) == len(worker.on_device) == 2
    worker.link.send(tiers.Purge(1, PurgeTarget(tenants=frozenset(["zenith"]))))
    assert not worker.rig.busy and worker.link.heard(tiers.Done)


def test_without_a_worker_a_reset_of_the_connector_takes_the_embeddings_too(standalone):
    rig = standalone(ranks={"kind": EncodingRanks})
    ranks, prompt = with_encoder(rig, images=2), tiny.random_tokens(4 * BLOCK, seed=1)
    rig.run(prompt, images=(images := [(CAT, BLOCK, IMAGE_TOKENS, CAT)]))
    assert rig.core.reset_prefix_cache() and list(ranks.tensors) == [CAT]
    assert rig.core.reset_prefix_cache(reset_connector=True) and not ranks.tensors
    assert rig.run(prompt, images=images) == 0 and ranks.encoded == [CAT, CAT]
