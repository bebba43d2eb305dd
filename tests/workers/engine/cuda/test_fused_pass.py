from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvtier_workers.attention import choice
from kvtier_workers.attention.batch import KvLayout, Span
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.attention.plugin import PagedStep
from kvtier_workers.attention.upload import upload, upload_into
from kvtier_workers.engine.cuda.expert_choice import use_checked_kernel, worst_expert_error
from kvtier_workers.engine.cuda.pass_choice import checked_fused_pass, plain_pass, worst_kernel_error
from kvtier_workers.engine.cuda.static_steps import StaticSteps, choose_buckets
from tests import tiny
from tests.workers.engine.model.test_models import MODELS
from tests.workers.fake_gpu import compiling_for, in_interpreter, load_unpacked, needs_triton, uncaptured

CPU = torch.device("cpu")
ODD = {"hidden_size": 72, "num_attention_heads": 6, "head_dim": 20, "intermediate_size": 1100}
CASES = {name: case for name, case in MODELS.items() if case[0] not in ("gpt2", "phi")} | {
    "no powers of two": ("qwen3", ODD)
}


def with_random_norms(model):
    torch.manual_seed(0)
    for name, parameter in model.network.named_parameters():
        if name.endswith("norm.weight"):
            parameter.uniform_(0.5, 1.5)
    return model


@torch.inference_mode()
def two_steps(model, forward):
    """The hidden states, and the pool."""
    pool, hidden = torch.zeros(6, *model.layout.block_shape), []
    for spans in ([Span(0, 22, [4, 0, 2])], [Span(22, 23, [4, 0, 2]), Span(0, 3, [5])]):
        step = PagedStep(pool, spans, model.heads, gathered_attention)
        hidden.append(forward(torch.tensor(tiny.random_tokens(len(step.positions), 0)), step))
    return torch.cat(hidden), pool


def every_model_matches_transformers(root):
    for index, (name, (model_type, options)) in enumerate(CASES.items()):
        model = with_random_norms(load_unpacked(tiny.save_model(Path(root, str(index)), model_type, **options)))
        expected = two_steps(model, plain_pass(model))
        from kvtier_workers.engine.cuda.fused_pass import FusedPass

        assert model_type not in ("gemma3_text", "phi3") or worst_kernel_error(model, CPU) <= 1e-4, name
        for forward in (FusedPass(model.network), plain_pass(model)):  # the second now runs on joined weights
            torch.testing.assert_close(two_steps(model, forward), expected, atol=1e-4, rtol=0, msg=name)


def the_check_passes_right_kernels_and_no_others(root):
    from kvtier_workers.engine.cuda import fused_kernels

    folder = tiny.save_model(Path(root), "qwen3")
    assert checked_fused_pass(with_random_norms(load_unpacked(folder, torch.float16)), CPU)
    model, rotate = with_random_norms(load_unpacked(folder)), fused_kernels.rotate_and_store
    assert checked_fused_pass(model, CPU)
    for name, wrong in [
        ("gated", lambda both, _: both.chunk(2, 1)[1]),
        ("add_and_norm", lambda x, update, weight, _: torch.nn.functional.rms_norm(x + update, weight.shape, weight)),
        ("rotate_and_store", lambda qkv, angles, norms, step, layer: rotate(qkv, angles, norms, step, 0)),
        ("rotate_and_store", mock.Mock(side_effect=RuntimeError("no C compiler"))),
    ]:
        with mock.patch.object(fused_kernels, name, wrong):
            assert checked_fused_pass(model, CPU) is None, name


@needs_triton
@pytest.mark.parametrize(
    ("case", "errors"), [(every_model_matches_transformers, 0), (the_check_passes_right_kernels_and_no_others, 4)]
)
@pytest.mark.triton
def test_the_fused_pass_in_the_interpreter(case, errors, tmp_path):
    result = in_interpreter(case, str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("THE FUSED KERNELS FAILED THEIR CHECK") == errors


@pytest.mark.parametrize(("model_type", "options"), [("gpt2", {}), ("phi", {}), ("llama", {"hidden_act": "gelu"})])
def test_other_models_keep_transformers_pass_without_complaint(model_type, options, tmp_path, caplog):
    assert checked_fused_pass(load_unpacked(tiny.save_model(tmp_path, model_type, **options)), CPU) is None
    assert not caplog.records


@needs_triton
def test_joining_weights_takes_no_more_memory(tiny_model):
    from kvtier_workers.engine.cuda.fused_pass import FusedPass

    network = load_unpacked(tiny_model).network
    fused = FusedPass(network)
    keys = network.base_model.layers[0].self_attn.k_proj.weight
    assert keys.untyped_storage().data_ptr() == fused._layers[0]._qkv._weight.data_ptr()


class Counting(TorchDispatchMode):
    """Counts the operators that would launch a kernel."""

    launches = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.launches += not (operator.is_view or "empty" in str(operator))
        return operator(*args, **(kwargs or {}))


@needs_triton
def test_a_layer_of_a_decode_step_is_ten_kernels(tmp_path):
    import triton

    from kvtier_workers.attention.triton_kernel import triton_attention
    from kvtier_workers.engine.cuda.fused_pass import FusedPass

    def launches(layers, make_pass):
        model = load_unpacked(tiny.save_model(tmp_path / str(layers), num_hidden_layers=layers))
        step = PagedStep(torch.empty(1, *model.layout.block_shape), [Span(400, 401, [0] * 51)], 4, triton_attention)
        forward, token_ids = make_pass(model), torch.zeros(1, dtype=torch.int64)
        with mock.patch.object(triton.JITFunction, "run") as run, torch.no_grad(), Counting() as counting:
            forward(token_ids, step)
        return counting.launches + run.call_count

    fused, plain = (launches(2, make) - launches(1, make) for make in (lambda m: FusedPass(m.network), plain_pass))
    assert fused == 10
    assert plain > 3 * fused


def unchecked(*arguments):
    """Kernels that are only compiled give no results to compare."""
    worst_expert_error(*arguments)
    return 0


@needs_triton
@pytest.mark.parametrize(
    ("capability", "model_type", "count"), [(80, "llama", 6), (90, "qwen3", 6), (90, "gpt_oss", 10)]
)
@torch.inference_mode()
def test_no_step_compiles_a_kernel_that_the_checks_at_start_have_not(
    capability, model_type, count, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "compiled"))
    from kvtier_workers.attention.triton_kernel import StaticTritonAttention, triton_attention
    from kvtier_workers.engine.cuda.fused_pass import FusedPass

    model = load_unpacked(tiny.save_model(tmp_path, model_type, num_hidden_layers=17, head_dim=32), torch.bfloat16)
    pool = torch.zeros(64, *model.layout.block_shape, dtype=torch.bfloat16)
    with compiling_for(capability) as kernels:
        choice.checked_kernel(model.layout, model.heads, CPU, has_sinks=model.has_sinks)
        with mock.patch("kvtier_workers.engine.cuda.expert_choice.worst_expert_error", unchecked):
            use_checked_kernel(model.network)
        worst_kernel_error(model, CPU)
        at_start = set(kernels)
        assert len(at_start) == count
        for forward in (FusedPass(model.network), plain_pass(model)):
            static = StaticSteps(model, forward, pool, StaticTritonAttention, choose_buckets(3, 33), uncaptured)
            for ranges in ([(0, 1)], [(500, 501)] * 3, [(300, 301), (400, 416)], [(0, 16)], [(1, 2), (479, 511)]):
                spans = [Span(start, end, list(range(-(-end // 8)))) for start, end in ranges]
                token_ids = torch.zeros(sum(end - start for start, end in ranges), dtype=torch.int64)
                forward(token_ids, PagedStep(pool, spans, model.heads, triton_attention))
                static.hidden(token_ids, spans)
    assert set(kernels) == at_start


def store_beyond_32_bit_offsets(device=CPU):
    from kvtier_workers.engine.cuda.fused_kernels import rotate_and_store

    layout = KvLayout(2, 1, 32, 64, torch.float16)
    slot = 2**32 // layout.block_bytes + 1
    pool = torch.empty(slot + 1, *layout.block_shape, dtype=layout.dtype, device=device)  # barely touched
    qkv, angles = torch.randn(1, 3 * 64).to(pool), (pool.new_ones(1, 64), pool.new_zeros(1, 64))
    rotate_and_store(qkv, angles, None, PagedStep(pool, [Span(5, 6, [slot])], 1, gathered_attention), 1)
    assert torch.equal(pool[slot, 1, :, 0, 5].flatten(), qkv[0, 64:])


@needs_triton
def test_keys_and_values_are_stored_beyond_32_bit_offsets():
    result = in_interpreter(store_beyond_32_bit_offsets)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
def test_on_a_gpu_keys_and_values_are_stored_beyond_32_bit_offsets():
    store_beyond_32_bit_offsets(torch.device("cuda"))
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_on_a_gpu_uploads_behind_a_busy_card_keep_their_own_values():
    device, array = torch.device("cuda"), np.zeros(100, np.int64)
    target, seen = torch.zeros(100, dtype=torch.int64, device=device), []
    torch.cuda._sleep(200_000_000)
    for value in range(4):
        array[:] = value
        upload_into(target, array)
        seen += [target.clone(), upload(array, device)]
    assert torch.stack(seen).tolist() == [[value] * 100 for value in range(4) for _ in range(2)]
