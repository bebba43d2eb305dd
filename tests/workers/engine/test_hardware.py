import contextlib
import itertools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kvtier.core.errors import SetupError
from kvtier.core.units import GIB
from kvtier.runtime.host_memory import create_host_file
from kvtier.runtime.resources import Memory
from kvtier_workers.attention.batch import KvLayout
from kvtier_workers.engine import hardware
from kvtier_workers.engine.copiers import CpuCopier, CudaCopier, as_bytes, runs
from kvtier_workers.engine.pinning import unpin
from tests.waiting import wait_for
from tests.workers.vllm.fake_driver import Driver

LAYOUT = KvLayout(3, 2, 16, 64, torch.bfloat16)


@pytest.mark.parametrize(("cores", "workers", "threads"), [(2, 1, [2]), (8, 3, [3, 3, 2]), (2, 3, [1, 1, 1])])
def test_cores_are_divided_among_local_workers(cores, workers, threads):
    assert [hardware.threads_for(cores, workers, index) for index in range(workers)] == threads


def test_the_device_pool_takes_free_vram_and_leaves_room_for_a_step_and_for_others():
    def pool_gib(free, sharers):
        return hardware.vram_for_pool(free * GIB, 80 * GIB, 16 * GIB, 2 * GIB, sharers) / GIB

    assert 50 < pool_gib(free=63, sharers=1) < 61
    assert 10 < pool_gib(free=20, sharers=1) < 18
    assert 15 < pool_gib(free=63, sharers=2) < 22


def test_a_pool_larger_than_memory_is_refused():
    with pytest.raises(SetupError, match=r"--device-cache is .*TiB, but only"):
        hardware.allocate_device_pool(LAYOUT, 10**9, torch.device("cpu"))


def test_an_auto_device_pool_on_cpu_fits_a_small_container(monkeypatch):
    monkeypatch.setattr(hardware, "usable_memory", lambda: Memory(GIB, 100 * LAYOUT.block_bytes, limited=True))
    assert hardware.auto_device_blocks(LAYOUT, torch.device("cpu"), 0, 1) == 50
    with pytest.raises(SetupError, match="within the container's limit of 1 GiB"):
        hardware.allocate_device_pool(LAYOUT, 101, torch.device("cpu"))


def test_neighbouring_slots_become_one_copy():
    assert runs([4, 5, 6, 9, 10], [0, 1, 2, 3, 7], 16) == [(4, 0, 3), (9, 3, 1), (10, 7, 1)]


def test_no_copy_spans_two_pinned_pieces_of_the_host_pool(monkeypatch):
    monkeypatch.setattr("kvtier_workers.engine.pinning._PIECE_BYTES", 4 * LAYOUT.block_bytes)
    pool, host = torch.ones(9, *LAYOUT.block_shape, dtype=LAYOUT.dtype), torch.zeros(12, LAYOUT.block_bytes).byte()
    copier, host_slots, device_slots = CpuCopier(pool, host), [*range(2, 11)], [*range(9)]
    with mock.patch.object(torch.Tensor, "copy_") as copy:
        copier.to_host(device_slots, host_slots)
        copier.to_device(host_slots, device_slots)
    assert [len(call.args[0]) for call in copy.call_args_list] == [2, 4, 3] * 2


@pytest.mark.parametrize(
    ("name", "copier_type"), [("cpu", CpuCopier), pytest.param("cuda", CudaCopier, marks=pytest.mark.gpu)]
)
def test_blocks_go_to_shared_memory_and_back_bit_for_bit(name, copier_type):
    device, fd = torch.device(name), create_host_file()
    os.ftruncate(fd, 5 * LAYOUT.block_bytes)
    pool = hardware.allocate_device_pool(LAYOUT, 6, device).normal_()
    host = hardware.attach_host_pool(fd, 5, LAYOUT.block_bytes, device)
    assert host.nbytes == 5 * LAYOUT.block_bytes
    assert name == "cpu" or host.is_pinned()
    copier = copier_type(pool, host)
    wait_for(copier.to_host([0, 1, 2], [3, 4, 1]).query)
    assert os.pread(fd, LAYOUT.block_bytes, LAYOUT.block_bytes) == as_bytes(pool)[2].cpu().numpy().tobytes()
    wait_for(copier.to_device([3, 4, 1], [3, 4, 5]).query)
    assert torch.equal(pool[:3], pool[3:])
    copier.clear([(2, 64)])
    wait_for(copier.to_host([2], [0]).query)
    assert torch.equal(host[0, :64], host[1, :64]) and not host[0, 64:].any()
    if name == "cuda":
        unpin(host)
    os.close(fd)


def test_a_cuda_copy_runs_on_its_own_stream_without_waiting_for_compute_and_is_followed_by_its_event(monkeypatch):
    calls, ended, names = [], [], iter(["compute", "upload", "download"])
    pool, host = torch.ones(1, 4), torch.zeros(1, 16, dtype=torch.uint8)

    class Stream:
        def __init__(self):
            self.name = next(names)

        def record_event(self):
            calls.append(f"event on {self.name}")
            return SimpleNamespace(query=lambda: self.name in ended)

        def wait_event(self, event):
            calls.append(f"{self.name} waits for {event}")

    @contextlib.contextmanager
    def on(stream):
        copied_before = host.any()
        yield
        calls.append(f"copy on {stream.name}" if host.any() != copied_before else "no copy")

    compute = Stream()
    for name, fake in {"Stream": Stream, "stream": on, "current_stream": lambda: compute}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: calls.append("synchronize"))
    copy = CudaCopier(pool, host).to_host([0], [0])
    assert calls == ["synchronize", "copy on download", "event on download"]
    assert not copy.query()
    ended.append("download")
    assert copy.query()


def test_a_long_cuda_copy_is_launched_only_as_fast_as_its_stream_drains(monkeypatch):
    driver, blocks = Driver(monkeypatch), 3125  # 100,000 tokens
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    pool, host = torch.zeros(blocks + 1, 1), torch.arange(1.0, blocks + 2)[:, None].view(torch.uint8)
    copier, slots = CudaCopier(pool, host), list(range(blocks))
    driver.paused = True
    long, short = copier.to_device(slots, slots[::-1]), copier.to_device([blocks], [blocks])
    assert not (long.query() or short.query())
    assert pool.count_nonzero() == 512
    driver.paused, launched = False, [512]
    while not short.query():  # asking after any copy moves all of them on
        launched.append(int(pool.count_nonzero()))
    assert long.query()
    assert max(after - before for before, after in itertools.pairwise(launched)) == 512
    assert pool.flatten().tolist() == [*range(blocks, 0, -1), blocks + 1]
