"""What is no call stays text, however the answer is cut into tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier_router.answers.arguments import ANY_TYPE, argument_types, typed_value
from kvtier_router.answers.calls import CallRules
from kvtier_router.answers.delta import Call, Thought, assemble
from kvtier_router.answers.formats import answer_format
from kvtier_router.answers.parser import AnswerParser
from kvtier_router.request import Tool
from tests import templates
from tests.router.answers.families import FAMILIES
from tests.router.answers.test_families import parts, reading

RULES = CallRules(
    {"f": Tool("f", None, {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}})}, streamed=True
)
HERMES, XML, LLAMA, GLM, GEMMA = (
    answer_format(templates.real(name), "", {}, frozenset())
    for name in ("qwen3", "qwen3_5_think", "llama3_1", "glm5", "gemma4")
)


def pieces_of(form, chunks, cut_off=False, prefix=""):
    parser = AnswerParser(form, RULES, prefix)
    return [piece for chunk in chunks for piece in parser.add(chunk)] + parser.finish(cut_off=cut_off)


def parse(*arguments, **options):
    found = assemble(pieces_of(*arguments, **options))
    return [(part.start.name, json.loads(part.arguments)) if isinstance(part, Call) else part for part in found]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        *(
            (form, before + call + after)
            for form, before, after in [(HERMES, "So <tool_call>", "</tool_call>\n"), (LLAMA, "", "")]
            for call in [
                '{"answer": 1}',
                '{"name": "unknown"}',
                '{"name": "f", "a": "x"}',
                '{"name": ["f"]}',
                '{"name": "f", "arguments": {"a": NaN}}',
                '{"name": "f", "arguments": {"a": "\\ud800"}}',
                '{"name": "f", "arguments": 3}',
                '{"name": "f", "arguments": {"a": "x",}}',
                '{"name": "f", "argu',
                '{"name": "f", "arguments": ' + '{"a":' * 70 + "1" + "}" * 71,
                '{"name":' * 1500,
            ]
        ),
        (HERMES, " a < b <tool \n"),
        (HERMES, "Use the <think> tag."),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, '{"name": "Bob"} ; {"name": "f", "parameters": {}}'),
        (XML, "<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>\n</tool_call>"),
        (XML, "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"),
        (XML, "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n"),
        (XML, "<tool_call>\n<function=f>\n" + "<parameter=a>\nx\n</parameter>\n" * 2 + "</function>\n</tool_call>"),
        (GLM, '<tool_call>f {"a": "x"}</tool_call>'),
        (GLM, "<tool_call>f<arg_key>a</arg_key></tool_call>"),
        (GEMMA, "<|tool_call>call:f{a:x}<tool_call|>"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_is_no_call_stays_text(form, text):
    assert pieces_of(form, [text]) == pieces_of(form, [text], cut_off=True)
    assert "".join(pieces_of(form, text)) == "".join(pieces_of(form, [text])) == text


def test_a_call_in_json_that_lacks_only_its_closing_tag_counts_unless_it_was_cut_off():
    text = '<tool_call>{"name": "f"}\n'
    assert (parse(HERMES, text), parse(HERMES, text, cut_off=True)) == ([("f", {})], [text])


def test_a_closing_tag_inside_a_string_closes_nothing():
    assert parse(HERMES, '<tool_call>{"name": "f", "arguments": {"a": "}</tool_call>"}}</tool_call>') == [
        ("f", {"a": "}</tool_call>"})
    ]
    assert parse(XML, "<function=f>\n<parameter=a>\n</parameter> x\n</parameter>\n</function>\n</tool_call>") == [
        ("f", {"a": "</parameter> x"})
    ]


def test_a_tag_that_is_only_mentioned_hides_no_call():
    call = "<tool_call>\n<function=f>\n</function>\n</tool_call>"
    assert parse(XML, f"Write <function=g> or <think>.\n{call}") == ["Write <function=g> or <think>.", ("f", {})]


def test_text_on_both_sides_of_a_call_stays_apart():
    call = '<tool_call>{"name": "f"}</tool_call>'
    assert parse(HERMES, f"a\n{call}\n{call}\nb") == ["a", ("f", {}), ("f", {}), "\nb"]
    assert parse(HERMES, f"a\n{call}\n") == ["a", ("f", {})]


def test_a_response_template_with_the_same_tags_but_other_calls_is_taken_as_it_is():
    transform = {"name": "{content.tool}", "arguments": "{content.with}"}
    fields = {
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "transform": transform},
        "thinking": {"open_pattern": r"(?:<think>)?(?=[\s\S]*?</think>)", "close": "</think>"},
        "content": {},
    }
    own = answer_format(templates.real("qwen3"), json.dumps({"start_anchor": "\n", "fields": fields}), {}, frozenset())
    call = '<tool_call>{"tool": "f", "with": {"n": 1}}</tool_call>'
    assert parse(own, f"<think>Hm.</think>{call}") == [Thought("Hm."), ("f", {"n": 1})]
    assert parse(own, f"Or {call}", cut_off=True, prefix="assistant\n<think>") == [Thought(f"Or {call}")]


def test_gemmas_keys_need_not_be_words():
    assert parse(GEMMA, '<|tool_call>call:f{-i:true,a:<|"|>,b:"<|"|>}<tool_call|>') == [
        ("f", {"-i": True, "a": ',b:"'})
    ]
    assert parse(GEMMA, '<|tool_call>call:f{a:[<|"|><|"|>,<|"|>\x01<|"|>]}<tool_call|>') == [("f", {"a": ["", "\x01"]})]


def test_a_thought_that_the_template_opened_may_be_cut_off():
    assert parse(XML, "a <tool_call> b", cut_off=True, prefix="assistant\n<think>\n") == [Thought("a <tool_call> b")]
    assert parse(XML, "a", prefix="user\n<think><|im_end|>\nassistant\n") == ["a"]


@pytest.mark.parametrize("form", [HERMES, XML, LLAMA])
def test_plain_text_is_not_held_back(form):
    parser = AnswerParser(form, RULES, "")
    assert [parser.add(text) for text in ("Hello", " you", ",", " [1]")] == [["Hello"], [" you"], [","], [" [1]"]]


PARTS = [
    "<tool_call>",
    "</tool_call>",
    '{"name": "f"}',
    "<function=f>",
    "</function>",
    "<parameter=a>",
    "</parameter>",
    "<think>",
    "</think>",
    "<",
    "\n",
    '"',
    "a",
    ";",
]


@pytest.mark.parametrize("form", [HERMES, XML, LLAMA])
@given(st.lists(st.sampled_from(PARTS)))
def test_the_message_does_not_depend_on_how_the_text_is_cut(form, chunks):
    text = "".join(chunks)
    assert parse(form, text) == parse(form, chunks) == parse(form, [text])


async def test_a_delimiter_that_the_model_only_spells_is_text():
    family = FAMILIES["qwen3"]
    read, _ = await reading(family)
    text = 'Write <think> or <tool_call>{"name": "ping"}</tool_call>.'
    spelled = [token for char in text for token in family.ids(char)]
    assert parts(read([*spelled, *family.end_ids])) == ("", text, [])


async def test_gpt_oss_is_read_as_the_model_itself_writes():
    family = FAMILIES["gpt-oss"]
    read, _ = await reading(family)
    thought = "<|channel|>analysis<|message|>User greets me.<|end|><|start|>assistant"
    assert parts(read(family.ids(f"{thought}<|channel|>final<|message|>Hello<|return|>"))) == (
        "User greets me.",
        "Hello",
        [],
    )
    call = "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}<|call|>"
    preamble = "<|channel|>commentary<|message|>Asking.<|end|><|start|>assistant"
    assert parts(read(family.ids(thought + preamble + call))) == ("User greets me.", "Asking.", [("ping", {})])
    tokens = family.ids(thought + call.partition("{")[0])
    assert {parts(read(tokens[:count]))[1] for count in range(1, len(tokens))} == {""}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "3", "3"),
        ({"type": "integer"}, "3", 3),
        ({"type": "integer"}, "1,000", "1,000"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, '"3"', '"3"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3", "3"),
        ({"$ref": "#/$defs/point"}, "{'x': [1]}", {"x": [1]}),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_tagged_argument_has_the_type_of_its_schema(schema, text, value):
    types = argument_types({"properties": {"a": schema}, "$defs": {"point": {"type": "object"}}}, "a")
    assert typed_value(text, types) == value


@pytest.mark.parametrize(
    ("family", "start", "repeated", "end"),
    [
        ("qwen3-coder", "<tool_call>\n<function=stock>\n", "<parameter=c", "</function></tool_call>"),
        ("qwen3-coder", "<tool_call>\n<function=stock>\n", "<parameter=c>", "</function></tool_call>"),
        ("gemma4", "<|tool_call>call:stock{", '"\\', " <tool_call|>"),
        ("gemma4", "", "<|tool_call>call:", " x"),
        ("gpt-oss", "<|channel|>c to=", "a", " x y"),
        ("gpt-oss", "", "<|channel|>an", " x y"),
    ],
)
async def test_a_model_that_repeats_itself_at_length_gives_text_and_no_call(family, start, repeated, end):
    """At a cost that is quadratic, each of these would take minutes."""
    _, plan = await reading(FAMILIES[family], streamed=True)
    parser = AnswerParser(plan.form, plan.rules, "")
    pieces = parser.add_delimiter(start + repeated * (300_000 // len(repeated)) + end) + parser.finish(cut_off=False)
    _, text, calls = parts(pieces)
    assert text.endswith(end[-2:]) and not calls


def test_the_types_of_an_argument_take_few_steps_whatever_the_schema():
    links = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(200)}
    listed = {"enum": [1] * 1_000_000}
    properties = {"far": {"$ref": "#/$defs/d0"}, "wide": {"anyOf": [{"$ref": "#/$defs/d200"}] * 250}}
    parameters = {"properties": properties, "$defs": links | {"d200": listed}}
    assert (argument_types(parameters, "far"), argument_types(parameters, "wide")) == (ANY_TYPE, {"integer"})
