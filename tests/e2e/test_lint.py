"""What `kvtier lint` predicts, against a replay over HTTP on real workers."""

import io
import json
import urllib.error
import urllib.request

import pytest

from kvtier_tools.lint.analysis import analyse
from kvtier_tools.lint.loading import Serving, load_model
from tests import tiny
from tests.e2e.running import cluster_of
from tests.tools.lint.logs import FAULTS, body, chat_log, jsonl, support_log

BLOCK_SIZE = 32
TOOL_TEMPLATE = "{% for tool in tools or [] %}<tool_call>{{ tool | tojson }}{% endfor %}" + tiny.CHAT_TEMPLATE
LOGS = {
    "every fault": lambda faulty, **shape: support_log(FAULTS if faulty else [], requests=12, tools=2, **shape),
    "chats": lambda faulty, **shape: chat_log(
        chats=3, header=lambda _, request: f"{request:02}:15:00\n" if faulty else "", **shape
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.save_model(tmp_path_factory.mktemp("lint") / "model", max_position_embeddings=4096)
    (model / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return model


@pytest.fixture(scope="module")
def cluster(folder):
    sizes = {"device_cache": "65536tokens", "host_cache": "131072tokens", "disk_cache": "0"}
    with cluster_of(folder, folder.parent / "data", block_size=BLOCK_SIZE, workers=2, **sizes) as running:
        yield running


def post(cluster, route, sent):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"http://{cluster.http_address}/v1/{route}"
    request = urllib.request.Request(url, json.dumps(sent).encode(), {"Content-Type": "application/json"})
    try:
        with opener.open(request, timeout=120) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return json.load(error)


def replay(cluster, api, bodies):
    tokens = cached = 0
    for sent in bodies:
        answer = post(cluster, "messages" if api == "anthropic" else "chat/completions", sent)
        parts = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        tokens += sum(answer["usage"].get(part, 0) for part in parts)
        cached += answer["kvtier"]["cached_tokens"]
    return tokens, cached / tokens


@pytest.mark.parametrize(("name", "language", "api"), [("every fault", "en", "openai"), ("chats", "zh", "anthropic")])
def test_the_predicted_hit_rates_are_within_3_points_of_a_live_replay(cluster, folder, name, language, api):
    predicted, live = {}, {}
    for faulty in (True, False):
        bodies = [each | {"cache_salt": f"{name} {faulty}"} for each in LOGS[name](faulty, language=language, api=api)]
        predicted[faulty] = analyse(io.BytesIO(jsonl(bodies).encode()), load_model(Serving(str(folder))), BLOCK_SIZE)
        tokens, live[faulty] = replay(cluster, api, bodies)
        print(f"faulty={faulty}: predicted {predicted[faulty].hit_rate:.2%}, live {live[faulty]:.2%}")
        assert predicted[faulty].prompt_tokens == tokens
        assert predicted[faulty].hit_rate_to_the_token == pytest.approx(live[faulty], abs=0.01)
        assert predicted[faulty].hit_rate == pytest.approx(live[faulty], abs=0.03)
    print(f"predicted once fixed: {predicted[True].hit_rate_fixed:.2%}")
    assert predicted[True].hit_rate_fixed == pytest.approx(live[False], abs=0.03)
    assert live[False] > live[True] + 0.4 and predicted[False].findings == []


CHAT = body("openai", "Be brief.", ["Hi"])
UNENFORCEABLE = {"type": "object", "properties": {"a": {"not": {"type": "string"}}}}
LOOSE = body("openai", "Be brief.", ["Hi"], [("look", "Looks.", UNENFORCEABLE)])
STRICT = {"type": "function", "function": LOOSE["tools"][0]["function"] | {"strict": True}}
BODIES = [
    ("chat/completions", CHAT | {"novel": 1, "reasoning_effort": "high", "chat_template_kwargs": {"mood": "glad"}}),
    ("chat/completions", LOOSE | {"tool_choice": "required"}),
    ("chat/completions", LOOSE | {"tools": [STRICT]}),
    ("chat/completions", CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": UNENFORCEABLE}}}),
    ("chat/completions", CHAT | {"cachesalt": "a"}),
    ("chat/completions", CHAT | {"messages": []}),
    ("chat/completions", CHAT | {"logit_bias": {"99999": 1}}),
    ("chat/completions", CHAT | {"stop": [""]}),
    ("messages", body("anthropic", "x-anthropic-billing-header: cch=1;\nBe brief.", ["</s>", "So"], thread="t")),
    ("responses", {"input": "Hi", "max_output_tokens": 1, "store": True}),
    ("responses", {"input": "Hi", "tools": [{"type": "web_search"}]}),
    ("completions", {"prompt": ["one", "two and three"], "max_tokens": 1}),
    ("completions", {"prompt": [1, 99999]}),
    ("completions", {"prompt": ""}),
]


def test_lint_refuses_ignores_and_counts_what_the_router_does(cluster, folder):
    model, refusals = load_model(Serving(str(folder))), 0
    for route, sent in BODIES:
        answer = post(cluster, route, sent)
        report = analyse(io.BytesIO(jsonl([sent, {"prompt": [1]}]).encode()), model, BLOCK_SIZE)
        if error := answer.get("error"):
            (refused,) = report.refused
            assert error["message"].endswith(refused.reason)
            refusals += 1
            continue
        assert (report.refused, report.substitutes) == ([], [])
        assert [each.field for each in report.ignored_fields] == answer["kvtier"]["ignored_fields"]
        parts = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        assert report.prompt_tokens - 1 == sum(answer["usage"].get(part, 0) for part in parts)
    assert refusals == 9
