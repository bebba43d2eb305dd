import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from kvtier_workers.attention import choice
from kvtier_workers.attention.batch import KvLayout
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.reference import TOLERANCE, worst_error

CPU = torch.device("cpu")
# (query heads, KV heads, head size, block size)
SHAPES = [(9, 3, 64, 32), (8, 2, 128, 16), (2, 2, 64, 5), (20, 1, 80, 32)]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton has no build for this system")


def error_of(backend, shape, dtype, device, window):
    heads, kv_heads, head_dim, block_size = shape
    return worst_error(backend, KvLayout(2, kv_heads, block_size, head_dim, dtype), heads, device, window)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("window", [None, 1, 24])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", SHAPES)
def test_gathered_attention_matches_the_reference(shape, dtype, window, device):
    assert error_of(gathered_attention, shape, dtype, torch.device(device), window) <= TOLERANCE[dtype]


@pytest.mark.parametrize("window", [None, 24])
def test_a_long_span_is_attended_in_slices(window, monkeypatch):
    monkeypatch.setattr("kvtier_workers.attention.gathered._SLICE_TOKENS", 66)
    monkeypatch.setattr("kvtier_workers.attention.gathered._KEPT_MASK_ELEMENTS", 0)
    assert error_of(gathered_attention, SHAPES[0], torch.float32, CPU, window) <= TOLERANCE[torch.float32]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", SHAPES)
def test_on_a_gpu_the_kernel_passes_its_check(shape, dtype):
    heads, kv_heads, head_dim, block_size = shape
    layout = KvLayout(2, kv_heads, block_size, head_dim, dtype)
    assert choice.choose_backend(layout, heads, torch.device("cuda")).__name__ == "triton_attention"


def interpret():
    """Triton decides whether to interpret when it is imported, so this runs in a process of its own."""
    from kvtier_workers.attention.triton_kernel import triton_attention

    for shape in SHAPES:
        for dtype, window in [(torch.float32, None), (torch.float16, 24)]:  # the interpreter gets bf16 products wrong
            error = error_of(triton_attention, shape, dtype, CPU, window)
            assert error <= TOLERANCE[dtype], (shape, dtype, window, error)
    assert choice.checked_kernel(KvLayout(2, 1, 16, 64, torch.float32), 2, CPU) is triton_attention


@needs_triton
def test_the_kernel_matches_the_reference_in_the_interpreter(request):
    command = [sys.executable, "-c", "from tests.workers.test_attention import interpret; interpret()"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("element", "head_dim", "decode"),
    [("bf16", 64, False), ("bf16", 64, True), ("bf16", 128, False), ("bf16", 128, True), ("fp32", 128, False)],
)
def test_the_kernel_compiles_and_fits_shared_memory(capability, element, head_dim, decode, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import triton
    from triton.backends.compiler import GPUTarget

    from kvtier_workers.attention.triton_kernel import LAUNCH_OPTIONS, kernel_constants, paged_attention_kernel

    constants = kernel_constants((32, 2, 8, 32, head_dim), 32, int(element[2:]) // 8, decode=decode)
    signature = dict.fromkeys(["output", "query", "pool"], f"*{element}") | dict.fromkeys(["slots", "tiles"], "*i32")
    signature |= {"layer": "i32", "window": "i32", "scale_log2": "fp32"} | dict.fromkeys(constants, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}  # as a launch finds torch's tensors
    source = triton.compiler.ASTSource(paged_attention_kernel, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=LAUNCH_OPTIONS)
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= 99 * 1024
    assert "ld.global.b16" not in kernel.asm["ptx"]  # KV is loaded in vectors
    assert element == "fp32" or "mma" in kernel.asm["ptx"]


def wrong_kernel(pool, spans, heads):
    return lambda query, *_: torch.zeros_like(query)


def kernel_that_reads_too_far(pool, spans, heads):
    return lambda query, *rest: gathered_attention(pool, spans, heads)(query, *rest) + 0 * pool.sum()


def broken_kernel(pool, spans, heads):
    raise RuntimeError("out of shared memory")


@needs_triton
@pytest.mark.parametrize("kernel", [wrong_kernel, kernel_that_reads_too_far, broken_kernel])
def test_a_kernel_that_fails_its_check_is_replaced_loudly(kernel, monkeypatch, caplog):
    monkeypatch.setattr("kvtier_workers.attention.triton_kernel.triton_attention", kernel)
    assert choice.checked_kernel(KvLayout(2, 2, 16, 64, torch.float32), 4, CPU) is gathered_attention
    assert [record.levelname for record in caplog.records] == ["ERROR"]
