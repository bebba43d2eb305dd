"""The noisy tenant's calls, and a count of what it is told."""

import asyncio
import contextlib
import io
import json
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import grpc

from kvtier.runtime.addresses import split_address

ANSWERED, HUNG_UP, LEFT_OPEN, CLOSED = "an answer", "hung up", "left open", "closed by the router"
_GRPC_REFUSALS = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "UNAUTHENTICATED")
_MAX_MESSAGE_CHARS = 160
_PAUSE_S = 0.25  # before a call is sent again
_FIRST_ROUND_S = 20.0  # a caller waits so long for its first reply


def is_refusal(outcome: str) -> bool:
    """Whether it blames the request, and says why."""
    status, _, message = outcome.partition(" ")
    return bool(message) and (status in _GRPC_REFUSALS or (status.isdigit() and status.startswith("4")))


def is_clear(outcome: str) -> bool:
    return outcome in (ANSWERED, HUNG_UP, LEFT_OPEN, CLOSED) or is_refusal(outcome)


@dataclass(frozen=True)
class Target:
    http_address: str
    grpc_address: str
    key: str
    seconds: float


class Caller:
    def __init__(self, target: Target, session: aiohttp.ClientSession, on_start: Callable[[], object]) -> None:
        self.target = target
        self.told: Counter[str] = Counter()
        self._session = session
        self._on_start = on_start
        self._first_messages: dict[str, str] = {}

    async def keep_sending(self, calls: Sequence[Callable[[], Awaitable[object]]], *, patient: bool = True) -> None:
        """Makes all the calls at once, and each again and again. A `patient` caller sees each one's first reply."""
        self._on_start()
        ends_at = time.monotonic() + self.target.seconds

        async def repeat(call: Callable[[], Awaitable[object]]) -> None:
            limit_s = max(_FIRST_ROUND_S, self.target.seconds) if patient else self.target.seconds
            try:
                await asyncio.wait_for(call(), limit_s)
            except TimeoutError:
                self.told[f"no reply in {limit_s:g} s" if patient else HUNG_UP] += 1
            while (left_s := ends_at - time.monotonic() - _PAUSE_S) > 0:
                await asyncio.sleep(_PAUSE_S)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(call(), left_s)

        await asyncio.gather(*map(repeat, calls))

    async def post(self, path: str, body: bytes | dict[str, Any], *, key: str = "", gzipped: bool = False) -> None:
        headers = {"Authorization": f"Bearer {key or self.target.key}", "Content-Type": "application/json"}
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        url, encoding = f"http://{self.target.http_address}{path}", {"Content-Encoding": "gzip"} if gzipped else {}
        with self._noting_failures():
            async with self._session.post(url, data=_chunks(data), headers=headers | encoding) as response:
                if not response.ok:
                    self._note(str(response.status), _message(await response.read()))
                    return
                last = b""
                async for chunk in response.content.iter_any():
                    last = last[-4096:] + chunk
                if failed := re.search(rb'^data: (\{"error".*)', last, re.MULTILINE):
                    self._note("429" if b'"rate_limit_error"' in failed[1] else "failed:", _message(failed[1]))
                else:
                    self.told[ANSWERED] += 1

    async def post_and_hang_up(self, path: str, body: bytes, after_s: float) -> None:
        try:
            await asyncio.wait_for(self.post(path, body), after_s)
        except TimeoutError:
            self.told[HUNG_UP] += 1

    async def generate(self, message: bytes, *, with_key: bool = True) -> None:
        """Over gRPC, on a connection of its own."""
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        metadata = [("authorization", f"Bearer {self.target.key}")] if with_key else []
        async with grpc.aio.insecure_channel(self.target.grpc_address, options) as channel:
            call: Any = channel.unary_stream("/kvtier.v1.Inference/Generate")
            try:
                async for _ in call(message, metadata=metadata):
                    pass
                self.told[ANSWERED] += 1
            except grpc.aio.AioRpcError as error:
                self._note(error.code().name, error.details() or "")

    async def stay_silent(self) -> None:
        with self._noting_failures():
            reader, writer = await asyncio.open_connection(*split_address(self.target.http_address))
            try:
                await asyncio.wait_for(reader.read(), self.target.seconds)
                self.told[CLOSED] += 1
            except TimeoutError:
                self.told[LEFT_OPEN] += 1
            except ConnectionError:
                self.told[CLOSED] += 1
            finally:
                writer.close()

    def _note(self, status: str, message: str) -> None:
        """Messages that differ only in their numbers count as one."""
        outcome = f"{status} {message[:_MAX_MESSAGE_CHARS]}".strip()
        self.told[self._first_messages.setdefault(status + re.sub(r"[\d.,]+", "", message), outcome)] += 1

    @contextlib.contextmanager
    def _noting_failures(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, ConnectionError) as error:
            self._note("failed:", type(error).__name__)


def _chunks(data: bytes) -> aiohttp.Payload:
    """aiohttp sends a file in pieces, where it would copy bytes whole for each connection."""
    return aiohttp.BytesIOPayload(io.BytesIO(data)) if len(data) > 1 << 20 else aiohttp.BytesPayload(data)


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return ""
