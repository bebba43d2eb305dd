"""A worker's disk process: `python -m kvtier.tiers.disk_process NAME LINK_FD`.

LMDB lives apart because a damaged file can kill or hang whoever maps it, and the codec would compete for the GIL.
"""

import contextlib
import itertools
import os
import sys
import threading
import traceback
from pathlib import Path

import lmdb

from kvtier.errors import SetupError
from kvtier.lifeline import obey_parent
from kvtier.link import Link
from kvtier.logs import start_logging
from kvtier.tiers import disk_messages as m
from kvtier.tiers.disk_folder import plan_environments
from kvtier.tiers.disk_lane import Lane
from kvtier.tiers.host_memory import HostSlots

_LISTING_RECORDS = 4096


def _open(link: Link, settings: m.Open) -> list[Lane]:
    layout, environments = plan_environments(Path(settings.folders[0]), settings.budget_bytes, settings.block_bytes)
    for index, environment in enumerate(environments):
        records = iter(environment.open())
        while some := list(itertools.islice(records, _LISTING_RECORDS)):
            link.send(m.Listing(index, some))
    link.send(m.Opened([layout.capacity_bytes] * layout.environments))
    slots = HostSlots(settings.host_fd, settings.block_bytes)
    return [Lane(environment, settings.namespace, slots, link.send) for environment in environments]


def serve(link: Link) -> None:
    (settings, *early) = link.receive()
    try:
        lanes = _open(link, settings)
    except SetupError as error:
        link.send(m.Refused(str(error)))
        return
    except (lmdb.Error, OSError) as error:
        link.send(m.Refused(f"cannot open the disk tier in {settings.folders[0]}: {error}"))
        return
    for lane in lanes:
        lane.start()
    for message in itertools.chain(early, itertools.chain.from_iterable(iter(link.receive, None))):
        if isinstance(message, m.Close):
            break
        lanes[message.environment].submit(message)
    for lane in lanes:
        lane.finish()


def _die(failure: threading.ExceptHookArgs) -> None:
    """A lane that failed would leave its queue unanswered. The service copes with an exit."""
    if failure.exc_type is not EOFError:
        traceback.print_exception(failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    obey_parent()
    start_logging(f"{sys.argv[1]}/disk")
    threading.excepthook = _die
    with contextlib.suppress(EOFError):
        serve(Link(int(sys.argv[2]), m.ToDisk))
