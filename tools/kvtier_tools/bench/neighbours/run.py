"""Runs each case against a router and a worker, and holds what it sees against the targets."""

import contextlib
import dataclasses
import hashlib
import http.client
import json
import resource
import secrets
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import yaml

from kvtier.core.errors import SetupError, quoted
from kvtier.core.units import GIB
from kvtier.runtime.children import module_command
from kvtier_tools.bench.children import child
from kvtier_tools.bench.neighbours import cases
from kvtier_tools.bench.neighbours.caller import Target, is_clear, is_refusal
from kvtier_tools.bench.neighbours.cases import CASES, Case, key_of
from kvtier_tools.bench.neighbours.quiet import KINDS, QuietTenant, Sample, request
from kvtier_tools.bench.options import NeighboursOptions
from kvtier_tools.bench.report import progress
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.scratch import settings_in, show_problems

MEMORY_TARGET_BYTES = GIB
_KILL_BYTES = 3 * GIB
_USUAL_FILE_LIMIT = 1024
_ALONE_ROUNDS = 3
_GAP_S = 0.05  # between the quiet tenant's requests
_AFTER_S = 0.5  # it goes on for so long after the noise, whose work may outlast its caller
_MEMORY_EVERY_S = 0.01
_RELOAD_S = 30.0
_NOISE_S = 180.0  # beyond --seconds, for a case to prepare and to end


def run_neighbours(options: NeighboursOptions) -> dict[str, Any]:
    """Cases with the same settings share a cluster, unless one has missed a target on it."""
    names = list(dict.fromkeys(name.strip() for name in options.cases.split(","))) if options.cases else list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        raise SetupError(f"--cases names {quoted(unknown[0])}, which is not one of {', '.join(CASES)}")
    results: dict[str, Any] = {}
    while names:
        settings = CASES[names[0]].settings
        with _rig(settings) as rig:
            while names and CASES[names[0]].settings == settings:
                progress(name := names.pop(0))
                results[name] = rig.measure(name, options.seconds)
                if results[name]["missed"]:
                    break
    return {"cases": results}


def missed_targets(
    case: Case, alone: list[Sample], beside: list[Sample], peak_bytes: int, told: list[str]
) -> list[str]:
    own_s = {kind: statistics.median(each.ttft_s for each in alone if each.kind == kind) for kind in KINDS}
    met = {
        "TTFT": all(not each.failure and each.ttft_s <= 2 * own_s[each.kind] + 1 for each in beside),
        "memory": peak_bytes < MEMORY_TARGET_BYTES,
        "error": all(map(is_clear, told)) and (any(map(is_refusal, told)) or not case.is_refused),
    }
    return [target for target, is_met in met.items() if not is_met]


class _TenantsFile:
    """Each version has a new key, by which the benchmark sees that the router has read it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.quiet_key = secrets.token_hex(16)

    def write(self, noisy_id: str, noisy_key: str, rules: dict[str, Any], more_tenants: int) -> str:
        new_key = secrets.token_hex(16)
        tenants = [_tenant("quiet", self.quiet_key, new_key), _tenant(noisy_id, noisy_key) | rules]
        tenants += [_tenant(f"tenant-{number}", key_of(number)) for number in range(more_tenants)]
        draft = self.path.with_suffix(".new")
        draft.write_text(yaml.dump({"tenants": tenants}, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper)))
        draft.replace(self.path)
        return new_key


def _tenant(name: str, *keys: str) -> dict[str, Any]:
    return {"id": name, "api_key_sha256": [hashlib.sha256(key.encode()).hexdigest() for key in keys]}


class _Rig:
    def __init__(self, cluster: LocalCluster, tenants: _TenantsFile) -> None:
        assert cluster.router
        self._cluster = cluster
        self._router = psutil.Process(cluster.router.pid)
        self._tenants = tenants
        self._quiet = QuietTenant(cluster, tenants.quiet_key)

    def measure(self, name: str, seconds: float) -> dict[str, Any]:
        case, key = CASES[name], secrets.token_hex(16)
        if self._reload_s(self._tenants.write(name, key, case.rules, case.more_tenants)) is None:
            raise SetupError("the router has not read its new tenants file; its log says why")
        alone = [self._quiet.ask() for _ in range((1 + _ALONE_ROUNDS) * len(KINDS))][len(KINDS) :]
        if failed := [sample for sample in alone if sample.failure]:
            raise SetupError(f"the quiet tenant's {failed[0].kind} fails without any noise: {failed[0].failure}")
        target = Target(self._cluster.http_address, self._cluster.grpc_address, key, seconds)
        command = module_command(cases.__name__, name, json.dumps(dataclasses.asdict(target)))
        with (
            ThreadPoolExecutor(2) as threads,
            _peak_memory(self._router) as peak_bytes,
            child("the noisy tenant", command, stdout=subprocess.PIPE, process_group=0) as noisy,
        ):
            assert noisy.stdout
            threads.submit(noisy.stdout.readline).result(_NOISE_S)
            outcomes = threads.submit(noisy.stdout.readline)
            rules = case.rules | case.later_rules
            reload_s = threads.submit(lambda: self._reload_s(self._tenants.write(name, key, rules, case.more_tenants)))
            beside: list[Sample] = []
            ends_at = time.monotonic() + seconds + _NOISE_S
            while time.monotonic() < ends_at:
                beside.append(self._quiet.ask())
                time.sleep(_GAP_S)
                if outcomes.done():
                    ends_at = min(ends_at, time.monotonic() + _AFTER_S)
            if not (outcomes.done() and outcomes.result()):
                raise SetupError(f"the noisy tenant of {name} has ended without a result, or hangs")
        told = json.loads(outcomes.result())
        return {
            "alone_median_s": statistics.median(sample.ttft_s for sample in alone),
            "median_s": statistics.median(sample.ttft_s for sample in beside),
            "worst_s": max(sample.ttft_s for sample in beside),
            "quiet_failures": list(dict.fromkeys(sample.failure for sample in beside if sample.failure)),
            "new_key_s": reload_s.result(),
            "router_peak_bytes": peak_bytes[0],
            "told": told,
            "missed": missed_targets(case, alone, beside, peak_bytes[0], list(told)),
            "samples": {"alone": list(map(dataclasses.asdict, alone)), "beside": list(map(dataclasses.asdict, beside))},
        }

    def _reload_s(self, new_key: str) -> float | None:
        """The time until the key works, if it does."""
        started_at = time.monotonic()
        while time.monotonic() < started_at + _RELOAD_S:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if request(self._cluster, new_key, "/v1/models")[0] == http.HTTPStatus.OK:
                    return time.monotonic() - started_at
            time.sleep(_GAP_S)
        return None


@contextlib.contextmanager
def _rig(settings: dict[str, Any]) -> Iterator[_Rig]:
    progress("starting a cluster")
    with tempfile.TemporaryDirectory(prefix="kvtier-") as folder, contextlib.ExitStack() as stack:
        tenants = _TenantsFile(Path(folder, "tenants.yaml"))
        tenants.write("noisy", secrets.token_hex(16), {}, 0)
        given = settings_in(Path(folder), model="random:tiny", tenants=tenants.path, **settings)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(_USUAL_FILE_LIMIT, limits[0]), limits[1]))
        try:
            cluster = stack.enter_context(LocalCluster(given, show_problems))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        yield _Rig(cluster, tenants)


@contextlib.contextmanager
def _peak_memory(router: psutil.Process) -> Iterator[list[int]]:
    """Of the router and its children, resident. They are killed before they could harm the machine."""
    peak_bytes, done = [0], threading.Event()

    def watch() -> None:
        family: list[psutil.Process] = []
        listed_at = 0.0
        while not done.wait(_MEMORY_EVERY_S):
            with contextlib.suppress(psutil.NoSuchProcess):
                if time.monotonic() > listed_at + 20 * _MEMORY_EVERY_S:  # listing reads all of /proc
                    # Until it has started its own program, a child seems to have all of its parent's memory.
                    started = [each for each in router.children(recursive=True) if each.cmdline() != router.cmdline()]
                    family, listed_at = [router, *started], time.monotonic()
            peak_bytes[0] = max(peak_bytes[0], sum(map(_resident_bytes, family)))
            if peak_bytes[0] > _KILL_BYTES:
                for process in family:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                return

    thread = threading.Thread(target=watch, name="memory")
    thread.start()
    try:
        yield peak_bytes
    finally:
        done.set()
        thread.join()


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.NoSuchProcess:
        return 0
