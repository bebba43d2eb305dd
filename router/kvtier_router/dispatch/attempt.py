"""One attempt to run a request on a worker, and what its failure means."""

import time

from grpc import StatusCode

from kvtier.core.errors import one_line
from kvtier.core.keys import Key
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.inference_pb2 import CacheReport
from kvtier_router.explain.reasons import MissReason
from kvtier_router.fleet.view import Prefill, WorkerView
from kvtier_router.fleet.worker_calls import CANCELLED, ENDED_EARLY, CallError, WorkerCall
from kvtier_router.routing.policy import Choice
from kvtier_router.routing.request_state import FailoverCause, Failure, RequestState

_NOT_RETRIED = (StatusCode.INVALID_ARGUMENT, StatusCode.INTERNAL)
_REFUSALS = (StatusCode.FAILED_PRECONDITION, StatusCode.UNAUTHENTICATED, StatusCode.ALREADY_EXISTS)
_NEVER_SENT = "failed to connect"  # gRPC tells this only in words, which a test pins


class Attempt:
    """A request's call to one worker. It counts as load on one view until `end`. `keys` is the chain that it writes."""

    def __init__(
        self, state: RequestState, address: str, request_id: str, call: WorkerCall, choice: Choice, keys: list[Key]
    ) -> None:
        self.state = state
        self.address = address
        self.view = choice.worker
        self.answered = False
        self.began_at = time.monotonic()
        self._request_id = request_id
        self.call = call
        self._prefill = Prefill(choice.cached_tokens, state.tokens)
        self._keys = keys
        self._abandoned_for: Failure | None = None
        self._peer = None if state.is_barred else choice.peer
        size = state.prepared.model.block_size
        self._points = choice.resume_points(
            state.tokens, size, (item.tokens // size for item in state.prepared.retention)
        )
        self.view.begin(request_id, self._prefill, keys, choice.settled_blocks, self.began_at, self._points)
        if self._peer:
            self.view.failing_peers.asked(self._peer.address, self.began_at)

    def on_first_token(self, response: pb.WorkerGenerateResponse) -> None:
        if self._peer:
            self._note_fetch(self._peer.address, response.cache)
        self.answered, self._keys = True, []
        self._prefill = Prefill(self._prefill.end, self._prefill.end)
        self.view.prefilled(self._request_id, response.watch_sequence)

    def _note_fetch(self, address: str, report: CacheReport) -> None:
        """A worker that found the blocks in its own tiers has not tried the peer."""
        is_short = report.cached_tokens < self._prefill.start
        if is_short and (not report.by_tier.peer or report.miss_reason == MissReason.LOAD_FAILED):
            self.view.failing_peers.failed(address, self.began_at, time.monotonic())
        elif report.by_tier.peer:
            self.view.failing_peers.worked(address)

    def move_to(self, view: WorkerView) -> None:
        """Count the load on the same worker's new session."""
        self.view.end(self._request_id)
        self.view = view
        view.begin(self._request_id, self._prefill, self._keys, 0, time.monotonic(), self._points)

    def abandon(self, cause: FailoverCause) -> None:
        self._abandoned_for = Failure(cause, f"the worker {self.view.name} is {cause}")
        self.call.cancel()

    def end(self) -> None:
        self.call.cancel()
        self.view.end(self._request_id)

    def failure(self, error: CallError) -> Failure:
        """Why to fail over. Raises an error that any other worker would give too."""
        code, details, name = error.code, error.details, self.view.name
        if error is CANCELLED:
            return self._abandoned_for or Failure(FailoverCause.DRAINING, f"the worker {name} left the fleet")
        if error is ENDED_EARLY:
            return Failure(FailoverCause.DIED, f"the worker {name} did not end its answer properly")
        if code in _NOT_RETRIED:
            raise Refusal(code, details) from None
        if code == StatusCode.RESOURCE_EXHAUSTED:
            return Failure(FailoverCause.FULL, details)
        if code in _REFUSALS:
            return Failure(FailoverCause.REFUSED, f"the worker {name} refused: {one_line(details)}")
        # These two have the status of a death, but must not count against the request. A refusal can overtake Watch.
        if self.view.draining or error.draining:
            return Failure(FailoverCause.DRAINING, f"the worker {name} is draining")
        if _NEVER_SENT in details:
            return Failure(FailoverCause.REFUSED, f"the worker {name} is unreachable")
        return Failure(FailoverCause.DIED, f"the worker {name} went away")
