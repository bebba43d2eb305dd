from dataclasses import replace

import pytest

from kvtier.runtime.refusal import Refusal
from kvtier_router.request import Chat
from kvtier_router.text import chat_rendering
from kvtier_router.text.chat_rendering import RESERVED_VARIABLES, ChatRenderer

HI = [{"role": "user", "content": "hi"}]


def test_a_chat_with_tools_gets_the_template_for_tools_if_there_is_one():
    both, one = ChatRenderer("default", {}, "for tools"), ChatRenderer("default", {})
    with_tools = Chat(HI, [{"type": "function", "function": {"name": "add"}}])
    assert [both.render(Chat(HI)), both.render(with_tools), one.render(with_tools)] == [
        "default",
        "for tools",
        "default",
    ]


@pytest.mark.parametrize("continue_last", [False, True])
def test_template_kwargs_are_variables(continue_last):
    chat = Chat(HI, continue_last=continue_last, template_kwargs={"tone": {"of": "dry"}})
    assert ChatRenderer("{{ tone.of }} {{ messages[0].content }}", {}).render(chat) == "dry hi"


@pytest.mark.parametrize(
    "name",
    [
        *["messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template"],
        *["tokenize", "conversations", "bos_token", "raise_exception", "image_token"],
    ],
)
def test_a_reserved_variable_is_refused_by_name(name):
    assert name in RESERVED_VARIABLES or name == "image_token"
    with pytest.raises(Refusal, match=f"'{name}' is reserved"):
        ChatRenderer("a", {"image_token": "<image>"}).render(Chat(HI, template_kwargs={name: "x"}))


def test_a_thought_takes_the_fast_path(monkeypatch):
    monkeypatch.delattr(chat_rendering._ChatTemplate, "render_any")
    chat = Chat([*HI, {"role": "assistant", "content": "", "reasoning_content": "hm"}])
    assert ChatRenderer("{{ messages[-1].reasoning_content }}", {}).render(chat) == "hm"


def test_each_template_gets_the_chat_in_its_own_dialect(monkeypatch):
    class Naming:
        def __init__(self, template, special_tokens, image_placeholder):
            self.source = template
            self.adapt = lambda chat: replace(chat, messages=[{"content": [{"text": template[0]}], "name": None}])

    monkeypatch.setattr(chat_rendering, "Dialect", Naming)
    renderer = ChatRenderer("a{{ messages[0].content[0].text }}", {}, "b{{ messages[0].content[0].text }}")
    assert [renderer.render(Chat(HI, tools)) for tools in ([], [{}])] == ["aa", "bb"]
