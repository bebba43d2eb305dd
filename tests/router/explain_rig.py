"""Routers in the test's own loop, over mock workers that cache in a real catalog and announce it by a real Watch."""

import asyncio
import contextlib
import itertools
import secrets

from kvtier.cache.hit_plan import plan_hit
from kvtier.cache.resume_points import resume_points
from kvtier.core.blocks import Block, Change, Owner, Tier
from kvtier.core.groups import leaf_key, pages_to_resume
from kvtier.core.incidents import Incidents
from kvtier.core.keys import TOKEN_BYTES, Scope, block_keys, pack_tokens, reusable_blocks
from kvtier.core.sampling import Sampling
from kvtier.store.catalog import Catalog
from kvtier.v1 import inference_pb2 as inference
from kvtier.v1 import worker_pb2 as pb
from kvtier.worker_auth.access import WorkerAccess
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Request
from kvtier_router.tenancy.switch import CacheSwitch
from kvtier_router.tenancy.tenants import Tenant
from kvtier_workers.service.watch import Publisher
from tests import tiny
from tests.router.asking import packed, rest
from tests.router.mock_worker import MockWorker
from tests.router.text.test_tokenizing import TEMPLATE
from tests.waiting import until

BLOCK = 16
ANSWER = [97] * 40


def tenant(name="a", owner=None, generation="", **policy):
    owner = owner or name
    return Tenant(name, owner, generation, f"{owner}/{generation}".encode(), CacheSwitch(), pb.OwnerPolicy(**policy))


class CachingWorker(MockWorker):
    """`before(request)` is awaited when a request arrives, and may give a status to end it with."""

    def __init__(self, worker, groups=(), peer_port=0, **model):
        super().__init__(worker=worker, block_size=BLOCK, context_tokens=10_000, **model)
        self.load, self.before = pb.Load(), lambda _: asyncio.sleep(0)
        self.groups, self.peer_port, self.requests, self.tail_tokens = groups, peer_port, [], 0
        self.publisher = None
        self.restart()

    def restart(self):
        if self.publisher:
            self.publisher.close()
        hello = pb.Hello(
            worker=self.worker, incarnation=secrets.token_hex(4), model=self.model, device_tokens=10_000, max_running=8
        )
        hello.peer_port = self.peer_port
        hello.groups.extend(pb.LayerGroup(kind=group.kind, last_blocks=group.last_blocks) for group in self.groups)
        self.catalog, self.held, self.chain = Catalog(), {}, []
        self.publisher = Publisher(self.catalog, hello, lambda: self.load, Incidents())

    def drop(self, cause, blocks=None):
        """Tails first; by default all."""
        for block in reversed(list(self.held.values()) if blocks is None else blocks):
            del self.held[block.key]
            self.catalog.apply(Change(block, Tier.HOST, cause))

    async def GetTokenizer(self, request, context):
        special = {"bos_token": "<s>", "eos_token": "</s>"}
        files = {"tokenizer_json": tiny.byte_tokenizer().to_str(), "chat_template": TEMPLATE}
        return pb.GetTokenizerResponse(**files, special_tokens=special)

    async def Watch(self, request, context):
        async with contextlib.aclosing(self.publisher.subscribe()) as responses:
            async for response in responses:
                await context.write(response)

    async def HandOver(self, request, context):
        return pb.HandOverResponse()

    async def Generate(self, request, context):
        self.requests.append(request)
        if status := await self.before(request):
            await context.abort(status, "as planted")
        root = Scope(request.fingerprint, BLOCK, request.tenant_salt, request.cache_salt, request.adapter_digest).root()
        keys = block_keys(root, request.token_ids + pack_tokens(ANSWER[: request.max_tokens - 1]), BLOCK)
        reusable = keys[: reusable_blocks(len(request.token_ids) // TOKEN_BYTES, BLOCK)]
        cached = len(list(itertools.takewhile(self.held.__contains__, reusable)))
        hit, self.leaves = self._plan(request, keys, cached)
        self.chain = [Block(key, keys[n - 1] if n else None, n, Owner("", "")) for n, key in enumerate(keys)]
        for block in (self.chain + self.leaves) * (request.cache_mode == inference.CACHE_MODE_ON):
            self.held[block.key] = block
            self.catalog.apply(Change(block, Tier.HOST))
        self.publisher.publish()
        tokens = (hit.tokens + self.tail_tokens) * (request.cache_mode != inference.CACHE_MODE_OFF)
        report = inference.CacheReport(worker=self.worker, cached_tokens=tokens)
        last = inference.FINISH_REASON_LENGTH
        response = pb.WorkerGenerateResponse(token_id=ANSWER[0], finish_reason=last, cache=report)
        response.unusable_tokens = hit.unusable_blocks * BLOCK
        await context.write(response)

    def _plan(self, request, keys, cached):
        """The hit, and the leaves to keep."""

        def find_leaf(group, depth):
            return Tier.HOST if leaf_key(keys[depth], group) in self.held else None

        tokens = len(request.token_ids) // TOKEN_BYTES
        hit = plan_hit(tokens, BLOCK, [(Tier.HOST, cached)], (), self.groups, find_leaf)
        wanted = [request.shared_blocks, *(item.tokens // BLOCK for item in request.retention)]
        pages = {
            page for end in resume_points(tokens, BLOCK, hit, wanted) for page in pages_to_resume(self.groups, end)
        }
        return hit, [Block(leaf_key(keys[n], group), keys[n], n + 1, Owner("", "")) for group, n in sorted(pages)]


class Router:
    def __init__(self, workers):
        self.workers = workers
        self.fleet = Fleet([f"127.0.0.1:{worker.port}" for worker in workers], [], WorkerAccess("token"))
        self.pipeline = Pipeline(self.fleet, wait_s=0)
        self.explainer = self.pipeline.dispatcher.explainer

    def view(self, worker):
        return next((session.view for session in self.fleet.sessions if session.view.name == worker.worker), None)

    async def catch_up(self):
        for worker in self.workers:
            await until(lambda worker=worker: worker.publisher.subscribers and self.view(worker))
            worker.publisher.publish(even_if_unchanged=True)
            await until(lambda worker=worker: getattr(self.view(worker), "_sequence", 0) == worker.publisher.sequence)

    async def ask(self, prompt, who=None, *, salt="", model="tiny", tokens=1, **options):
        await self.catch_up()
        request = Request(model, packed(prompt), Sampling(tokens), [], salt, **options)
        (delta,) = await rest(self.pipeline.generate(who or tenant(), request))
        return delta.choice.cache

    async def reasons(self, *prompts, **options):
        return [(await self.ask(prompt, **options)).miss_reason for prompt in prompts]


class Rig:
    def __init__(self, stack):
        self._stack = stack

    async def worker(self, name="w", **model):
        worker = await CachingWorker(name, **model).start()
        self._stack.push_async_callback(worker.server.stop, None)
        return worker

    def router(self, *workers):
        router = Router(workers)
        task = asyncio.create_task(router.fleet.run())
        self._stack.push_async_callback(asyncio.wait, [task])
        self._stack.callback(task.cancel)
        return router
