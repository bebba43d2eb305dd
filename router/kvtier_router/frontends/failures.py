"""What a caller is told of an exception."""

import logging

from grpc import StatusCode

from kvtier.runtime.refusal import Refusal

log = logging.getLogger(__name__)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    log.error("a request failed", exc_info=error)
    return Refusal(StatusCode.INTERNAL, "the router failed; its log has the cause")
