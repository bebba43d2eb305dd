import asyncio
import json
import os

import pytest

from kvtier_router.admin.audit import AuditLog


def lines(folder, pattern="audit.log*"):
    return [json.loads(line) for path in folder.glob(pattern) for line in path.read_text().splitlines()]


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    monkeypatch.setattr("kvtier_router.admin.audit.MAX_FILE_BYTES", 1000)


async def test_the_log_is_bounded_and_keeps_the_latest_entries_of_routers_that_share_it(tmp_path):
    logs = [AuditLog(tmp_path / "audit.log") for _ in range(2)]
    for number in range(60):
        await asyncio.gather(*(log.record({"n": number}) for log in logs))
    assert [path.stat().st_size <= 1000 for path in tmp_path.iterdir()] == [True] * 5
    kept = sorted(line["n"] for line in lines(tmp_path))
    assert kept == sorted([*range(60)] * 2)[-len(kept) :] and len(kept) > 70


async def test_a_flood_of_denials_pushes_no_change_out(tmp_path):
    now = [0.0]
    log = AuditLog(tmp_path / "audit.log", lambda: now[0])
    await log.record({"outcome": "confirmed"})
    for _ in range(1000):
        await log.record_denial({"outcome": "denied"})
    now[0] += 1
    await log.record_denial({"outcome": "denied"})
    assert {path.name for path in tmp_path.iterdir()} == {"audit.log", "audit.log.denied", "audit.log.denied.1"}
    assert [line["outcome"] for line in lines(tmp_path, "audit.log")][:2] == ["confirmed", "denied"]
    assert lines(tmp_path, "audit.log.denied")[-1]["denials_skipped"] == 900


async def test_a_line_that_was_cut_spoils_no_other(tmp_path):
    (tmp_path / "audit.log").write_text('{"time": "20')
    await AuditLog(tmp_path / "audit.log").record({"tenant": "a\nb\u2028\x1b"})
    assert json.loads((tmp_path / "audit.log").read_text().splitlines()[1])["tenant"] == "a\nb\u2028\x1b"


async def test_a_pipe_will_do(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        await AuditLog(tmp_path / "pipe").record({"n": 1})
        assert json.loads(pipe.read())["n"] == 1
