"""Several tenants on a vLLM that serves."""

import signal

import pytest

from kvtier.runtime.datadir import secret_file
from tests import tiny
from tests.e2e.running import worker_channel
from tests.e2e.test_peers import Worker
from tests.with_vllm.serving import BLOCK, vllm_worker, wait_for_start
from tests.workers import sharing_checks

pytestmark = pytest.mark.timeout(1200)


def test_no_tenant_holds_up_another_with_a_flood_or_a_grammar(served_model, tmp_path):
    with vllm_worker(served_model, tmp_path, "a", "--grpc-port=0", "--max-running=2") as running:
        address = wait_for_start(running, r"serving on (\S+)")
        with worker_channel(address, secret_file(tmp_path, "token")) as channel:
            worker = Worker(channel)
            sharing_checks.a_quiet_tenant_passes_a_flood_whose_answers_stay_the_same(worker)
            prompts = [tiny.random_tokens(6 * BLOCK + 9, seed) for seed in range(6)]
            cold = [worker.ask(prompt)[0] for prompt in prompts]
            running.process.send_signal(signal.SIGUSR1)
            wait_for_start(running, "emptied vLLM")
            streams = [worker.start(prompt, tenant=tenant) for prompt, tenant in zip(prompts, "aaaabc", strict=True)]
            loaded = [list(stream) for stream in streams]
            assert list(map(sharing_checks.tokens_of, loaded)) == cold
            assert {responses[0].cache.by_tier.host for responses in loaded} == {6 * BLOCK}
            sharing_checks.an_endless_grammar_is_refused_and_a_stopped_one_holds_up_nobody(worker, running.process.pid)
