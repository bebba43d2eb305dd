"""How the vLLM connector copies blocks. It needs no vLLM, and runs on a GPU where there is one."""

import contextlib
import os
import random
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvtier.core.errors import SetupError
from kvtier.runtime.host_memory import create_host_file
from kvtier_workers.engine.copiers import on_stream
from kvtier_workers.engine.hardware import map_host_pool
from kvtier_workers.engine.pinning import unpin
from kvtier_workers.vllm.rank import pool_mapping, shard_copier
from kvtier_workers.vllm.rank.cuda_batch import BatchError, CudaBatch
from kvtier_workers.vllm.rank.pool_mapping import HostPool, PoolListener, map_in_ranks
from kvtier_workers.vllm.rank.shard import Shard
from kvtier_workers.vllm.rank.shard_copier import ShardCopier
from kvtier_workers.vllm.rank.shard_copies import BatchedCopies, DirectCopies, StagedCopies
from tests.waiting import wait_for
from tests.workers.vllm.fake_driver import Driver, on_cuda

BLOCKS, LAYERS = 6, 3
KINDS = ["LBNHC", "LBHNC", "LHBNC", "BLNHC", "BHLNC", "split", "apart", "odd"]
POOL = HostPool("/proc/1/fd/3", 7, 8, [64, 64], must_pin=True)


@pytest.fixture
def driver(monkeypatch):
    return Driver(monkeypatch)


def layers(kind, device):
    """Each is [block x kernel blocks, head, token, value], as vLLM gives them. On CUDA its default is `apart`."""
    sizes = {"L": LAYERS, "B": BLOCKS * (2 if kind == "split" else 1), "H": 2, "N": 4, "C": 3 if kind == "odd" else 8}
    order = kind if kind.isupper() else "LBNHC"
    whole = (
        torch.randn([sizes[axis] for axis in order], device=device).half().permute([order.index(a) for a in "LBHNC"])
    )
    return {f"layer.{n}": layer.clone() if kind == "apart" else layer for n, layer in enumerate(whole)}


def shard_of(caches, padding=0, blocks=BLOCKS):
    specs = {name: SimpleNamespace(page_size_bytes=one.nbytes // blocks + padding) for name, one in caches.items()}
    return Shard(caches, {0: specs}, blocks)


@contextlib.contextmanager
def host_pool(slots, block_bytes, name):
    os.ftruncate(fd := create_host_file(), slots * block_bytes)
    pool = map_host_pool(fd, slots, block_bytes, torch.device(name))
    os.close(fd)
    try:
        yield pool
    finally:
        if name == "cuda":
            unpin(pool)


def faked_copier(kind="apart"):
    shard = on_cuda(shard_of(layers(kind, "cpu")))
    host = torch.zeros(8, shard.size_bytes, dtype=torch.uint8)
    return shard, host, contextlib.closing(ShardCopier(shard, host))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["staged", "batched"])
@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_way_to_copy_moves_the_same_bytes_in_every_layout(kind, method, name, request):
    if name == "cpu":
        request.getfixturevalue("driver")
    elif method == "batched" and torch.cuda.get_device_capability() >= (10, 0):
        pytest.skip("batches are not used on this card")
    caches = layers(kind, name)
    shard, before = shard_of(caches), {layer: cache.clone() for layer, cache in caches.items()}
    assert len(shard.views[0]) == (LAYERS if kind == "apart" else 1)
    stream = torch.cuda.Stream(shard.device)

    def run(copy, *slots):
        torch.cuda.current_stream().synchronize()
        wait_for(on_stream(stream, lambda: copy(*slots)).query)

    with host_pool(8, 2 * shard.size_bytes, name) as pool:
        other_rank, host = pool.chunk(2, dim=1)
        with torch.cuda.stream(stream):
            if method == "staged":
                copies = StagedCopies(shard.views[0], host, staging_bytes=2 * shard.size_bytes)
            else:
                copies = BatchedCopies(shard.views[0], host, CudaBatch(shard.device))
        run(copies.save, [7, 2, 5], [0, 1, 2])
        DirectCopies(shard.views[0], host).save([0, 1, 3], [0, 1, 2])
        assert torch.equal(host[[7, 2, 5]], host[[0, 1, 3]]) and not other_rank.any()
        run(copies.load, [7, 2, 5], [5, 4, 3])
        DirectCopies(shard.views[0], host).load([3], [0])
    for layer, cache in caches.items():
        assert torch.equal(
            cache.view(BLOCKS, -1, *cache.shape[1:]), before[layer].unflatten(0, (BLOCKS, -1))[[2, 1, 2, 2, 1, 0]]
        )


@pytest.mark.gpu
def test_on_a_gpu_a_save_follows_the_kernels_before_it_and_a_long_load_comes_back_in_batches():
    blocks, pages = 600, [torch.zeros(600, 8, 8, 256, dtype=torch.int16, device="cuda") for _ in range(32)]
    shard = shard_of({f"layer.{n}": page.transpose(1, 2) for n, page in enumerate(pages)}, blocks=blocks)
    wanted = [torch.randint_like(page, 1 << 14) for page in pages]
    slots, shuffled = [*range(blocks)], random.Random(0).sample(range(blocks), blocks)
    with host_pool(blocks, shard.size_bytes, "cuda") as host, contextlib.closing(ShardCopier(shard, host)) as copier:
        assert copier.method == ("batched" if torch.cuda.get_device_capability() < (10, 0) else "staged")
        torch.cuda._sleep(200_000_000)
        for page, values in zip(pages, wanted, strict=True):
            page.copy_(values)
        wait_for(copier.to_host(slots, slots).query)
        wait_for(copier.to_device(slots, shuffled).query)
    assert all(torch.equal(page[shuffled], values) for page, values in zip(pages, wanted, strict=True))


def test_8192_tokens_of_32_layers_with_a_storage_each_load_in_one_call_and_no_operator(driver):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **kwargs or {})

    caches = {f"layer.{n}": torch.zeros(256, 32, 2, 4).transpose(1, 2) for n in range(32)}
    shard, slots, operators = shard_of(caches, blocks=256), [*range(256)], []
    with torch.cuda.stream(torch.cuda.Stream(None)):
        copies = BatchedCopies(shard.views[0], torch.ones(256, shard.size_bytes).byte(), CudaBatch(shard.device))
        driver.batches.clear()
        with Counting():
            copies.load(slots, slots[::-1])
    assert ([sizes for *_, sizes in driver.batches], operators) == ([[1024] * 256 * 32], [])


def test_a_longer_load_takes_a_call_for_each_8192_pages(driver):
    shard = shard_of({f"layer.{n}": torch.zeros(600, 1, 1, 4) for n in range(32)}, blocks=600)
    host, slots = torch.randint(256, (600, shard.size_bytes), dtype=torch.uint8), [*range(600)]
    with contextlib.closing(ShardCopier(on_cuda(shard), host)) as copier:
        driver.batches.clear()
        wait_for(copier.to_device(slots, slots[::-1]).query)
    assert [len(sizes) for *_, sizes in driver.batches] == [8192, 8192, 2816]
    assert torch.equal(torch.cat([view.flatten(1) for view in shard.views[0]], 1), host.flip(0))


@pytest.mark.parametrize(
    ("kind", "small_bytes", "copies_a_block"),
    [("apart", 1 << 20, LAYERS), ("BLNHC", 1 << 20, 1), ("LBNHC", 128, LAYERS), ("LBNHC", 129, None)],
)
def test_only_small_pages_of_one_allocation_go_through_staging(driver, monkeypatch, kind, small_bytes, copies_a_block):
    monkeypatch.setattr(shard_copier, "_SMALL_EXTENT_BYTES", small_bytes)
    with faked_copier(kind)[2] as copier:
        driver.batches.clear()
        wait_for(copier.to_device([0, 1], [3, 2]).query)
    assert copier.method == ("batched" if copies_a_block else "staged")
    assert [len(sizes) for *_, sizes in driver.batches] == ([2 * copies_a_block] if copies_a_block else [])


def test_a_launch_that_blocks_holds_up_neither_the_caller_nor_the_other_direction(driver):
    shard, host, closing = faked_copier()
    with closing as copier, mock.patch.object(copier._down.copies, "save") as save:
        host.fill_(7)
        driver.room.clear()
        try:
            loads = [copier.to_device([slot], [slot]) for slot in range(3)]
            wait_for(copier.to_host([5], [5]).query)
            assert save.called and not any(load.query() for load in loads)
        finally:
            driver.room.set()
        wait_for(loads[-1].query)
        assert all(load.query() for load in loads)
    assert all((view[:3] == 7).all() for view in shard.views[0])
    assert threading.current_thread() not in {thread for thread, *_ in driver.batches}


def test_a_save_reads_what_the_kernels_before_it_write_and_waits_for_no_later_one(driver):
    shard, host, closing = faked_copier()
    ran = []
    with closing as copier:
        driver.compute.queue.append(lambda: ran and [view.fill_(9) for view in shard.views[0]])
        copy = copier.to_host([1], [4])
        driver.compute.queue.append(lambda: False)
        driver.launched()
        assert not (copy.query() or host.any())
        ran.append(True)
        assert copy.query() and (host[4] == 9).all()
    assert driver.batches[-1][1] == 1  # CU_MEMCPY_SRC_ACCESS_ORDER_STREAM


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"has_batches": False}, "older than CUDA 12.8"),
        ({"capability": (12, 0)}, "Blackwell"),
        ({"uses_host_addresses": False}, "host addresses"),
        ({"status": 801}, "error 801"),
        ({"drops_bytes": True}, "wrong bytes"),
    ],
)
def test_a_driver_whose_batches_do_not_work_gets_a_warning_and_staged_copies(driver, caplog, fault, message):
    vars(driver).update(fault)
    shard, host, closing = faked_copier()
    with closing as copier:
        wait_for(copier.to_host([2], [0]).query)
    assert copier.method == "staged" and message in caplog.text
    assert torch.equal(host[0], torch.cat([view[2].flatten() for view in shard.views[0]]))


@pytest.mark.parametrize(
    ("slots", "status", "error"), [((0, 0), 700, BatchError), ((8, 0), 0, IndexError), ((0, -1), 0, IndexError)]
)
def test_a_copy_that_cannot_be_launched_raises_and_is_never_complete(driver, slots, status, error):
    with faked_copier()[2] as copier:
        driver.status = status
        copy = copier.to_device([slots[0]], [slots[1]])
        driver.launched()
        with pytest.raises(error):
            copy.query()


def test_the_layout_is_the_same_whether_or_not_the_layers_share_an_allocation():
    together, apart, other = (shard_of(layers(kind, "cpu")).layout for kind in ("LBNHC", "apart", "BHLNC"))
    assert together == apart != other


def test_a_page_with_bytes_that_its_tensor_does_not_show_is_refused():
    with pytest.raises(SetupError, match="shows 128 of a page's 144 bytes"):
        shard_of(layers("LBNHC", "cpu"), padding=16)
    with pytest.raises(SetupError, match="not one tensor whose first axis is the block"):
        shard_of({"layer": torch.zeros(2, BLOCKS, 4, 8)})


def test_ranks_map_the_host_pool_at_the_same_time_and_the_scheduler_waits_for_all():
    together, mapped = threading.Barrier(3, timeout=30), []
    listeners = [PoolListener(lambda pool: mapped.append((together.wait(), pool))) for _ in range(3)]
    map_in_ranks(POOL, [listener.address for listener in listeners])
    assert dict(mapped) == dict.fromkeys(range(3), POOL)


@pytest.mark.parametrize(
    ("error", "message"),
    [(SetupError("cannot pin"), "^cannot pin$"), (RuntimeError("no VRAM"), "host pool: .*no VRAM")],
)
def test_what_keeps_a_rank_from_the_host_pool_is_told_to_the_scheduler(error, message):
    listeners = [PoolListener(lambda pool: None), PoolListener(mock.Mock(side_effect=error))]
    with pytest.raises(SetupError, match=message):
        map_in_ranks(POOL, [listener.address for listener in listeners])


def test_a_rank_that_hangs_or_is_gone_stops_the_start(monkeypatch):
    monkeypatch.setattr(pool_mapping, "_PIN_S", 0.05)
    hangs, gone = PoolListener(lambda pool: go_on.wait()), PoolListener(print)
    go_on = threading.Event()
    with pytest.raises(SetupError, match="rank 0 has not pinned"):
        map_in_ranks(POOL, [hangs.address])
    go_on.set()
    gone.close()
    with pytest.raises(SetupError, match="for rank 0: it must run as the scheduler's user"):
        map_in_ranks(POOL, [gone.address])


def test_a_rank_takes_no_host_pool_from_another_user():
    listener = PoolListener(attach := mock.Mock())
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1), pytest.raises(SetupError):
        map_in_ranks(POOL, [listener.address])
    map_in_ranks(POOL, [listener.address])
    attach.assert_called_once_with(POOL)
