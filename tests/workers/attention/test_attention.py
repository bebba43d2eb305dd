import pytest
import torch

from kvtier_workers.attention import choice
from kvtier_workers.attention.batch import KvLayout, Span
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.reference import TOLERANCE, reference_attention, sample_sinks, worst_error
from kvtier_workers.attention.split_check import worst_split_error
from tests.workers.fake_gpu import MaskedAttention, compiling_for, in_interpreter, needs_triton

CPU = torch.device("cpu")
# (query heads, KV heads, head size, block size)
SHAPES = [(9, 3, 64, 32), (8, 2, 128, 16), (2, 2, 64, 5), (20, 1, 80, 32), (2, 1, 256, 16)]


def error_of(backend, shape, dtype, device, window, has_sinks=False):
    heads, kv_heads, head_dim, block_size = shape
    sinks = sample_sinks(heads, dtype, device) if has_sinks else None
    return worst_error(backend, KvLayout(2, kv_heads, block_size, head_dim, dtype), heads, device, window, sinks)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("window", [None, 1, 24])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", SHAPES)
def test_gathered_attention_matches_the_reference(shape, dtype, window, device):
    assert error_of(gathered_attention, shape, dtype, torch.device(device), window) <= TOLERANCE[dtype]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("window", [None, 24])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_gathered_attention_gives_sinks_their_share(dtype, window, device):
    assert error_of(gathered_attention, SHAPES[3], dtype, torch.device(device), window, True) <= TOLERANCE[dtype]


@pytest.mark.parametrize("window", [None, 24])
def test_a_long_span_is_attended_in_slices(window, monkeypatch):
    monkeypatch.setattr("kvtier_workers.attention.gathered._SLICE_TOKENS", 66)
    monkeypatch.setattr("kvtier_workers.attention.gathered._KEPT_MASK_ELEMENTS", 0)
    assert error_of(gathered_attention, SHAPES[0], torch.float32, CPU, window) <= TOLERANCE[torch.float32]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    list(zip(SHAPES, [torch.float16, torch.bfloat16, torch.float32, torch.bfloat16, torch.bfloat16], strict=True)),
)  # each case compiles three kernels
def test_on_a_gpu_the_kernel_passes_its_check(shape, dtype):
    heads, kv_heads, head_dim, block_size = shape
    layout = KvLayout(2, kv_heads, block_size, head_dim, dtype)
    assert choice.choose_backend(layout, heads, torch.device("cuda")).__name__ == "triton_attention"


def prefill_and_short_decodes():
    from kvtier_workers.attention.triton_kernel import triton_attention

    for shape in SHAPES:
        for dtype, window in [(torch.float32, None), (torch.float16, 24)]:  # the interpreter gets bf16 products wrong
            error = error_of(triton_attention, shape, dtype, CPU, window)
            assert error <= TOLERANCE[dtype], (shape, dtype, window, error)


def long_decodes_tails_and_padding():
    from kvtier_workers.attention.triton_kernel import StaticTritonAttention, triton_attention

    layout = KvLayout(2, 2, 16, 128, torch.float16)
    assert worst_split_error(triton_attention, StaticTritonAttention, layout, 4, CPU) <= TOLERANCE[layout.dtype]
    assert choice.checked_kernel(KvLayout(2, 1, 5, 80, torch.float32), 3, CPU) is triton_attention
    assert choice.static_backend(triton_attention) is StaticTritonAttention


def sinks_counted_once_however_the_keys_are_split():
    from kvtier_workers.attention.triton_kernel import triton_attention

    assert choice.checked_kernel(KvLayout(2, 1, 16, 96, torch.float32), 3, CPU, has_sinks=True) is triton_attention


def windows_that_end_near_the_edge_of_a_tile():
    """The kernel skips the mask for keys that every row sees. Flat weights show one key too many or too few."""
    from kvtier_workers.attention.triton_kernel import triton_attention

    pool = torch.zeros(40, *KvLayout(1, 1, 32, 16, torch.float32).block_shape)
    pool[:, 0, 1].normal_(generator=torch.Generator().manual_seed(0))
    spans = [Span(start, end, list(range(40))) for start, end in ((1086, 1089), (1119, 1150), (62, 64), (63, 64))]
    for window in (1, 31, 32, 33, 63, 64, 65):
        arguments = (torch.zeros(37, 3, 16), 0, 1.0, window)
        expected = reference_attention(pool, spans, 3)(*arguments)
        torch.testing.assert_close(triton_attention(pool, spans, 3)(*arguments), expected)


def blocks_beyond_32_bit_offsets(device=CPU):
    from kvtier_workers.attention.triton_kernel import triton_attention

    layout = KvLayout(2, 1, 32, 64, torch.float16)
    slots = [2**32 // layout.block_bytes + index for index in (2, 0, 1)]
    pool = torch.empty(max(slots) + 1, *layout.block_shape, dtype=layout.dtype, device=device)  # barely touched
    torch.manual_seed(0)
    pool[min(slots) :].normal_()
    spans, arguments = [Span(90, 91, slots), Span(60, 70, slots)], (torch.randn(11, 2, 64).to(pool), 1, 0.125, None)
    expected = reference_attention(pool, spans, 2)(*arguments)
    assert (triton_attention(pool, spans, 2)(*arguments) - expected).abs().max() <= TOLERANCE[layout.dtype]


def a_nan_in_one_split_reaches_its_own_row_alone():
    from kvtier_workers.attention.triton_kernel import triton_attention

    pool = torch.ones(20, *KvLayout(1, 1, 32, 64, torch.float32).block_shape)
    pool[3, 0, 0, 0, 0, 0] = torch.nan
    spans = [Span(300, 301, list(range(10))), Span(300, 301, list(range(10, 20)))]
    output = triton_attention(pool, spans, 2)(torch.ones(2, 2, 64), 0, 0.125, None)
    assert output[0].isnan().all() and output[1].allclose(torch.ones(2, 64))


@needs_triton
@pytest.mark.parametrize(
    "case",
    [
        prefill_and_short_decodes,
        long_decodes_tails_and_padding,
        sinks_counted_once_however_the_keys_are_split,
        windows_that_end_near_the_edge_of_a_tile,
        blocks_beyond_32_bit_offsets,
        a_nan_in_one_split_reaches_its_own_row_alone,
    ],
)
@pytest.mark.triton
def test_the_kernels_match_the_reference_in_the_interpreter(case):
    result = in_interpreter(case)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
def test_on_a_gpu_the_kernels_reach_blocks_beyond_32_bit_offsets():
    blocks_beyond_32_bit_offsets(torch.device("cuda"))
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 4096])
def test_on_a_gpu_tails_after_100k_tokens_match_the_reference(window):
    from kvtier_workers.attention.triton_kernel import triton_attention

    torch.manual_seed(0)
    pool = torch.randn(3200, *KvLayout(1, 8, 32, 128, torch.bfloat16).block_shape, device="cuda").bfloat16()
    ranges = [(100_000, 100_001), (100_000, 100_003), (100_000, 100_070), (4000, 4300)]
    spans = [Span(start, end, torch.randperm(3200).tolist()) for start, end in ranges]
    arguments = (torch.randn(374, 32, 128).to(pool), 0, 0.3, window)
    expected = reference_attention(pool, spans, 32)(*arguments)
    assert (triton_attention(pool, spans, 32)(*arguments) - expected).abs().max() <= TOLERANCE[pool.dtype]
    torch.cuda.empty_cache()


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float32, 128), (torch.bfloat16, 256)]
)
def test_each_kernel_compiles_and_fits_shared_memory(capability, dtype, head_dim, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    from kvtier_workers.attention.triton_kernel import triton_attention

    pool = torch.empty(1, *KvLayout(2, 8, 32, head_dim, dtype).block_shape, dtype=dtype)
    spans = [Span(4000, 4001, [0] * 128), Span(4000, 4020, [0] * 128)]
    with compiling_for(capability) as kernels:
        triton_attention(pool, spans, 32)(pool.new_empty(21, 32, head_dim), 0, 0.1, None)
    assert [kernel.name for kernel in kernels.values()] == ["attend_kernel", "attend_kernel", "merge_kernel"]
    for kernel in kernels.values():
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= 99 * 1024  # the least of any card since compute capability 8
        assert "ld.global.b16" not in kernel.asm["ptx"]  # KV is loaded in vectors
        if kernel.name == "attend_kernel":
            assert "cp.async.cg" in kernel.asm["ptx"]  # and ahead of its use
            assert dtype == torch.float32 or "mma" in kernel.asm["ptx"]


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
    monkeypatch.setattr("kvtier_workers.attention.triton_kernel.StaticTritonAttention", MaskedAttention)
    assert choice.checked_kernel(KvLayout(2, 1, 16, 8, torch.float32), 2, CPU) is gathered_attention
    assert [record.levelname for record in caplog.records] == ["ERROR"]


@needs_triton
def test_a_kernel_that_ignores_sinks_fails_the_check_of_a_model_that_has_them(monkeypatch):
    def kernel(*step):
        return lambda *call: reference_attention(*step)(*call[:4])

    monkeypatch.setattr("kvtier_workers.attention.triton_kernel.triton_attention", kernel)
    monkeypatch.setattr("kvtier_workers.attention.triton_kernel.StaticTritonAttention", MaskedAttention)
    arguments = (KvLayout(2, 1, 16, 8, torch.float32), 2, CPU)
    assert choice.checked_kernel(*arguments) is kernel
    assert choice.checked_kernel(*arguments, has_sinks=True) is gathered_attention


class StopsEarly(MaskedAttention):
    def load(self, spans, table_starts):
        super().load(spans, table_starts)
        self.lengths.clamp_(max=4096)


class ReadsForPadding(MaskedAttention):
    def load(self, spans, table_starts):
        super().load(spans, table_starts)
        self.lengths.clamp_(min=1)


class ShowsLongTailsTheirFuture(MaskedAttention):
    def load(self, spans, table_starts):
        super().load(spans, table_starts)
        self.lengths[(self.lengths > 2100) & (self.lengths < 2145)] = 2145


@needs_triton
@pytest.mark.parametrize("static", [MaskedAttention, StopsEarly, ReadsForPadding, ShowsLongTailsTheirFuture])
def test_the_check_covers_long_decodes_tails_and_padding(static, monkeypatch):
    monkeypatch.setattr("kvtier_workers.attention.triton_kernel.triton_attention", reference_attention)
    monkeypatch.setattr("kvtier_workers.attention.triton_kernel.StaticTritonAttention", static)
    chosen = choice.checked_kernel(KvLayout(2, 1, 16, 8, torch.bfloat16), 2, CPU)
    assert choice.static_backend(chosen) is (static if static is MaskedAttention else None)
