"""The official SDKs against real workers."""

import contextlib
import json
import urllib.request

import anthropic
import openai
import pytest

from kvtier import Client
from kvtier.core.errors import SetupError
from kvtier_workers.checkpoint import find_model
from kvtier_workers.settings import DEFAULT_MODEL
from tests import tiny
from tests.e2e.running import cluster_of, metrics, write_tenants
from tests.waiting import wait_for

TOOL_TEMPLATE = "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}{% endfor %}" + tiny.CHAT_TEMPLATE
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
VALID = [{"city": city, "warm": warm} for city in ("Oslo", "Rome") for warm in (False, True)]
ROUTES = ["completions", "chat", "messages"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    model = tiny.save_model(folder / "model")
    (model / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    tenants = write_tenants(folder / "tenants.json", "a", "b")
    with cluster_of(model, folder / "data", tenants=tenants, device_cache="512tokens") as running:
        running.metrics_token = (folder / "data" / "secrets" / "metrics-token").read_text().strip()
        yield running


@contextlib.contextmanager
def clients(cluster, tenant="a"):
    options = {"api_key": f"key-{tenant}", "max_retries": 0}
    url = f"http://{cluster.http_address}"
    with (
        openai.OpenAI(base_url=f"{url}/v1", **options) as first,
        anthropic.Anthropic(base_url=url, **options) as second,
    ):
        yield first, second


def user(text):
    return [{"role": "user", "content": text}]


def cached_tokens(cluster, route, tenant, text, **extra):
    options = {"model": "tiny", "max_tokens": 1, "extra_body": extra}
    with clients(cluster, tenant) as (gpt, claude):
        if route == "messages":
            return claude.messages.create(messages=user(text), **options).usage.cache_read_input_tokens
        if route == "chat":
            answer = gpt.chat.completions.create(messages=user(text), **options)
        else:
            answer = gpt.completions.create(prompt=text, **options)
        return answer.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("route", ROUTES)
def test_a_tenant_gets_no_cached_tokens_from_another_whatever_its_salt(cluster, route):
    text = f"{ROUTES.index(route)} is a secret of tenant a. " * 3  # no two routes share even the first block
    for salt in ("", "a", "key-a"):
        extra = {"cache_salt": salt, "prompt_cache_key": "same"}
        cached_tokens(cluster, route, "a", text, **extra)
        assert cached_tokens(cluster, route, "a", text, **extra) >= 64
        assert cached_tokens(cluster, route, "b", text, **extra, cache_mode="read_only") == 0  # or it would hit its own


def test_a_completion_of_token_ids_has_the_tokens_and_logprobs_of_transformers(cluster, tiny_model):
    folder, prompt = tiny_model, tiny.random_tokens(20, 1)
    tokens = tiny.plain_greedy(folder, prompt, 6)
    rows = tiny.plain_logits(folder, prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1)
    options = {"model": "tiny", "prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 2}
    with clients(cluster) as (gpt, _):
        (choice,) = gpt.completions.create(**options, extra_body={"ignore_eos": True}).choices
        chunks = list(gpt.completions.create(**options, stream=True, extra_body={"ignore_eos": True}))
    assert choice.text == "".join(chunk.choices[0].text for chunk in chunks) == tiny.byte_tokenizer().decode(tokens)
    assert choice.logprobs.token_logprobs == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)
    assert (choice.finish_reason, chunks[-1].kvtier["cached_tokens"]) == ("length", 19)


def test_a_chat_without_max_tokens_fills_the_context(cluster):
    with clients(cluster) as (gpt, _):
        answer = gpt.chat.completions.create(model="tiny", messages=user("x" * 480), extra_body={"ignore_eos": True})
    assert answer.choices[0].finish_reason == "length" and answer.usage.total_tokens >= tiny.CONTEXT_TOKENS


def test_the_pipelines_refusals_reach_a_streaming_client_as_statuses(cluster):
    with clients(cluster) as (gpt, claude):
        with pytest.raises(openai.NotFoundError, match="absent"):
            gpt.chat.completions.create(model="absent", messages=user("x"), stream=True)
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            claude.messages.create(model="tiny", messages=user("x" * 600), max_tokens=1, stream=True)


def test_a_prefill_is_continued_rather_than_closed(cluster):
    options = {"model": "tiny", "max_tokens": 1, "extra_body": {"cache_salt": "prefill"}}
    with clients(cluster) as (_, claude):
        usages = [
            claude.messages.create(messages=messages, **options).usage
            for messages in (user("Hi"), [*user("Hi"), {"role": "assistant", "content": "Well"}])
        ]
    plain, prefilled = (u.input_tokens + u.cache_read_input_tokens + u.cache_creation_input_tokens for u in usages)
    assert prefilled == plain + len("Well")


def test_an_answer_follows_the_json_schema(cluster):
    options = {"model": "tiny", "messages": user("Weather?"), "max_tokens": 200}
    with clients(cluster) as (gpt, claude):
        schema_format = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
        (choice,) = gpt.chat.completions.create(**options, response_format=schema_format).choices
        message = claude.messages.create(**options, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert json.loads(choice.message.content) in VALID and choice.finish_reason == "stop"
    assert json.loads(message.content[0].text) in VALID and message.stop_reason == "end_turn"


def test_a_forced_tool_choice_gives_a_valid_call(cluster):
    options = {"model": "tiny", "messages": user("Weather?"), "max_tokens": 200}
    with clients(cluster) as (gpt, claude):
        tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
        (choice,) = gpt.chat.completions.create(**options, tools=tools, tool_choice="required").choices
        tools = [{"name": name, "input_schema": SCHEMA} for name in "fg"]
        with claude.messages.stream(**options, tools=tools, tool_choice={"type": "tool", "name": "g"}) as stream:
            message = stream.get_final_message()
    assert choice.finish_reason == "tool_calls"
    assert json.loads(choice.message.tool_calls[0].function.arguments) in VALID
    assert (message.stop_reason, message.content[0].name) == ("tool_use", "g") and message.content[0].input in VALID


def test_a_chats_second_turn_hits_the_blocks_of_the_first_turn_and_of_its_answer(tmp_path):
    try:
        folder = find_model(DEFAULT_MODEL)
    except SetupError as error:
        pytest.skip(str(error))
    first = user("Tell me a long story about a lighthouse.")
    options = {"model": "tiny", "max_tokens": 24}
    with cluster_of(folder, tmp_path, dtype="float32") as real, clients(real) as (gpt, claude):
        one = gpt.chat.completions.create(messages=first, temperature=0, **options)
        second = [*first, {"role": "assistant", "content": one.choices[0].message.content}, *user("Go on.")]
        two = gpt.chat.completions.create(messages=second, **options | {"max_tokens": 1})
        # The answer's last token was never fed to the model.
        stored = one.usage.total_tokens - 1
        assert two.usage.prompt_tokens_details.cached_tokens == stored > one.usage.prompt_tokens

        options["extra_body"] = {"temperature": 0, "cache_salt": "messages"}
        message = claude.messages.create(messages=first, **options)
        second = [*first, {"role": "assistant", "content": message.content}, *user("Go on.")]
        usage = claude.messages.create(messages=second, **options | {"max_tokens": 1}).usage
        assert usage.cache_read_input_tokens == stored
        assert usage.input_tokens + stored + usage.cache_creation_input_tokens == two.usage.prompt_tokens


def test_n_choices_prefill_their_prompt_once(cluster):
    def cached():
        return sum(metrics(cluster.http_address, "kvtier_cached_tokens_total", "tier", cluster.metrics_token).values())

    before, prompt = cached(), tiny.random_tokens(65, 77)
    with clients(cluster) as (gpt, _):
        answer = gpt.completions.create(model="tiny", prompt=prompt, n=4, max_tokens=6, seed=1)
    assert (answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens) == (65, 0)
    assert len({choice.text for choice in answer.choices}) == 4
    wait_for(lambda: cached() - before == 3 * 64)


def test_sampling_options_reach_the_engine_over_http_and_grpc(cluster):
    a, b = (tiny.byte_tokenizer().token_to_id(letter) for letter in "ab")
    bias = {a: 100, b: 90}
    with clients(cluster) as (gpt, _):
        options = {"model": "tiny", "prompt": "x", "max_tokens": 4, "temperature": 0, "logit_bias": bias}
        assert gpt.completions.create(**options).choices[0].text == "aaaa"
        assert (
            gpt.completions.create(**options, extra_body={"stop_token_ids": [a], "min_tokens": 2}).choices[0].text
            == "bb"
        )
    with Client(cluster.grpc_address, api_key="key-a") as client:
        answer = client.generate(
            "xyz", logit_bias=bias, stop_token_ids=[a], min_tokens=2, logprobs=0, prompt_logprobs=True
        )
    assert (answer.text, len(answer.prompt_logprobs)) == ("bb", 2)
    assert (
        urllib.request.build_opener(urllib.request.ProxyHandler({}))
        .open(f"http://{cluster.http_address}/health")
        .status
        == 200
    )
