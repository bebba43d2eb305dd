"""What is left in an environment's file, whatever LMDB has done with its pages."""

import os
import random
import re

import lmdb
import lmdb.verify
import pytest

from kvtier.core.blocks import Block, Owner
from kvtier.disk_process import eraser
from kvtier.disk_process.environment import Environment
from kvtier.disk_process.lmdb_pages import Pages
from kvtier.format.index_row import Stored

# Beside their keys, on one page of their own, on several, and on so many that they are punched out.
SIZES = {"inline": (20, 1900), "one page": (2100, 4000), "pages": (4100, 30_000), "large": (270_000, 400_000)}


class Model:
    """Every record has a number, which its key, its row and its payload all repeat."""

    def __init__(self, folder, seed, sizes):
        self.rng, self.sizes, self.live, self.count = random.Random(seed), sizes, {}, 0
        self.path, self.environment = folder / "data.mdb", Environment(folder, 64 << 20)
        self.environment.open()

    def put(self, count):
        records = []
        for number in range(self.count, self.count + count):
            tag = b"<%06d>" % number
            block = Block(self.rng.randbytes(24) + tag, None, 0, Owner(tag.decode(), ""))
            self.live[tag] = b"n" + block.key, tag * (self.rng.randint(*self.rng.choice(self.sizes)) // 8)
            records.append((Stored(block, b"n", 1), self.live[tag][1]))
        self.count += count
        self.environment.put(lambda: records)

    def delete(self, share):
        doomed = self.rng.sample(sorted(self.live), int(len(self.live) * share))
        self.environment.delete([self.live.pop(tag)[0] for tag in doomed])

    def erase(self):
        for _ in self.environment.erase():
            pass

    def check(self):
        assert set(re.findall(rb"<\d{6}>", self.path.read_bytes())) == self.live.keys()
        with self.environment._env.begin(db=self.environment._blocks) as transaction:
            assert all(transaction.get(name) == payload for name, payload in self.live.values())
        assert len(list(self.environment.scan(pytest.fail))) == len(self.live)


@pytest.fixture
def model_of(tmp_path):
    made = []
    yield lambda seed, *kinds: made.append(Model(tmp_path, seed, [SIZES[kind] for kind in kinds])) or made[-1]
    made[0].environment.close()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kinds", "batch"),
    [(["inline"], 400), (["one page"], 120), (["inline", "one page", "pages"], 60), (["large", "inline"], 6)],
    ids=str,
)
def test_an_erased_file_holds_the_live_records_and_no_trace_of_any_other_then_or_later(model_of, seed, kinds, batch):
    model = model_of(seed, *kinds)
    for _ in range(6):
        for _ in range(model.rng.randint(1, 3)):
            model.put(model.rng.randint(1, batch))
            model.delete(model.rng.choice([0.02, 0.3, 0.3, 0.95]))
            if model.rng.random() < 0.3:  # an erasure that pauses for the next commit
                pauses = filter(None, model.environment.erase())
                for _ in range(model.rng.randint(1, 9)):
                    next(pauses, None)
                del pauses
        model.erase()
        model.put(3)
        model.check()
    assert lmdb.verify.verify(str(model.path.parent)) == []
    model.delete(1)
    model.erase()
    model.check()


def test_a_file_system_that_punches_no_holes_gets_zeros(model_of, monkeypatch):
    monkeypatch.setattr(eraser, "_punch", lambda *_: False)
    model = model_of(0, "large")
    model.put(20)
    model.delete(0.9)
    model.erase()
    model.check()


def test_erasing_gives_away_none_of_the_files_room(model_of):
    model = model_of(0, "large")
    model.put(10)
    before = model.path.stat().st_blocks
    model.delete(1)
    model.erase()
    assert model.path.stat().st_blocks >= before


def test_what_a_killed_commit_wrote_past_the_end_is_erased(model_of):
    model = model_of(0, "pages")
    model.put(5)
    with model.path.open("ab") as file:
        file.write(b"<999999>" * 1024)
    model.erase()
    model.check()


def test_a_second_erasure_reads_only_what_has_changed(model_of, monkeypatch):
    model = model_of(0, "inline")
    model.put(3000)
    model.erase()
    model.delete(0.0004)
    read, root_of = [], Pages.root_of
    monkeypatch.setattr(Pages, "root_of", lambda *args: read.append(args) or root_of(*args))
    model.erase()
    assert len(read) < 20 < model.path.stat().st_size // 4096 // 40
    model.check()


def test_a_page_whose_gap_is_misstated_is_reported_and_not_zeroed(model_of):
    model = model_of(0, "inline")
    model.put(1)
    with model.path.open("r+b", buffering=0) as file:
        pages = Pages(file.fileno(), os.sysconf("SC_PAGE_SIZE"))
        main = pages.root_of(pages.meta.main)
        os.pwrite(file.fileno(), (main.gap_end + 2).to_bytes(2, "little"), main.offset + 14)
    with pytest.raises(lmdb.CorruptedError):
        model.erase()
