"""A model with sliding windows in real workers: the same answer from every tier."""

import contextlib

from kvtier.v1 import worker_pb2 as pb
from tests import tiny
from tests.e2e.running import cluster_of, worker_channel
from tests.e2e.test_peers import Worker

PROMPT = tiny.random_tokens(97, 0)
SPINE_BLOCKS = 12


@contextlib.contextmanager
def workers_of(cluster, data_dir):
    with cluster, contextlib.ExitStack() as stack:
        token_file = data_dir / "secrets/worker-token"
        yield [Worker(stack.enter_context(worker_channel(x, token_file))) for x in cluster.worker_addresses]


def test_gemma_answers_as_transformers_from_the_device_the_host_a_peer_and_the_disk(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "gemma3_text")
    expected = tiny.plain_greedy(folder, PROMPT, 5)

    def cached(worker, **fields):
        tokens, cache = worker.ask(PROMPT, **fields)
        assert tokens == expected
        return {field.name: count for field, count in cache.by_tier.ListFields()}

    with workers_of(cluster_of(folder, tmp_path, workers=2, device_cache="128tokens"), tmp_path) as (a, b):
        assert a.hello.device_tokens >= 2 * 128
        assert [cached(a), cached(a)] == [{}, {"device": 96}]
        assert cached(b, peer=pb.PeerHint(address=a.peer_address, blocks=SPINE_BLOCKS)) == {"peer": 96}
        for seed in (1, 2):
            a.ask(tiny.random_tokens(a.hello.device_tokens, seed), max_tokens=1)
        assert cached(a) == {"host": 96}
    with workers_of(cluster_of(folder, tmp_path), tmp_path) as (a,):
        assert cached(a) == {"disk": 96}
