"""The GPU tests, in several runners at once, since they spend most of their time compiling kernels on one core."""

import fcntl
import hashlib
import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvtier.core.errors import SetupError
from kvtier.core.units import GIB
from kvtier.runtime.children import module_command, when_parent_dies
from kvtier_tools.gpu_report.plan import Journal, ReportPlan

ROOT = Path(__file__).resolve().parents[3]
_NOT_RUN, _UNFINISHED = "not run", "unfinished"

_RUNNER_CORES = 2
_RUNNER_VRAM_BYTES = 12 * GIB
_TEST_S = 120


def files_with_gpu_tests(root: Path) -> list[Path]:
    """Other files may import what only a development environment has."""
    files = sorted((root / "tests").rglob("test_*.py"))
    return [file for file in files if root / "tests/with_vllm" not in file.parents and "mark.gpu" in file.read_text()]


def run_gpu_tests(plan: ReportPlan, scratch: Path, journal: Journal, root: Path = ROOT) -> None:
    """Without a GPU they are only collected. A runner that dies is replaced, for as long as tests get done."""
    if not (files := files_with_gpu_tests(root)):
        raise SetupError(f"{root / 'tests'} has no GPU tests; run this from a checkout")
    arguments = [*files, *([] if plan.on_gpu else ["--collect-only"])]
    command = module_command(__name__, scratch, *arguments)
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
    if failed := outcomes.count("failed") + outcomes.count(_UNFINISHED):
        raise SetupError(f"{failed} of {len(outcomes)} failed")
    if all(statuses) or not outcomes:
        raise SetupError(f"pytest could not run them (exit status {statuses[0]})")


def _runners(journal: Journal) -> int:
    machine = journal.read().get("machine", {})
    return int(
        max(min(machine.get("cores", 0) // _RUNNER_CORES, machine.get("vram_bytes", 0) // _RUNNER_VRAM_BYTES), 1)
    )


class _Runner:
    """A pytest plugin that runs the tests that no other runner has taken, and records each as it ends."""

    def __init__(self, scratch: Path) -> None:
        self._journal = Journal(scratch)
        self._claims = scratch / "test-claims"
        self._claims.mkdir(exist_ok=True)
        self.finished = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self._claim(report.nodeid):
            self._journal.record("tests", report.nodeid, value="failed")

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        with (self._claims / "list").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._claim("the list"):
                for item in session.items:
                    self._journal.record("tests", item.nodeid, value=_NOT_RUN)
        for item in [] if session.config.option.collectonly else sorted(session.items, key=_needs_whole_card):
            if self._claim(item.nodeid) and not self._run(item):
                return True
        self.finished = True
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._journal.record("tests", report.nodeid, value=report.outcome)
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}\n{report.capstdout}", flush=True)

    def _run(self, item: pytest.Item) -> bool:
        """False if it has destroyed the CUDA context, which would fail every later test in this process."""
        with (self._claims / "card").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX if _needs_whole_card(item) else fcntl.LOCK_SH)
            self._journal.record("tests", item.nodeid, value=_UNFINISHED)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            try:
                if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                    torch.cuda.empty_cache()
            except RuntimeError:
                self._journal.record("tests", item.nodeid, value="failed")
                return False
        return True

    def _claim(self, name: str) -> bool:
        try:
            (self._claims / hashlib.sha256(name.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def _needs_whole_card(item: pytest.Item) -> bool:
    """A test that looks at the card's free memory runs alone."""
    return isinstance(item, pytest.Function) and "mem_get_info" in inspect.getsource(item.function)


def main(scratch: Path, arguments: list[str]) -> int:
    """A runner's process. Its exit status is 0 if it came to the end of the list, even with failures."""
    when_parent_dies(lambda: os._exit(1))
    options = [
        *("-m", "gpu", "-qq", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"),
        *(f"--basetemp={scratch / f'tests-{os.getpid()}'}", f"--timeout={_TEST_S}", "--timeout-method=thread"),
    ]
    pytest.main([*options, *arguments], plugins=[runner := _Runner(scratch)])
    sys.stdout.flush()
    return 0 if runner.finished else 1


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[1]), sys.argv[2:]))  # a lost CUDA context can hang an orderly exit
