import io
import random

import pytest
import transformers

from kvtier.cache.hit_plan import plan_hit
from kvtier.cache.resume_points import resume_points
from kvtier.core.blocks import Tier
from kvtier.core.groups import STATE, leaf_key, pages_to_resume, window
from kvtier.core.keys import block_keys, pack_tokens
from kvtier_router.text.tokenizing import ModelTokenizer
from kvtier_tools.lint.analysis import analyse
from kvtier_tools.lint.loading import Serving, load_model
from kvtier_tools.lint.log.prompts import read_prompts
from kvtier_tools.lint.report import report_lines
from tests import tiny
from tests.tools.lint.logs import Writer, body, chat_log, jsonl, support_log

BLOCK = 16


def model_of(folder, model_type, **options):
    transformers.AutoConfig.for_model(model_type, **options).save_pretrained(folder)
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": tiny.CHAT_TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.byte_tokenizer(), **special).save_pretrained(folder)
    return load_model(Serving(str(folder)))


def lint(bodies, model, block_size=BLOCK):
    return analyse(io.BytesIO(jsonl(bodies).encode()), model, block_size)


def engines_hits(prompts, groups):
    held, cached_tokens = {}, 0
    for packed in prompts:
        keys, tokens = block_keys(b"r" * 32, packed, BLOCK), len(packed) // 4
        found = {(group, depth): held.get(leaf_key(key, group)) for group in (0, 1) for depth, key in enumerate(keys)}
        spine = [(found[0, depth], 1) for depth in range(len(keys))]
        hit = plan_hit(tokens, BLOCK, spine, (), groups, lambda *page, found=found: found[page])
        pages = [page for point in resume_points(tokens, BLOCK, hit) for page in pages_to_resume(groups, point)]
        pages += [(0, depth) for depth in range(len(keys))]
        held |= {leaf_key(keys[depth], group): Tier.HOST for group, depth in pages}
        cached_tokens += hit.tokens
    return cached_tokens


@pytest.mark.parametrize("language", ["en", "zh"])
async def test_a_recurrent_model_hits_what_an_engine_would(tmp_path, language):
    model = model_of(tmp_path, "qwen3_next")
    bodies = [*support_log(["chunk_order"], language, tools=0), *chat_log(language, "openai")]
    tokenizer, chats = ModelTokenizer.of(model._files), read_prompts(io.BytesIO(jsonl(bodies).encode()))
    prompts = [(await tokenizer.encode(b"", chat.content, [], 10**6)).packed for chat in chats]
    report = lint(bodies, model)
    assert report.cached_tokens == engines_hits(prompts, (STATE,))
    assert report.cached_tokens + report.no_snapshot_tokens == engines_hits(prompts, ()) > report.cached_tokens


@pytest.mark.parametrize(("shared", "own", "cached_tokens"), [(70, 40, 2 * 64), (1000, 240, 992)])
def test_a_prefix_within_the_first_window_hits_at_its_second_use_and_others_at_their_third(
    tmp_path, shared, own, cached_tokens
):
    start = random.Random(0).choices(range(250), k=shared)
    prompts = [start + [250 + number] * own for number in range(3)]
    report = lint([{"prompt": prompt} for prompt in prompts], model_of(tmp_path, "gpt_oss"))
    assert report.cached_tokens == engines_hits(map(pack_tokens, prompts), (window(128, BLOCK),)) == cached_tokens


def test_a_breakpoint_lets_the_second_use_hit_and_lint_advises_one(tmp_path):
    model, writer = model_of(tmp_path, "qwen3_next"), Writer("en", 0)
    system = writer.lines(10)
    plain = [body("anthropic", system, [f"{number} {writer.lines(2)}"]) for number in range(2)]
    marked = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    without, with_one = lint(plain, model), lint([each | {"system": marked} for each in plain], model)
    assert without.cached_tokens == 0 and "cache_control breakpoint" in "\n".join(report_lines(without))
    assert with_one.cached_tokens == len(f"_system\n{system}") // BLOCK * BLOCK


def test_the_block_size_of_a_recurrent_model_is_vllms_and_called_a_guess(tmp_path):
    report = lint([{"prompt": "Hi"}], model_of(tmp_path, "qwen3_next"), None)
    assert report.block_size == 544 and "is a guess" in report.notes[0]


def test_the_points_of_short_prompts_are_bounded_too_and_a_note_says_so(tmp_path, monkeypatch):
    model, prompts = model_of(tmp_path, "qwen3_next"), [{"prompt": [number] * (BLOCK + 1)} for number in range(5)]
    assert lint(prompts + prompts[:1], model).cached_tokens == BLOCK
    monkeypatch.setattr("kvtier_tools.lint.snapshots.MAX_POINTS", 4)
    report = lint(prompts + prompts[:1], model)
    assert report.cached_tokens == 0
    assert any("A snapshot or window counts as lost" in note for note in report.notes)
