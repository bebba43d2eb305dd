import asyncio
import random
import subprocess
import sys
import threading

import pytest
import transformers
from grpc import StatusCode

from kvtier.core.keys import unpack_tokens
from kvtier.runtime.refusal import Refusal
from kvtier_router.request import AfterTool, Chat, ContextOverflow, InMessage
from kvtier_router.text import tokenizing
from kvtier_router.text.tokenizing import ModelTokenizer
from tests import tiny
from tests.router.text.tokenizer_kinds import KINDS, make_tokenizer, tricky_text

CONTEXT_TOKENS = 1_000_000
SPECIALS = {"bos_token": "<s>", "eos_token": "</s>"}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}{% if not loop.first %} {% endif %}"
    "{{ bos_token + m.role }}\n{{ m.thinking }}{{ m.name }}"
    "{% generation %}{{ m.content | trim }}{% endgeneration %}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": name, "description": f"Does {name}."}} for name in ("add", "mul")]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def user(content):
    return {"role": "user", "content": content}


def byte_model(template=TEMPLATE):
    return ModelTokenizer(tiny.byte_tokenizer().to_str(), template, SPECIALS)


async def ids(model, prompt, owner=b"a", **options):
    return unpack_tokens((await model.encode(owner, prompt, [], CONTEXT_TOKENS, **options)).packed)


@pytest.fixture
def short_parts(monkeypatch):
    for name, chars in {"_SPAN_CHARS": 60, "_PIECE_CHARS": 8, "_SLICE_CHARS": 200}.items():
        monkeypatch.setattr(tokenizing, name, chars)


@pytest.fixture
def tokenized(monkeypatch):
    """Every text that reaches the real tokenizer, which for more than a little must happen off the event loop."""
    texts, real = [], ModelTokenizer._tokenize

    def record(self, batch, **options):
        assert threading.current_thread() is not threading.main_thread() or sum(map(len, batch)) <= 1024
        texts.extend(batch)
        return real(self, batch, **options)

    monkeypatch.setattr(ModelTokenizer, "_tokenize", record)
    return texts


@pytest.mark.usefixtures("short_parts")
@pytest.mark.parametrize("kind", KINDS)
async def test_a_text_whose_end_changes_gets_the_ids_of_tokenizing_afresh(kind):
    for seed in range(12):
        rng = random.Random(seed)
        afresh = make_tokenizer(kind, rng, ["$A", "<s> $A", "<s> $A </s>", "$A </s> $A"][seed % 4])
        model = ModelTokenizer(afresh.to_str(), "", {}, rng.choice([10_000, 10_000_000]))
        text = ""
        for _ in range(8):
            text = text[: max(0, len(text) - rng.randrange(20))] + tricky_text(rng, rng.randint(1, 60))
            assert await ids(model, text) == afresh.encode(text).ids, (seed, text)


@pytest.mark.usefixtures("short_parts")
@pytest.mark.parametrize("kind", KINDS)
async def test_every_turn_of_a_chat_gets_the_ids_that_transformers_gives(kind):
    for seed in range(6):
        rng = random.Random(seed)
        afresh = transformers.PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(kind, rng), **SPECIALS)
        model = ModelTokenizer(afresh.backend_tokenizer.to_str(), TEMPLATE, SPECIALS)
        messages, tools = [], TOOLS[: seed % 3]
        for _ in range(8):
            extra = rng.choice([{}] * 6 + [{"tool_calls": [CALL]}, {"name": None}, {"reasoning_content": "hm"}])
            message = {"role": rng.choice(["user", "assistant", "tool"]), "content": tricky_text(rng, 40) + "."}
            messages = [*messages, message | extra]
            going_on = rng.random() < 0.2
            expected = afresh.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=TEMPLATE,
                add_generation_prompt=not going_on,
                continue_final_message=going_on,
            )["input_ids"]
            assert await ids(model, Chat(messages, tools, going_on), special_tokens=True) == expected, (seed, messages)


@pytest.mark.parametrize("new_message", [True, False])
async def test_a_later_turn_tokenizes_little_more_than_its_new_text(tokenized, new_message):
    model, old, new = byte_model(), " ".join(f"w{number}" for number in range(9000)), " and more" * 22
    await ids(model, Chat([user(old)]))
    tokenized.clear()
    await ids(model, Chat([user(old), user(new)] if new_message else [user(old + new)]))
    assert len(new) <= len("".join(tokenized)) < 500


async def test_only_a_short_prompt_with_little_new_text_is_spared_the_thread(monkeypatch):
    steps, run_steps = [], tokenizing.run_steps
    monkeypatch.setattr(tokenizing, "run_steps", lambda *work: steps.append(work) or run_steps(*work))
    model, old = byte_model(), " ".join(f"w{number}" for number in range(3000))

    async def takes_a_thread(*arguments):
        steps.clear()
        await ids(model, Chat(*arguments))
        return bool(steps)

    assert await takes_a_thread([user(old)])
    assert not await takes_a_thread([user(old), user("a question")])
    assert await takes_a_thread([user(old), user(old[::-1][:2000])])
    assert await takes_a_thread([user("a")], TOOLS)
    assert await takes_a_thread([user("a </s>")])
    assert not await takes_a_thread([user("a <b> < c")])
    assert await takes_a_thread([user("a") | {"tool_calls": [CALL]}])
    for _ in range(2):  # cached or not
        assert await takes_a_thread([user(old * 5)])
        assert await takes_a_thread([user("")] * 65)


@pytest.mark.parametrize(("first", "second"), [(b"a", b"b"), (b"a", b""), (b"", b"")])
async def test_another_owner_or_none_does_all_the_work_again(tokenized, first, second):
    model, text = byte_model(), " ".join(map(str, range(3000)))
    await ids(model, text, first)
    tokenized.clear()
    await ids(model, text, second)
    assert "".join(tokenized) == text


async def test_a_tenant_with_a_new_owner_for_every_prompt_pushes_out_only_itself(tokenized):
    model, text = ModelTokenizer(tiny.byte_tokenizer().to_str(), "", {}, 100_000), " ".join(map(str, range(800)))
    await model.encode(b"quiet", text, [], CONTEXT_TOKENS, "quiet")
    for number in range(60):
        await model.encode(bytes([number]), text[:500], [], CONTEXT_TOKENS, "flood")
    tokenized.clear()
    await model.encode(b"quiet", text, [], CONTEXT_TOKENS, "quiet")
    assert tokenized == []


@pytest.mark.usefixtures("short_parts")
async def test_cancelling_ends_the_work(tokenized):
    model, text = byte_model(), " ".join(map(str, range(30_000)))
    task = asyncio.create_task(ids(model, text))
    await asyncio.sleep(0)
    task.cancel()
    await ids(model, text, b"b")
    assert len(text) <= len("".join(tokenized)) < len(text) + 400


@pytest.mark.parametrize("context_tokens", [100, 50_000])
async def test_a_prompt_far_past_the_context_is_refused_before_its_end(tokenized, context_tokens):
    text = " ".join(map(str, range(30_000)))
    with pytest.raises(ContextOverflow, match=f"at least .* is {context_tokens}$") as caught:
        await byte_model().encode(b"a", text, [], context_tokens)
    assert context_tokens < caught.value.prompt_tokens <= len(text)
    assert len("".join(tokenized)) < len(text) / 2


@pytest.mark.usefixtures("short_parts")
@pytest.mark.parametrize(
    ("position", "ending"),
    [
        (AfterTool(0), b'Does add."'),
        (AfterTool(1), b'Does mul."'),
        (InMessage(0), b"two three"),
        (InMessage(0, 7), "ône two".encode()),
        (InMessage(1), b'{"a": 1'),
        (InMessage(2, 0), b"tool\n"),
        (InMessage(2, 2), b"ab"),
    ],
)
async def test_a_position_counts_the_tokens_before_it(position, ending):
    model = byte_model()
    messages = [
        user("ône two three"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "ab\U0010fffc"},
    ]
    encoded = await model.encode(b"a", Chat(messages, TOOLS), [position], CONTEXT_TOKENS)
    assert model.decode(unpack_tokens(encoded.packed)[: encoded.position_tokens[0]]).encode().endswith(ending)


@pytest.mark.usefixtures("short_parts")
@pytest.mark.parametrize("kind", KINDS)
async def test_a_position_inside_a_token_rounds_down(kind):
    afresh, text = make_tokenizer(kind), "the end, a b 2345 The ab " * 6 + "end"
    model = ModelTokenizer(afresh.to_str(), "{{ messages[0].content }}", {})
    positions = [InMessage(0, chars) for chars in range(1, len(text) + 1)]
    encoded = await model.encode(b"a", Chat([user(text)]), positions, CONTEXT_TOKENS)
    ends = [end for _, end in afresh.encode(text, add_special_tokens=False).offsets]
    exact = [sum(end <= position.chars for end in ends) for position in positions]
    assert all(0 <= most - got <= 1 for most, got in zip(exact, encoded.position_tokens, strict=True))
    assert encoded.position_tokens[-1] == len(ends)


async def test_a_position_that_the_template_leaves_out_counts_as_an_earlier_one():
    model, chat = byte_model("{{ messages[0].content }}!"), Chat([user("one"), user("two")], TOOLS)
    assert (await model.encode(b"a", chat, [AfterTool(0), InMessage(1)], CONTEXT_TOKENS)).position_tokens == [0, 3]


@pytest.mark.parametrize(
    ("template", "prompt", "positions", "message"),
    [
        ("{{ raise_exception('no') }}", Chat([user("a")]), [], "refuses these messages: no"),
        ("{{ 1 // 0 }}", Chat([user("a")]), [], "refuses"),
        ("{% if %}", Chat([user("a")]), [], "refuses"),
        ("{{ messages.pop() }}", Chat([user("a")]), [], "refuses"),
        ("{{ messages[0].content.upper() }}{{ ''.__class__.__mro__ }}", Chat([user("a")]), [], "unsafe"),
        ("nothing", Chat([user("a")], continue_last=True), [], "refuses"),
        ("", Chat([user("a")]), [], "no chat template"),
        (TEMPLATE, Chat([]), [], "0 messages"),
        (TEMPLATE, Chat([user("a")]), [InMessage(1)], "message 1"),
        (TEMPLATE, "a", [InMessage(0)], "plain text"),
        (TEMPLATE, Chat([user("a\ud800")]), [], "surrogate"),
    ],
)
async def test_a_bad_prompt_is_refused_as_invalid(template, prompt, positions, message):
    with pytest.raises(Refusal, match=message) as caught:
        await byte_model(template).encode(b"a", prompt, positions, CONTEXT_TOKENS)
    assert caught.value.code == StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("shown", ["{{ m.content }}", "{% if m.content %}<answer>{{ m.content }}{% endif %}", ""])
async def test_a_position_after_a_message_with_only_a_thought_is_after_the_thought(shown):
    model = byte_model("{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}" + shown + ";{% endfor %}")
    chat = Chat([user("a"), {"role": "assistant", "content": "", "reasoning_content": "hm"}, user("b")])
    encoded = await model.encode(b"a", chat, [InMessage(1)], CONTEXT_TOKENS)
    assert model.decode(unpack_tokens(encoded.packed)[: encoded.position_tokens[0]]).endswith("assistant:hm")


def test_the_vocabulary_can_be_looked_up_with_its_special_tokens():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<think>"])
    model = ModelTokenizer(tokenizer.to_str(), "", {})
    assert (model.added_tokens, model.special_ids) == ({"<s>": 256, "</s>": 257, "<think>": 258}, {256, 257})
    assert (model.decode([256, 258]), model.decode_all([256, 258])) == ("<think>", "<s><think>")
    assert (model.token_name(257), model.token_name(259)) == ("</s>", None)


async def test_an_empty_text_gets_no_start_token():
    assert await ids(ModelTokenizer(make_tokenizer("llama3").to_str(), "", {}), "") == []


def test_tokenizing_a_chat_imports_no_torch():
    script = (
        "import asyncio, sys; from kvtier_router.text.tokenizing import Chat, ModelTokenizer\n"
        "model = ModelTokenizer(sys.stdin.read(), '{{ messages[0].content }}', {})\n"
        "messages = [{'role': 'user', 'content': 'a'}]\n"
        "for last in (False, True): asyncio.run(model.encode(b'a', Chat(messages, [], last), [], 9))\n"
        "print('torch' in sys.modules)"
    )
    tokenizer_json = tiny.byte_tokenizer().to_str()
    assert subprocess.check_output([sys.executable, "-c", script], input=tokenizer_json, text=True) == "False\n"
