"""Pins, prefetch and handover, between a worker's real tiers and vLLM's scheduler. Every byte is checked."""

import asyncio
import contextlib
import itertools
import os
import time
from unittest import mock

import pytest

from kvtier.core.blocks import Owner, Peer, Policy, Tier
from kvtier.core.groups import pages_to_resume
from kvtier.core.keys import Scope, block_keys, pack_tokens
from kvtier.runtime.host_memory import create_host_file
from kvtier.store import messages as store
from kvtier.store.prefetch import prefetch_to_host
from kvtier.transfer.handshake import Handshake
from kvtier_workers import messages as m
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.service.tiers.setup import TierSetup
from kvtier_workers.service.tiers.tiers import Peering
from kvtier_workers.settings import WorkerSettings
from tests import tiny
from tests.with_vllm.layers import BLOCK, ranks_of
from tests.with_vllm.worker_rig import running_worker

SLOTS, BLOCKS = 120, 6
_SEEDS = itertools.count(2000)


class Served:
    """It plays the worker's service, which passes messages between the scheduler half and the tiers."""

    def __init__(self, worker, tiers):
        self.worker, self.tiers = worker, tiers
        self.address = f"127.0.0.1:{tiers.transport.port}"

    async def relay(self):
        passed = 0
        while True:
            for message in (heard := self.worker.heard(store.FromEngine | m.Changes | m.Lookup))[passed:]:
                self.tiers.hear(message, self.worker.send)
            passed = len(heard)
            self.tiers.advance()
            self.worker.rig.step()  # after the answers, so that no lookup runs out of time
            await asyncio.sleep(0.001)

    async def settle(self):
        while self.worker.rig.busy:
            await asyncio.sleep(0.001)

    async def run(self, tokens, **cache):
        """Returns how many blocks were cached."""
        call = self.worker.add("acme", tokens, cache=cache)
        await self.settle()
        assert len(call.tokens) == 2
        return call.first_start / BLOCK

    async def flood(self):
        """With more than the host pool holds."""
        for _ in range(7):
            await self.run(prompt())

    async def empty_device(self):
        await self.settle()
        assert self.worker.rig.scheduler.reset_prefix_cache()
        while any(self.tiers.store.device):
            await asyncio.sleep(0.001)


@contextlib.asynccontextmanager
async def served(model, folder, kind, **arguments):
    """Its host pool is much smaller than vLLM's, so once full it takes no copy of what the device holds."""
    async with contextlib.AsyncExitStack() as parts:
        parts.callback(os.close, host_fd := create_host_file())
        folder.mkdir()
        (folder / "host").symlink_to(f"/proc/self/fd/{host_fd}")
        worker = parts.enter_context(running_worker(model, folder, False, 4 * SLOTS, ranks_of(kind), **arguments))
        (spec,) = worker.heard(m.CacheSpec)
        host_blocks = 6 * (BLOCKS + len(pages_to_resume(spec.groups, BLOCKS)))
        settings = WorkerSettings(data_dir=folder, host_cache=f"{host_blocks * spec.block_bytes}B", disk_cache=0)
        budgets = Budgets.allocate(settings, spec, host_fd)
        worker.send(m.Attach(budgets.host_slots))
        peering = Peering(Handshake("a token of the fleet", spec.namespace, spec.block_bytes), "127.0.0.1")
        setup = TierSetup("test", settings, spec, budgets, host_fd, host_fd)
        tiers, _ = await parts.enter_async_context(setup.running(worker.send, lambda: None, peering))
        one = Served(worker, tiers)
        relay = (await parts.enter_async_context(asyncio.TaskGroup())).create_task(one.relay())
        parts.callback(relay.cancel)
        yield one
        await one.settle()
        worker.rig.settle()


def prompt():
    return tiny.random_tokens(BLOCKS * BLOCK + 11, next(_SEEDS))


def keys_of(tokens):
    return block_keys(Scope(b"model", BLOCK, b"acme", "").root(), pack_tokens(tokens), BLOCK)


async def prefetch(one, tokens, peer=None):
    use = store.Touch(keys_of(tokens), time.monotonic(), "acme", Policy())
    return (await one.tiers.run(prefetch_to_host(one.tiers.store, use, Owner("acme", ""), peer))).found


@pytest.mark.parametrize("kind", ["all kinds", "only windows"])
def test_a_prompt_that_only_vllm_holds_is_pinned_prefetched_and_handed_over_with_its_state(tiny_model, tmp_path, kind):
    async def scenario():
        async with served(tiny_model, tmp_path / "a", kind) as a, served(tiny_model, tmp_path / "b", kind) as b:
            await a.flood()
            pinned, fetched, pulled, handed = prompts = [prompt() for _ in range(4)]
            for tokens in prompts:
                await a.run(tokens)
            assert all(keys_of(tokens)[-1] not in a.tiers.host.directory for tokens in prompts)
            pin = a.tiers.pinner.pin("acme", keys_of(pinned), a.tiers.clock.now() + 600, time.monotonic())
            assert (await a.tiers.run(pin)).blocks == {Tier.HOST: BLOCKS}

            assert (await prefetch(b, pulled, Peer(a.address, BLOCKS))).total() == BLOCKS
            assert await b.run(pulled) == BLOCKS

            await a.run(handed)
            (runs,) = await a.tiers.choose_handovers(1, a.tiers.host.slot_count // 3)
            await asyncio.to_thread(a.tiers.transport.hand_over, b.address, runs, 60.0)
            assert [await b.run(pinned), await b.run(handed)] == [BLOCKS, BLOCKS]

            assert (await prefetch(a, fetched)).total() == BLOCKS
            await a.empty_device()
            assert await a.run(fetched) == BLOCKS

            for _ in range(2):
                await a.flood()
                await a.empty_device()
            assert await a.run(pinned) == BLOCKS

    asyncio.run(asyncio.wait_for(scenario(), 100))


def test_a_flush_takes_no_partial_block_since_its_request_may_write_to_that_slot(tiny_model, tmp_path):
    with running_worker(tiny_model, tmp_path, False, SLOTS, ranks_of("recurrent"), prefix_match_unit=4) as worker:
        call = worker.add("acme", prompt(), 8)
        worker.rig.until(lambda: call.computed >= call.prompt_tokens - 3)
        half = worker.rig.scheduler.connector.scheduler_half
        chain = half._chains[call.request.request_id]
        tail = chain.tail_keys(chain.tail_end)
        assert all(map(half._device.get, tail))
        with mock.patch.object(half._store, "save") as save:
            half._store.handle(store.Flush(0, chain.keys + tail, 0.0), 0.0)
        assert [entry.block.key for entry in save.call_args.args[0]] == chain.keys
