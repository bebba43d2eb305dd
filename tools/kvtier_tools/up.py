"""`kvtier up`: run a local cluster until told to stop, and restart a worker that dies."""

import functools
import logging
import time
from collections import defaultdict, deque

from kvtier.core.errors import SetupError
from kvtier.runtime.logs import relay, start_logging
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.settings import UpSettings

log = logging.getLogger(__name__)

_MAX_RESTARTS = 3
_RESTART_WINDOW_S = 600.0
_POLL_S = 0.2


def run_up(settings: UpSettings) -> None:
    start_logging("up", settings.log_format)
    with LocalCluster(settings, functools.partial(relay, settings.log_format)) as cluster:
        assert cluster.router
        print(f"kvtier is ready: gRPC on {cluster.grpc_address}, HTTP on {cluster.http_address}", flush=True)
        restarts: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_MAX_RESTARTS))
        while not (failure := cluster.router.failure()):
            for index, worker in enumerate(cluster.workers):
                if failure := worker.failure():
                    times = restarts[index]
                    if len(times) == _MAX_RESTARTS and time.monotonic() - times[0] < _RESTART_WINDOW_S:
                        raise SetupError(f"{worker.name} keeps failing: {failure}")
                    log.error("%s; starting %s again", failure, worker.name)
                    times.append(time.monotonic())
                    cluster.restart_worker(index)
            time.sleep(_POLL_S)
        raise SetupError(failure)
