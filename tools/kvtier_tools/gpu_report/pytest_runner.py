"""Runs the GPU tests that no other runner has taken: `python -m kvtier_tools.gpu_report.pytest_runner SCRATCH ARGS`.

It records each test as it ends. Its exit status is 0 if it came to the end of the list, even with failures.
"""

import fcntl
import hashlib
import inspect
import os
import sys
from pathlib import Path

import pytest

from kvtier.runtime.children import when_parent_dies
from kvtier_tools.gpu_report.gpu_tests import NOT_RUN, UNFINISHED
from kvtier_tools.gpu_report.journal import Journal

_TEST_S = 120


class _Runner:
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
                    self._journal.record("tests", item.nodeid, value=NOT_RUN)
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
            self._journal.record("tests", item.nodeid, value=UNFINISHED)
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
