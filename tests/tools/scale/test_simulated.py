import asyncio
import contextlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kvtier.core.errors import SetupError
from kvtier.runtime.datadir import read_secret
from kvtier.worker_auth.access import WorkerAccess
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.pipeline import Pipeline
from kvtier_router.routing.policy import choose
from kvtier_tools.layer_mix import LayerMix
from kvtier_tools.scale.round_robin import take_turns
from kvtier_tools.scale.simulated import simulated_engine
from kvtier_tools.simulator.hardware import REFERENCE
from kvtier_workers.service.worker import open_worker
from kvtier_workers.settings import WorkerSettings
from tests.router.asking import ask
from tests.tiny import random_tokens
from tests.waiting import until

SMALL = {"block_size": 8, "device_cache": "48tokens", "host_cache": "96tokens", "disk_cache": "2048tokens"}


@contextlib.asynccontextmanager
async def serving(folder, count=1, policy=choose, hardware=REFERENCE, **settings):
    async with contextlib.AsyncExitStack() as stack:
        token_file, addresses, tasks = WorkerSettings(data_dir=folder).worker_token_path(), [], []
        for name in map(str, range(count)):
            own = {"name": name, "data_dir": folder / name, "grpc_port": 0, "worker_token_file": token_file}
            values = WorkerSettings(**SMALL | own | {"load_policy": "always", "handover_size": "0"} | settings)
            worker = stack.enter_context(open_worker(values, simulated_engine(hardware)))
            tasks.append(asyncio.create_task(worker.run(Path())))
            addresses.append(f"127.0.0.1:{worker.port}")
        fleet = Fleet(addresses, [], WorkerAccess(read_secret(token_file)))
        tasks.append(asyncio.create_task(fleet.run()))
        try:
            await until(lambda: fleet.serving == count)
            yield Pipeline(fleet, wait_s=0, policy=policy), fleet, tasks
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def tiers_of(pipeline, seed):
    (delta,) = await ask(pipeline, [seed, *random_tokens(32, seed)], 1)
    return {field.name for field, _ in delta.choice.cache.by_tier.ListFields()}


async def test_a_simulated_worker_answers_text_and_hits_in_every_tier(tmp_path):
    async with serving(tmp_path, eviction="lru") as (pipeline, fleet, _):
        deltas = await ask(pipeline, "Grüße", 3)
        assert ("".join(delta.text for delta in deltas), deltas[0].choice.prompt_tokens) == ("aaa", 7)

        async def evict_with(*seeds):
            for seed in seeds:
                assert await tiers_of(pipeline, seed) == set()
                blocks = 3 + 4 * (seed + 1)  # the text has a full block and two partial ones
                await until(lambda blocks=blocks: on_disk(blocks))

        def on_disk(blocks):
            return any(t.tier == "disk" and t.used_blocks >= blocks for t in fleet.sessions[0].view.tiers)

        await evict_with(0)
        assert await tiers_of(pipeline, 0) == {"device"}
        await evict_with(1)
        assert "host" in await tiers_of(pipeline, 0)
        await evict_with(2, 3, 4)
        assert await tiers_of(pipeline, 0) == {"disk"}


async def test_round_robin_gives_one_prompt_to_each_worker_in_turn_and_fetches_nothing(tmp_path):
    async with serving(tmp_path, 3, take_turns, disk_cache="0") as (pipeline, *_):
        reports = [(await ask(pipeline, random_tokens(33, 0), 1))[0].choice.cache for _ in range(6)]
    turns = [report.worker for report in reports[:3]]  # in the order in which they connected
    assert sorted(turns) == list("012")
    assert [(report.worker, report.cached_tokens) for report in reports] == [
        (name, cached) for cached in (0, 32) for name in turns
    ]


async def test_a_step_takes_the_hardwares_time_so_a_slow_one_trips_the_engine_timeout(tmp_path):
    async with serving(tmp_path, hardware=REFERENCE.faster(1e-7), disk_cache="0", engine_timeout_s=2) as served:
        pipeline, _, (worker, _) = served
        request = asyncio.create_task(ask(pipeline))
        with pytest.raises(SetupError, match="the engine process has ended"):
            await worker
        await asyncio.gather(request, return_exceptions=True)


def test_a_worker_actor_imports_no_model_library():
    code = "import sys, kvtier_tools.scale.worker; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "tokenizers", "matplotlib", "huggingface_hub"} & set(modules)


async def test_a_simulated_worker_has_the_groups_of_its_profiles_model(tmp_path):
    hardware = replace(REFERENCE, layers=LayerMix.parse("full=1,state:8=3"))
    async with serving(tmp_path, hardware=hardware) as (pipeline, fleet, _):
        view = fleet.sessions[0].view
        assert (len(view.groups), view.device_tokens) == (3, (4 * 6 - 3 * 3) * 8)
        assert [await tiers_of(pipeline, 0) for _ in range(2)] == [set(), {"device"}]
