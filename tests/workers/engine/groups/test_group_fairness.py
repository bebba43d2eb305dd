"""Fair shares for a model with groups, whose preempted requests cannot give up just their tails."""

import random

import pytest

from kvtier.core.groups import STATE, window
from kvtier.core.modes import CacheMode
from kvtier_workers.engine.groups.paging import Paging
from tests.workers.ahead_rig import AheadRig
from tests.workers.engine.test_fairness import QuickRig, check_preemptions
from tests.workers.rig import BLOCK
from tests.workers.timed_rig import BATCH_TOKENS

WINDOWS = Paging((window(3 * BLOCK, BLOCK),) * 2, chunk_blocks=BATCH_TOKENS // BLOCK)


@pytest.mark.parametrize(("mode", "host", "most_work"), [(CacheMode.ON, 2000, 1.1), (CacheMode.OFF, 0, 2.0)])
def test_a_prompt_that_needs_the_whole_pool_pauses_for_short_ones_and_still_ends(mode, host, most_work):
    rig = QuickRig(device=WINDOWS.pages(500), host=host, disk=0, running=16, paging=WINDOWS)
    rig.first_token_s(rig.submit([1] * BATCH_TOKENS, salt=-1, tenant="quiet"))
    rig.flood(1, 20, 100, "quiet")
    rig.run_for(1)
    (large,) = rig.flood(1, 500 * BLOCK, 1, mode=mode)
    waits_s = []
    while large not in rig.finished:
        assert rig.now < 150
        waits_s.append(rig.first_token_s(*rig.flood(1, 20, 100, "quiet")))
        rig.run_for(1)
    assert max(waits_s) < 1.2
    computed = sum(end - start for batch in rig.batches for name, start, end in batch if name == large)
    assert computed < most_work * 500 * BLOCK


@pytest.mark.parametrize("paging", [Paging((window(6, BLOCK), STATE)), Paging(spine=window(30, BLOCK))])
@pytest.mark.parametrize("seed", range(6))
def test_preemptions_for_other_tenants_change_no_answer_and_lose_no_page(seed, paging):
    rng = random.Random(seed)
    rig = AheadRig(paging.pages(16), rng.choice([0, 40]), running=rng.choice([1, 2, 6]), seed=seed, paging=paging)
    check_preemptions(rig, rng, list(CacheMode))
