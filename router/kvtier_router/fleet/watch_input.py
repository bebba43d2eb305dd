"""Checks a worker's Watch messages and applies them to its view. One bad worker must not spoil routing."""

import copy
import itertools
import operator
import re
import time
from collections.abc import Iterable, Iterator

import msgspec

from kvtier.core.blocks import Tier
from kvtier.core.costs import Speeds
from kvtier.core.errors import quoted
from kvtier.core.groups import MAX_GROUPS, Groups
from kvtier.core.keys import KEY_BYTES
from kvtier.runtime.addresses import join_address, split_address
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.fleet.view import Prefill, WorkerView
from kvtier_router.index.index import WorkerIndex
from kvtier_router.index.parents import BATCH_BYTES, CHANGE_BYTES
from kvtier_router.index.table import ANY

_STEP_BYTES = 128 * KEY_BYTES
_AS_BYTE = [bytes([tiers]) for tiers in range(ANY + 1)]
_MAX_REQUESTS = 8192  # a worker with more is no better a choice for their being counted
_MAX_INCIDENT_KINDS = 256
_MAX_CERTIFICATES = 2
_MAX_S = 1e9  # keeps every sum and product of costs finite
_HOST = re.compile(r"[\w.:%-]{1,253}", re.ASCII)
_read_speeds = operator.attrgetter(*Speeds.__struct_fields__)


class BadStream(Exception):
    """The message says why the worker is out."""


def check_hello(hello: pb.Hello) -> None:
    for name, value in (("max_running", hello.max_running), ("block_size", hello.model.block_size)):
        if not value:
            raise BadStream(f"its hello has a {name} of 0")


def layer_groups(hello: pb.Hello) -> Groups:
    if len(hello.groups) > MAX_GROUPS:
        raise BadStream(f"its hello has {len(hello.groups)} groups of layers; the limit is {MAX_GROUPS}")
    try:
        return msgspec.convert([(group.kind, group.last_blocks) for group in hello.groups], Groups)
    except msgspec.ValidationError as error:
        raise BadStream(f"its hello has a group of layers that this router does not know: {error}") from None


def peer_address(hello: pb.Hello, reached_at: str) -> str:
    """Empty if the worker has no peer listener."""
    if not hello.peer_port:
        return ""
    host = hello.peer_host.strip("[]") or split_address(reached_at)[0]
    if hello.peer_port >= 1 << 16 or not _HOST.fullmatch(host):
        raise BadStream(f"its peer address {quoted(join_address(host, hello.peer_port))} is not HOST:PORT")
    return join_address(host, hello.peer_port)


def apply_events(mirror: WorkerIndex, events: Iterable[pb.BlockEvent]) -> Iterator[None]:
    """It pauses after every hundred keys or so. Small events are batched, to spare a call for each."""
    step_bytes, changes = 0, bytearray()
    batch, tiers_each = b"", b""
    removals: list[tuple[bytes, int]] = []
    for event in events:
        keys, tiers = event.keys, event.tiers
        changes += event.parents
        if (size_bytes := len(keys)) % KEY_BYTES or tiers > ANY:
            raise BadStream(f"it sent a block event with {size_bytes} bytes of keys and tiers {tiers}")
        step_bytes += size_bytes + KEY_BYTES  # an event costs about as much as a key
        if step_bytes <= _STEP_BYTES:
            batch += keys
            tiers_each += _AS_BYTE[tiers] * (size_bytes // KEY_BYTES)
            if not tiers:
                removals.append((keys, event.cause))
            continue
        for start in range(0, size_bytes or 1, _STEP_BYTES):
            mirror.apply_each(batch, tiers_each)
            mirror.note_removals(removals)
            yield
            batch = keys[start : start + _STEP_BYTES]
            tiers_each = _AS_BYTE[tiers] * (len(batch) // KEY_BYTES)
            removals = [] if tiers else [(batch, event.cause)]
        step_bytes = size_bytes
    mirror.apply_each(batch, tiers_each)
    mirror.note_removals(removals)
    if len(changes) % CHANGE_BYTES:
        raise BadStream(f"it sent block events with {len(changes)} bytes of parents")
    for start in range(0, len(changes), BATCH_BYTES):
        if start:
            yield
        mirror.parents.note(changes[start : start + BATCH_BYTES])


def apply_report(view: WorkerView, update: pb.Update) -> None:
    """Apply all of an update but its events. Apply those first, since this releases the blocks that were expected."""
    load, view.heard_at = update.load, time.monotonic()
    view.draining, view.stalled_s = update.draining, _seconds(load.stalled_s)
    if update.incidents:
        view.incidents = dict(itertools.islice(update.incidents.items(), _MAX_INCIDENT_KINDS))
    if update.tiers:
        if not view.tiers and _has_evicted(update):
            view.mirror.note_earlier_removals()
        # Copies, for a part of an update would keep all of it in memory.
        view.tiers = [copy.deepcopy(tier) for tier in update.tiers[: len(Tier)]]
        view.pinned_blocks = update.pinned_blocks
        view.certificates_expire_at = dict(itertools.islice(update.certificates_expire_at.items(), _MAX_CERTIFICATES))
    requests = (
        (item.request_id, Prefill(min(item.prefill_from, item.prefill_to), item.prefill_to))
        for item in itertools.islice(load.requests, _MAX_REQUESTS)
    )
    speeds = Speeds(*map(_seconds, _read_speeds(load.speeds)))
    view.update(update.sequence, requests, speeds)


def _has_evicted(update: pb.Update) -> bool:
    """Whether the worker has evicted from its lowest tier, and so lost blocks for good."""
    evicted = {stats.tier: stats.evicted_blocks for stats in update.tiers}
    return bool(evicted.get("disk", evicted.get("host", evicted.get("device"))))


def _seconds(measured: float) -> float:
    """What cannot be a measurement counts as none."""
    return measured if 0 <= measured <= _MAX_S else 0.0
