"""A connection to a Ray cluster that is already running. Ray is optional, so this imports it only when asked."""

import contextlib
import logging
import signal
from collections.abc import Iterator
from typing import Any

from kvtier.core.errors import SetupError, one_line

_MAX_CAUSE_CHARS = 500


@contextlib.contextmanager
def ray_cluster() -> Iterator[Any]:
    """Yields the module `ray`. Leaving ends the tasks and actors that were started inside."""
    try:
        import ray
    except ModuleNotFoundError:
        raise SetupError("Ray is not installed; install kvtier with its extra: pip install '.[ray]'") from None
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address="auto", logging_level=logging.ERROR)
    except ConnectionError:
        raise SetupError("no Ray cluster was found; run this with `ray job submit`, or set RAY_ADDRESS") from None
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would let a second signal break off the clean-up
    try:
        yield ray
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), SetupError):
            raise cause from None
        if isinstance(error, ray.exceptions.RayTaskError):
            raise  # a fault of ours, whose traceback is wanted
        raise SetupError(f"Ray lost a part of the job: {one_line(error)[:_MAX_CAUSE_CHARS]}") from None
    finally:
        ray.shutdown()
