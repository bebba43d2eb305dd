"""These tests need vLLM, so `make test` passes over them, and `make test-vllm` runs them."""

import contextlib
import os
import socket

import pytest

from tests import tiny
from tests.with_vllm.lockstep.forks import fork_server

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.exit("vLLM looks beyond the machine, so these tests need a network of their own: run `make test-vllm`", 2)

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.update(
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)
collect_ignore_glob = [] if os.environ.get("VLLM_SERVES") else ["test_serving_*.py", "*/test_serving_*.py"]


def pytest_configure(config):
    config.addinivalue_line("markers", "spawns_tiers: starts the tiers as vLLM does, and not from the fork server")


@pytest.fixture(autouse=True)
def _variables_read_anew():
    """An engine core freezes vLLM's view of the environment for the rest of its process."""
    from vllm import envs

    envs.disable_envs_cache()


@pytest.fixture(scope="session")
def fork_tiers():
    with fork_server() as popen:
        yield popen


@pytest.fixture(autouse=True)
def _tiers_in_lockstep(request, monkeypatch, fork_tiers):
    from tests.with_vllm.lockstep import link

    link.install(monkeypatch)
    if not request.node.get_closest_marker("spawns_tiers"):
        monkeypatch.setattr("psutil.Popen", fork_tiers)


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    """Its heads are wide enough for vLLM's kernels."""
    return tiny.save_model(tmp_path_factory.mktemp("served"), hidden_size=256)


@pytest.fixture
def standalone(tiny_model, tmp_path):
    """Starts a vLLM core whose connector runs its own tiers. The next call restarts it, on the same data folder."""
    from tests.with_vllm import rig

    with contextlib.ExitStack() as stack:

        def start(model=tiny_model, tiers=None, ranks=None, **arguments):
            stack.close()
            options = {"data_dir": str(tmp_path / "data"), "host_cache": "2048tokens", "disk_cache": "64MiB"}
            config = rig.make_config(model, options | {"load_policy": "always"} | (tiers or {}), **arguments)
            return stack.enter_context(rig.running(config, **ranks or {}))

        start.stop = stack.close
        yield start
