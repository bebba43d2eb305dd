import functools
import shutil

import pytest
import torch

from kvtier_workers.attention import choice, compiled
from kvtier_workers.attention.batch import KvLayout, Span
from kvtier_workers.attention.compiled import compiled_attention
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.reference import TOLERANCE, reference_attention, sample_sinks, worst_error
from kvtier_workers.cpu_kernels import build
from kvtier_workers.cpu_kernels.linear import CompiledProduct, packed_size

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(
    not shutil.which("cc") or torch.backends.cpu.get_cpu_capability() not in build._X86, reason="needs cc and AVX2"
)


@functools.cache
def wide_kernels():
    """The shapes of AVX-512, which the compiler spreads over whatever vectors this machine has."""
    return build.Kernels(build.Vectors(16, 32, ("-O1",)))


@pytest.fixture(params=["this machine's vectors", "wide vectors"])
def kernels(request, monkeypatch):
    kernels = wide_kernels() if request.param == "wide vectors" else build.compiled_kernels()
    monkeypatch.setattr(compiled, "compiled_kernels", lambda: kernels)
    return kernels


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def rebuilt():
    build.compiled_kernels.cache_clear()
    yield
    build.compiled_kernels.cache_clear()


def filled_pool(layout, ends):
    """A table for each sequence, in a pool whose other parts hold NaN."""
    torch.manual_seed(0)
    counts = [-(-end // layout.block_size) for end in ends]
    tables = torch.randperm(sum(counts)).split(counts)
    pool = torch.full((sum(counts), *layout.block_shape), torch.nan)
    for table, end in zip(tables, ends, strict=True):
        positions = torch.arange(end)
        values = torch.randn(end, layout.layers, 2, layout.kv_heads, layout.head_dim)
        pool[table[positions // layout.block_size], :, :, :, positions % layout.block_size] = values
    return pool.to(layout.dtype), [table.tolist() for table in tables]


@pytest.mark.parametrize("window", [None, 1, 24])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(9, 3, 64, 32), (8, 2, 128, 16), (2, 2, 8, 5), (130, 1, 80, 1), (7, 1, 24, 200)])
def test_attention_matches_the_reference(kernels, shape, dtype, window):
    heads, kv_heads, head_dim, block_size = shape
    layout = KvLayout(2, kv_heads, block_size, head_dim, dtype)
    assert worst_error(compiled_attention, layout, heads, CPU, window) <= TOLERANCE[dtype]


@pytest.mark.parametrize("window", [None, 70, 700, 2**40])
@pytest.mark.parametrize("ranges", [[(2999, 3000)], [(2980, 3000), (3, 4)], [(0, 600)], [(512, 545)]])
def test_attention_matches_the_reference_when_split_over_keys(kernels, threads, ranges, window):
    pool, tables = filled_pool(KvLayout(2, 2, 32, 16, torch.float32), [end for _, end in ranges])
    spans = [Span(*each, table) for each, table in zip(ranges, tables, strict=True)]
    arguments = (4 * torch.randn(sum(end - start for start, end in ranges), 6, 16), 1, 0.25, window)
    expected = reference_attention(pool, spans, 6)(*arguments)
    torch.testing.assert_close(compiled_attention(pool, spans, 6)(*arguments), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("ranges", [[(2999, 3000)], [(2980, 3000), (0, 4)]])
def test_sinks_count_once_however_the_keys_are_split(kernels, threads, ranges, window):
    pool, tables = filled_pool(KvLayout(2, 2, 32, 16, torch.float32), [end for _, end in ranges])
    spans = [Span(*each, table) for each, table in zip(ranges, tables, strict=True)]
    query, sinks = (
        4 * torch.randn(sum(end - start for start, end in ranges), 6, 16),
        sample_sinks(6, torch.bfloat16, CPU),
    )
    sinks[1] = -torch.inf
    expected = reference_attention(pool, spans, 6)(query, 1, 0.25, window, sinks)
    found = compiled_attention(pool, spans, 6)(query, 1, 0.25, window, sinks)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("part", [0, 1], ids=["key", "value"])
def test_a_nan_reaches_its_own_sequence_alone(kernels, threads, part):
    pool, tables = filled_pool(KvLayout(1, 1, 32, 16, torch.float32), [2000, 2000])
    pool[tables[0][40], 0, part, 0, 3] = torch.nan
    output = compiled_attention(pool, [Span(1999, 2000, table) for table in tables], 2)(
        torch.randn(2, 2, 16), 0, 1, None
    )
    assert output[0].isnan().all() and output[1].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_narrow_value_is_read_exactly(kernels, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(128, 512)
    pool = torch.stack((torch.zeros_like(values), values)).view(1, 1, 2, 128, 1, 512)
    output = compiled_attention(pool, [Span(0, 1, [0])], 128)(torch.zeros(1, 128, 512), 0, 1.0, None)
    torch.testing.assert_close(output[0], values.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("slots", [[0], [0, 2], [0, -1]])
def test_a_table_that_leaves_the_pool_is_refused(slots):
    with pytest.raises(IndexError, match="9 tokens need 2 slots"):
        compiled_attention(torch.zeros(2, 1, 2, 1, 8, 8), [Span(8, 9, slots)], 1)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 96), (258, 64), (50, 1000)])
def test_a_product_matches_torch_and_does_not_depend_on_the_batch(kernels, threads, outputs, inputs):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs), torch.randn(300, inputs)
    product = CompiledProduct(kernels, weight, bias, torch.empty(packed_size(kernels, outputs, inputs)))
    whole = product(x)
    torch.testing.assert_close(whole, torch.nn.functional.linear(x, weight, bias), atol=2e-5, rtol=0)
    for tokens in (*range(14), 25, 132, 133):
        assert product(x[:tokens]).equal(whole[:tokens])


def test_a_worker_takes_the_kernel_for_head_sizes_that_it_is_written_for():
    assert choice.choose_backend(KvLayout(2, 3, 32, 64, torch.float32), 9, CPU) is compiled_attention
    assert choice.choose_backend(KvLayout(2, 3, 32, 20, torch.float32), 9, CPU) is gathered_attention
    assert choice.static_backend(compiled_attention) is None


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "no-such-cc"), ("cc -mnonsense", "-mnonsense")])
def test_without_a_compiler_the_log_says_why_and_torch_serves(rebuilt, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    assert choice.choose_backend(KvLayout(2, 3, 32, 64, torch.float32), 9, CPU) is gathered_attention
    assert "cannot build the CPU kernels" in caplog.text and cause in caplog.text
