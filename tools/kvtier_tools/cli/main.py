"""The `kvtier` command. Exit status: 0 done, 1 failed (one line on stderr says why), 2 wrong usage."""

import contextlib
import importlib.metadata
import os
import signal
import sys
from typing import Annotated

import typer

from kvtier import RequestError
from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.children import when_parent_dies
from kvtier_router.settings import RouterSettings
from kvtier_tools.bench.options import Model
from kvtier_tools.cli.admin.app import admin
from kvtier_tools.cli.bench.app import bench
from kvtier_tools.cli.bench.neighbours import neighbours
from kvtier_tools.cli.bench.tiers import tiers
from kvtier_tools.cli.doctor import doctor
from kvtier_tools.cli.generate import generate
from kvtier_tools.cli.lint import lint
from kvtier_tools.cli.options import settings_command
from kvtier_tools.cli.simulate import simulate
from kvtier_tools.server_process import ERROR_PREFIX, LIFELINE_VARIABLE
from kvtier_tools.settings import UpSettings
from kvtier_workers.settings import DEFAULT_MODEL, WorkerSettings

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kvtier {importlib.metadata.version('kvtier')}")
        raise typer.Exit


@app.callback()
def kvtier(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A distributed multi-tier KV cache service for LLM inference."""


def up(settings: UpSettings) -> None:
    """Run a router and workers on this machine, until SIGINT or SIGTERM."""
    with contextlib.suppress(KeyboardInterrupt):
        from kvtier_tools.up import run_up

        run_up(settings)


def worker(settings: WorkerSettings) -> None:
    """Run one worker. SIGTERM flushes its disk tier."""
    with contextlib.suppress(KeyboardInterrupt):
        from kvtier_workers.service.worker import run_worker
        from kvtier_workers.vllm.worker.service import run_vllm_worker

        (run_vllm_worker if settings.engine == "vllm" else run_worker)(settings)


def router(settings: RouterSettings) -> None:
    """Run one router."""
    with contextlib.suppress(KeyboardInterrupt):
        from kvtier_router.router import run_router

        run_router(settings)


def demo(
    model: Model = DEFAULT_MODEL,
    document_tokens: Annotated[int, typer.Option(min=64, help="The document's length.")] = 2000,
) -> None:
    """Start two workers, ask about one long document, and show the time to first token from each tier."""
    from kvtier_tools.demo import run_demo

    run_demo(model, document_tokens)


app.command("up")(settings_command(UpSettings, up))
app.command("worker")(settings_command(WorkerSettings, worker, trailing="vllm_args"))
app.command("router")(settings_command(RouterSettings, router))
app.command()(generate)
app.command()(demo)
app.command()(doctor)
app.command()(simulate)
app.command()(lint)
bench.command()(tiers)
bench.command()(neighbours)
app.add_typer(bench, name="bench")
app.add_typer(admin, name="admin")


def run() -> None:
    if os.environ.pop(LIFELINE_VARIABLE, None):
        when_parent_dies(lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        app(prog_name="kvtier")
    except (SetupError, RequestError) as error:
        sys.exit(f"{ERROR_PREFIX}{one_line(error)}")
