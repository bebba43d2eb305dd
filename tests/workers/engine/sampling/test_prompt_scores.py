import pytest
import torch

from kvtier.core.sampling import Sampling
from kvtier.v1.worker_pb2 import WorkerGenerateResponse
from kvtier_workers.attention.gathered import gathered_attention
from kvtier_workers.engine.cuda.pass_choice import plain_pass
from kvtier_workers.engine.cuda.static_steps import StaticSteps, choose_buckets
from kvtier_workers.engine.runner import ModelRunner
from kvtier_workers.engine.sampling import prompt_scores
from tests import tiny
from tests.adapters import peft_logits, save_adapter
from tests.workers.fake_gpu import MaskedAttention, load_unpacked, recorded
from tests.workers.real_engine import RealEngine
from tests.workers.sampling_checks import assert_scores


def scoring(top=2, max_tokens=1):
    return Sampling(max_tokens, logprobs=top, prompt_logprobs=True, ignore_eos=True)


def scores(rig, request):
    return WorkerGenerateResponse.FromString(rig.first[request].prompt_logprobs).prompt_logprobs


def test_prompts_of_any_length_are_scored_in_one_batch_and_only_write_to_the_cache(tiny_model, tmp_path):
    rig = RealEngine(tiny_model, tmp_path)
    prompts = [tiny.random_tokens(length, seed=1) for length in (tiny.CONTEXT_TOKENS, 1, 2, 25, 49)]
    for _ in range(2):
        requests = [rig.submit(prompt, scoring(top, max_tokens=3)) for top, prompt in enumerate(prompts)]
        plain = rig.submit([3, 4], Sampling(9, ignore_eos=True))
        rig.settle()
        for top, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            assert_scores(scores(rig, request), tiny.plain_logits(tiny_model, prompt), prompt, top)
            assert not any(rig.first[request].report.cached.values())
        assert (rig.answers[plain], list(scores(rig, plain))) == (tiny.plain_greedy(tiny_model, [3, 4], 9), [])
    later = rig.submit(prompts[-1], Sampling(1))
    rig.settle()
    assert sum(rig.first[later].report.cached.values()) == 48


@pytest.mark.parametrize("graphs", [False, True])
def test_a_prompt_that_is_preempted_halfway_has_each_token_scored_once(tiny_model, tmp_path, graphs):
    rig = RealEngine(tiny_model, tmp_path, device_tokens=128)
    if graphs:
        model = load_unpacked(tiny_model)
        pool = torch.zeros(16, *model.layout.block_shape)
        static = StaticSteps(model, plain_pass(model), pool, MaskedAttention, choose_buckets(2, 16), recorded)
        rig.setup.runner = ModelRunner(model, pool, gathered_attention, static)
    prompt = tiny.random_tokens(118, seed=2)
    rig.submit([1] * 6, Sampling(8, ignore_eos=True))
    request = rig.submit(prompt, scoring())
    rig.settle_ahead() if graphs else rig.settle()
    assert rig.engine.scheduler.preemptions and bool(rig.launched_ahead) == graphs
    assert_scores(scores(rig, request), tiny.plain_logits(tiny_model, prompt), prompt, 2)


def test_each_prompt_is_scored_under_its_own_adapter_a_few_rows_at_a_time(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_scores, "ROWS_AT_ONCE", 5)
    adapter = save_adapter(tiny_model, tmp_path / "adapter", target_modules=["lm_head", "o_proj"])
    rig, prompt, rows = RealEngine(tiny_model, tmp_path, adapters={"a": str(adapter)}), tiny.random_tokens(17, 3), []
    rig.setup._model.network.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    base, adapted = rig.submit(prompt, scoring()), rig.submit(prompt, scoring(), "a")
    rig.settle()
    assert_scores(scores(rig, base), tiny.plain_logits(tiny_model, prompt), prompt, 2)
    assert_scores(scores(rig, adapted), peft_logits(tiny_model, adapter, prompt), prompt, 2)
    assert max(rows) == 5
