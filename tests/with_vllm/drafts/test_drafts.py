"""Speculative decoding under vLLM's real scheduler. Every byte is checked, the draft's too."""

import json
import random
import shutil

import pytest
from vllm.config import VllmConfig

from kvtier.core.errors import SetupError
from tests import tiny
from tests.with_vllm.drafts.drafting import DraftRanks
from tests.with_vllm.layers import BLOCK, FULL, HYBRIDS, PLAIN
from tests.with_vllm.test_standalone import PROMPT

pytestmark = pytest.mark.skipif(
    "num_hash_lookahead_tokens" not in VllmConfig.__dataclass_fields__,
    reason="vLLM 0.32's own cache reuses a draft's KV whatever the next token was",
)

LAYERS = {"plain": PLAIN, "window": HYBRIDS["window"], "recurrent": HYBRIDS["recurrent"][1:]}
all_kinds = pytest.mark.parametrize("kind", LAYERS)


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    return [tiny.save_model(folder / str(seed), num_hidden_layers=1, seed=seed) for seed in (1, 2)]


@pytest.fixture
def drafting(standalone, drafts):
    def start(kind="plain", method="eagle", draft=0, tiers=None, slots=200, is_late=False, **arguments):
        ranks = {"kind": DraftRanks, "layers": [*LAYERS[kind], FULL], "lookahead": int(method != "draft_model")}
        ranks["is_late"] = is_late
        speculative = {"method": method, "num_speculative_tokens": 2}
        speculative |= {} if method == "mtp" else {"model": str(drafts[draft])}
        tiers = {"host_cache": "64MiB"} | (tiers or {})
        return standalone(tiers=tiers, ranks=ranks, slots=slots, speculative_config=speculative, **arguments)

    start.stop = standalone.stop
    return start


@all_kinds
def test_a_prompt_and_its_answer_are_hit_in_the_host_and_after_a_restart(drafting, kind):
    rig = drafting(kind)
    call = rig.add(PROMPT, new_tokens=3 * BLOCK + 9)
    rig.settle()
    next_turn = PROMPT + call.tokens + [1]
    for prompt, blocks in ((PROMPT, 6), (next_turn, 9)):
        rig.reset_device()
        assert rig.run(prompt) == blocks * BLOCK
    rig = drafting(kind)
    assert [rig.run(PROMPT), rig.run(next_turn)] == [6 * BLOCK, 9 * BLOCK]


@all_kinds
def test_the_third_use_of_a_prefix_hits_each_block_whose_next_token_it_has_too(drafting, kind):
    rig = drafting(kind)
    for length in range(4 * BLOCK - 1, 5 * BLOCK + 1):
        prefix, hits = tiny.random_tokens(length, seed=100 + length), []
        for use in range(3):
            hits.append(rig.run([*prefix, use, *tiny.random_tokens(2 * BLOCK + 7, seed=use)], new_tokens=1))
            rig.reset_device()
        assert (hits[0], hits[2]) == (0, (length - 1) // BLOCK * BLOCK)
    prompt = PROMPT[: 6 * BLOCK]  # the token after its last block is its answer's first
    call = rig.add(prompt, new_tokens=5)
    rig.reset_device()
    assert rig.run(prompt + call.tokens) == 6 * BLOCK
    rig.reset_device()
    assert rig.run(prompt) == 5 * BLOCK


def test_other_weights_of_the_draft_hit_nothing(drafting):
    drafting().run(PROMPT)
    assert drafting(draft=1).run(PROMPT) == 0


def test_a_draft_model_of_its_own_reads_no_token_ahead(drafting):
    rig = drafting(method="draft_model")
    rig.run(PROMPT)
    rig.reset_device()
    assert rig.run([*PROMPT[: 4 * BLOCK], PROMPT[4 * BLOCK] ^ 1]) == 4 * BLOCK


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_no_state_is_saved_before_every_stage_knows_which_drafts_were_accepted(drafting, method):
    rig, hits = drafting("recurrent", method, is_late=True), set()
    for seed in range(12):
        prompt = tiny.random_tokens(2 * BLOCK - 3, seed)
        call = rig.add(prompt, new_tokens=4 + seed % 4)
        rig.reset_device()
        hits.add(rig.run([*prompt, *call.tokens, 1], new_tokens=1))
    assert 2 * BLOCK in hits


def test_mtp_is_stored_with_the_model_that_it_is_part_of(drafting, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "mimo")
    config = json.loads((model / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (model / "config.json").write_text(json.dumps(config))
    drafting(method="mtp", model=model).run(PROMPT)
    assert drafting(method="mtp", model=model).run([*PROMPT[: 4 * BLOCK], PROMPT[4 * BLOCK] ^ 1]) == 3 * BLOCK


def test_a_method_that_we_do_not_know_is_refused(standalone):
    speculative = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    speculative["draft_model_config"] = {"hf_config": {"eagle_aux_hidden_state_layer_ids": [1]}}
    with pytest.raises(SetupError, match="speculative method 'extract_hidden_states'"):
        standalone(speculative_config=speculative)


def test_after_a_failed_load_of_the_drafts_kv_the_rest_is_computed(drafting, tmp_path):
    rig = drafting(tiers={"disk_compression": "off"})
    rig.run(PROMPT)
    written = bytes((byte + 7 * len(PLAIN)) % 256 for byte in rig.calls["0"].states[2 * BLOCK + 5])
    drafting.stop()
    for file in (tmp_path / "data").rglob("data.mdb"):
        file.write_bytes(file.read_bytes().replace(written, bytes(16)))
    assert drafting().run(PROMPT) == 2 * BLOCK


@pytest.mark.parametrize(("kind", "overlap"), [("plain", False), ("window", True), ("recurrent", True)])
def test_random_traffic_with_rejections_preemptions_and_aborts_never_sees_a_wrong_byte(drafting, kind, overlap):
    slots = {"plain": 20, "window": 30, "recurrent": 36}[kind]
    partial_blocks = {"prefix_match_unit": 4} if kind == "recurrent" else {}
    rig = drafting(kind, slots=slots, tiers={"host_cache": "512tokens"}, async_scheduling=overlap, **partial_blocks)
    chance, documents = random.Random(kind), [tiny.random_tokens(130, number) for number in range(3)]
    calls, prompts, rig.late_share = [], [], 0.3
    for number in range(60):
        prompt = chance.choice(documents)[: chance.choice([48, 85, 128])] + [number] * chance.choice([0, 1, 9, 16])
        if calls and chance.random() < 0.3 and len(prompts[-1]) < 120:
            prompt = prompts[-1] + calls[-1].tokens + [number]
        prompts.append(prompt)
        calls.append(rig.add(prompt, new_tokens=chance.randrange(1, 70)))
        for _ in range(chance.randrange(12)):
            rig.step()
        if chance.random() < 0.25:
            rig.core.abort_requests([chance.choice(calls[-4:]).request.request_id])
    rig.settle()
    assert all(call.done for call in calls) and any(call.request.num_preemptions for call in calls)
    assert rig.core.model_executor.rejected
    assert sum(call.first_start or 0 for call in calls) > sum(call.prompt_tokens for call in calls) / 4
