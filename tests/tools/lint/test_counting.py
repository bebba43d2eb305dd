import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from kvtier.core.keys import Key, block_keys, reusable_blocks
from kvtier.v1.worker_pb2 import GetTokenizerResponse
from kvtier_router.text.tokenizing import ModelTokenizer
from kvtier_tools.lint import model
from kvtier_tools.lint.analysis import analyse
from kvtier_tools.lint.log.prompts import read_prompts
from kvtier_tools.lint.model import Model
from kvtier_tools.lint.prefixes import Prefixes
from tests import tiny
from tests.tools.lint.logs import Writer, body, chat_log, jsonl, support_log

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.fixture(scope="module")
def tokenizer_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": list(SPECIAL.values())}
    trainer = trainers.BpeTrainer(vocab_size=600, show_progress=False, **options)
    tokenizer.train_from_iterator([Writer(language, 0).lines(200) for language in ("en", "zh")], trainer)
    return tokenizer.to_str()


def lint(log, tokenizer_json, template=tiny.CHAT_TEMPLATE, block_size=16, **options):
    files = GetTokenizerResponse(tokenizer_json=tokenizer_json, chat_template=template, special_tokens=SPECIAL)
    return analyse(io.BytesIO(log), Model("test", files, context_tokens=10**6, **options), block_size)


@pytest.mark.parametrize("language", ["en", "zh"])
@pytest.mark.parametrize("block_size", [1, 16])
async def test_tokens_and_hits_are_those_of_the_routers_tokenizer_and_keys(tokenizer_json, language, block_size):
    bodies = [*support_log(["key_order", "chunk_order"], language, tools=0), *chat_log(language, "anthropic")]
    log = jsonl([*bodies, bodies[0], {"prompt": "plain text " * 40}, {"prompt": "plain text " * 50}]).encode()
    router, seen, tokens, cached = ModelTokenizer(tokenizer_json, tiny.CHAT_TEMPLATE, SPECIAL), set(), 0, 0
    for prompt in read_prompts(io.BytesIO(log)):
        packed = (await router.encode(b"", prompt.content, [], 10**6)).packed
        keys = block_keys(Key(b""), packed, block_size)
        tokens += len(packed) // 4
        cached += block_size * len(seen.intersection(keys[: reusable_blocks(len(packed) // 4, block_size)]))
        seen.update(keys)
    report = lint(log, tokenizer_json, block_size=block_size)
    assert report.prompt_tokens == tokens
    assert report.cached_tokens == pytest.approx(cached, abs=0.002 * tokens)


def test_sampled_counts_are_close_and_declared_and_an_exact_model_has_none(tokenizer_json, monkeypatch):
    writers = [Writer("en", 1), Writer("zh", 1)] * 100
    system = writers[0].lines(20)
    log = jsonl(body("openai", system, [write.lines(20)]) for write in writers).encode()
    monkeypatch.setattr(model, "EXACT_TOKENS", 0)
    exact, sampled = lint(log, tokenizer_json, exact=True), lint(log, tokenizer_json)
    assert sampled.prompt_tokens == pytest.approx(exact.prompt_tokens, rel=0.02)
    assert sampled.hit_rate == pytest.approx(exact.hit_rate, abs=0.01)
    assert exact.notes == [] and "estimated from a sample" in sampled.notes[0]


@pytest.mark.parametrize(
    ("template", "substitutes"),
    [
        (tiny.CHAT_TEMPLATE, ["tools_as_json"]),
        ("", ["chatml"]),
        ("{{ messages[0].content }}{{ tools | tojson }}{{ messages[1:] | tojson }}", []),
    ],
)
def test_shuffled_tools_are_found_whatever_the_template_does_with_them(tokenizer_json, template, substitutes):
    report = lint(jsonl(support_log(["tool_order"])).encode(), tokenizer_json, template)
    assert [finding.kind for finding in report.findings] == ["tool_order"]
    assert [each.kind for each in report.substitutes] == substitutes


def shared(first, second):
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


@given(st.lists(st.lists(st.sampled_from([b"a" * 512, b"a", b"b" * 1023, b"c"]), max_size=6).map(b"".join)))
def test_a_match_is_the_longest_beginning_shared_with_any_earlier_text(texts):
    prefixes = Prefixes()
    for number, text in enumerate(texts):
        longest = max((shared(text, earlier) for earlier in texts[:number]), default=0)
        assert prefixes.match("cache", text) == longest
        prefixes.add("cache", text)


def test_a_full_memory_forgets_only_what_was_not_used():
    prefixes = Prefixes(generation_bytes=10_000)
    prefixes.add("cache", b"once")
    for number in range(50):
        prefixes.add("cache", b"often")
        prefixes.add("cache", b"%d" % number * 500)
    assert (prefixes.match("cache", b"often"), prefixes.match("cache", b"once"), prefixes.forgot) == (5, 1, True)
