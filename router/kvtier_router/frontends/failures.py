"""What a caller is told of an exception."""

import logging

from grpc import StatusCode

from kvtier.runtime.refusal import Refusal

log = logging.getLogger(__name__)


def release_frames(error: BaseException | None) -> None:
    """They hold the request, often in a cycle that would outlive the count of its memory."""
    while error:
        error = error.with_traceback(None).__context__


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        release_frames(error)
        return error
    log.error("a request failed", exc_info=error)
    return Refusal(StatusCode.INTERNAL, "the router failed; its log has the cause")
