import mmap
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvtier.core.errors import SetupError
from kvtier.core.units import GIB
from kvtier.runtime.host_memory import create_host_file
from kvtier_workers.engine import hardware, pinning

BLOCK_BYTES = 3 * mmap.PAGESIZE // 2
CUDA = torch.device("cuda")


class FakeCudart:
    """It pins so many bytes at most. As in CUDA, a failure is raised by the next kernel, once."""

    def __init__(self):
        self.limit_bytes, self.pinned, self.last_error = GIB, {}, 0

    def cudaHostRegister(self, address, size, flags):
        assert address % mmap.PAGESIZE == 0
        assert all(address + size <= start or start + length <= address for start, length in self.pinned.items())
        if sum(self.pinned.values()) + size > self.limit_bytes:
            self.last_error = 2
            return 2
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        return 0

    def launch(self, *_, device):
        error, self.last_error = self.last_error, 0
        if error:
            raise RuntimeError("CUDA error: out of memory")


@pytest.fixture
def cudart(monkeypatch):
    """With pieces of four slots."""
    fake = FakeCudart()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: fake)
    monkeypatch.setattr(torch, "ones", fake.launch)
    monkeypatch.setattr(pinning, "_PIECE_BYTES", 5 * BLOCK_BYTES + 1)
    return fake


@pytest.fixture
def fd():
    os.ftruncate(fd := create_host_file(), 34 * BLOCK_BYTES)
    yield fd
    os.close(fd)


@given(st.integers(1, 1 << 24) | st.integers(1, 1 << 22).map(lambda count: 256 * count))
def test_a_piece_is_whole_slots_and_whole_pages_and_at_most_64_gib(block_bytes):
    piece_bytes = pinning.piece_slots(block_bytes) * block_bytes
    assert 32 * GIB < piece_bytes <= 64 * GIB
    assert piece_bytes % mmap.PAGESIZE == 0


def test_the_pieces_cover_the_pool_and_can_be_unpinned(cudart, fd):
    pool = hardware.attach_host_pool(fd, 34, BLOCK_BYTES, CUDA)
    slots = {(start - pool.data_ptr()) / BLOCK_BYTES: size / BLOCK_BYTES for start, size in cudart.pinned.items()}
    assert slots == dict.fromkeys(range(0, 32, 4), 4) | {32: 2}
    pinning.unpin(pool)
    assert not cudart.pinned


@pytest.mark.parametrize("slots", [0, 9, 33])
def test_a_failure_leaves_nothing_pinned_and_no_error_for_the_next_kernel(cudart, fd, slots):
    cudart.limit_bytes = slots * BLOCK_BYTES
    with pytest.raises(SetupError, match=r"cannot pin the host pool of .* \(CUDA error 2\); lower --host-cache"):
        hardware.attach_host_pool(fd, 34, BLOCK_BYTES, CUDA)
    assert (cudart.pinned, cudart.last_error, os.fstat(fd).st_size) == ({}, 0, 34 * BLOCK_BYTES)


def test_an_auto_pool_is_halved_until_it_can_be_pinned(cudart, fd):
    cudart.limit_bytes = 9 * BLOCK_BYTES
    pool = hardware.attach_host_pool(fd, 34, BLOCK_BYTES, CUDA, may_shrink=True)
    assert pool.nbytes == sum(cudart.pinned.values()) == os.fstat(fd).st_size == 8 * BLOCK_BYTES


def test_halving_ends_where_nothing_can_be_pinned(cudart, fd):
    cudart.limit_bytes = 0
    with pytest.raises(SetupError, match="cannot pin"):
        hardware.attach_host_pool(fd, 34, BLOCK_BYTES, CUDA, may_shrink=True)
