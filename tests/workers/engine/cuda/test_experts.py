from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kvtier.core.sampling import Sampling
from kvtier_workers.engine.architectures import expert_modules
from kvtier_workers.engine.cuda.expert_choice import use_checked_kernel
from tests import tiny
from tests.workers.fake_gpu import MaskedAttention, compiling_for, in_interpreter, load_unpacked, needs_triton
from tests.workers.real_engine import RealEngine

pytestmark = needs_triton
KERNEL = "kvtier_workers.engine.cuda.expert_kernel.triton_experts"


def any_routing_matches_transformers(root):
    from kvtier_workers.engine.cuda.expert_kernel import triton_experts

    assert use_checked_kernel(load_unpacked(tiny.save_model(Path(root, "a"), "mixtral"), torch.float16).network)
    folder = tiny.save_model(Path(root, "b"), "qwen3_moe", hidden_size=136)
    module, shares = expert_modules(load_unpacked(folder).network)[0], torch.rand(65, 3)
    for experts in ([5], [0, 5, 2]):  # the others get no token
        for tokens in (1, 17, 65):
            x, chosen = torch.randn(tokens, 136), torch.tensor([experts] * tokens)
            x[1:2] = torch.nan  # it must stay in its own row
            arguments = (x, chosen, shares[:tokens, : len(experts)])
            found = triton_experts(module, *arguments)
            torch.testing.assert_close(found, module(*arguments), atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.triton
def test_the_kernel_matches_transformers_in_the_interpreter(tmp_path):
    result = in_interpreter(any_routing_matches_transformers, str(tmp_path))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("kernel", [lambda _, x, *__: x, mock.Mock(side_effect=RuntimeError("no C compiler"))])
def test_a_kernel_that_fails_its_check_leaves_a_right_engine_without_graphs(kernel, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(KERNEL, kernel)
    monkeypatch.setattr("kvtier_workers.engine.setup.choose_experts", lambda network, _: use_checked_kernel(network))
    monkeypatch.setattr("kvtier_workers.engine.setup.static_backend", lambda _: MaskedAttention)
    folder, prompt = tiny.save_model(tmp_path / "model", "mixtral"), tiny.random_tokens(30, 0)
    engine = RealEngine(folder, tmp_path)
    request_id = engine.submit(prompt, Sampling(max_tokens=3, temperature=0, ignore_eos=True))
    engine.settle()
    assert engine.answers[request_id] == tiny.plain_greedy(folder, prompt, 3)
    assert "CUDA graphs: off" in engine.loaded.cache.description
    assert [record.getMessage()[:17] for record in caplog.records] == ["THE EXPERT KERNEL"]


@pytest.mark.parametrize(
    ("capability", "dtype", "experts", "is_transposed"),
    [(90, torch.bfloat16, 128, False), (80, torch.bfloat16, 32, True), (90, torch.float32, 8, False)],
)
def test_the_kernel_compiles_and_fits_shared_memory(capability, dtype, experts, is_transposed, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    from kvtier_workers.engine.cuda.expert_kernel import _product, fewest_wide_pairs

    weight, bias = torch.empty(experts, 2880, 2880, dtype=dtype), torch.empty(experts, 2880, dtype=dtype)  # untouched
    module = SimpleNamespace(down=weight, down_bias=bias, has_bias=is_transposed, is_transposed=is_transposed)
    with compiling_for(capability) as kernels:
        for pairs in (1, fewest_wide_pairs(experts)):
            order, bounds = torch.arange(pairs), torch.zeros(experts + 1, dtype=torch.int32)
            _product(module, "down", weight.new_empty(pairs, 2880), order, bounds)
    assert len(kernels) == 2
    for kernel in kernels.values():
        assert kernel.metadata.shared <= 99 * 1024  # the least of any card since compute capability 8
        assert "cp.async.cg" in kernel.asm["ptx"]  # weights are loaded in vectors, ahead of their use
        assert dtype == torch.float32 or "mma" in kernel.asm["ptx"]
