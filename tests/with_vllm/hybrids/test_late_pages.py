"""vLLM caches a prompt's last page again in later steps, when the connector has already dropped it."""

import pytest

from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import EVERYTHING
from kvtier.store import messages as tiers
from tests import tiny
from tests.with_vllm.layers import BLOCK, ranks_of
from tests.with_vllm.worker_rig import running_worker


@pytest.mark.parametrize("kind", ["recurrent", "all kinds"])
def test_a_read_only_request_leaves_no_snapshot_wherever_its_prompt_ends(tiny_model, tmp_path, kind):
    with running_worker(tiny_model, tmp_path, False, 100, ranks_of(kind)) as worker:
        for length in range(2 * BLOCK, 3 * BLOCK + 1, 2):
            call = worker.add("acme", tiny.random_tokens(length, length), 3, cache={"mode": CacheMode.READ_ONLY})
            while worker.rig.busy:
                worker.rig.step()
                assert call.done or not any(block.block_hash for block in worker.rig.pool.blocks), length
            assert not any(block.block_hash for block in worker.rig.pool.blocks), length


def test_a_page_that_may_not_be_kept_does_not_hide_behind_a_listed_block_of_the_same_tokens(tiny_model, tmp_path):
    with running_worker(tiny_model, tmp_path, False, 100, ranks_of("block sizes")) as worker:
        for last, mode in enumerate([CacheMode.ON, CacheMode.READ_ONLY]):
            worker.add("acme", [*tiny.random_tokens(2 * BLOCK + 5, 0), last], 2 * BLOCK, cache={"mode": mode})
            worker.rig.settle()
        worker.send(tiers.Purge(0, EVERYTHING))
        worker.rig.until(lambda: worker.heard(tiers.Done))
        assert not any(block.block_hash for block in worker.rig.pool.blocks)
