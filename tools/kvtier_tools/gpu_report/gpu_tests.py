"""The GPU tests, in several runners at once, since they spend most of their time compiling kernels on one core."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvtier.core.errors import SetupError
from kvtier.core.units import GIB
from kvtier.runtime.children import module_command
from kvtier_tools.gpu_report.journal import Journal
from kvtier_tools.gpu_report.plan import Plan

ROOT = Path(__file__).resolve().parents[3]
NOT_RUN, UNFINISHED = "not run", "unfinished"

_RUNNER_CORES = 2
_RUNNER_VRAM_BYTES = 12 * GIB


def files_with_gpu_tests(root: Path) -> list[Path]:
    """Other files may import what only a development environment has."""
    files = sorted((root / "tests").rglob("test_*.py"))
    return [file for file in files if file.parent.name != "with_vllm" and "mark.gpu" in file.read_text()]


def run_gpu_tests(plan: Plan, scratch: Path, journal: Journal, root: Path = ROOT) -> None:
    """Without a GPU they are only collected. A runner that dies is replaced, for as long as tests get done."""
    if not (files := files_with_gpu_tests(root)):
        raise SetupError(f"{root / 'tests'} has no GPU tests; run this from a checkout")
    arguments = [*files, *([] if plan.on_gpu else ["--collect-only"])]
    command = module_command("kvtier_tools.gpu_report.pytest_runner", scratch, *arguments)
    environment = os.environ | {"OMP_NUM_THREADS": str(_RUNNER_CORES)}

    def keep_running(_: int) -> int:
        while True:
            before_bytes = journal.size_bytes()
            with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as runner:
                status = runner.wait()
            if not status or journal.size_bytes() == before_bytes:
                return status

    runners = _runners(journal)
    with ThreadPoolExecutor(runners) as threads:
        statuses = list(threads.map(keep_running, range(runners)))
    outcomes = list(journal.read().get("tests", {}).values())
    if failed := outcomes.count("failed") + outcomes.count(UNFINISHED):
        raise SetupError(f"{failed} of {len(outcomes)} failed")
    if all(statuses) or not outcomes:
        raise SetupError(f"pytest could not run them (exit status {statuses[0]})")


def _runners(journal: Journal) -> int:
    machine = journal.read().get("machine", {})
    return int(
        max(min(machine.get("cores", 0) // _RUNNER_CORES, machine.get("vram_bytes", 0) // _RUNNER_VRAM_BYTES), 1)
    )
