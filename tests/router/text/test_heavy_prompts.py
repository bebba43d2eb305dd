"""Prompts that would hold a thread for long, or take much memory."""

import asyncio
import contextlib
import dataclasses
import functools
import os

import psutil
import pytest

from kvtier.core.keys import unpack_tokens
from kvtier.fairness.tenant_cache import CachePartition
from kvtier.runtime.refusal import Refusal
from kvtier_router.request import AfterTool, Chat, ContextOverflow, InMessage
from kvtier_router.text import child_encoder, sizes, steps, tokenizing
from kvtier_router.text.budget import OverBudget, within
from kvtier_router.text.child_encoder import ChildEncoder
from kvtier_router.text.tokenizing import ModelTokenizer
from tests import tiny
from tests.router.text.test_tokenizing import CALL, CONTEXT_TOKENS, SPECIALS, TEMPLATE, TOOLS, ids, user
from tests.router.text.tokenizer_kinds import KINDS, make_tokenizer

SLOW = {
    "loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "macros": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "product": "{{ messages[0].content * 10 ** 9 }}",
}
BY_NAME = "".join(f"{{% if '{name}' in messages[0].content %}}{body}{{% endif %}}" for name, body in SLOW.items())


@functools.cache
def model():
    return ModelTokenizer(tiny.byte_tokenizer().to_str(), BY_NAME + TEMPLATE, SPECIALS)


@pytest.fixture
def in_child(monkeypatch):
    """The names of the functions that a child was asked to run."""
    names, real = [], ChildEncoder._call

    def record(self, limits, function, arguments):
        names.append(function.__name__)
        return real(self, limits, function, arguments)

    monkeypatch.setattr(ChildEncoder, "_call", record)
    return names


@pytest.mark.parametrize("name", SLOW)
@pytest.mark.parametrize("continue_last", [False, True])
def test_a_slow_template_gives_up_its_thread(name, continue_last):
    with pytest.raises(OverBudget):
        within(0.01, model().chat_ids, Chat([user(name)], continue_last=continue_last))


async def test_a_child_gives_the_tokens_and_positions_that_a_thread_gives(monkeypatch, in_child):
    messages = [user("a</s>" + "7" * 70_000 + " <s>b"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    chat = Chat(messages, TOOLS, template_kwargs={"large": 10**30})
    positions = [AfterTool(0), InMessage(0, 60_000), InMessage(0), InMessage(1)]
    expected = await model().encode(b"", chat, positions, CONTEXT_TOKENS)
    assert not in_child
    assert expected.position_tokens[2] - expected.position_tokens[1] == len(messages[0]["content"]) - 60_000
    monkeypatch.setattr(sizes, "_LARGE_CHARS", 1000)
    monkeypatch.setattr(tokenizing, "_THREAD_BYTES", 1000)
    assert await model().encode(b"a", chat, positions, CONTEXT_TOKENS) == expected
    assert set(in_child) == {"_render", "_chars_before", "_tokenize"}
    in_child.clear()
    assert (await model().encode(b"a", chat, [], CONTEXT_TOKENS)).packed == expected.packed
    assert in_child == ["_render"]  # the long piece is cached
    assert await model().overlap(CachePartition(b"a", "a"), chat, range(5, 9), CONTEXT_TOKENS) is None
    with pytest.raises(ContextOverflow, match="at least"):
        await model().encode(b"", chat, [], 100)
    with pytest.raises(Refusal, match="message 5"):
        await model().encode(b"a", chat, [InMessage(5)], CONTEXT_TOKENS)
    monkeypatch.setattr(child_encoder, "_MAX_UNCUT_CHARS", 70_000)
    with pytest.raises(Refusal, match="tokenized at once; the limit is 70000"):
        await ids(model(), "8" * 70_001)
    with pytest.raises(Refusal, match="surrogate"):
        await ids(model(), Chat([user("\ud800" * 2000)]))


@pytest.mark.parametrize(
    ("name", "cause"), [("product", "needs more than 320 MiB"), ("loops", r"takes more than 0\.1 s")]
)
async def test_a_render_past_its_limit_is_refused_with_the_cause(monkeypatch, name, cause):
    monkeypatch.setattr(tokenizing, "_THREAD_CPU_S", 0.01)
    monkeypatch.setattr(child_encoder, "_RENDERING", dataclasses.replace(child_encoder._RENDERING, cpu_s=0.1))
    with pytest.raises(Refusal, match=f"^rendering this chat with the model's template {cause}"):
        await ids(model(), Chat([user(name)]))


async def test_endless_renders_delay_no_other_tenant_and_end_with_their_callers(monkeypatch, in_child):
    def children():
        found = set()
        for child in psutil.Process(os.getpid()).children():
            with contextlib.suppress(psutil.NoSuchProcess):  # it has just been killed
                if "killable" in " ".join(child.cmdline()):
                    found.add(child.pid)
        return found

    monkeypatch.setattr(tokenizing, "_THREAD_CPU_S", 0.01)
    await model().encode(b"", Chat([user("a")], [{"many": [0] * 200_000}]), [], CONTEXT_TOKENS)
    before = children()
    noisy = [asyncio.create_task(ids(model(), Chat([user("loops")]), b"noisy")) for _ in range(20)]
    while len(in_child) < 7:
        await asyncio.sleep(0.01)
    chat = Chat([user("hello")], TOOLS)
    monkeypatch.setattr(tokenizing, "_THREAD_CPU_S", 10)
    assert await ids(model(), chat, b"quiet") == model().chat_ids(chat)
    assert children() == before and not any(task.done() for task in noisy)
    for task in noisy:
        task.cancel()
    async with asyncio.timeout(15):  # less than the render's own deadline
        while children() == before:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_text_without_a_cut_is_refused_early_if_it_cannot_fit_and_only_then(monkeypatch, kind):
    afresh, sizes_seen, real = make_tokenizer(kind), [], ModelTokenizer._tokenize
    uncut, text = ModelTokenizer(afresh.to_str(), "", {}), "2345" * 20_000
    exact = afresh.encode(text).ids
    assert unpack_tokens((await uncut.encode(b"", text, [], len(exact))).packed) == exact
    monkeypatch.setattr(
        ModelTokenizer, "_tokenize", lambda self, texts: sizes_seen.extend(map(len, texts)) or real(self, texts)
    )
    uncut._longest_token_chars = 128  # as in real vocabularies, so that the length alone shows nothing
    with pytest.raises(ContextOverflow, match="at least") as caught:
        await uncut.encode(b"", text * 20, [], len(exact))
    assert len(exact) < caught.value.prompt_tokens < 2 * len(exact)
    assert max(sizes_seen) < 20_000 and sum(sizes_seen) < 3 * len(text)


@pytest.mark.parametrize(
    ("chat", "short", "large"),
    [
        (Chat([user("a")], template_kwargs={"enable_thinking": False}), True, False),
        (Chat([user("a")], template_kwargs={"documents": ["a"]}), False, False),
        (Chat([user("a, b [c] " * 500_000)] + [user("a")] * 5000, TOOLS * 500), False, False),
        (Chat([user("a")], template_kwargs={"x": "a" * 9_000_000}), False, True),
        (Chat([user("a") | {"tool_calls": [[]] * 60_000}]), False, True),
        (Chat([user("")] * 60_000), False, True),
    ],
)
def test_every_part_of_a_chat_counts_towards_its_size(chat, short, large):
    assert (sizes.is_short(chat), sizes.is_large(chat)) == (short, large)


async def test_small_and_cached_prompts_pass_a_tenants_long_ones():
    def encode(prompt):
        return model().encode(b"passing", prompt, [], 1 << 20, "passing")

    known, new = (Chat([user(word * 40_000)], TOOLS) for word in ("old ", "new "))
    await encode(known)
    released = asyncio.Event()

    def long_work():
        yield lambda _: released.wait()
        return True

    child = ChildEncoder(model()._files, "passing")
    long = [asyncio.create_task(steps.run_steps(long_work(), child)) for _ in range(steps._BEGUN_PER_TENANT)]
    queued = [asyncio.create_task(encode(new)) for _ in range(3)]
    await asyncio.sleep(0)
    for prompt in (Chat([user("hi")], TOOLS), known):
        assert unpack_tokens((await asyncio.wait_for(encode(prompt), 60)).packed) == model().chat_ids(prompt)
    assert not any(task.done() for task in queued)
    released.set()
    await asyncio.gather(*long)
    assert unpack_tokens((await asyncio.gather(*queued))[0].packed) == model().chat_ids(new)
