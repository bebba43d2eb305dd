"""One environment and its writing thread, with faults at chosen moments."""

import errno
import os
import queue
import random

import lmdb
import pytest

from kvtier.disk_process import messages as m
from kvtier.disk_process.context import DiskContext, Drive
from kvtier.disk_process.crash_tracker import CrashTracker
from kvtier.disk_process.environment import Environment
from kvtier.disk_process.keyring import Keyring
from kvtier.disk_process.packing import Packing
from kvtier.disk_process.record_io import ReadClock
from kvtier.disk_process.reencryption import reencrypt
from kvtier.disk_process.writer import EnvironmentWriter
from kvtier.format.encrypted import DiskKey
from kvtier.format.index_row import Stored
from kvtier.runtime.host_memory import create_host_file
from tests.chains import chain

BLOCKS = chain("a", 3)


def keys_in(environment):
    return {stored.block.key for stored in environment.scan(pytest.fail)}


def fail(*_):
    raise OSError(errno.EIO, "Input/output error")


@pytest.fixture
def writer(tmp_path):
    environment, answers, fd = Environment(tmp_path, 1 << 20), queue.SimpleQueue(), create_host_file()
    environment.open()
    os.ftruncate(fd, 4096)
    drive = Drive(packing := Packing("off", 1), ReadClock(packing))
    settings, crash_tracker = m.Open([], b"n", 1 << 20, 512, -1), CrashTracker(fd, careful=False)
    context = DiskContext(settings, lambda *sent: answers.put(sent), crash_tracker, memoryview(bytes(512)), [drive])
    context.no_reads.set()
    writer = EnvironmentWriter(context, 0, environment)

    def apply(change):
        writer.submit(change)
        last = m.Synced if isinstance(change, m.Sync) else m.Alive
        while not isinstance((sent := answers.get(timeout=30))[0], last):
            pass
        return sent[-1]

    writer.apply = apply
    writer.start()
    yield writer
    writer.finish()
    writer.join()
    environment.close()
    os.close(fd)


@pytest.mark.parametrize(
    ("call", "change"), [("delete", m.Delete(0, b"n", BLOCKS[0].key)), ("retain", m.Retain(0, BLOCKS[0].key, 9.0, 0.0))]
)
def test_a_sync_is_confirmed_only_once_the_changes_before_it_are_committed(writer, monkeypatch, call, change):
    writer.apply(m.Write(0, BLOCKS[0], 0))
    with monkeypatch.context() as patch:
        patch.setattr(writer.environment, call, fail)
        writer.apply(change)
        assert writer.apply(m.Sync(0, 1)) == m.Synced(0, 1, ok=False)
    assert writer.apply(m.Sync(0, 2)) == m.Synced(0, 2, ok=True)
    deadlines = [stored.retention_ends_at for stored in writer.environment.scan(pytest.fail)]
    assert deadlines == ([9.0] if call == "retain" else [])


def test_a_failed_delete_is_made_up_for_unless_the_block_was_written_again(writer, monkeypatch):
    for block in BLOCKS[:2]:
        writer.apply(m.Write(0, block, 0))
    with monkeypatch.context() as patch:
        patch.setattr(writer.environment, "delete", fail)
        for block in BLOCKS[:2]:
            writer.apply(m.Delete(0, b"n", block.key))
        writer.apply(m.Write(0, BLOCKS[1], 0))
    writer.apply(m.Write(0, BLOCKS[2], 0))
    assert keys_in(writer.environment) == {BLOCKS[1].key, BLOCKS[2].key}


def test_an_environment_that_could_not_be_made_again_is_made_for_a_later_write(writer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(writer.environment, "open", fail)
        writer.report_damage(lmdb.CorruptedError("flipped"), 0)
        writer.apply(m.Write(0, BLOCKS[0], 0))
    writer.apply(m.Write(0, BLOCKS[1], 0))
    assert keys_in(writer.environment) == {BLOCKS[1].key}


def test_an_erasure_restores_a_spare_that_a_delete_took(writer, tmp_path):
    writer.environment._spare.give_up()
    assert writer.apply(m.Sync(0, 1, erase=True)).ok
    assert (tmp_path / "spare").stat().st_size


def test_a_record_that_cannot_be_read_does_not_hold_up_a_migration(tmp_path, monkeypatch):
    environment, key, pread = Environment(tmp_path, 1 << 20), DiskKey("a1" * 32), os.pread
    environment.open()
    environment.put(lambda: [(Stored(BLOCKS[0], b"n", 1 << 15), bytes(20_000))])
    environment.keyring = Keyring(key, (None,))
    monkeypatch.setattr(os, "pread", lambda fd, size, at: fail() if size == 20_000 else pread(fd, size, at))
    reencrypt(environment, key, environment.under_older_keys(key.name_prefix, 1 << 20))
    assert not environment.under_older_keys(key.name_prefix, 1 << 20)
    environment.close()


def test_no_encrypted_record_is_committed_without_the_permit_of_its_plain_neighbours(tmp_path):
    environment, key = Environment(tmp_path, 1 << 20), DiskKey("a1" * 32)
    environment.open()
    environment.keyring = Keyring(key, (None,))
    environment.put(lambda: [(Stored(BLOCKS[0], b"n", 1), bytes(300))])
    assert environment.key_use().permits_plain([key])
    environment.close()


@pytest.mark.parametrize("seed", range(12))
def test_a_kill_right_after_deletes_are_committed_loses_no_other_block(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    blocks, kept = chain(seed, rng.randint(200, 1000)), rng.randint(5, 60)
    environment, truncate = Environment(tmp_path, 8 << 20), os.truncate
    environment.open()
    environment.put(lambda: [(Stored(block, b"n", 1), bytes(300)) for block in blocks])
    before = environment._env.info()["last_txnid"]
    with monkeypatch.context() as patch:  # after the commit, nothing more reaches the file
        patch.setattr(os, "truncate", lambda *to: environment._env.info()["last_txnid"] > before or truncate(*to))
        environment.delete([b"n" + block.key for block in blocks[kept:]])
    environment.close()
    environment.open()
    assert keys_in(environment) == {block.key for block in blocks[:kept]}
    environment.close()
