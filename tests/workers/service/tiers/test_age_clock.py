"""No step of the system's clock makes a block younger."""

from types import SimpleNamespace

import pytest

from kvtier.core.incidents import Incidents
from kvtier.store.disk.write_budget import DailyWrites
from kvtier_workers.service.tiers import age_clock
from kvtier_workers.service.tiers.age_clock import AgeClock
from kvtier_workers.service.tiers.state_file import WorkerStateFile


@pytest.fixture
def system(monkeypatch, tmp_path):
    system = SimpleNamespace(wall_at=50_000.0, uptime_s=700.0, boot=tmp_path / "boot")
    system.boot.write_text("first")
    monkeypatch.setattr(age_clock, "_BOOT_ID", system.boot)
    monkeypatch.setattr(
        age_clock, "time", SimpleNamespace(time=lambda: system.wall_at, monotonic=lambda: system.uptime_s)
    )
    return system


def wait(system, seconds, step_s=0):
    system.wall_at += seconds + step_s
    system.uptime_s += seconds


async def time_at_start(folder):
    """Of a worker that then stops."""
    state_file = WorkerStateFile(folder, DailyWrites(), clock := AgeClock(), Incidents())
    state_file.start()
    await state_file.close()
    return clock.now()


def test_it_runs_on_through_a_step_back_and_follows_a_step_forward(system):
    clock, readings = AgeClock(), []
    for step_s in (0, -3600, 0, 3600, 500):
        wait(system, 10, step_s)
        readings.append(clock.now())
    assert readings == [50_010, 50_020, 50_030, 50_040, 50_550]


async def test_the_time_that_a_worker_was_down_counts_though_the_clock_stepped_back(system, tmp_path):
    await time_at_start(tmp_path)
    wait(system, 100, step_s=-3600)
    assert await time_at_start(tmp_path) == 50_100
    wait(system, 100)
    assert await time_at_start(tmp_path) == 50_200


@pytest.mark.parametrize(("step_s", "expected"), [(0, 50_200), (-3600, 50_100)])
async def test_after_a_reboot_it_goes_on_from_where_it_was(system, tmp_path, step_s, expected):
    await time_at_start(tmp_path)
    wait(system, 100, step_s=-7200)
    await time_at_start(tmp_path)
    wait(system, 100, step_s)
    system.boot.write_text("second")
    system.uptime_s = 9000.0
    assert await time_at_start(tmp_path) == expected
