"""The requests that the engine has, as the service sees them: their tokens so far, and the load that they are."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from kvtier.core.costs import Speeds
from kvtier.core.incidents import Incident, Incidents
from kvtier.core.keys import TOKEN_BYTES
from kvtier.core.units import MIB
from kvtier.fairness.shares import ByteShares
from kvtier.runtime.notifier import Notifier
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers import messages as m
from kvtier_workers.service.load_book import LoadBook
from kvtier_workers.service.seats import Seats

Output = m.Token | m.Aborted | None  # None says that the engine is gone
IMAGE_FILE_BYTES = 512 * MIB  # for the requests, and as much for the `ExpandImages` calls


@dataclass(slots=True)
class _Request:
    deliver: Callable[[Output], None]
    tenant: str
    image_file_bytes: int
    finished: bool = False


def full_message(limit: int) -> str:
    return f"the worker has {limit} requests, its limit, and this tenant has its share of them; try later"


def _image_file_bytes(submit: m.Submit) -> int:
    return sum(len(image.data) for image in submit.images)


class Requests:
    def __init__(self, send: Callable[[m.ToEngine], None], speeds: Speeds, incidents: Incidents) -> None:
        self._send = send
        self._book = LoadBook(speeds)
        self._incidents = incidents
        self._requests: dict[str, _Request] = {}
        self._seats = Seats()
        self._image_files = ByteShares(IMAGE_FILE_BYTES)
        self.stalled_s = 0.0
        self.closed = False
        self.changed = Notifier()  # a request has ended, or all have
        self.on_close: set[Callable[[], None]] = set()

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    @property
    def load_changed(self) -> bool:
        return self._book.changed

    def has_room_for_images(self, submit: m.Submit) -> bool:
        return self._image_files.has_room(submit.cache.caller, _image_file_bytes(submit))

    def make_room(self, tenant: str, limit: int, max_running: int) -> bool:
        """Whether the tenant may start a request. At the limit, one of the tenant with most waiting is refused."""
        if len(self._seats) < limit:
            return True
        if request_id := self._seats.to_refuse_for(tenant):
            self._send(m.Cancel(request_id))
            self.handle(m.Aborted(request_id, m.SamplingError(full_message(limit), overloaded=True)))
            return True
        return len(self._seats) < limit + max_running and self._seats.may_exceed(tenant)

    def start(self, submit: m.Submit, expected_cached_tokens: int, deliver: Callable[[Output], None]) -> None:
        """The request has its seat until `end`, which `deliver` may call."""
        expected = min(expected_cached_tokens, len(submit.packed_tokens) // TOKEN_BYTES)
        submit = msgspec.structs.replace(submit, expected_cached_tokens=expected)
        request = self._requests[submit.request_id] = _Request(deliver, submit.cache.caller, _image_file_bytes(submit))
        if request.image_file_bytes:
            self._image_files.add(request.tenant, request.image_file_bytes)
        self._seats.add(submit.request_id, submit.cache.caller, waiting=not submit.answered_tokens)
        self._book.add(submit)
        self._send(submit)

    def end(self, request_id: str) -> None:
        self._book.remove(request_id)
        self._seats.remove(request_id)
        request = self._requests.pop(request_id)
        if request.image_file_bytes:
            self._image_files.add(request.tenant, -request.image_file_bytes)
        if not request.finished:
            self._send(m.Cancel(request_id))
        self.changed.notify()

    @contextlib.contextmanager
    def submitted(self, submit: m.Submit, expected_cached_tokens: int) -> Iterator[asyncio.Queue[Output]]:
        """The request runs until it ends or the block is left. Its `max_tokens` bounds the queue."""
        outputs: asyncio.Queue[Output] = asyncio.Queue()
        self.start(submit, expected_cached_tokens, outputs.put_nowait)
        try:
            yield outputs
        finally:
            self.end(submit.request_id)

    def handle(self, message: m.Token | m.Aborted | m.Progress) -> None:
        if isinstance(message, m.Progress):
            self._book.note(message)
        elif (request := self._requests.get(message.request_id)) and not request.finished:
            if isinstance(message, m.Token) and (report := message.report):
                self._seats.answered(message.request_id)
                if report.miss_reason:
                    self._incidents.note(Incident(report.miss_reason), "a request computed blocks that were cached")
            if isinstance(message, m.Aborted) or message.finish_reason:
                request.finished = True
                self._book.remove(message.request_id)
                self._seats.remove(message.request_id)
            request.deliver(message)

    def close(self) -> None:
        self.closed = True
        for request in list(self._requests.values()):
            request.deliver(None)
        for listener in self.on_close:
            listener()
        self.changed.notify()

    def load(self) -> pb.Load:
        load = pb.Load(speeds=pb.Speeds(**msgspec.structs.asdict(self._book.speeds)), stalled_s=self.stalled_s)
        add = load.requests.add
        for request_id, start, end in self._book.report():
            add(request_id=request_id, prefill_from=start, prefill_to=end)
        return load
