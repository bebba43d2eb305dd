"""Runs the parts in turn, ends each at its deadline, and keeps the report's files current."""

import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from kvtier.runtime.children import module_command
from kvtier_tools.bench.report import progress
from kvtier_tools.gpu_report.plan import Journal, Part, budget_s
from kvtier_tools.gpu_report.report import comparisons, tables

_FORMAT = 1
_POLL_S = 0.25
_DYING_S = 5.0  # for killed processes to give their memory back

Command = Callable[[str, Path, float], list[str]]  # from a part's name, the scratch folder and its seconds


def part_command(name: str, scratch: Path, seconds: float) -> list[str]:
    return module_command("kvtier_tools.gpu_report.part", name, scratch, seconds)


class Supervisor:
    """Runs a report's parts, and writes its files."""

    def __init__(self, out: Path, scratch: Path, command: Command = part_command) -> None:
        self._out = out
        self._scratch = scratch
        self._command = command
        self._journal = Journal(scratch)
        self._published_bytes = -1
        self._report: dict[str, Any] = {}

    def run(self, parts: Sequence[Part], limit_s: float) -> dict[str, Any]:
        end_at = time.monotonic() + limit_s
        for part in parts:
            self._journal.record("parts", part.name, value={"status": "not run"})
        with (self._out / "log.txt").open("w") as log:
            for index, part in enumerate(parts):
                seconds = budget_s(part, list(parts[index + 1 :]), end_at - time.monotonic(), limit_s)
                if seconds > 0:
                    print(f"\n=== {part.name} ===", file=log, flush=True)
                    self._run_part(part, seconds, log)
        self._publish()
        return self._report

    def _run_part(self, part: Part, seconds: float, log: IO[str]) -> None:
        progress(f"{part.name}: started, with {seconds:.0f} s at most")
        self._journal.record("parts", part.name, value={"status": "unfinished", "budget_s": round(seconds, 1)})
        started_at = time.monotonic()
        exit_status = self._run_process(part.name, started_at + seconds, log)
        status = "out of time" if exit_status is None else "failed" if exit_status else "ok"
        taken_s = round(time.monotonic() - started_at, 1)
        for key, value in {"status": status, "seconds": taken_s, "exit_status": exit_status}.items():
            self._journal.record("parts", part.name, key, value=value)
        self._publish()
        progress(f"{part.name}: {status}, after {taken_s:.0f} s")

    def _run_process(self, name: str, deadline: float, log: IO[str]) -> int | None:
        """Its exit status, or None if it ran out of time. Nothing that it started is left."""
        command = self._command(name, self._scratch, deadline - time.monotonic())
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0)
        family = {root := psutil.Process(process.pid)}
        try:
            while process.poll() is None and time.monotonic() < deadline:
                family |= _descendants(root)  # once it has died, they can no longer be found
                self._publish()
                time.sleep(_POLL_S)
            return process.poll()
        finally:
            _kill(family | _descendants(root))
            process.poll()
            assert process.stdin
            process.stdin.close()

    def _publish(self) -> None:
        if (size_bytes := self._journal.size_bytes()) == self._published_bytes:
            return
        self._published_bytes, figures = size_bytes, self._journal.read()
        self._report = {"format": _FORMAT, "comparisons": comparisons(figures)} | figures
        for name, text in (("report.json", json.dumps(self._report, indent=2)), ("report.md", tables(self._report))):
            draft = self._out / f".{name}"
            draft.write_text(text + "\n")
            draft.replace(self._out / name)


def _descendants(process: psutil.Process) -> set[psutil.Process]:
    try:
        return set(process.children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def _kill(processes: set[psutil.Process]) -> None:
    """psutil spares a process that only has the id of one that is gone."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _DYING_S
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
