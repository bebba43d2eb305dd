import asyncio
import json
import os
import shutil
import subprocess
import sys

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


ON_A_FULL_DISK = """
import asyncio, contextlib, json, pathlib, sys
from kvtier_router.admin import audit

async def main(folder):
    audit.MAX_FILE_BYTES = 20_000  # so that a rotation falls due
    log, refused = audit.AuditLog(folder / "audit.log"), 0
    await log.record({"verb": "warm", "outcome": "started"})
    with contextlib.suppress(OSError), (folder / "blocks").open("wb", buffering=0) as blocks:
        while True:
            blocks.write(bytes(4096))
    for _ in range(100):
        await log.record_denial({"outcome": "denied", "pad": "x" * 20_000})
        try:
            await log.record({"verb": "warm", "outcome": "started", "pad": "x" * 20_000})
        except OSError:
            refused += 1
    for _ in range(1000):
        await log.record({"verb": "purge", "outcome": "started", "pad": "x" * 500})
    (folder / "blocks").unlink()
    await log.record({"verb": "warm", "outcome": "started"})
    verbs = [[json.loads(line).get("verb") for line in (folder / name).open()] for name in ("audit.log.1", "audit.log")]
    print(json.dumps([refused, verbs[0].count("purge"), verbs[1]]))

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


def test_a_full_disk_leaves_room_for_purges_and_for_nothing_that_could_use_it_up(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False, capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    done = subprocess.run([*mounted, sys.executable, "-c", ON_A_FULL_DISK, tmp_path], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    refused, purges, after = json.loads(done.stdout)
    assert refused >= 99 and (purges, after) == (1000, ["warm"])
