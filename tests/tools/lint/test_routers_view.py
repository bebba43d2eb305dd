"""Lint against the router's own tokens and refusals, on real chat templates."""

import functools
import io
import json
import uuid

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from kvtier.core.keys import Key, block_keys, pack_tokens, reusable_blocks
from kvtier.v1.worker_pb2 import GetTokenizerResponse
from kvtier_router.frontends.readers import READERS
from kvtier_router.text.tokenizing import ModelTokenizer
from kvtier_tools.lint import model as lint_model
from kvtier_tools.lint.analysis import analyse
from kvtier_tools.lint.log.prompts import read_prompts
from kvtier_tools.lint.model import Model
from kvtier_tools.lint.report import report_lines
from kvtier_tools.lint.verdicts import MAX_LISTED
from tests import tiny
from tests.router.answers.families import FAMILIES, MISTRAL_NEMO, Family
from tests.tools.lint.logs import Writer, body, jsonl

BLOCK_SIZE = 16
RULES = Writer("en", 0).lines(6)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOL = {"name": "weather", "description": "Tells the weather."}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def chat_turns(system, results, **options):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Is it warm?"}]
    for index, result in enumerate(results):
        call_id, function = f"call_{index:024}", {"name": "weather", "arguments": json.dumps({"city": f"c{index}"})}
        call = {"id": call_id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "reasoning_content": "I look.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    return {"messages": messages, "tools": tools, **options}


def message_turns(system, results, **options):
    messages = [{"role": "user", "content": "Is it warm?"}]
    for index, result in enumerate(results):
        use = {"type": "tool_use", "id": f"toolu_{index:024}", "name": "weather", "input": {"city": f"c{index}"}}
        messages.append({"role": "assistant", "content": [{"type": "thinking", "thinking": "I look."}, use]})
        messages.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use["id"], "content": result}]}
        )
    attribution = f"x-anthropic-billing-header: cc_version=1; cch={uuid.uuid4().hex};"
    blocks = [{"type": "text", "text": text} for text in (attribution, system)]
    return {
        "system": blocks,
        "messages": messages,
        "tools": [TOOL | {"input_schema": SCHEMA}],
        "max_tokens": 9,
    } | options


def response_turns(system, results, **options):
    items = [{"role": "user", "content": "Is it warm?"}]
    for index, result in enumerate(results):
        call_id, arguments = f"call_{index:024}", json.dumps({"city": f"c{index}"})
        items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": "I look."}]})
        items.append({"type": "function_call", "call_id": call_id, "name": "weather", "arguments": arguments})
        items.append({"type": "function_call_output", "call_id": call_id, "output": result})
    tools = [{"type": "function", **TOOL, "parameters": SCHEMA}]
    return {"instructions": system, "input": items, "tools": tools, **options}


def lint(bodies, model):
    return analyse(io.BytesIO(jsonl(bodies).encode()), model, BLOCK_SIZE)


def routers_counts(tokenizer, sent):
    seen, tokens, cached = set(), 0, 0
    for route, each in sent:
        ids = tokenizer.chat_ids(READERS[route](each).requests[0].prompt)
        keys = block_keys(Key(b""), pack_tokens(ids), BLOCK_SIZE)
        tokens += len(ids)
        cached += BLOCK_SIZE * len(seen.intersection(keys[: reusable_blocks(len(ids), BLOCK_SIZE)]))
        seen.update(keys)
    return tokens, cached


@functools.cache
def qwen3():
    return Model("qwen3", FAMILIES["qwen3"].files, context_tokens=4096)


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_and_hits_are_the_routers_with_tools_thoughts_and_efforts(name):
    family = FAMILIES[name]
    results = ["Warm.", f"Cold{family.ends.split()[0]}, wet."]
    sent = [
        (route, make(RULES, results[:turns], **options))
        for route, make, options in [
            (CHAT, chat_turns, {"reasoning_effort": "none"}),
            (MESSAGES, message_turns, {"thinking": {"type": "adaptive"}}),
            (RESPONSES, response_turns, {"reasoning": {"effort": "high"}}),
        ]
        for turns in range(3)
    ]
    report = lint([each for _, each in sent], Model(name, family.files))
    assert (report.refused, report.substitutes) == ([], [])
    assert (report.prompt_tokens, report.cached_tokens) == routers_counts(family.tokenizer, sent)


def test_long_call_ids_give_the_true_rate_of_a_template_that_puts_tools_last():
    """As Mistral's older templates do, it moves the tools to the last question, which ChatML would not show."""
    tools = "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    last = "{% if m == (messages | selectattr('role', 'eq', 'user') | list)[-1] %}" + tools + "{% endif %}[INST]"
    nemo = FAMILIES["mistral-nemo"]
    family = Family(MISTRAL_NEMO.replace(tools, "").replace("[INST]", last), nemo.ends, nemo.special)
    sent, grown = [], chat_turns("Be brief.", ["Warm."])
    grown["tools"][0]["function"]["description"] = RULES * 4
    for turn in range(5):
        more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": f"And on day {turn}?"}]
        sent.append((CHAT, grown := grown | {"messages": grown["messages"] + more}))
    report, chatml = (lint([each for _, each in sent], model) for model in (Model("nemo", family.files), Model()))
    assert (report.prompt_tokens, report.cached_tokens) == routers_counts(family.tokenizer, sent)
    assert report.substitutes == [] and report.hit_rate < 0.2 < 0.7 < chatml.hit_rate


def test_a_tokenizer_without_safe_cuts_is_counted_exactly():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=300, show_progress=False, special_tokens=["<s>", "</s>"])
    tokenizer.train_from_iterator(Writer("zh", 0).lines(50).split(), trainer)
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    files = GetTokenizerResponse(
        tokenizer_json=tokenizer.to_str(), chat_template=tiny.CHAT_TEMPLATE, special_tokens=special
    )
    sent = body("openai", Writer("zh", 0).paragraph(600), ["你好"])
    assert lint([sent], Model("m", files)).prompt_tokens == routers_counts(ModelTokenizer.of(files), [(CHAT, sent)])[0]


@pytest.mark.parametrize("change", [{}, {"mcp_servers": [{}]}], ids=["as sent", "adapted"])
def test_the_attribution_block_costs_no_hit_and_is_no_finding(change):
    report = lint([message_turns(RULES, [], **change) for _ in range(20)], qwen3())
    assert report.findings == [] and report.hit_rate > 0.93 and report.refused_count == 20 * len(change)


@pytest.mark.parametrize(
    ("make", "options", "image"),
    [
        (chat_turns, {"reasoning_effort": "none"}, {"type": "image_url", "image_url": {"url": "data:,"}}),
        (message_turns, {"thinking": {"type": "disabled"}}, {"type": "image", "source": {"type": "url", "url": "u"}}),
        (response_turns, {"reasoning": {"effort": "none"}}, {"type": "input_image", "image_url": "data:,"}),
    ],
)
def test_an_adapted_body_differs_from_its_neighbours_only_in_what_was_refused(make, options, image):
    bodies = [make(RULES, ["Warm.", last], **options) for last in ("Cold.", [image])]
    plain, adapted = read_prompts(io.BytesIO(jsonl(bodies).encode()))
    assert adapted.adapted and "image 1" in adapted.refusal and not plain.adapted
    adapted.content.messages[-1]["content"] = "Cold."
    assert adapted.content == plain.content


def test_refusals_and_ignored_fields_are_grouped_with_their_counts_and_lines():
    long = [body("openai", "a" * (5000 + extra), ["Hi"]) for extra in range(7)]
    report = lint([chat_turns(RULES, [], novel=1), {"messages": 1}, *long, chat_turns(RULES, [], novel=2)], qwen3())
    assert [(each.requests, each.lines) for each in report.refused] == [(7, [3, 4, 5, 6, 7]), (1, [2])]
    assert (report.requests, report.refused_count, report.substitutes) == (9, 8, [])
    lines = list(report_lines(report))
    assert "The router would refuse 8 requests as sent:" in lines and "   2 requests (lines 1, 10): novel" in lines
    tokens, _ = routers_counts(FAMILIES["qwen3"].tokenizer, [(CHAT, long[0])])
    overflow = f"the prompt has {tokens} tokens; the model's context length is 4096"
    assert f"   7 requests (lines 3, 4, 5, 6, 7, ...): {overflow}" in lines


def test_the_lists_are_capped_and_escaped():
    bodies = [{"prompt": "Hi", f"\x1b[2J_{n}": 1} for n in range(30)]
    report = lint(bodies + [{"prompt": "Hi", f"salt_{n}": 1} for n in range(30)], qwen3())
    assert (len(report.refused), len(report.ignored_fields), report.refused_count) == (MAX_LISTED, MAX_LISTED, 30)
    lines = list(report_lines(report))
    assert "   10 more, for other reasons" in lines and "commonest" in lines[-1]
    assert all(line.isprintable() for line in lines)


def test_each_prompt_of_a_batch_is_a_request():
    report = lint([{"prompt": [RULES + "a", RULES + "b"]}, {"prompt": [[1, 2], [3]]}], qwen3())
    assert (report.requests, report.prompt_tokens) == (4, 2 * len(RULES) + 5)
    assert report.cached_tokens == len(RULES) // BLOCK_SIZE * BLOCK_SIZE


@pytest.mark.parametrize("more", [{"thinking": {"type": "enabled"}}, {"model": "anthropic/claude"}])
def test_a_chat_completion_that_looks_like_anthropics_is_not_refused_for_that(more):
    sent = {"messages": [{"role": "user", "content": "Hi"}]} | more
    assert lint([sent, sent | {"max_tokens": 9, "stop": ["."]}], qwen3()).refused == []


def test_a_schema_is_compiled_once_however_often_it_is_sent(monkeypatch):
    plans, plan_here = [], lint_model.plan_here
    monkeypatch.setattr(lint_model, "plan_here", lambda *given: plans.append(1) or plan_here(*given))
    forced = [chat_turns(f"Day {day}.", [], tool_choice=choice) for day in range(5) for choice in ("required", "none")]
    assert lint(forced, Model("m", FAMILIES["qwen3"].files)).refused == [] and len(plans) == 2


def test_a_null_field_does_not_choose_the_route():
    nulls = {"prompt": None, "input": None, "messages": None}
    report = lint([nulls | {"prompt": RULES}, nulls | {"input": RULES}], qwen3())
    assert (report.requests, report.refused) == (2, [])


def test_a_prompt_that_is_scored_hits_nothing_but_is_cached():
    plain, scored = {"prompt": RULES}, {"prompt": RULES, "echo": True, "logprobs": 1}
    assert lint([plain, scored], qwen3()).cached_tokens == 0 < lint([scored, plain], qwen3()).cached_tokens
