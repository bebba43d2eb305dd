import contextlib
import dataclasses
from pathlib import Path
from unittest import mock

import pytest
import torch

from kvtier.core.errors import SetupError
from kvtier.core.sampling import Sampling
from kvtier.core.units import GIB, MIB
from kvtier_workers.attention.batch import Bucket, Span
from kvtier_workers.attention.choice import choose_backend, static_backend
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.plugin import PagedStep
from kvtier_workers.attention.reference import TOLERANCE
from kvtier_workers.engine import hardware
from kvtier_workers.engine.cuda.capture import CudaCapturer
from kvtier_workers.engine.cuda.expert_choice import choose_experts, use_checked_kernel
from kvtier_workers.engine.cuda.graphs import buckets_for, checked_graphs, graph_bytes
from kvtier_workers.engine.cuda.pass_choice import checked_fused_pass, plain_pass
from kvtier_workers.engine.cuda.static_inputs import StaticStep, TokenInputs
from kvtier_workers.engine.cuda.static_steps import choose_buckets
from kvtier_workers.engine.model.loading import load_model
from kvtier_workers.engine.runner import ModelRunner
from tests import adapters, tiny
from tests.workers.engine.model.test_models import MODELS
from tests.workers.fake_gpu import (
    MaskedAttention,
    in_interpreter,
    in_own_process,
    load_unpacked,
    needs_triton,
    recorded,
    uncaptured,
)
from tests.workers.real_engine import RealEngine

GREEDY = Sampling(max_tokens=12, temperature=0, ignore_eos=True)


@pytest.fixture
def start(tiny_model, tmp_path, monkeypatch):
    """Starts the real engine as on CUDA, with the given capture."""

    def start(capture, device_tokens=128, **options):
        monkeypatch.setattr("kvtier_workers.engine.model.loading.prepare_for_cpu", lambda _: None)
        monkeypatch.setattr("kvtier_workers.engine.setup.static_backend", lambda _: MaskedAttention)
        monkeypatch.setattr("kvtier_workers.engine.setup.CudaCapturer", lambda: capture)
        return RealEngine(tiny_model, tmp_path, device_tokens, max_running=4, **options)

    return start


def assert_right_answers(engine, folder):
    """The prompts share blocks, and together they need more than the pool holds."""
    shared = tiny.random_tokens(16, 9)
    prompts = [shared + tiny.random_tokens(5 * seed, seed) for seed in range(6)]
    ids = [engine.submit(prompt, GREEDY) for prompt in prompts]
    engine.settle()
    assert [engine.answers[i] for i in ids] == [tiny.plain_greedy(folder, prompt, 12) for prompt in prompts]


def counted(replays):
    def capture(step):
        replay = recorded(step)
        return lambda: replays.append(replay())

    return capture


@pytest.mark.parametrize("device_tokens", [56, 128])
def test_an_engine_decodes_from_graphs_that_pass_their_check(start, tiny_model, device_tokens, caplog):
    replays = []
    engine = start(counted(replays), device_tokens)
    replays.clear()
    assert_right_answers(engine, tiny_model)
    assert len(replays) >= 11
    assert "CUDA graphs: on" in engine.loaded.cache.description
    assert not caplog.records


def serve_with_every_kernel(folder, data_dir):
    from kvtier_workers.attention.triton_kernel import triton_attention

    replays, folder = [], Path(folder)
    on_cuda = {
        "choose_backend": lambda *_, **__: triton_attention,
        "choose_experts": lambda network, _: use_checked_kernel(network),
        "choose_pass": checked_fused_pass,
        "CudaCapturer": lambda: counted(replays),
    }
    with (
        mock.patch.multiple("kvtier_workers.engine.setup", **on_cuda),
        mock.patch("kvtier_workers.engine.model.loading.prepare_for_cpu"),
    ):
        engine = RealEngine(folder, Path(data_dir), 64, max_running=2)
    assert "fused layers, triton attention, CUDA graphs: on" in engine.loaded.cache.description
    replays.clear()
    prompts = [tiny.random_tokens(16, 9) + tiny.random_tokens(tail, tail) for tail in (11, 5)]
    ids = [engine.submit(prompt, Sampling(max_tokens=3, temperature=0, ignore_eos=True)) for prompt in prompts]
    engine.settle()
    assert [engine.answers[i] for i in ids] == [tiny.plain_greedy(folder, prompt, 3) for prompt in prompts]
    assert len(replays) >= 4


@needs_triton
@pytest.mark.triton
@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_an_engine_serves_from_graphs_of_the_real_kernels_in_the_interpreter(model_type, tmp_path):
    folder = tiny.save_model(
        tmp_path / "model", model_type, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1
    )
    result = in_interpreter(serve_with_every_kernel, str(folder), str(tmp_path))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("device_tokens", [8, 24, 32])
def test_a_pool_with_no_block_to_spare_still_gets_graphs(start, device_tokens):
    assert "CUDA graphs: on" in start(uncaptured, device_tokens).loaded.cache.description


def test_the_setting_turns_graphs_off(start, caplog):
    capture = mock.Mock()
    assert "CUDA graphs: off" in start(capture, cuda_graphs=False).loaded.cache.description
    assert not capture.called and not caplog.records


def test_a_step_with_an_adapter_goes_the_eager_way(start, tiny_model, tmp_path):
    options = {"adapters": {"one": str(adapters.save_adapter(tiny_model, tmp_path / "one"))}}
    replays, answers = [], []
    for engine in (start(counted(replays), cuda_graphs=False, **options), start(counted(replays), **options)):
        replays.clear()
        for adapter in (None, "one"):
            engine.submit(tiny.random_tokens(10, 0), GREEDY, adapter)
        engine.settle()
        answers.append(engine.answers)
    assert answers[0] == answers[1] and not replays


def raises_in_capture(step):
    try:
        raise RuntimeError("not permitted when stream is capturing")
    finally:
        raise RuntimeError("failed due to a previous error")


def raises_in_replay(step):
    return mock.Mock(side_effect=torch.OutOfMemoryError("no memory\nleft"))


def replays_nothing(step):
    step()
    return lambda: None


def replays_one_bucket_wrongly(step):
    def replay():
        with mock.patch("torch.rsqrt", lambda x: x**-0.49):
            step()

    return replay if step.args == (Bucket(2, 2, prefill=False),) else step


def replays_no_prefill(step):
    return replays_nothing(step) if step.args[0].prefill else step


def forgets_to_write(step):
    return mock.patch.object(StaticStep, "write", mock.Mock())(step)


@pytest.mark.parametrize(
    ("capture", "cause"),
    [
        (raises_in_capture, "RuntimeError: not permitted"),
        (raises_in_replay, "OutOfMemoryError: no memory left"),
        (replays_nothing, "the graph for 1 rows differs"),
        (replays_one_bucket_wrongly, "the graph for 2 rows differs"),
        (replays_no_prefill, "the graph for 16 tokens with prefill differs"),
        (forgets_to_write, "differs from an eager step by nan"),
    ],
)
def test_graphs_that_fail_are_dropped_with_one_loud_line(start, tiny_model, capture, cause, caplog):
    engine = start(capture)
    assert_right_answers(engine, tiny_model)
    assert "CUDA graphs: off" in engine.loaded.cache.description
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert cause in caplog.text


def test_the_check_finds_padding_that_writes_to_an_ended_request(start, monkeypatch, caplog):
    def load_real_rows_alone(inputs, token_ids, spans, load=TokenInputs.load):
        stale = inputs.places[:, len(token_ids) :].clone()
        load(inputs, token_ids, spans)
        inputs.places[:, len(token_ids) :] = stale

    monkeypatch.setattr(TokenInputs, "load", load_real_rows_alone)
    assert "CUDA graphs: off" in start(uncaptured).loaded.cache.description
    assert "the graph for 4 rows wrote to a block outside its batch" in caplog.text


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_right_graphs_pass_the_check_in_every_dtype(tiny_model, dtype):
    model = load_unpacked(tiny_model, dtype)
    pool = torch.full((30, *model.layout.block_shape), torch.nan, dtype=dtype)
    backends = (gathered_attention, MaskedAttention)
    assert checked_graphs(model, plain_pass(model), pool, backends, choose_buckets(20, 40), recorded)


@pytest.mark.parametrize(("blocks", "rows", "context_tokens"), [(1, 1, 512), (2, 9, 512), (9, 1, 21), (12, 9, 35)])
def test_the_check_fits_any_pool_and_context(tiny_model, blocks, rows, context_tokens):
    model = dataclasses.replace(load_unpacked(tiny_model), context_tokens=context_tokens)
    pool, buckets = torch.empty(blocks, *model.layout.block_shape), buckets_for(model, blocks, rows, 8192)
    assert checked_graphs(model, plain_pass(model), pool, (gathered_attention, MaskedAttention), buckets, uncaptured)


def test_the_passes_at_start_are_few_whatever_the_limits(tiny_model):
    """Each bucket is run to warm up, is captured, and is checked twice against an eager step."""
    model = dataclasses.replace(load_unpacked(tiny_model), context_tokens=131_072)
    assert [len(buckets_for(model, 10**6, rows, 10**6)) for rows in (64, 4096)] == [20, 32]
    pool, buckets, forward = torch.empty(9, *model.layout.block_shape), choose_buckets(4, 24), plain_pass(model)
    forward = mock.Mock(wraps=forward)
    assert checked_graphs(model, forward, pool, (gathered_attention, MaskedAttention), buckets, recorded)
    assert forward.call_count == 3 * len(buckets)  # `recorded` needs no warm-up


def test_the_first_token_after_a_hit_comes_from_a_graph(start, tiny_model):
    replays, document = [], tiny.random_tokens(64, 0)
    engine = start(counted(replays))
    one_token = Sampling(max_tokens=1, temperature=0)
    engine.submit([*document, 1], one_token)
    engine.settle()
    replays.clear()
    prompt = document + tiny.random_tokens(19, 1)
    request_id = engine.submit(prompt, one_token)
    engine.settle()
    assert len(replays) == 1
    assert engine.answers[request_id] == tiny.plain_greedy(tiny_model, prompt, 1)


def test_an_automatic_pool_leaves_room_for_graphs(start, monkeypatch):
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: GIB)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: GIB + 100 * MIB)
    without, with_graphs = (start(uncaptured, cuda_graphs=on).setup._working_bytes() for on in (False, True))
    assert without == 100 * MIB
    assert 300 * MIB < with_graphs < 500 * MIB


def test_the_largest_step_runs_at_start_so_that_a_card_too_full_for_it_fails_there(start, monkeypatch):
    setup = start(uncaptured, cuda_graphs=False).setup
    monkeypatch.setattr(setup.runner, "logits", logits := mock.Mock(wraps=setup.runner.logits))
    setup._load_kernels()
    assert [len(call.args[0]) for call in logits.call_args_list] == [24, 16, 8, 4, 2, 1]
    logits.side_effect = torch.OutOfMemoryError
    with pytest.raises(SetupError, match="no memory left for a step of 24 tokens; lower --device-cache"):
        setup._load_kernels()


def test_a_capture_follows_a_warm_up_on_its_stream_and_a_broken_one_is_cleaned_up(monkeypatch):
    calls = []

    @contextlib.contextmanager
    def block(name):
        calls.append(f"enter {name}")
        try:
            yield
        finally:
            calls.append(f"leave {name}")

    def step():
        calls.append("step")
        if "enter graph" in calls:
            raise RuntimeError("broken")

    cuda = mock.Mock(stream=lambda _: block("stream"), graph=lambda *_, **__: block("graph"))
    cuda.Stream().wait_stream = lambda _: calls.append("wait")
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: calls.append("clean up"), raising=False)
    with pytest.raises(RuntimeError, match="broken"):
        CudaCapturer()(step)
    assert calls == ["wait", "enter stream", "step", "enter graph", "step", "leave graph", "clean up", "leave stream"]


def on_a_gpu(folder, dtype):
    device = hardware.choose_device("cuda", 0)
    model = load_model(folder, dtype, device, 8, folder / "digests")
    assert choose_experts(model.network, device)
    return (
        model,
        hardware.allocate_device_pool(model.layout, 200, device),
        choose_backend(model.layout, model.heads, device, has_sinks=model.has_sinks),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"), [*((name, torch.float32, 1e-3) for name in MODELS), ("llama", torch.bfloat16, 0.3)]
)
def test_on_a_gpu_graphs_match_transformers_within_their_memory(name, dtype, tolerance, tmp_path):
    model_type, options = MODELS[name]
    model, pool, backend = on_a_gpu(tiny.save_model(tmp_path, model_type, initializer_range=0.08, **options), dtype)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    fused, buckets = checked_fused_pass(model, pool.device), choose_buckets(24, 64)
    assert fused or model_type in ("gpt2", "phi")
    backends = (backend, static_backend(backend))
    graphs = checked_graphs(model, fused or plain_pass(model), pool, backends, buckets, CudaCapturer())
    assert graphs
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before <= graph_bytes(model, buckets, largest_step_bytes=32 * MIB)
    runner = ModelRunner(model, pool.fill_(torch.nan), backend, graphs, fused)
    texts = [tiny.random_tokens(160, seed) for seed in range(10)]
    expected = torch.stack([tiny.plain_logits(tmp_path, text) for text in texts])
    tables = torch.randperm(200).view(10, 20).tolist()
    for text, table in zip(texts, tables, strict=True):
        runner.logits(text[:110], [Span(0, 110, table)], [])
        runner.logits(text[110:150], [Span(110, 150, table)], [])  # from a graph
    for at, rows in enumerate([10, 9, 5, 3, 1], start=150):
        spans = [Span(at, at + 1, table) for table in tables[:rows]]
        logits = runner.logits([text[at] for text in texts[:rows]], spans, list(range(rows)))
        assert (logits.cpu() - expected[:rows, at]).abs().max() <= tolerance


def break_a_capture_and_go_on(folder):
    model, pool, backend = on_a_gpu(Path(folder), torch.float32)
    capturer, tokens = CudaCapturer(), tiny.random_tokens(8, 0)

    def reads_on_the_host(token_ids, step):
        step.positions.tolist()
        return plain_pass(model)(token_ids, step)

    backends = (backend, static_backend(backend))
    assert checked_graphs(model, reads_on_the_host, pool, backends, choose_buckets(4, 8), capturer) is None
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.empty_cache()
    logits = ModelRunner(model, pool, backend).logits(tokens, [Span(0, 8, [0])], [7])
    assert (logits.cpu() - tiny.plain_logits(folder, tokens)[7]).abs().max() <= 1e-3


@pytest.mark.gpu
def test_on_a_gpu_eager_steps_go_on_after_a_capture_breaks(tiny_model):
    """A broken capture can leave torch's default CUDA generator unusable. Workers do not use it, but other tests do."""
    result = in_own_process(break_a_capture_and_go_on, str(tiny_model))
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("CUDA GRAPHS FAILED") == 1


@pytest.mark.gpu
@torch.inference_mode()
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt_oss", "qwen3_moe"])
def test_on_a_gpu_no_step_waits_for_the_card_or_compiles(model_type, tmp_path, monkeypatch):
    import triton

    model, pool, backend = on_a_gpu(tiny.save_model(tmp_path, model_type), torch.bfloat16)
    fused, backends = checked_fused_pass(model, pool.device), (backend, static_backend(backend))
    graphs = checked_graphs(model, fused, pool, backends, choose_buckets(4, 64), CudaCapturer())
    compiled = mock.Mock(return_value=None)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", compiled)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for ranges in ([(400, 401)], [(9, 10), (300, 333)], [(0, 1)] * 3):
            spans = [Span(start, end, list(range(60 * i, 60 * i + 60))) for i, (start, end) in enumerate(ranges)]
            token_ids = pool.new_zeros(sum(end - start for start, end in ranges), dtype=torch.int64)
            graphs.hidden(token_ids, spans)
            for forward in (fused, plain_pass(model)):
                forward(token_ids, PagedStep(pool, spans, model.heads, backend))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled.called
