"""Counts the workers that died or hung under each request, so that a client's retries do not start from zero."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator

import xxhash
from grpc import StatusCode
from msgspec.structs import replace

from kvtier.runtime.refusal import Refusal
from kvtier_router.routing.expanding import MAX_LOST_READERS, ImagesNotRead
from kvtier_router.routing.request_state import PreparedRequest

REMEMBER_S = 900.0  # by default a hung engine is killed after 600 s, and its worker must then start again
_MAX_REMEMBERED = 4096

Digest = tuple[str, bytes]  # a tenant, and one of its requests


class PoisonRequests:
    def __init__(self) -> None:
        self._counts: OrderedDict[Digest, tuple[int, float]] = OrderedDict()  # with expiry, soonest first

    def lost_workers(self, prepared: PreparedRequest, now: float) -> int:
        while self._counts and next(iter(self._counts.values()))[1] <= now:
            self._counts.popitem(last=False)
        return self._counts.get(request_digest(prepared), (0, now))[0] if self._counts else 0

    def record(self, prepared: PreparedRequest, lost_workers: int, now: float) -> None:
        """Counts do not add up: equal requests on one worker have lost one worker."""
        name = request_digest(prepared)
        self._put(name, max(lost_workers, self._get(name, now)), now)

    def add_loss(self, name: Digest, now: float) -> None:
        self._put(name, self._get(name, now) + 1, now)

    def clear(self, prepared: PreparedRequest) -> None:
        if self._counts:
            self._counts.pop(request_digest(prepared), None)

    @contextlib.contextmanager
    def reading_images(self, tenant: str, markers: Iterable[str]) -> Iterator[None]:
        """Around the preparing of a request, in which a worker reads its images. It has no tokens to go by yet."""
        name = tenant, xxhash.xxh3_128_digest("".join(markers).encode())
        if (lost_workers := self._get(name, time.monotonic())) >= MAX_LOST_READERS:
            raise _images_aborted(lost_workers)
        try:
            yield
        except ImagesNotRead as error:
            if error.lost_workers:
                lost_workers, now = lost_workers + error.lost_workers, time.monotonic()
                self._put(name, max(lost_workers, self._get(name, now)), now)
            raise _images_aborted(lost_workers) if lost_workers >= MAX_LOST_READERS else error from None
        self._counts.pop(name, None)

    def _get(self, name: Digest, now: float) -> int:
        lost_workers, until = self._counts.get(name, (0, now))
        return lost_workers if until > now else 0

    def _put(self, name: Digest, lost_workers: int, now: float) -> None:
        self._counts[name] = lost_workers, now + REMEMBER_S
        self._counts.move_to_end(name)
        if len(self._counts) > _MAX_REMEMBERED:
            self._counts.popitem(last=False)


def _images_aborted(lost_workers: int) -> Refusal:
    return Refusal(
        StatusCode.ABORTED,
        f"{lost_workers} workers died or hung while they read these images, so they go to no other; "
        f"change them, or send them again after {REMEMBER_S:.0f} s",
    )


def request_digest(prepared: PreparedRequest) -> Digest:
    """Identifies a request across retries. So it leaves out the seed, which each retry draws anew."""
    request = prepared.request
    digest = xxhash.xxh3_128(prepared.root + prepared.packed_tokens)
    digest.update(repr((request.grammar, replace(request.sampling, seed=0))).encode())
    for image in prepared.placed_images:
        digest.update(image.digest)
    return prepared.tenant.id, digest.digest()
