import socket

import pytest

from kvtier.core.errors import SetupError
from kvtier_tools.bench.options import Address
from tests.tools.bench.mock_openai import mock_openai

pytestmark = pytest.mark.usefixtures("no_pauses")

SHORT = ["--prefix-tokens=128", "--repeats=1"]


@pytest.mark.parametrize(
    ("text", "name", "url"),
    [
        ("http://127.0.0.1:80", "127.0.0.1:80", "http://127.0.0.1:80/v1"),
        ("a b=http://[::1]:80/v1/", "a b", "http://[::1]:80/v1"),
        ("https://localhost/a=b/v1/chat/completions", "localhost", "https://localhost/a=b/v1"),
    ],
)
def test_a_url_may_have_a_name_and_end_anywhere_in_the_api(text, name, url):
    assert Address.parse(text) == Address(name, url)


@pytest.mark.parametrize(
    "text", ["", "localhost:80", "a=", "ftp://localhost", "http://localhost:x", "http://[", "http://a b"]
)
def test_what_is_no_url_is_refused(text):
    with pytest.raises(SetupError, match=r"is not \[NAME=\]URL"):
        Address.parse(text)


def test_servers_take_turns_at_prompts_of_one_length(bench):
    turns = []
    with mock_openai(turns=turns, key="k") as a, mock_openai(turns=turns, usage=False, token_ids=False) as b:
        result = bench("prefix", f"--url=[/a]={a.url}", f"--url=b={b.url}/v1", "--api-key=k", *SHORT)
    assert turns[2:] == [a, b, b, a, a, b, b, a]
    assert {len(prompt) for server in (a, b) for prompt in server.prompts[1:]} == {148}
    assert [sample["cached_tokens"] for sample in result["servers"]["[/a]"]["warm"]["samples"]] == [128] * 3
    assert result["servers"]["b"]["warm"]["median_cached_tokens"] is None
    assert "[/a]" in result["stdout"]


def test_a_second_run_finds_nothing_cached_by_the_first(bench):
    with mock_openai() as server:
        results = [bench("prefix", f"--url=a={server.url}", *SHORT) for _ in range(2)]
    assert results[1]["servers"]["a"]["cold"]["median_cached_tokens"] < 12


def test_a_working_set_is_warmed_once_and_then_drawn_from(bench):
    with mock_openai() as server:
        result = bench("working-set", f"--url=a={server.url}", "--prefixes=3", "--prefix-tokens=80", "--requests=7")
    assert len({tuple(prompt[:80]) for prompt in server.prompts[1:]}) == 3
    assert [len(result["servers"]["a"][group]["samples"]) for group in ("cold", "warm")] == [3, 7]
    assert result["servers"]["a"]["shares"] == {"cached": 0.8, "recomputed": 0.2}


def test_steps_are_timed_at_both_lengths_and_the_long_prompt_is_computed_once(bench):
    with mock_openai(models=["m", "n"]) as server:
        flags = ["--served-model-name=n", "--prefix-tokens=128", "--new-tokens=500", "--repeats=2"]
        steps = bench("decode", f"--url=a={server.url}", *flags)["steps"]["a"]
    assert [(step["context_tokens"], len(step["samples_ms"])) for step in steps] == [(64, 2), (128, 2)]
    assert len({tuple(prompt) for prompt in server.prompts if len(prompt) == 128}) == 1


@pytest.mark.parametrize(
    ("traits", "flags", "problem"),
    [
        ({"key": "k"}, [], "401: wrong key None; give --api-key"),
        ({"key": "k"}, ["--api-key=secret"], "401: wrong key Bearer KEY; check --api-key"),
        ({}, ["--api-key=a\nb"], "--api-key must be printable"),
        ({}, ["--url=b={url}/other"], "404: no such route; check --url"),
        ({}, ["--url=a={url}"], "two servers are named 'a'"),
        ({}, ["--url=http://me:secret@127.0.0.1"], "--url must hold no user or password"),
        ({"page": "<html>\n</html>"}, [], "sent no OpenAI list of models"),
        ({}, ["--served-model-name=x"], "404: no such model; check --url and --served-model-name"),
        ({"models": ["m", "n"]}, [], r"\['m', 'n'\]; choose one with --served-model-name"),
        ({"streams": False}, [], "does not stream"),
        ({"chunks": []}, [], "ended its stream without a token"),
        ({"chunks": [{"choices": 1}]}, [], "sent no OpenAI chunk"),
        ({"chunks": [{"error": {"message": "out of memory"}}]}, [], "failed in its stream: out of memory"),
        ({"context_tokens": 100}, [], "counted 100 tokens in a prompt of 148"),
    ],
)
def test_a_server_that_cannot_be_measured_is_explained_in_one_line(bench, traits, flags, problem):
    with mock_openai(**traits) as server, pytest.raises(SetupError, match=problem) as raised:
        bench("prefix", f"--url=a={server.url}", *(flag.format(url=server.url) for flag in flags), *SHORT)
    assert "\n" not in str(raised.value) and "secret" not in str(raised.value)


def test_a_port_where_nothing_listens_is_named(bench):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(SetupError, match=f"{url}.* did not answer: .*refused; check --url"):
            bench("prefix", f"--url={url}", "--local", *SHORT)
