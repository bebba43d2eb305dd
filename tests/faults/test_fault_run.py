"""Kills and corruptions under traffic. `make test-faults` sets FAULTS; FAULT_SEED picks other ones.

The seed fixes the order of the faults. Where each one lands also depends on timing.
"""

import os
import random
import signal
import time
from collections import Counter
from functools import partial

import pytest

from kvtier.core.units import MIB
from tests.e2e.running import all_gone
from tests.faults import damage
from tests.faults.traffic import DOCUMENTS, Traffic
from tests.faults.worker import BLOCK, HANG_S, started
from tests.waiting import wait_for

_BUDGETS_BYTES = [8 * MIB, 4 * MIB, 5 * MIB // 2]
_FILLING_REQUESTS = 24
_DISK = "disk_process"


@pytest.fixture
def traffic(tiny_model):
    return Traffic(tiny_model)


class FaultRun:
    """A life of the worker is a start, cheap faults in random order, and a kill of its engine or its service."""

    def __init__(self, model, folder, traffic, seed):
        self._model, self._folder, self._traffic = model, folder, traffic
        self._data_dir = folder / "data"
        self._rng = random.Random(seed)
        self.faults, self.other_events = Counter(), Counter()

    def run(self, count):
        life = 0
        while self.faults.total() < count:
            faults = [self._kill_disk] * 3 + [self._pause_disk] * 2
            faults += [partial(when, kind) for when in (self._damage, self._damage_stopped) for kind in damage.DAMAGES]
            self._rng.shuffle(faults)
            self._live(life, faults[::2], "engine")
            self._live(life + 1, faults[1::2], "service")
            life += 2
        self._live(life, [], "service")

    def _live(self, life, faults, victim):
        budget_bytes = _BUDGETS_BYTES[life % len(_BUDGETS_BYTES)]
        self.other_events["budget lowered"] += budget_bytes < _BUDGETS_BYTES[0]
        if life and damage.apply(kind := self._rng.choice(damage.DAMAGES), self._data_dir, self._own_rng()):
            self.faults[f"{kind.__name__}, worker down"] += 1
        log, load_policy = self._folder / f"life-{life}.log", ("always", "auto")[life % 2]
        with (
            started(self._model, self._data_dir, log, budget_bytes, load_policy) as worker,
            self._traffic.flowing(worker, self._rng) as doomed,
        ):
            self._recover(worker)
            wait_for(lambda: sum(damage.data_files(self._data_dir).values()) <= budget_bytes, HANG_S)
            for fault in faults:
                time.sleep(self._rng.uniform(0, 0.1))
                fault(worker)
                self._recover(worker)
            for index in range(_FILLING_REQUESTS):  # so that the next budget is less than what the files hold
                self._traffic.ask(worker, index % DOCUMENTS, cache_salt=f"{life}/{index}")
            time.sleep(self._rng.uniform(0, 0.1))
            doomed.set()
            self._kill(worker, victim)
        assert "Traceback" not in log.read_text(), log.read_text()

    def _recover(self, worker):
        """Read what a fault may have damaged, and go on until the disk gives hits again."""
        wait_for(lambda: any(report.by_tier.disk for report in self._traffic.ask_every_document(worker)), HANG_S)

    def _own_rng(self):
        """A damage draws as often as its file is long, which must not change the faults after it."""
        return random.Random(self._rng.random())

    def _kill(self, worker, victim):
        processes = [worker.service, *worker.service.children(recursive=True)]
        if victim == "engine":
            worker.signal_part("engine.process", signal.SIGKILL)
        else:
            worker.service.kill()
        assert all_gone(processes)
        self.faults[f"kill {victim}"] += 1

    def _kill_disk(self, worker):
        worker.signal_part(_DISK, signal.SIGKILL)
        self.faults["kill disk process"] += 1

    def _pause_disk(self, worker):
        process = worker.signal_part(_DISK, signal.SIGSTOP)
        time.sleep(self._rng.uniform(0.1, 1))
        process.resume()
        self.other_events["disk process paused"] += 1

    def _damage(self, kind, worker):
        wait_for(partial(damage.apply, kind, self._data_dir, self._own_rng()))
        self.faults[f"{kind.__name__}, running"] += 1

    def _damage_stopped(self, kind, worker):
        """The next disk process finds the damage as it opens the file."""
        process = worker.signal_part(_DISK, signal.SIGSTOP)
        wait_for(partial(damage.apply, kind, self._data_dir, self._own_rng()))
        process.kill()
        self.faults[f"{kind.__name__}, disk process stopped and killed"] += 1


def test_kills_and_corruptions_give_no_wrong_token_and_the_disk_tier_comes_back(tiny_model, tmp_path, traffic):
    count, seed = int(os.environ.get("FAULTS", 1)), int(os.environ.get("FAULT_SEED", 0))
    run = FaultRun(tiny_model, tmp_path, traffic, seed)
    try:
        run.run(count)
    finally:
        print(f"\n{run.faults.total()} kills and corruptions with seed {seed}; the logs are in {tmp_path}")
        for tally in (run.faults, run.other_events, traffic.tally):
            print("", *(f"{number:7} {name}" for name, number in sorted(tally.items())), sep="\n")
    assert traffic.tally["disk hits"] >= run.faults.total() >= count


def test_what_was_committed_is_still_hit_after_a_kill_of_the_whole_worker(tiny_model, tmp_path, traffic):
    start = partial(started, tiny_model, tmp_path / "data", tmp_path / "log", 64 * MIB)
    with start() as worker:
        for index in range(DOCUMENTS):
            traffic.ask(worker, index)
            worker.wait_until_on_disk(2 + (10 + 1 + 1) * (index + 1))
        traffic.ask(worker, 0, cache_salt="still being written")
        worker.kill()
    with start() as worker:
        reports = traffic.ask_every_document(worker)
    assert [report.cached_tokens for report in reports] == [12 * BLOCK + 4] * DOCUMENTS
    assert all(report.by_tier.disk >= 10 * BLOCK for report in reports)
