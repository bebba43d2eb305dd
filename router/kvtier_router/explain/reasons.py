"""The reasons for a miss. Each is about the first reusable block that a request had to compute."""

import enum

from msgspec import Struct

from kvtier.v1.inference_pb2 import CacheReport


class MissReason(enum.StrEnum):
    NEW_PREFIX = enum.auto()
    DIVERGED = enum.auto()
    EVICTED = enum.auto()
    EXPIRED = enum.auto()
    PURGED = enum.auto()
    NO_SNAPSHOT = enum.auto()
    ROUTED_FOR_LOAD = enum.auto()
    RECOMPUTE_FASTER = enum.auto()
    LOAD_FAILED = enum.auto()
    NAMESPACE_CHANGED = enum.auto()
    TOO_SHORT = enum.auto()
    DISABLED = enum.auto()
    UNKNOWN = enum.auto()


class MissCause(enum.Enum):
    """The detail behind a `MissReason`: what happened, and what to do about it."""

    NEW = MissReason.NEW_PREFIX, "no worker had cached them", "Nothing needs to change; they are cached now"
    DIVERGED = (
        MissReason.DIVERGED,
        "the prompt leaves earlier ones {position}",
        "If that text changes often, move it to the end of the prompt",
    )
    REJOINED = (
        MissReason.DIVERGED,
        "the prompt differs from an earlier one {position}, and later has the same text again",
        "Move what changes, such as a timestamp or an id, behind what stays",
    )
    EVICTED = (
        MissReason.EVICTED,
        "the next block was evicted {age} earlier",
        "Give the tiers more room, or pin or retain the prefix",
    )
    EXPIRED = (
        MissReason.EXPIRED,
        "the next block was dropped {age} earlier under the tenant's max_age_s or memory_only",
        "Relax that rule if reuse matters more",
    )
    PURGED = (
        MissReason.PURGED,
        "the next block was purged {age} earlier",
        "The cache fills again with use, or by `warm`",
    )
    PURGED_MEANWHILE = (
        MissReason.PURGED,
        "a purge of the tenant's blocks began while the request waited",
        "The cache fills again with use, or by `warm`",
    )
    SNAPSHOT_NOT_KEPT = (
        MissReason.NO_SNAPSHOT,
        "the KV of the next {unusable} tokens was cached, but no snapshot or window to resume from",
        "A prefix gets one at its second use, or at its first with a cache_control breakpoint at its end",
    )
    SNAPSHOT_EVICTED = (
        MissReason.NO_SNAPSHOT,
        "the KV of the next {unusable} tokens was cached, but a snapshot or window in it was evicted {age} earlier",
        "Give the tiers more room, or pin or retain the prefix",
    )
    ROUTED = (
        MissReason.ROUTED_FOR_LOAD,
        "the worker {worker} held more of the prompt, but another was to answer sooner",
        "If this is frequent, add workers, or let them fetch from peers",
    )
    HOLDER_UNAVAILABLE = (
        MissReason.ROUTED_FOR_LOAD,
        "the worker {worker} held more of the prompt, but could not take the request",
        "See whether it is full, draining or stalled",
    )
    PEER_FAILING = (
        MissReason.ROUTED_FOR_LOAD,
        "the worker {worker} held more of the prompt, but fetches from it keep failing, so none was tried",
        "See the log of the worker that answered, and check that it can reach the other's peer port",
    )
    RECOMPUTED = (
        MissReason.RECOMPUTE_FASTER,
        "the next block was cached, but loading it was slower than computing it",
        "If this is frequent, check the disk and the network with `kvtier doctor`",
    )
    UNREADABLE = (
        MissReason.LOAD_FAILED,
        "the next block was cached, but could not be read or fetched",
        "See the workers' incidents and logs",
    )
    WORKER_LOST = (
        MissReason.LOAD_FAILED,
        "the next block was on a worker that left the fleet or restarted",
        "Drain workers before they stop, and keep their data folders",
    )
    OTHER_SALT = (  # for operators only
        MissReason.NAMESPACE_CHANGED,
        "the tenant sent the same start under another cache_salt, which the caller was not told",
        "Use one cache_salt for requests that may share blocks",
    )
    OTHER_MODEL = (
        MissReason.NAMESPACE_CHANGED,
        "the tenant sent this prefix under another model, other weights or another adapter",
        "Blocks are not shared between those, so the cache must fill again",
    )
    OTHER_GENERATION = (
        MissReason.NAMESPACE_CHANGED,
        "the tenant sent this prefix under another generation",
        "Blocks are not shared between generations, so the cache must fill again",
    )
    TOO_SHORT = (
        MissReason.TOO_SHORT,
        "the prompt has no whole block before its last token, and no partial block was cached for it",
        "With the cache on, kvtier's own engine can hit it the next time",
    )
    OFF = (
        MissReason.DISABLED,
        "the cache was off for this request",
        "See cache_mode and cache_percent on the request, the tenant and the router",
    )
    WITHHELD = (
        MissReason.DISABLED,
        "the worker may have missed a purge, so it does not use its cache yet",
        "See `kvtier admin status` for the workers that it waits for",
    )
    SCORED = (
        MissReason.DISABLED,
        "the request asked for the prompt's log-probabilities",
        "Those need the whole prompt computed",
    )
    READ_ONLY = (
        MissReason.DISABLED,
        "no worker had cached them, and read_only requests add nothing",
        "Send the prompt with the cache on, or `warm` it",
    )
    FORGOTTEN = (
        MissReason.UNKNOWN,
        "this router's history does not show whether the next block was ever cached, or why it left",
        "That is usual for some minutes after a router's start, and under very heavy eviction",
    )
    STALE = (
        MissReason.UNKNOWN,
        "the router expected more to be cached, and no worker has said why it was not",
        "If this is frequent, run `kvtier admin verify`",
    )

    def __init__(self, reason: MissReason, happened: str, advice: str) -> None:
        self.reason = reason
        self.happened = happened
        self.advice = advice


class Diagnosis(Struct, frozen=True, gc=False):
    cause: MissCause
    age_s: float = 0.0  # how long ago the block was removed
    worker: str = ""  # the one that held more of the prompt
    unusable_tokens: int = 0  # of KV past the hit

    def summary(self, report: CacheReport, reusable_tokens: int) -> str:
        span = report.divergence
        position = f"at tokens {span.from_token:,} to {span.to_token:,}"
        position += f", in {' or '.join(span.parts)}" if span.parts else ""
        happened = self.cause.happened.format(
            position=position, age=_duration(self.age_s), worker=self.worker, unusable=f"{self.unusable_tokens:,}"
        )
        lost = f"{reusable_tokens - report.cached_tokens:,} of {reusable_tokens:,} reusable tokens were computed"
        return f"{lost if reusable_tokens else 'Nothing was reused'}: {happened}. {self.cause.advice}."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
