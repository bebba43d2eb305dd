"""A worker whose Watch stream a test writes by hand, and whose answers a test can hold, refuse or cut."""

import asyncio
import contextlib
import zlib

import grpc

from kvtier.core.keys import pack_tokens, unpack_tokens
from kvtier.runtime.grpc_server import DRAINING
from kvtier.v1 import inference_pb2 as inference
from kvtier.v1 import worker_pb2 as pb
from kvtier.worker_auth.access import WorkerAccess
from kvtier.worker_auth.server import WorkerServer
from kvtier_router.fleet.fleet import Fleet
from kvtier_tools.bench.blockless import BlocklessWorker
from tests import tiny
from tests.waiting import until

_LETTERS = [tiny.byte_tokenizer().token_to_id(letter) for letter in "abcdefghijklmnopqrstuvwxyz"]


def continuation(tokens, count, fingerprint=b"f", seed=0):
    """Each token depends on the weights, the seed and every token before it."""
    answer = []
    for _ in range(count):
        answer.append(_LETTERS[zlib.crc32(fingerprint + pack_tokens([seed % 2**32, *tokens, *answer])) % len(_LETTERS)])
    return answer


class MockWorker(BlocklessWorker):
    """`fault(request, sent)` is asked before each token, for a status to end with, or an event to wait for."""

    def __init__(self, name="tiny", fingerprint=b"f", worker="mock", device_tokens=512, **model):
        super().__init__()
        shape = {"block_size": 4, "context_tokens": 512, "vocab_size": 258, "tokenizer_digest": b"t"}
        self.model = pb.ModelInfo(name=name, fingerprint=fingerprint, **shape | model)
        self.worker, self.device_tokens = worker, device_tokens
        self.snapshot = []
        self.updates = asyncio.Queue()
        self.watches = 0
        self.watchable = True
        self.token, self.identity = "token", None
        self.fault = lambda request, sent: None
        self.requests, self.running = [], set()

    async def start(self, address="127.0.0.1:0"):
        server, (ip, _, port) = WorkerServer(self, self.token, self.identity), address.rpartition(":")
        self.server, self.port = server.server, await server.listen(ip, int(port))
        return self

    def announce(self, **fields):
        self._sequence += 1
        self.updates.put_nowait(pb.Update(sequence=self._sequence, **fields))

    def break_watch(self):
        """Until `watchable` is set again."""
        self.watchable = False
        self.updates.put_nowait(None)

    async def GetTokenizer(self, request, context):
        template = self.model.tokenizer_digest.decode() + tiny.CHAT_TEMPLATE
        return pb.GetTokenizerResponse(tokenizer_json=tiny.byte_tokenizer().to_str(), chat_template=template)

    async def Watch(self, request, context):
        if not self.watchable:
            return
        self.watches += 1
        self._sequence = 11
        hello = pb.Hello(
            worker=self.worker, sequence=10, model=self.model, device_tokens=self.device_tokens, max_running=8
        )
        await context.write(pb.WatchResponse(hello=hello))
        for key in self.snapshot:
            await context.write(pb.WatchResponse(snapshot=pb.BlockEvent(keys=key, tiers=4)))
        update = pb.Update(sequence=11)
        while update:
            await context.write(pb.WatchResponse(update=update))
            update = await self.updates.get()

    async def Multiplex(self, messages, context):
        """Each request goes through `Generate`, which is what tests change."""
        tasks, writing = {}, asyncio.Lock()

        async def send(**fields):
            async with writing:
                with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # the call has ended
                    await context.write(pb.MultiplexResponse(**fields))

        try:
            async for message in messages:
                for handle in message.cancels:
                    tasks.pop(handle).cancel()
                for start in message.starts:
                    tasks[start.handle] = asyncio.create_task(self._answer(start, send))
        finally:
            for task in tasks.values():
                task.cancel()

    async def _answer(self, start, send):
        class OneRequest:
            async def write(self, response):
                plain = response == pb.WorkerGenerateResponse(token_id=response.token_id)
                details = [] if plain else [{"response": response}]
                await asyncio.shield(send(handles=[start.handle], token_ids=[response.token_id], details=details))

            async def abort(self, code, details="", metadata=()):
                failure = {"code": code.value[0], "details": details, "draining": DRAINING in metadata}
                await asyncio.shield(send(failures=[{"handle": start.handle, **failure}]))
                raise asyncio.CancelledError

        await self.Generate(start.request, OneRequest())

    async def Generate(self, request, context):
        self.requests.append(request)
        self.running.add(request.request_id)
        tokens = unpack_tokens(request.token_ids)
        count = min(request.max_tokens, min(self.device_tokens, self.model.context_tokens) + 1 - len(tokens))
        try:
            if count < 1:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the prompt is too long")
            for sent, token in enumerate(continuation(tokens, count, self.model.fingerprint, request.seed)):
                if isinstance(fault := self.fault(request, sent), asyncio.Event):
                    await fault.wait()
                elif fault:
                    await context.abort(*fault)
                response = pb.WorkerGenerateResponse(token_id=token)
                if not sent:
                    response.cache.request_id, response.cache.worker = request.request_id, self.worker
                    for scored in tokens[1:] if request.prompt_logprobs else ():
                        response.prompt_logprobs.add(logprob=-scored)
                if sent == count - 1:
                    response.finish_reason = inference.FINISH_REASON_LENGTH
                await context.write(response)
        finally:
            self.running.remove(request.request_id)


@contextlib.asynccontextmanager
async def fleet_of(*workers, dns=()):
    fleet = Fleet([] if dns else [f"127.0.0.1:{worker.port}" for worker in workers], list(dns), WorkerAccess("token"))
    task = asyncio.create_task(fleet.run())
    try:
        yield fleet
    finally:
        task.cancel()
        await asyncio.wait([task])
        for worker in workers:
            await worker.server.stop(None)


@contextlib.asynccontextmanager
async def serving_fleet(*workers):
    """Starts the workers, named by their places, and waits until all are in."""
    for number, worker in enumerate(workers):
        worker.worker = str(number)
        await worker.start()
    async with fleet_of(*workers) as fleet:
        await until(lambda: len(fleet.sessions) == len(workers))
        yield fleet
