"""Whether the tiers could start, asked before the weights load."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from kvtier.core.errors import SetupError
from kvtier.core.units import format_bytes
from kvtier.runtime.datadir import locked, take_lock
from kvtier.runtime.resources import usable_memory
from kvtier_workers.service.tiers.stopping import FLUSH_S
from kvtier_workers.settings import WorkerSettings

log = logging.getLogger(__name__)

_LEAST_BYTES = 1024  # no model's block is smaller


def check_sizes(settings: WorkerSettings, named: Callable[[str], str] = "--{}-cache".format) -> None:
    """As `Budgets.allocate`, as far as that needs no block's size, which vLLM chooses once the model is loaded."""
    for tier, size in (("host", settings.host_cache), ("disk", settings.disk_cache)):
        if size and not size.in_tokens and 0 < size.amount < _LEAST_BYTES:
            amount = format_bytes(size.amount)
            raise SetupError(f"{named(tier)} is {amount}, less than one block; give it a unit, as in {size.amount}GiB")
    if (host := settings.host_cache) and not host.in_tokens:
        usable_memory().require(named("host"), host.amount)


def check_standalone(settings: WorkerSettings) -> None:
    """The tiers of a killed vLLM hold the folder and their memory until they have written their blocks."""
    _outlast_stopping_tiers(settings.data_dir)
    with locked(settings.data_dir):
        check_sizes(settings, "{}_cache".format)


def mark_stopping(data_dir: Path) -> None:
    """By a lock on the folder itself, which lasts until this process ends."""
    with contextlib.suppress(OSError):
        take_lock(os.open(data_dir, os.O_RDONLY), 1.0)


def _outlast_stopping_tiers(data_dir: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # `locked` says what is wrong with the folder
        stack.callback(os.close, fd := os.open(data_dir, os.O_RDONLY))
        if not take_lock(fd, 0.0):
            log.warning("waiting for the last run's tiers to write their blocks to %s", data_dir)
            take_lock(fd, FLUSH_S)
