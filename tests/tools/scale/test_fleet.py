"""What differs on several nodes and on GPUs. tests/deploy/test_ray.py starts fleets on one node."""

import pytest

from kvtier_tools.scale.worker import Share
from kvtier_workers.settings import WorkerSettings


@pytest.mark.parametrize(("gpus", "parts"), [(1, 1), (0.5, 2), (0.3, 3), (0.1, 10), (0.01, 100)])
@pytest.mark.parametrize(("on_node", "threads"), [(1, 16), (8, 2), (32, 1)])
def test_a_worker_takes_its_share_of_a_gpu_wherever_it_is_placed_and_divides_the_cores(
    monkeypatch, gpus, parts, on_node, threads
):
    monkeypatch.setattr("kvtier_tools.scale.worker.usable_cores", lambda: 16)
    share = Share(gpus, on_node, on_node - 1)
    settings = WorkerSettings(**share.settings(None))
    assert (settings.device, settings.local_workers, settings.threads) == ("cuda:0", parts, threads)
    assert share.settings(5)["threads"] == 5
