"""Spoiled requests against a real router, under a cap on its memory and CPU time.

FUZZ_ROUNDS=20000 runs longer, and FUZZ_SEED tries other inputs.
"""

import asyncio
import gzip
import os
import random
import resource
from collections import Counter

import psutil

from kvtier.core.units import GIB
from kvtier.runtime.datadir import read_secret
from kvtier.v1 import admin_pb2
from kvtier.v1 import inference_pb2 as pb
from tests.router.listeners.mutations import BODIES, spoil_message, spoiled_bytes, spoiled_json
from tests.router.listeners.rig import GENERATE, Door

ROUNDS, SEED = int(os.environ.get("FUZZ_ROUNDS", 600)), int(os.environ.get("FUZZ_SEED", 0))
GOOD_MESSAGES = [
    (GENERATE, pb.GenerateRequest(prompt="Hi", max_tokens=2, seed=0)),
    (GENERATE, pb.GenerateRequest(chat={"messages": [{"role": "user", "content": "Hi"}]}, max_tokens=2, seed=0)),
    ("/kvtier.v1.Admin/Lookup", admin_pb2.LookupRequest(prompt={"tenant": "acme", "text": "Hello there"})),
]


async def test_no_spoiled_request_fails_or_hangs_the_router(admin_rig):
    door = await Door.start(admin_rig)
    router, admin_token = psutil.Process(door.router.process.pid), read_secret(admin_rig.folder / "secrets/admin-token")
    router.rlimit(resource.RLIMIT_DATA, (router.memory_info().data + GIB,) * 2)
    router.rlimit(resource.RLIMIT_CPU, (30 + ROUNDS // 20,) * 2)

    async def post(rng):
        path, body = rng.choice(BODIES)
        data, headers = spoiled_json(rng, body), {"x-api-key": "key-acme"}
        if rng.random() < 0.1:
            data, headers["content-encoding"] = spoiled_bytes(rng, gzip.compress(data, 1, mtime=0)), "gzip"
        response = await door.quiet.session.post(path, data=data, headers=headers)
        text = await response.text()
        assert response.status in (200, 400, 404), (path, data[:2000], text)
        return path, response.status == 200

    async def call(rng):
        method, good = rng.choice(GOOD_MESSAGES)
        message = type(good).FromString(good.SerializeToString())
        for _ in range(rng.randrange(4)):
            spoil_message(rng, message)
        raw = spoiled_bytes(rng, message.SerializeToString())
        outcome = await door.send(raw, "key-acme" if method == GENERATE else admin_token, method)
        assert outcome.startswith(("OK", "INVALID_ARGUMENT", "NOT_FOUND")), (method, raw[:2000], outcome)
        return method, outcome.startswith("OK")

    outcomes = Counter()
    for number in range(ROUNDS):
        rng = random.Random(f"{SEED}/{number}")
        outcomes[await asyncio.wait_for((post if number % 4 else call)(rng), 60)] += 1
    assert " ERROR " not in door.router.log.read_text()
    assert all(outcomes[route, served] for route, _ in BODIES + GOOD_MESSAGES for served in (False, True)), outcomes
