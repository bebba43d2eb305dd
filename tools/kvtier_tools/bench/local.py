"""A benchmark's own servers: a cluster on a data folder that is deleted afterwards, or a router alone."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtier.runtime.addresses import join_address
from kvtier.runtime.datadir import read_secret
from kvtier_router.settings import RouterSettings
from kvtier_tools.bench.options import ClusterOptions
from kvtier_tools.bench.report import progress
from kvtier_tools.cluster import LOOPBACK, LocalCluster, free_ports, get_page, wait_until
from kvtier_tools.probes.folders import drop_page_cache
from kvtier_tools.scratch import settings_in, show_problems
from kvtier_tools.server_process import ServerProcess

BLOCK_SIZE = 32
_STOP_S = 30.0
_WRITE_BEHIND_S = 0.5
_SPINNING_S = 1.5  # vLLM keeps a core busy for a second after a request


@dataclass(frozen=True)
class DataFolder:
    """A temporary data folder. Clusters that run on it one after the other share its disk tier."""

    options: ClusterOptions
    path: Path

    def cluster(self, **settings: Any) -> LocalCluster:
        progress("starting a cluster")
        fixed = {"model": self.options.model, "dtype": self.options.dtype, "block_size": BLOCK_SIZE}
        return LocalCluster(settings_in(self.path, **fixed, **settings), show_problems)

    def worker_token(self) -> str:
        return read_secret(settings_in(self.path).worker_token_path())

    def drop_from_page_cache(self) -> None:
        """Pages that a running worker has mapped stay."""
        drop_page_cache([path.parent for path in self.path.rglob("data.mdb")])


@contextlib.contextmanager
def data_folder(options: ClusterOptions) -> Iterator[DataFolder]:
    with tempfile.TemporaryDirectory(prefix="kvtier-", dir=options.data_dir) as name:
        yield DataFolder(options, Path(name))


@contextlib.contextmanager
def own_cluster(options: ClusterOptions, **settings: Any) -> Iterator[LocalCluster]:
    with data_folder(options) as folder, folder.cluster(**settings) as cluster:
        yield cluster


@contextlib.contextmanager
def router_for(workers: list[str], data_dir: Path) -> Iterator[tuple[RouterSettings, int]]:
    """A router that is ready in front of running workers: its settings and its process id."""
    ports = dict(zip(("grpc_port", "http_port"), free_ports(2), strict=True))
    wiring = {"data_dir": data_dir, "worker_addresses": workers, "min_workers": len(workers)}
    settings = RouterSettings.model_validate(ports | wiring)
    router, address = ServerProcess("the router", "router", settings, show_problems), on_loopback(settings.http_port)
    try:
        wait_until(lambda: get_page(address, "/readyz") is not None, [router.failure], "the router is not ready")
        yield settings, router.pid
    finally:
        router.terminate()
        router.wait(_STOP_S)


def on_loopback(port: int) -> str:
    return join_address(LOOPBACK, port)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def budgets(**blocks: int) -> dict[str, str]:
    """The settings for so many blocks on `device`, `host` and `disk`."""
    return {f"{tier}_cache": f"{count * BLOCK_SIZE}tokens" for tier, count in blocks.items()}


def settle(servers: int = 1) -> None:
    """Keep a request's write-behind out of the next measurement, which may be a baseline's."""
    time.sleep(_WRITE_BEHIND_S if servers == 1 else _SPINNING_S)
