"""A worker's disk process: `python -m kvtier.disk_process.process NAME LINK_FD`.

LMDB lives apart because a damaged file can kill or hang whoever maps it, and the codec would compete for the GIL.
"""

import contextlib
import dataclasses
import itertools
import os
import resource
import sys
import threading
import traceback
from operator import attrgetter
from pathlib import Path

import lmdb

from kvtier.core.errors import SetupError
from kvtier.core.incidents import Incident
from kvtier.disk_process import messages as m
from kvtier.disk_process.context import DiskContext, Drive
from kvtier.disk_process.conversion import convert
from kvtier.disk_process.crash_tracker import CrashTracker
from kvtier.disk_process.environment import Environment, is_damage
from kvtier.disk_process.folder import claim_folder, mark_folder
from kvtier.disk_process.keyring import Keyring, KeyUse, missing_key, permits_are_due
from kvtier.disk_process.layout import DiskLayout, environment_folders, environments_in
from kvtier.disk_process.packing import Packing
from kvtier.disk_process.readers import Readers
from kvtier.disk_process.record_io import ReadClock
from kvtier.disk_process.writer import EnvironmentWriter
from kvtier.format import encrypted, record
from kvtier.format.encrypted import DiskKey
from kvtier.runtime.children import obey_parent
from kvtier.runtime.host_memory import map_host_file
from kvtier.runtime.link import Link
from kvtier.runtime.logs import start_logging
from kvtier.runtime.process_memory import keep_scratch_memory
from kvtier.runtime.resources import usable_cores

_LISTING_RECORDS = 8192


def serve(link: Link) -> None:
    (start, *early) = link.receive()
    try:
        context, writers = _open(link, start)
    except (SetupError, OSError) as error:
        link.send(m.Refused(str(error)))
        return
    keep_scratch_memory()
    readers = Readers(context, writers)
    for writer in writers.values():
        writer.start()
    for message in itertools.chain(early, itertools.chain.from_iterable(iter(link.receive, None))):
        if isinstance(message, m.Close):
            break
        if isinstance(message, m.Read):
            readers.submit(message)
        else:
            writers[message.environment].submit(message)
    for writer in writers.values():
        writer.finish()
    for writer in writers.values():
        writer.join()


def _open(link: Link, start: m.Start) -> tuple[DiskContext, dict[int, EnvironmentWriter]]:
    settings = start.settings
    folders = [Path(folder) for folder in settings.folders]
    formats = {folder: claim_folder(folder) for folder in folders}
    keys = [DiskKey(secret) for secret in settings.secrets]
    layout = DiskLayout.plan(settings.budget_bytes, settings.block_bytes, environments_in(folders), len(folders))
    cores = usable_cores()
    drives = [Drive(packing := Packing(settings.compression, cores), ReadClock(packing)) for _ in folders]
    pool = memoryview(map_host_file(settings.host_fd, os.fstat(settings.host_fd).st_size))
    crash_tracker = CrashTracker(start.tracker_fd, careful=start.careful)
    context = DiskContext(settings, link.send, crash_tracker, pool, drives, keys[0] if keys else None)
    environments = [Environment(path, layout.file_bytes, context.key) for path in environment_folders(folders, layout)]
    uses = [KeyUse(has_records=index in start.left_out) for index in range(len(environments))]
    for index, environment in enumerate(environments):
        if index not in (*start.left_out, *start.damaged):
            with crash_tracker.inside(index):
                uses[index] = environment.peek()
            uses[index].require(keys, environment.folder.parent)
    if (marked := [folder for folder in folders if formats[folder] == encrypted.FORMAT]) and not keys:
        raise missing_key(marked[0])
    # Folder by folder, because a drive that was away cannot be told from one that is new.
    due = {folder: permits_are_due(uses[at :: len(folders)], keys) for at, folder in enumerate(folders)}
    waiting = set()  # folders with an environment that could not be given its permit
    capacities_bytes, unwritable, oversized = [], [], []
    writers = {}
    for index, environment in enumerate(environments):
        environment.keyring = Keyring(context.key, vouches=due[environment.folder.parent])
        with crash_tracker.inside(index):
            usable = index not in start.left_out and _take_stock(link, index, environment, start.damaged, keys)
        if uses[index].needs_permit and (not usable or environment.unwritable):
            waiting.add(environment.folder.parent)
        if usable:
            writers[index] = EnvironmentWriter(context, index, environment)
        capacities_bytes.append(layout.capacity_bytes if usable else 0)
        if usable and environment.unwritable:
            text = f"cannot write to {environment.folder}, which only serves hits: {environment.unwritable}"
            link.send(m.Trouble(Incident.DISK_UNWRITABLE, text))
            unwritable.append(index)
        elif usable and environment.oversized:
            oversized.append(index)
    for environment in environments:
        if environment.folder.parent not in waiting:
            environment.keyring = dataclasses.replace(environment.keyring, vouches=False)
    for folder in folders:
        if formats[folder] != (number := encrypted.FORMAT if keys else record.FORMAT):
            mark_folder(folder, number)
    # Nobody can tell what an environment holds that is left out.
    to_encrypt = [writers[at].to_encrypt if at in writers else 1 for at in range(len(environments))] if keys else []
    link.send(m.Opened(capacities_bytes, len(folders), unwritable, oversized, to_encrypt))
    return context, writers


def _take_keys(keys: list[DiskKey], environment: Environment) -> None:
    (use := environment.key_use()).require(keys, environment.folder.parent)
    environment.keyring = Keyring.choose(keys, use, permits_due=environment.keyring.vouches)
    if not environment.unwritable:
        try:
            environment.save_keyring()
        except (lmdb.Error, OSError) as error:  # without that entry, the next start could not tell what it holds
            if is_damage(error):
                raise
            environment.unwritable = str(error)


def _take_stock(link: Link, index: int, environment: Environment, damaged: list[int], keys: list[DiskKey]) -> bool:
    """List an environment's records, or empty it if it is damaged. Says whether it can be used."""

    def on_damaged(count: int) -> None:
        link.send(m.Trouble(Incident.RECORD_DAMAGED, f"{count} records in {environment.folder} are dropped", count))

    try:
        try:
            if index in damaged:
                raise lmdb.CorruptedError("it made LMDB crash")
            environment.open()
            if not (environment.is_erasable or environment.unwritable):
                environment.close()
                convert(environment.folder, on_progress=lambda: link.send(m.Listing(index, [])))
                environment.open()
            _take_keys(keys, environment)
            records = environment.scan(on_damaged)
            while some := list(itertools.islice(records, _LISTING_RECORDS)):
                # The service goes through them by depth, and then finds them close together in its memory.
                link.send(m.Listing(index, sorted(some, key=attrgetter("block.depth"))))
        except lmdb.Error as error:
            if not is_damage(error):
                raise
            text = f"{environment.folder} is emptied: {error}"
            link.send(m.Emptied(index), m.Trouble(Incident.ENVIRONMENT_DAMAGED, text))
            environment.empty()
            _take_keys(keys, environment)
    except (lmdb.Error, OSError) as error:
        text = f"going on without {environment.folder}: {error}"
        link.send(m.Emptied(index), m.Trouble(Incident.ENVIRONMENT_LEFT_OUT, text))
        return False
    return True


def _die(failure: threading.ExceptHookArgs) -> None:
    """A thread that failed would leave its work unanswered. The service copes with an exit."""
    if failure.exc_type is not EOFError:
        traceback.print_exception(failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    obey_parent()
    start_logging(f"{sys.argv[1]}/disk")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the whole host pool, and delay the restart
    threading.excepthook = _die
    with contextlib.suppress(EOFError):
        serve(Link(int(sys.argv[2]), m.ToDisk))
    os._exit(0)  # every commit is on disk, and readers may still be inside LMDB
