import pytest
import torch

from kvtier_workers.attention import choice
from kvtier_workers.attention.batch import KvLayout, Span
from kvtier_workers.attention.decode_check import worst_decode_error
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.reference import TOLERANCE, reference_attention, worst_error
from tests.workers.fake_gpu import in_interpreter, masked_attention, needs_triton

CPU = torch.device("cpu")
# (query heads, KV heads, head size, block size)
SHAPES = [(9, 3, 64, 32), (8, 2, 128, 16), (2, 2, 64, 5), (20, 1, 80, 32)]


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


def prefill_and_short_decodes():
    from kvtier_workers.attention.triton_kernel import triton_attention

    for shape in SHAPES:
        for dtype, window in [(torch.float32, None), (torch.float16, 24)]:  # the interpreter gets bf16 products wrong
            error = error_of(triton_attention, shape, dtype, CPU, window)
            assert error <= TOLERANCE[dtype], (shape, dtype, window, error)


def long_decodes_and_padding():
    from kvtier_workers.attention.split_kv import split_kv_attention
    from kvtier_workers.attention.triton_kernel import triton_attention

    for heads, layout in [(4, KvLayout(2, 2, 16, 128, torch.float16)), (20, KvLayout(2, 1, 5, 80, torch.float32))]:
        error = worst_decode_error(triton_attention, split_kv_attention, layout, heads, CPU)
        assert error <= TOLERANCE[layout.dtype], (layout, error)
    assert choice.checked_kernel(KvLayout(2, 1, 16, 64, torch.float32), 2, CPU) is triton_attention
    assert choice.static_backend(triton_attention) is split_kv_attention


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

    pool = torch.ones(10, *KvLayout(1, 1, 32, 64, torch.float32).block_shape)
    pool[3, 0, 0, 0, 0, 0] = torch.nan
    spans = [Span(150, 151, [0, 1, 2, 3, 4]), Span(150, 151, [5, 6, 7, 8, 9])]
    output = triton_attention(pool, spans, 2)(torch.ones(2, 2, 64), 0, 0.125, None)
    assert output[0].isnan().all() and output[1].allclose(torch.ones(2, 64))


@needs_triton
@pytest.mark.parametrize(
    "case",
    [
        prefill_and_short_decodes,
        long_decodes_and_padding,
        blocks_beyond_32_bit_offsets,
        a_nan_in_one_split_reaches_its_own_row_alone,
    ],
)
def test_the_kernels_match_the_reference_in_the_interpreter(case):
    result = in_interpreter(case)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
def test_on_a_gpu_the_kernels_reach_blocks_beyond_32_bit_offsets():
    blocks_beyond_32_bit_offsets(torch.device("cuda"))
    torch.cuda.empty_cache()


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("element", "head_dim"), [("bf16", 64), ("bf16", 128), ("fp32", 128)])
@pytest.mark.parametrize("name", ["prefill", "split", "merge"])
def test_each_kernel_compiles_and_fits_shared_memory(name, capability, element, head_dim, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import triton
    from triton.backends.compiler import GPUTarget

    from kvtier_workers.attention.key_loop import LAUNCH_OPTIONS, kernel_constants
    from kvtier_workers.attention.split_kv import merge_kernel, split_kernel
    from kvtier_workers.attention.triton_kernel import paged_attention_kernel

    function = {"prefill": paged_attention_kernel, "split": split_kernel, "merge": merge_kernel}[name]
    constants = kernel_constants((32, 2, 8, 32, head_dim), 32, int(element[2:]) // 8, decode=name != "prefill")
    constants = {key: value for key, value in constants.items() if key in function.arg_names}
    tensors = dict.fromkeys(["output", "query", "pool"], f"*{element}") | dict.fromkeys(["slots", "tiles"], "*i32")
    tensors |= dict.fromkeys(["parts", "log_totals"], "*fp32")
    types = tensors | dict.fromkeys(["starts", "lengths"], "*i64") | dict.fromkeys(constants, "constexpr")
    types |= dict.fromkeys(["layer", "window", "splits"], "i32") | {"scale_log2": "fp32"}
    # A launch finds torch's whole tensors aligned.
    aligned = {(index,): [["tt.divisibility", 16]] for index, key in enumerate(function.arg_names) if key in tensors}
    source = triton.compiler.ASTSource(function, {key: types[key] for key in function.arg_names}, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=LAUNCH_OPTIONS)
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= 99 * 1024
    assert "ld.global.b16" not in kernel.asm["ptx"]  # KV is loaded in vectors
    assert element == "fp32" or name == "merge" or "mma" in kernel.asm["ptx"]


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
    monkeypatch.setattr("kvtier_workers.attention.split_kv.split_kv_attention", masked_attention)
    assert choice.checked_kernel(KvLayout(2, 2, 16, 64, torch.float32), 4, CPU) is gathered_attention
    assert [record.levelname for record in caplog.records] == ["ERROR"]


def decode_that_stops_early(pool, tables, heads):
    return masked_attention(pool, tables._replace(lengths=tables.lengths.clamp(max=4096)), heads)


def decode_that_reads_for_padding(pool, tables, heads):
    return masked_attention(pool, tables._replace(lengths=tables.lengths.clamp(min=1)), heads)


@needs_triton
@pytest.mark.parametrize("decode", [masked_attention, decode_that_stops_early, decode_that_reads_for_padding])
def test_the_check_covers_long_and_padded_decodes(decode, monkeypatch):
    monkeypatch.setattr("kvtier_workers.attention.triton_kernel.triton_attention", reference_attention)
    monkeypatch.setattr("kvtier_workers.attention.split_kv.split_kv_attention", decode)
    chosen = choice.checked_kernel(KvLayout(2, 2, 16, 64, torch.bfloat16), 4, CPU)
    assert choice.static_backend(chosen) is (decode if decode is masked_attention else None)
