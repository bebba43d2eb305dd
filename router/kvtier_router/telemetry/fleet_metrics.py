"""The metrics of workers, as this router sees them. Every router reports the same workers."""

import operator
from collections.abc import Callable, Iterable, Iterator

from kvtier_router.dispatch.dispatcher import Dispatcher
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.snapshot import FleetSnapshot
from kvtier_router.fleet.view import WorkerView
from kvtier_router.routing.request_state import FailoverCause
from kvtier_router.telemetry.exposition import Family, label_text

_STATES = ("serving", "draining", "stalled", "out")
_BY_WORKER: dict[Family, Callable[[WorkerView], float]] = {
    Family("kvtier_worker_indexed_blocks", "Its blocks in this router's index."): lambda view: len(view.mirror),
    Family("kvtier_worker_pinned_blocks", "Blocks that an operator has pinned."): lambda view: view.pinned_blocks,
    Family("kvtier_worker_cache_withheld", "1 while it may have missed a purge, and uses no cache."): lambda view: (
        view.purges.is_withholding
    ),
    Family("kvtier_worker_requests", "In flight, as this router counts them."): lambda view: len(view.load()),
    Family("kvtier_worker_queued_tokens", "Prompt tokens that remain to be computed."): lambda view: sum(
        item.end - item.start for item in view.load()
    ),
}
_TIER_FIELDS = {
    "capacity_blocks": Family("kvtier_tier_capacity_blocks", "Blocks for which the tier has room."),
    "used_blocks": Family("kvtier_tier_used_blocks", "Blocks in the tier."),
    "evicted_blocks": Family("kvtier_tier_evicted_blocks_total", "Blocks evicted since the worker's start."),
    "read_bytes": Family("kvtier_tier_read_bytes_total", "Out of the tier, or fetched from peers."),
    "written_bytes": Family("kvtier_tier_written_bytes_total", "Into the tier, or served to peers."),
}

_Samples = Iterable[tuple[dict[str, str], float]]


def fleet_lines(fleet: Fleet, dispatcher: Dispatcher, now: float) -> Iterator[str]:
    snapshot, repairs = fleet.snapshot(), fleet.repairs()
    views = list(snapshot.addresses)
    yield from _lines(
        Family("kvtier_worker_state", "1 for the state of each worker that this router knows of."),
        (({"address": a, "state": state}, state == _state(snapshot, a)) for a in repairs for state in _STATES),
    )
    yield from _lines(
        Family("kvtier_index_repairs_total", "Drifts that a worker's digest showed."),
        (({"address": address}, count) for address, count in repairs.items()),
    )
    yield from _worker_lines(views, now)
    yield from _tier_lines(views)
    yield from _lines(
        Family("kvtier_failovers_total", "Requests sent again after a worker failed them."),
        (({"cause": cause}, dispatcher.failovers[cause]) for cause in FailoverCause),
    )
    yield from _lines(
        Family("kvtier_aborted_requests_total", "Refused for the workers that they lost."), [({}, dispatcher.aborted)]
    )


def _state(snapshot: FleetSnapshot, address: str) -> str:
    if not (session := snapshot.sessions.get(address)):
        return "out"
    return "draining" if session.view.draining else "stalled" if session.view in snapshot.stalled else "serving"


def _worker_lines(views: list[WorkerView], now: float) -> Iterator[str]:
    yield from _lines(
        Family("kvtier_index_age_seconds", "Since the worker's last update. It sends one a second."),
        (({"worker": view.name}, max(now - view.heard_at, 0)) for view in views),
        max,
    )
    yield from _lines(
        Family("kvtier_worker_incidents_total", "Faults and skipped work since the worker's start."),
        (({"kind": kind, "worker": view.name}, count) for view in views for kind, count in view.incidents.items()),
    )
    yield from _lines(
        Family("kvtier_worker_failing_peers", "Peers from which its fetches keep failing, so that few are tried."),
        (({"worker": view.name}, len(view.fails_to_fetch_from(views, now))) for view in views),
    )
    for family, read in _BY_WORKER.items():
        yield from _lines(family, (({"worker": view.name}, read(view)) for view in views))


def _tier_lines(views: list[WorkerView]) -> Iterator[str]:
    tiers = [({"worker": view.name, "tier": stats.tier}, stats) for view in views for stats in view.tiers]
    stores = [(labels, stats) for labels, stats in tiers if stats.tier != "peer"]
    for name, family in _TIER_FIELDS.items():
        wanted = tiers if name.endswith("_bytes") else stores
        yield from _lines(family, ((labels, getattr(stats, name)) for labels, stats in wanted))
    yield from _lines(
        Family("kvtier_tier_failed_ratio", "The share of the tier's room that is out of use after faults."),
        ((labels, stats.failed_share) for labels, stats in stores),
        max,
    )
    yield from _lines(
        Family("kvtier_tier_blocks_to_encrypt", "Blocks of an encrypted tier that are plain, or under an older key."),
        ((labels, stats.blocks_to_encrypt) for labels, stats in stores if stats.HasField("blocks_to_encrypt")),
    )


def _lines(family: Family, samples: _Samples, join: Callable[[float, float], float] = operator.add) -> Iterator[str]:
    """Two workers may have the same name, and a series must not appear twice."""
    joined: dict[str, float] = {}
    for labels, value in samples:
        text = label_text(labels.items())
        joined[text] = join(joined.get(text, 0), value)
        yield ""
    yield family.head()
    yield from (family.line(text, value) for text, value in joined.items())
