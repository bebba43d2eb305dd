"""Starts a router, as one process or several."""

import logging
import signal

from kvtier.core.errors import SetupError
from kvtier.runtime.addresses import bind_address
from kvtier.runtime.children import STOP_SIGNAL
from kvtier.runtime.datadir import secret_file
from kvtier.runtime.grpc_server import run_until_signal
from kvtier.runtime.logs import start_logging
from kvtier.runtime.process_memory import return_large_buffers
from kvtier.runtime.resources import raise_file_limit
from kvtier_router.admin.access import load_access
from kvtier_router.admin.service import AdminService
from kvtier_router.frontends.http.monitoring import metrics_route, probe_routes
from kvtier_router.process import RouterSetup, running_process
from kvtier_router.routing.policy import Choose, choose
from kvtier_router.settings import RouterSettings
from kvtier_router.telemetry.file_metrics import FileMetrics
from kvtier_router.tenancy.limits import RequestLimits

log = logging.getLogger(__name__)


def run_router(settings: RouterSettings, policy: Choose = choose) -> None:
    """With several processes it forks, so nothing may have used gRPC before."""
    if not (settings.worker_addresses or settings.worker_dns):
        raise SetupError("the router has no workers; give --worker-addresses HOST:PORT,... or --worker-dns NAME:PORT")
    start_logging("router", settings.log_format)
    ip = bind_address(settings.bind)
    raise_file_limit()
    return_large_buffers()
    signal.signal(STOP_SIGNAL, lambda *_: signal.raise_signal(signal.SIGTERM))  # until the event loop runs
    access = load_access(settings, ip)
    setup = RouterSetup(_with_metrics_token(settings, access.warnings), ip, access, policy)
    for warning in setup.access.warnings:
        log.warning("%s", warning)
    if settings.processes == 1:
        run_until_signal(_serve(setup), second_signal_ends=True)
    else:
        from kvtier_router.processes.primary import run_primary

        run_primary(setup)


def _with_metrics_token(settings: RouterSettings, warnings: list[str]) -> RouterSettings:
    if not settings.tenants or settings.metrics_token_file or settings.public_metrics:
        return settings
    try:
        return settings.model_copy(update={"metrics_token_file": secret_file(settings.data_dir, "metrics-token")})
    except SetupError:
        warnings.append("nobody can read /metrics: the data folder is not writable, and --metrics-token-file not given")
        return settings


async def _serve(setup: RouterSetup) -> None:
    settings = setup.settings
    limits = RequestLimits(settings.max_requests, memory_bytes=settings.request_memory_bytes)
    async with running_process(setup, limits) as process:
        fleet, pipeline = process.fleet, process.pipeline
        admin = AdminService(setup.access, fleet, pipeline, edit_tenants=settings.edit_tenants)
        process.start(admin.run())
        files = FileMetrics(setup.access.tenants, settings.identity(), settings.worker_identity())
        metrics = metrics_route(fleet, pipeline.dispatcher, pipeline.telemetry, files)
        await process.listen(admin, [*probe_routes(fleet, settings.min_workers), metrics])
        process.announce()
        await process.run(fleet)
