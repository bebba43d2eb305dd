"""The connector in a `MultiConnector`, with vLLM's NIXL connector. Only its calls of the NIXL library are faked."""

import contextlib
from unittest import mock

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import connector as nixl
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlHandshakePayload

from tests import tiny
from tests.with_vllm.layers import BLOCK, HYBRIDS, PLAIN
from tests.with_vllm.parallel.rigs import damage, running_replicas, strain
from tests.with_vllm.rig import make_config

PROMPT = tiny.random_tokens(6 * BLOCK + 5, seed=1)
REMOTE = {"remote_engine_id": "prefill", "remote_request_id": "r", "remote_host": "127.0.0.1", "remote_port": 1}

NIXL_FIRST, KVTIER_FIRST = 1, -1


class FakeNixlWorker:
    """Its prefill instance computes straight into the request's slots, or fails to."""

    def __init__(self, config, engine_id, kv_cache_config):
        self.xfer_handshake_metadata = NixlHandshakePayload("hash", b"agent")
        self.bring, self._results, self._unfilled = None, KVConnectorTransferResults(), set()

    def start_load_kv(self, metadata):
        for request_id, transfer in metadata.reqs_to_recv.items():
            self._results.finished_recving.add(request_id)
            if not self.bring(request_id):
                self._unfilled.update(transfer.local_block_ids[0])

    def get_transfer_results(self):
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def get_block_ids_with_load_errors(self):
        unfilled, self._unfilled = self._unfilled, set()
        return unfilled

    def __getattr__(self, name):
        return False if name.startswith("use_") else lambda *arguments, **more: None


@pytest.fixture
def start(tiny_model, tmp_path, order):
    options = {"data_dir": str(tmp_path / "data"), "host_cache": "256tokens", "disk_cache": "64MiB"}
    options |= {"load_policy": "always", "disk_compression": "off"}
    ours = {"kv_connector": "KVTierConnector", "kv_connector_module_path": "kvtier_workers.vllm", "kv_role": "kv_both"}
    children = [
        {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"},
        ours | {"kv_connector_extra_config": options},
    ]
    both = KVTransferConfig(
        kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config={"connectors": children[::order]}
    )
    with contextlib.ExitStack() as stack, mock.patch.object(nixl, "NixlPullConnectorWorker", FakeNixlWorker):

        def start(layers=PLAIN, **arguments):
            stack.close()
            with mock.patch("tests.with_vllm.rig.KVTransferConfig", return_value=both):
                config = make_config(tiny_model, {}, **arguments)
            (rig,) = stack.enter_context(running_replicas(config, layers=layers))
            return rig

        start.stop = stack.close
        yield start


def nixl_of(multi):
    return next(child for child in multi._connectors if isinstance(child, nixl.NixlBaseConnector))


def prefilled(rig, prompt, *, arrives):
    """A request whose prompt another instance has computed."""

    def bring(rank, request_id):
        if arrives:
            tables = rig.scheduler.kv_cache_manager.get_block_ids(request_id)
            rank.compute(request_id, rig.calls[request_id].state_up_to(len(prompt)), tables, 0)
        return arrives

    for rank in rig.core.model_executor.ranks:
        nixl_of(rank.connector).connector_worker.bring = lambda request_id, rank=rank: bring(rank, request_id)
    params = REMOTE | {"do_remote_prefill": True, "remote_block_ids": [list(range(1, 2 + len(prompt) // BLOCK))]}
    return rig.run(prompt, extra_args={"kv_transfer_params": params})


@pytest.mark.parametrize(
    ("order", "layers", "depth", "kept"), [(NIXL_FIRST, PLAIN, 3, 3), (KVTIER_FIRST, HYBRIDS["window"], 5, 0)]
)
def test_a_short_load_fails_no_request_and_nixl_keeps_its_handshake(start, tmp_path, layers, depth, kept):
    rig = start(layers, tensor_parallel_size=2, slots=40)
    assert nixl_of(rig.scheduler.connector).connector_scheduler._nixl_handshake_listener_t.is_alive()
    other = tiny.random_tokens(len(PROMPT), seed=2)
    assert [rig.run(PROMPT), rig.run(other)] == [0, 0]
    start.stop()
    damage(tmp_path, rig.calls["0"], depth)
    rig = start(layers, tensor_parallel_size=2, slots=40)
    assert [rig.run(PROMPT), rig.run(other)] == [kept * BLOCK, 6 * BLOCK]


@pytest.mark.parametrize("order", [NIXL_FIRST, KVTIER_FIRST])
def test_nixl_brings_a_prefilled_prompt_whole_and_what_it_brought_is_stored(start):
    rig = start()
    rig.run(PROMPT[: 2 * BLOCK + 1])
    rig.reset_device()
    assert prefilled(rig, PROMPT, arrives=True) >= len(PROMPT) - 1
    rig.reset_device()
    assert rig.run(PROMPT) == 6 * BLOCK
    assert rig.scheduler.reset_prefix_cache(reset_connector=True)
    assert prefilled(rig, PROMPT, arrives=False) == 0
    rig.reset_device()
    assert rig.run(PROMPT) == 6 * BLOCK


@pytest.mark.parametrize("order", [NIXL_FIRST])
def test_no_rank_sees_wrong_kv_under_preemptions_and_aborts(start):
    calls = strain([start(slots=20, async_scheduling=True)], seed=0, requests=25)
    assert any(call.request.num_preemptions for call in calls)
    assert sum(call.first_start or 0 for call in calls) > sum(call.prompt_tokens for call in calls) / 4
