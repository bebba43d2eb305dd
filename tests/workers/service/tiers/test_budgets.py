import os
import shutil
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier.core.errors import SetupError
from kvtier.core.groups import STATE
from kvtier.core.units import GIB, MIB
from kvtier.disk_process.layout import DiskLayout, budget_keeping
from kvtier.runtime import host_memory
from kvtier.runtime.file_systems import FileSystem, file_system_of
from kvtier.runtime.resources import Memory
from kvtier_workers.messages import CacheSpec
from kvtier_workers.service.tiers import budgets as planning
from kvtier_workers.service.tiers.auto_sizes import DiskFolder, Machine
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.settings import WorkerSettings
from tests.chains import chain
from tests.kvtier.store.disk.rig import BLOCK_BYTES, disk, save


def model(device_bytes, block_bytes=4 * MIB):
    return CacheSpec(b"", b"", "", block_bytes, 2, device_bytes // block_bytes, 8192)


def drive(free_gib, device=1, stored_gib=0, in_memory=False):
    return DiskFolder(FileSystem(device, 4096 * GIB, int(free_gib * GIB), in_memory), stored_gib * GIB)


def machine(total_gib, free_gib, *folders, limited=False, workers=1):
    return Machine(Memory(int(total_gib * GIB), int(free_gib * GIB), limited), folders, workers, 2 * GIB)


def sizes_gib(tmp_path, device_gib, where, **settings):
    folders = [tmp_path / str(number) for number in range(len(where.folders))]
    settings = WorkerSettings(data_dir=tmp_path, disk_dirs=folders, **settings)
    budgets = Budgets.plan(settings, model(device_gib * GIB), where)
    return budgets.host_blocks * budgets.block_bytes / GIB, budgets.disk_bytes / GIB


CASES = {
    "a laptop": (1, machine(16, 9, drive(200)), (2, 10)),
    "a small laptop": (1, machine(8, 4, drive(20)), (1, 5)),
    "a busy laptop": (1, machine(16, 1, drive(0)), (1 / 16, 0)),
    "a laptop with a card": (6, machine(16, 11, drive(100)), (2, 25)),
    "a server": (56, machine(256, 240, drive(3000)), (112, 560)),
    "eight cards": (56, machine(1024, 1000, drive(3328), workers=8), (93, 288)),
    "the last of eight to start": (56, machine(1024, 1000 - 7 * 93, drive(3328), workers=8), (93, 288)),
    "a pod": (56, machine(24, 22, drive(1024), limited=True), (19.5, 560)),
    "a container of two": (56, machine(32, 28, drive(1024), limited=True, workers=2), (11, 288)),
    "the tier's files are room": (56, machine(256, 240, drive(24, stored_gib=1000)), (112, 560)),
    "stripes on two drives": (56, machine(256, 240, drive(100), drive(3000, device=2)), (112, 50)),
    "stripes on one drive": (56, machine(256, 240, drive(100), drive(100)), (112, 25)),
    "tmpfs": (56, machine(24, 22, drive(500, in_memory=True), limited=True), (10.5, 9)),
    "tmpfs, once full": (56, machine(24, 13, drive(491, stored_gib=9, in_memory=True), limited=True), (10.5, 9)),
}


@pytest.mark.parametrize(("device_gib", "where", "sizes"), CASES.values(), ids=CASES)
def test_auto_follows_the_device_pool_within_the_workers_share(device_gib, where, sizes, tmp_path):
    assert sizes_gib(tmp_path, device_gib, where) == sizes


def test_a_size_in_tokens_has_room_for_them_in_every_group(tmp_path):
    settings = WorkerSettings(data_dir=tmp_path, block_size=32, host_cache="3200tokens", disk_cache="6400tokens")
    hybrid = msgspec.structs.replace(model(GIB), groups=(STATE,) * 3)
    budgets = Budgets.plan(settings, hybrid, machine(64, 60, drive(200)))
    assert (budgets.host_blocks, budgets.blocks_in(settings.host_cache)) == (400, 400) and budgets.disk_blocks >= 800
    assert "host 3,200 tokens or more" in str(budgets)


def test_auto_leaves_room_for_the_size_that_is_given_on_tmpfs(tmp_path):
    where = machine(24, 22, drive(500, in_memory=True), limited=True)
    assert sizes_gib(tmp_path, 56, where, disk_cache="15GiB") == (4.5, 15)
    assert sizes_gib(tmp_path, 56, where, host_cache="15GiB") == (15, 2.25)


@given(st.integers(2, 2048), st.floats(0, 1), st.integers(0, 4000), st.integers(1, 16), st.booleans(), st.booleans())
def test_auto_stays_within_what_is_free_and_the_workers_within_the_machine(
    total_gib, free_share, disk_gib, workers, limited, in_memory
):
    folder = drive(disk_gib, in_memory=in_memory)
    where = machine(total_gib, total_gib * free_share, folder, limited=limited, workers=workers)
    disk_bytes = where.disk_bytes(0)
    assert 0 <= workers * disk_bytes <= 0.75 * disk_gib * GIB
    taken_bytes = workers * disk_bytes * in_memory + where.host_bytes(disk_bytes)
    assert 0 <= taken_bytes <= max(where.memory.free_bytes - where.reserve_bytes, 0)
    assert workers * (disk_bytes * in_memory + where.host_bytes(disk_bytes)) < where.memory.total_bytes


@given(st.integers(MIB, 900 * MIB), st.integers(0, 4 * GIB), st.integers(1, 4), st.integers(1, 3))
def test_a_budget_that_keeps_a_share_gives_it_to_every_environment(share_bytes, budget_bytes, at_least, folders):
    kept_bytes = budget_keeping(share_bytes, budget_bytes, 4 * MIB, at_least, folders)
    assert kept_bytes >= budget_bytes
    assert kept_bytes // DiskLayout.plan(kept_bytes, 4 * MIB, at_least, folders).environments >= share_bytes


class Site:
    """Real files, on a machine whose free memory and free space the test chooses."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.memory, self.free_disk_bytes = folder, Memory(64 * GIB, 60 * GIB), 100 * GIB
        self.in_memory, self.fds = False, []
        for module in (planning, host_memory):
            monkeypatch.setattr(module, "usable_memory", self._memory)
        monkeypatch.setattr(planning, "file_system_of", lambda _: FileSystem(1, GIB, *self._disk()))

    def _memory(self):
        return replace(self.memory, free_bytes=self.memory.free_bytes - sum(os.fstat(fd).st_size for fd in self.fds))

    def _disk(self):
        return self.free_disk_bytes, self.in_memory

    def start(self, loaded=None, fd=None, **settings):
        if fd is None:
            self.fds.append(fd := host_memory.create_host_file())
        settings = WorkerSettings(data_dir=self.folder, **settings)
        return Budgets.allocate(settings, loaded or model(MIB, BLOCK_BYTES), fd)


@pytest.fixture
def site(tmp_path, monkeypatch):
    yield (site := Site(tmp_path, monkeypatch))
    for fd in site.fds:
        os.close(fd)


def test_the_start_line_says_what_auto_chose(site):
    assert str(site.start(model(40 * MIB, MIB))) == (
        "budgets: device 1,280 tokens (40 MiB), host 2,560 tokens (80 MiB, auto: 2 device pools), "
        "disk 276,608 tokens (10 GiB, auto: the usual size); the longest prompt that fits is 1,280 tokens"
    )
    assert os.fstat(site.fds[0]).st_size == 80 * MIB
    site.free_disk_bytes = MIB
    assert "host 32 tokens (1 MiB), disk off (auto: no room);" in str(site.start(model(MIB, MIB), host_cache="1MiB"))


def test_an_auto_pool_ends_at_the_reserve_when_memory_goes_after_the_plan(site, monkeypatch):
    survey = planning._survey(WorkerSettings(data_dir=site.folder))
    monkeypatch.setattr(planning, "_survey", lambda _: survey)
    site.memory = Memory(64 * GIB, survey.reserve_bytes + 70 * MIB)
    budgets = site.start(model(GIB, MIB))
    assert (budgets.host_slots, os.fstat(site.fds[0]).st_size) == (70, 70 * MIB)
    site.memory = Memory(64 * GIB, 71 * MIB)
    with pytest.raises(SetupError, match="--host-cache is 8 GiB, but only"):
        site.start(model(GIB, MIB), host_cache="8GiB")


def test_a_pool_that_ranks_have_mapped_keeps_its_size_and_one_that_was_halved_is_followed(site):
    first = site.start(loaded := model(40 * MIB, MIB))
    site.memory = Memory(64 * GIB, 80 * MIB)
    assert site.start(loaded, site.fds[0]).host_slots == first.host_slots == 80
    os.ftruncate(site.fds[0], 40 * MIB)
    assert first.fitted_to(site.fds[0]).host_slots == 40


def test_sizes_that_are_given_must_fit_the_containers_limit(site):
    site.memory = Memory(2 * GIB, GIB, limited=True)
    with pytest.raises(SetupError, match=r"--host-cache is 1\.5 GiB, but only 1 GiB .* container's limit of 2 GiB"):
        site.start(host_cache="1.5GiB")
    assert site.start(disk_cache="3GiB").disk_bytes == 3 * GIB
    site.in_memory = True
    with pytest.raises(SetupError, match=r"--disk-cache, on tmpfs, is 3 GiB, but only"):
        site.start(disk_cache="3GiB")


@pytest.mark.parametrize(
    ("budget_mib", "remembered"), [(3, None), (7, None), (3, "{"), (3, '{"environment_bytes": 9}'), (7, "as written")]
)
async def test_a_full_store_opens_whole_on_a_full_disk_and_its_budget_does_not_creep(site, budget_mib, remembered):
    folder, blocks = site.folder / "disk", [block for seed in range(60) for block in chain(seed, 8)]
    if remembered == "as written":
        site.start(disk_cache=f"{budget_mib}MiB")
    elif remembered is not None:
        (site.folder / "disk-layout.json").write_text(remembered)
    async with disk(folder, budget_mib * MIB) as store:
        await store.write(blocks)
        held = store.advertised()
    assert 0 < len(held) < len(blocks)

    site.free_disk_bytes = 0
    budget_bytes = site.start().disk_bytes
    assert remembered != "as written" or budget_bytes <= budget_mib * MIB
    async with disk(folder, budget_bytes) as store:
        assert (store.advertised(), store.incidents()) == (held, {})
        await store.write([block for seed in range(60, 200) for block in chain(seed, 8)])
    assert site.start().disk_bytes <= budget_bytes


def store_of(folder, environments, file_bytes):
    for number in range(environments):
        (folder / f"env-{number}").mkdir(parents=True)
        with (folder / f"env-{number}" / "data.mdb").open("wb") as file:
            file.truncate(file_bytes)


def test_a_store_of_the_former_default_keeps_its_layout_where_auto_would_take_less(site):
    former = DiskLayout.plan(10 * GIB, 4 * MIB)
    store_of(site.folder / "disk", former.environments, former.capacity_bytes)
    site.free_disk_bytes = 3 * GIB
    budgets = site.start(model(4 * MIB))
    layout = DiskLayout.plan(budgets.disk_bytes, 4 * MIB)
    assert layout.environments == former.environments and layout.capacity_bytes >= former.capacity_bytes
    assert budgets.disk_bytes < 10.2 * GIB and budgets.disk_reason == "what its files need"


def test_a_little_more_free_space_does_not_split_a_full_store(site):
    site.free_disk_bytes = 4 * 510 * MIB
    first_bytes = site.start(loaded := model(4 * MIB)).disk_bytes
    layout = DiskLayout.plan(first_bytes, 4 * MIB)
    assert layout.environments == 1
    store_of(site.folder / "disk", 1, layout.file_bytes)
    site.free_disk_bytes = 4 * 520 * MIB
    assert site.start(loaded).disk_bytes == first_bytes


async def test_a_large_budget_that_was_hardly_used_does_not_bind_auto(site):
    site.start(disk_cache="1TiB")
    await save(site.folder / "disk", chain(1, 4))
    assert site.start().disk_bytes == 10 * GIB


def test_a_folder_that_is_yet_to_be_made_is_on_its_parents_file_system(tmp_path):
    found = file_system_of(tmp_path / "a" / "b")
    assert (found.device, found.total_bytes) == (tmp_path.stat().st_dev, shutil.disk_usage(tmp_path).total)
    if os.path.ismount("/dev/shm"):
        (tmp_path / "link").symlink_to("/dev/shm")
        assert file_system_of(tmp_path / "link" / "absent").in_memory


def test_an_auto_pool_leaves_room_for_the_tables_of_a_large_disk_tier(site):
    """Their entries take about 800 bytes a block, and only as the disk fills."""
    site.memory = Memory(8 * GIB, 7 * GIB, limited=True)
    settings = WorkerSettings(data_dir=site.folder, disk_cache="4TiB")
    budgets = Budgets.plan(settings, model(56 * GIB, MIB))
    assert budgets.host_blocks * MIB + budgets.disk_blocks * 800 < site.memory.free_bytes - GIB // 2
