"""The time of an edit from call to receipt: `python -m tests.router.admin.tenants_scale [TENANTS]`.

Two routers share the file and one mock worker. All run on one event loop, so the routers' reloads take turns.
"""

import asyncio
import contextlib
import gc
import hashlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.router.admin_rig import Rig

ROUNDS = 5


def digest(key):
    return hashlib.sha256(key.encode()).hexdigest()


def text_of(count):
    entry = "- id: t{0}\n  api_key_sha256: [{1}]\n  generation: g{0:016}\n"
    return "".join(["tenants:\n", *(entry.format(n, digest(f"{n}")) for n in range(count))])


async def timed(call):
    """Its wall time, its CPU time, and the longest that the event loop was held meanwhile."""
    started, started_cpu, held_s, task = time.monotonic(), time.process_time(), 0.0, asyncio.ensure_future(call)
    while not task.done():
        before = time.monotonic()
        await asyncio.wait([task], timeout=0.002)
        held_s = max(held_s, time.monotonic() - before)
    if not task.result().confirmed:
        raise SystemExit(f"not confirmed: {task.result()}")
    return time.monotonic() - started, time.process_time() - started_cpu, held_s


async def main(folder, count):
    (path := folder / "tenants.yaml").write_text(text_of(count))
    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(folder, stack)
        worker = await rig.worker("w")
        admin, _ = [(await rig.router(worker, tenants=path)).admin for _ in range(2)]

        def edit(action, name, key=""):
            return admin.EditTenant(action=f"ACTION_{action}", id=name, api_key_sha256=key and digest(key))

        async def rewrite_and_add(n):
            path.write_text(path.read_text().replace("\n", " \n"))
            return await edit("ADD", f"last{n}", f"last{n}")

        calls = {
            "add": lambda n: edit("ADD", f"new{n}", f"new{n}"),
            "rotate": lambda n: edit("ROTATE", f"t{count // 2 + n}", f"rotated{n}"),
            "remove": lambda n: edit("REMOVE", f"t{count // 3 + n}"),
            "purge": lambda n: admin.Purge(tenant=f"t{n}"),
            "switch a tenant": lambda n: admin.SwitchCache(tenant=f"t{n}", percent=n),
            "switch the fleet": lambda n: admin.SwitchCache(percent=n),
            "add, just after every line was changed by hand": rewrite_and_add,
        }
        print(f"{count:,} tenants, {path.stat().st_size:,} bytes")
        for name, call in calls.items():
            walls_s, cpus_s, helds_s = zip(*[await timed(call(n)) for n in range(ROUNDS)], strict=True)
            print(
                f"{name}: median {statistics.median(walls_s):.2f} s, worst {max(walls_s):.2f} s, "
                f"{statistics.median(cpus_s):.2f} s of CPU; the loop was held for {max(helds_s) * 1000:.0f} ms at most",
                flush=True,
            )


if __name__ == "__main__":
    gc.freeze()  # the mock worker imports torch, which no router's collector has to walk
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 10_000))
