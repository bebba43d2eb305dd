"""A process of workers without a model: ours over gRPC, and OpenAI-style ones over HTTP for `smg`.

A request gets its first token at once, and one more in each step of all workers.
`python -m` this with a file that holds a GetTokenizerResponse, a count and the worker token's file.
It prints its addresses as JSON.
"""

import asyncio
import contextlib
import itertools
import json
import os
import secrets
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import uvloop
from aiohttp import web
from tokenizers import Tokenizer

from kvtier.core.blocks import Tier
from kvtier.core.keys import TOKEN_BYTES, Key, Scope, block_keys, digest_fields, reusable_blocks
from kvtier.runtime.children import when_parent_dies
from kvtier.runtime.datadir import read_secret
from kvtier.runtime.grpc_server import MAX_REQUEST_BYTES, Context
from kvtier.v1 import inference_pb2 as inference
from kvtier.v1 import worker_pb2 as pb
from kvtier.worker_auth.server import WorkerServer
from kvtier_tools.bench.blockless import BlocklessWorker
from kvtier_tools.bench.router.chats import MODEL_NAME, question

CONTEXT_TOKENS = 1 << 21
STEP_S = 0.01  # about that of a GPU
TICK_S = 0.1  # as in a real worker
SETTLE_S = 1.5 * TICK_S  # for the last Watch updates of a round, which are part of its cost
_LOOPBACK = "127.0.0.1"
_BLOCK_SIZE = 32
_LENGTH = inference.FINISH_REASON_LENGTH
_SPEEDS = pb.Speeds(prefill_token_s=1e-4, host_token_s=1e-6, disk_token_s=1e-5, request_s=0.001)


class _Steps:
    """One clock for all streams, which share a step as they do in an engine."""

    def __init__(self) -> None:
        self._next: asyncio.Event | None = None

    async def wait(self) -> None:
        if not self._next:
            self._next = asyncio.Event()
            asyncio.get_running_loop().call_later(STEP_S, self._step, self._next)
        await self._next.wait()

    def _step(self, event: asyncio.Event) -> None:
        self._next = None
        event.set()


class _Worker(BlocklessWorker):
    """A mock worker. It announces new blocks on the device with the answer, and in every tier at the next tick."""

    def __init__(
        self, name: str, files: pb.GetTokenizerResponse, model: pb.ModelInfo, answer: list[int], steps: _Steps
    ) -> None:
        super().__init__()
        self._files = files
        self._answer = answer
        self._steps = steps
        self._hello = pb.Hello(
            worker=name, incarnation=secrets.token_hex(8), model=model, device_tokens=CONTEXT_TOKENS, max_running=64
        )
        self._held: set[Key] = set()
        self._unwritten: list[Key] = []
        self._subscribers: set[asyncio.Queue[pb.Update]] = set()

    async def GetTokenizer(self, request: pb.GetTokenizerRequest, context: Context) -> pb.GetTokenizerResponse:
        return self._files

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.WatchResponse]:
        first = pb.WatchResponse(hello=self._hello)
        snapshot = pb.BlockEvent(keys=b"".join(self._held), tiers=Tier.DEVICE)
        updates: asyncio.Queue[pb.Update] = asyncio.Queue()
        self._subscribers.add(updates)
        try:
            yield first
            yield pb.WatchResponse(snapshot=snapshot)
            while True:
                yield pb.WatchResponse(update=await updates.get())
        finally:
            self._subscribers.discard(updates)

    async def Multiplex(self, messages: AsyncIterator[pb.MultiplexRequest], context: Context) -> None:
        tokens_left: dict[int, int] = {}  # by handle
        writing, has_requests = asyncio.Lock(), asyncio.Event()

        async def decode() -> None:
            while await has_requests.wait():
                has_requests.clear()
                while tokens_left:
                    await self._steps.wait()
                    async with writing:
                        await context.write(self._step(tokens_left))

        decoder = asyncio.create_task(decode())
        try:
            async for message in messages:
                for handle in message.cancels:
                    tokens_left.pop(handle, None)
                async with writing:
                    if message.starts:
                        await context.write(self._start(message, tokens_left))
                if tokens_left:
                    has_requests.set()
        finally:
            decoder.cancel()

    def _start(self, message: pb.MultiplexRequest, tokens_left: dict[int, int]) -> pb.MultiplexResponse:
        answer = pb.MultiplexResponse()
        for start in message.starts:
            response = self._first_token(start.request)
            answer.details.add(index=len(answer.handles), response=response)
            answer.handles.append(start.handle)
            answer.token_ids.append(response.token_id)
            if not response.finish_reason:
                tokens_left[start.handle] = start.request.max_tokens - 1
        return answer

    def _step(self, tokens_left: dict[int, int]) -> pb.MultiplexResponse:
        token_ids = [self._answer[left % len(self._answer)] for left in tokens_left.values()]
        answer = pb.MultiplexResponse(handles=tokens_left, token_ids=token_ids)
        for index, handle in enumerate(list(tokens_left)):
            tokens_left[handle] -= 1
            if not tokens_left[handle]:
                del tokens_left[handle]
                last = pb.WorkerGenerateResponse(token_id=token_ids[index], finish_reason=_LENGTH)
                answer.details.add(index=index, response=last)
        return answer

    def _first_token(self, request: pb.WorkerGenerateRequest) -> pb.WorkerGenerateResponse:
        scope = Scope(request.fingerprint, _BLOCK_SIZE, request.tenant_salt, request.cache_salt, request.adapter_digest)
        keys = block_keys(scope.root(), request.token_ids, _BLOCK_SIZE)
        if new := [key for key in keys if key not in self._held]:
            self._held.update(new)
            self._unwritten += new
            self._publish(new, Tier.DEVICE)
        blocks = min(len(keys) - len(new), reusable_blocks(len(request.token_ids) // TOKEN_BYTES, _BLOCK_SIZE))
        report = inference.CacheReport(
            request_id=request.request_id,
            worker=self._hello.worker,
            cached_tokens=blocks * _BLOCK_SIZE,
            written_tokens=len(new) * _BLOCK_SIZE,
        )
        report.by_tier.device = report.cached_tokens
        return pb.WorkerGenerateResponse(
            token_id=self._answer[0],
            finish_reason=_LENGTH if request.max_tokens == 1 else None,
            cache=report,
            watch_sequence=self._hello.sequence,
        )

    def tick(self, number: int) -> None:
        if self._unwritten or number % round(1 / TICK_S) == 0:
            self._publish(self._unwritten, Tier.DEVICE | Tier.HOST | Tier.DISK)
            self._unwritten = []

    def _publish(self, keys: list[Key], tiers: int) -> None:
        self._hello.sequence += 1
        events = [pb.BlockEvent(keys=b"".join(keys), tiers=tiers)] if keys else []
        for updates in self._subscribers:
            updates.put_nowait(pb.Update(sequence=self._hello.sequence, events=events, load=pb.Load(speeds=_SPEEDS)))


def _http_worker(words: list[str], steps: _Steps) -> web.Application:
    """What `smg` asks an SGLang server when it starts, and one answer for every chat, whole or streamed."""
    choice = {"index": 0, "message": {"role": "assistant", "content": "a"}, "finish_reason": "length"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    answer = {"id": "0", "object": "chat.completion", "created": 0, "model": MODEL_NAME}
    about = {"model_path": MODEL_NAME, "served_model_name": MODEL_NAME, "is_generation": True}
    pages = {
        "/v1/chat/completions": answer | {"choices": [choice], "usage": usage},
        "/v1/models": {"object": "list", "data": [{"id": MODEL_NAME, "object": "model", "owned_by": "sglang"}]},
        **dict.fromkeys(["/health", "/server_info", "/get_server_info", "/model_info", "/get_model_info"], about),
    }

    def event(**fields: object) -> bytes:
        return b"data: %b\n\n" % json.dumps(answer | {"object": "chat.completion.chunk"} | fields).encode()

    events = [event(choices=[{"index": 0, "delta": {"content": word}, "finish_reason": None}]) for word in words]

    async def respond(request: web.Request) -> web.StreamResponse:
        body = json.loads(await request.read() or "{}")
        if not body.get("stream"):
            return web.json_response(pages[request.path])
        tokens = body.get("max_tokens") or body["max_completion_tokens"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for number in range(tokens - 1):
            await response.write(events[number % len(events)])
            await steps.wait()
        last = event(choices=[{"index": 0, "delta": {"content": words[0]}, "finish_reason": "length"}])
        counts = event(choices=[], usage=usage | {"completion_tokens": tokens, "total_tokens": tokens + 1})
        await response.write_eof(last + counts + b"data: [DONE]\n\n")
        return response

    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.add_routes(web.route("*", path, respond) for path in pages)
    return app


async def _serve(files: pb.GetTokenizerResponse, count: int, token: str) -> None:
    tokenizer = Tokenizer.from_str(files.tokenizer_json)
    digest = digest_fields(tokenizer=files.SerializeToString(deterministic=True))
    model = pb.ModelInfo(
        name=MODEL_NAME,
        fingerprint=digest,
        block_size=_BLOCK_SIZE,
        context_tokens=CONTEXT_TOKENS,
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        tokenizer_digest=digest,
    )
    answer, steps = tokenizer.encode(question(0), add_special_tokens=False).ids, _Steps()
    words = [tokenizer.decode([token_id]) for token_id in answer]
    workers = [_Worker(f"mock-{index}", files, model, answer, steps) for index in range(count)]
    addresses: dict[str, list[str]] = {"grpc": [], "http": []}
    async with contextlib.AsyncExitStack() as servers:
        for worker in workers:
            server = WorkerServer(worker, token)
            addresses["grpc"].append(f"{_LOOPBACK}:{await server.listen(_LOOPBACK, 0)}")
            servers.push_async_callback(server.stop, 0)
            runner = web.AppRunner(_http_worker(words, steps), access_log=None)
            await runner.setup()
            servers.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, _LOOPBACK, 0).start()
            addresses["http"].append(f"http://{_LOOPBACK}:{runner.addresses[0][1]}")
        print(json.dumps(addresses), flush=True)
        for number in itertools.count():
            for worker in workers:
                worker.tick(number)
            await asyncio.sleep(TICK_S)


if __name__ == "__main__":
    when_parent_dies(lambda: os._exit(0))
    tokenizer_files = pb.GetTokenizerResponse.FromString(Path(sys.argv[1]).read_bytes())
    uvloop.run(_serve(tokenizer_files, int(sys.argv[2]), read_secret(Path(sys.argv[3]))))
