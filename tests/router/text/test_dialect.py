"""Chats that agents send, on real templates that would refuse them or drop a part."""

import pytest

from kvtier_router.request import Chat
from kvtier_router.text.chat_rendering import ChatRenderer
from tests import templates
from tests.router.answers.families import FAMILIES

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("first_tool", "second_tool")]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name):
    function = {"name": f"{name}_tool", "arguments": {"key": f"{name}-argument"}}
    return {"id": f"toolu_{name}_0123456789abcdef", "type": "function", "function": function}


def result(name):
    return said("tool", f"{name}-result", tool_call_id=call(name)["id"])


def render(template, messages, tools=(), **options):
    return ChatRenderer(template, SPECIAL).render(Chat(messages, list(tools), **options))


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_no_part_of_an_agents_chat_is_refused_or_lost(family):
    messages = [
        said("system", "system-one"),
        said("system", "system-two"),
        said("user", "user-one"),
        said("user", "user-two"),
        said("assistant", ""),
        said("user", "user-three"),
        said("system", "system-late"),
        said("assistant", "some-text", reasoning_content="a-thought", tool_calls=[call("first"), call("second")]),
        result("first"),
        result("second"),
    ]
    text = render(family.source, messages, TOOLS)
    wanted = ["system-one", "system-two", "system-late", "user-one", "user-two", "user-three"]
    wanted += [f"{name}-{part}" for name in ("first", "second") for part in ("argument", "result")]
    wanted += ["a-thought"] * family.thinks
    assert [each for each in wanted if text.count(each) != 1] == []
    assert text.count("second_tool") >= 2 and text.find("some-text") < text.find("first-result")


def test_a_template_with_one_call_a_message_gets_each_result_after_its_call():
    messages = [
        said("user", "a"),
        said("assistant", "", tool_calls=[call("first"), call("second")]),
        result("second"),
        result("first"),
    ]
    text = render(templates.real("llama3_1"), messages, TOOLS)
    order = ["first-argument", "first-result", "second-argument", "second-result"]
    assert sorted(order, key=text.index) == order


def test_a_late_system_message_keeps_the_prefix():
    messages, template = [said("system", "top"), said("user", "a")], templates.real("qwen3_5_think")
    assert render(template, [*messages, said("system", "late")]).startswith(
        render(template, messages).partition("<|im_start|>assistant")[0]
    )


def test_a_thought_in_tags_is_taken_as_a_thought():
    def text(answer):
        return render(
            templates.real("gptoss"),
            [said("user", "a"), answer | {"tool_calls": [call("first")]}, result("first")],
            TOOLS,
        )

    assert text(said("assistant", "<think>\nHm\n</think>\n\n")) == text(said("assistant", "", reasoning_content="Hm"))


@pytest.mark.parametrize(
    ("template", "effort", "wanted"),
    [
        ("gptoss", "high", "Reasoning: high"),
        ("gptoss", "max", "Reasoning: high"),
        ("gptoss", "minimal", "Reasoning: low"),
        ("gptoss", "none", "<|channel|>analysis<|message|><|end|><|start|>assistant$"),
        ("qwen3_8", "high", "set to xhigh"),
        ("qwen3_8", "none", "<think>\n\n</think>\n\n$"),
        ("qwen3_5_nothink", "on", "<think>\n$"),
        ("qwen3_thinking_2507", "none", "<think>\n\n</think>\n\n$"),
        ("glm5_2", "low", "Effort: High"),
        ("glm5_3", "none", "<think></think>$"),
        ("gemma4", "medium", "<|think|>"),
        ("deepseekv3_v5", "on", "<think>$"),
        ("deepseekv4_1_flash", "none", "</think>$"),
        ("mistral_medium_3_5", "on", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
        ("mistral_large_4", "none", "[THINK][/THINK]$"),
        ("nemotron_3_super", "low", "{reasoning effort: low}"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(template, effort, wanted):
    assert wanted in render(templates.real(template), [said("user", "a")], effort=effort) + "$"
