"""Several tenants on a vLLM that serves."""

import pytest

from kvtier.runtime.datadir import secret_file
from tests.e2e.running import worker_channel
from tests.e2e.test_peers import Worker
from tests.with_vllm.serving import vllm_worker, wait_for_start
from tests.workers import sharing_checks

pytestmark = pytest.mark.timeout(1200)


def test_no_tenant_holds_up_another_with_a_flood_or_a_grammar(served_model, tmp_path):
    with vllm_worker(served_model, tmp_path, "a", "--grpc-port=0", "--max-running=2") as running:
        address = wait_for_start(running, r"serving on (\S+)")
        with worker_channel(address, secret_file(tmp_path, "token")) as channel:
            worker = Worker(channel)
            sharing_checks.a_quiet_tenant_passes_a_flood_whose_answers_stay_the_same(worker)
            sharing_checks.an_endless_grammar_is_refused_and_a_stopped_one_holds_up_nobody(worker, running.process.pid)
