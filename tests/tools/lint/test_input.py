import gzip
import io
import json

import pytest

from kvtier.core.errors import SetupError
from kvtier_tools.lint.analysis import MAX_LISTED_SKIPS, analyse
from kvtier_tools.lint.log import records
from kvtier_tools.lint.log.prompts import read_prompts
from kvtier_tools.lint.model import Model
from tests import pictures
from tests.tools.lint.logs import Writer, body, jsonl, support_log

BODIES = list(support_log(["timestamp", "tool_order"], "zh", requests=6))
LOG = jsonl(BODIES)
LINES = LOG.splitlines(keepends=True)
RULES = Writer("en", 0).lines(12)
BATCH = [
    {"custom_id": str(n), "method": "POST", "url": "/v1/chat/completions", "body": b} for n, b in enumerate(BODIES)
]
ANTHROPIC_BATCH = [{"custom_id": str(n), "params": each} for n, each in enumerate(BODIES)]


@pytest.fixture(autouse=True, params=[257, 1 << 20])
def read_size(request, monkeypatch):
    monkeypatch.setattr(records, "_READ_BYTES", request.param)


def lint(log):
    return analyse(io.BytesIO(log.encode() if isinstance(log, str) else log), Model(), 32)


def result(report):
    findings = [(each.kind, each.tokens_lost, [e.text for e in each.examples]) for each in report.findings]
    return report.requests, report.prompt_tokens, report.hit_rate, report.hit_rate_fixed, findings


FORMS = {
    "bom": "\ufeff" + LOG,
    "joined files with boms": "".join("\ufeff" + line for line in LINES),
    "crlf": LOG.replace("\n", "\r\n"),
    "blank lines": "\n \n" + LOG.replace("\n", "\n\n\t\n"),
    "no last line end": LOG.rstrip(),
    "utf-16": LOG.encode("utf-16"),
    "utf-16 without a bom": LOG.encode("utf-16-be"),
    "gzip": gzip.compress(LOG.encode()),
    "gzip of utf-16": gzip.compress(LOG.encode("utf-16")),
    "array": json.dumps(BODIES),
    "pretty array": "\ufeff" + json.dumps(BODIES, indent=2).replace("\n", "\r\n"),
    "pretty objects": "\n".join(json.dumps(each, indent=1) for each in BODIES),
    "openai batch": jsonl(BATCH),
    "openai batch as an array": json.dumps(BATCH),
    "anthropic batch": jsonl(ANTHROPIC_BATCH),
    "anthropic batch as one body": json.dumps({"requests": ANTHROPIC_BATCH}, indent=2),
    "bodies as strings": jsonl({"request": {"body": json.dumps(each)}} for each in BODIES),
    "anthropic bodies": jsonl(support_log(["timestamp", "tool_order"], "zh", "anthropic", requests=6)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_result_of_the_clean_one(form):
    report = lint(FORMS[form])
    assert result(report) == result(lint(LOG)) and len(report.findings) == 2
    assert report.skipped == []


BROKEN = {
    "cut in a string": (LINES[0][:200], "not valid JSON"),
    "cut in a list": ('{"messages": [', "not valid JSON"),
    "a lone brace": ("{", "not valid JSON"),
    "prose": ("[INFO] 2025-03-09 started \x1b[31m", "not valid JSON"),
    "a number": ("7", "not a request"),
    "an answer": ('{"choices": []}', "not a request"),
    "no messages": ('{"messages": []}', "0 messages"),
    "messages as text": ('{"messages": "Hi"}', "$.messages"),
    "a wrong role": ('{"messages": [{"role": "\\u001b[2J", "content": "Hi"}]}', "role"),
    "a prompt of nothing": ('{"prompt": null}', "`prompt`"),
    "embeddings": ('{"model": "text-embedding-3-small", "input": "Hi"}', "embeddings"),
    "counting": ('{"url": "/v1/messages/count_tokens", "body": {"messages": []}}', "only counts"),
    "an empty prompt": ('{"prompt": []}', "prompt is empty"),
    "deep": ('{"messages": ' + "[" * 5000, "nested too deeply"),
    "another encoding": ('{"prompt": "你好"}'.encode("gbk"), "UTF-8"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_line_is_reported_by_number_and_skipped(name):
    line, cause = BROKEN[name]
    line = line.encode() if isinstance(line, str) else line
    report = lint("".join(LINES[:2]).encode() + b"\n" + line + b"\n" + "".join(LINES[2:]).encode())
    (skipped,) = report.skipped
    assert skipped.line == 4 and cause in skipped.reason and skipped.reason.isprintable()
    assert result(report) == result(lint(LOG))


def test_lines_are_numbered_alike_whatever_ends_them():
    for end in ("\r", "\r\n"):
        report = lint("".join([*LINES[:2], "broken\n", *LINES[2:]]).replace("\n", end))
        assert (report.requests, [each.line for each in report.skipped]) == (6, [3])


@pytest.mark.parametrize(
    ("line", "cause"), [('{"prompt": "a \\ud83d"}', "lone surrogate"), ('{"prompt": "a", "x": NaN}', "valid JSON")]
)
def test_json_that_only_python_reads_counts_as_refused(line, cause):
    (refused,) = lint(LOG + line).refused
    assert refused.lines == [7] and cause in refused.reason


@pytest.mark.parametrize(("encoding", "damage"), [("utf-16-le", b"\x00\xd8"), ("utf-32-le", b"\xff" * 4)])
def test_bytes_that_are_not_text_cost_a_log_in_any_encoding_one_line(encoding, damage):
    report = lint(('{"prompt": "a\0b"}\n' + LOG).encode(encoding).replace("a\0".encode(encoding), damage, 1))
    assert [(each.line, "not valid Unicode" in each.reason) for each in report.skipped] == [(1, True)]
    assert result(report) == result(lint(LOG))


@pytest.mark.parametrize("indent", [None, 2])
def test_a_broken_element_costs_an_array_no_other(indent):
    text = json.dumps([*BODIES[:2], BODIES[0] | {"max_tokens": "?"}, *BODIES[2:]], indent=indent).replace('"?"', "?")
    report = lint(text)
    assert report.skipped_count == 1 and result(report) == result(lint(LOG))


def test_a_file_that_was_cut_off_gives_what_it_has():
    for log in (json.dumps(BODIES, indent=2).encode(), gzip.compress(LOG.encode(), 0)):
        report = lint(log[:-200])
        assert report.requests == 5 and report.skipped


def test_a_record_past_the_limit_is_skipped(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 20_000)
    report = lint(jsonl([{"prompt": "a" * 3_000_000}]) + LOG)
    assert [(each.line, "20,000" in each.reason) for each in report.skipped] == [(1, True)] and report.requests == 6


def test_the_list_of_broken_lines_is_capped():
    report = lint("no\n" * 100 + LOG)
    assert (len(report.skipped), report.skipped_count, report.requests) == (MAX_LISTED_SKIPS, 100, 6)


@pytest.mark.parametrize(("log", "cause"), [("", "empty"), ("\ufeff\n", "empty"), ("[]", "empty"), ("\na,b", "Line 2")])
def test_a_log_without_a_request_is_an_error(log, cause):
    with pytest.raises(SetupError, match=cause):
        lint(log)


def hosted_bodies(system):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA" * 5000}}
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": '{"cut'}}
    yield {
        "model": "gpt-5",
        "reasoning_effort": "high",
        "n": 2,
        "tools": [{"type": "custom", "custom": {"name": "look"}}],
        "messages": [
            {"role": "developer", "content": system},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
            {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
            {"role": "tool", "tool_call_id": "c", "content": "a cat"},
        ],
    }
    yield {
        "model": "claude-opus-4",
        "max_tokens": 9,
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 3}],
        "system": [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    {"type": "tool_use", "id": "c", "name": "look", "input": {"closely": True}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [image]}]},
        ],
    }
    yield {
        "model": "gpt-5",
        "instructions": system,
        "tools": [{"type": "function", "name": "look", "parameters": {}}, {"type": "web_search"}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "What is it?"}]},
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "a cat"},
        ],
    }
    yield {"model": "gpt-5", "instructions": system, "input": "Hi", "previous_response_id": "resp_1"}
    yield {"prompt": system, "suffix": "The end."}
    yield {"messages": [{"role": "user", "content": system}], "reasoning_effort": "utmost", "cache_mode": "some"}


@pytest.mark.parametrize("shape", range(6))
def test_bodies_that_the_router_would_refuse_are_analysed(shape):
    report = lint(jsonl(list(hosted_bodies(f"Time: 10:0{n}\n{RULES}"))[shape] for n in range(5)))
    assert (report.requests, [each.kind for each in report.findings]) == (5, ["timestamp"])
    assert report.prompt_tokens < 5 * 500 and report.refused_count == 5
    assert ("adapted_body", 5) in [(each.kind, each.requests) for each in report.substitutes]


def test_images_match_only_if_they_are_the_same():
    def seen(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}]
        return next(read_prompts(io.BytesIO(jsonl([body("openai", "", [parts])]).encode()))).content

    assert seen("data:,a") == seen("data:,a") != seen("data:,b")


@pytest.mark.parametrize("prompt", [{"prompt": RULES}, {"prompt": list(range(200))}, body("anthropic", RULES, ["Hi"])])
def test_models_salts_and_cache_modes_keep_requests_apart(prompt):
    def cached(first, second):
        return lint(jsonl([prompt | first, prompt | second])).cached_tokens

    assert cached({}, {}) == cached({}, {"cache_mode": "read_only"}) >= 192
    assert cached({}, {"model": "other"}) == cached({"cache_salt": "a"}, {"cache_salt": "b"}) == 0
    assert cached({}, {"cache_mode": "off"}) == cached({"cache_mode": "read_only"}, {}) == 0


def test_an_inline_image_is_not_refused_and_counts_as_a_word_that_follows_its_content():
    def linted(*seeds):
        files = (pictures.picture(seed, (200, 200)) for seed in seeds)
        return lint(jsonl({"messages": [pictures.user(file, RULES)]} for file in files))

    same, other = linted(1, 1), linted(1, 2)
    assert same.refused_count == 0 and same.prompt_tokens < 1000
    assert ("image_as_text", 2) in [(each.kind, each.requests) for each in same.substitutes]
    assert same.cached_tokens >= 192 and other.cached_tokens == 0
