import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvtier.core.errors import SetupError
from kvtier_tools.cli.main import app
from kvtier_tools.lint import loading
from tests import tiny
from tests.e2e.running import kvtier
from tests.tools.lint.logs import Writer, body, jsonl, support_log


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text(jsonl(support_log(["timestamp"], tools=0)) + "broken\n")
    return path


def run(*arguments):
    return CliRunner().invoke(app, ["lint", "--context-length", "8192", *map(str, arguments)])


def test_findings_alone_exit_with_0_and_a_rate_below_the_gate_with_1(log, tiny_model):
    report = json.loads(run(log, "--model", tiny_model, "--json").stdout)
    assert report["findings"][0]["kind"] == "timestamp" and report["skipped"][0]["line"] == 25
    assert report["hit_rate"] < 0.05 < 0.8 < report["hit_rate_fixed"] and not report["estimated"]
    assert run(log, "--model", tiny_model, "--fail-under", "0%").exit_code == 0
    failed = run(log, "--model", tiny_model, "--fail-under", 50)
    assert failed.exit_code == 1 and "below --fail-under 50" in str(failed.exception)
    assert "text line 1 | Current time: 2025" in failed.stdout and "Skipped line 25" in failed.stdout


@pytest.mark.parametrize("flags", [("--fail-under", "101"), ("--fail-under", "nan"), ("--block-size", "0")])
def test_a_wrong_flag_exits_with_2(log, flags):
    assert run(log, *flags).exit_code == 2


def test_a_missing_log_or_model_is_named(log, tmp_path):
    assert "No such file" in str(run(tmp_path / "none").exception)
    assert "has no tokenizer" in str(run(log, "--model", tmp_path).exception)
    (tmp_path / "tokenizer.json").write_text("{")
    assert "cannot load the model's tokenizer" in str(run(log, "--model", tmp_path).exception)


def test_a_diff_shows_whitespace_and_escapes_the_rest(tmp_path, tiny_model):
    rules = Writer("en", 0).lines(8)
    log = tmp_path / "log.jsonl"
    log.write_text(jsonl(body("openai", f"[bold]\x1b[2J\u202e a{end}{rules}", ["Hi"]) for end in ("\n", " \t\r\n")))
    lines = run(log, "--model", tiny_model).stdout.split("\n")
    assert r"   - log line 1, text line 1 | [bold]\x1b[2J\u202e·a\n" in lines
    assert r"   + log line 2, text line 1 | [bold]\x1b[2J\u202e·a·\t\r\n" in lines
    assert all(line.isprintable() for line in lines)


def test_a_piped_log_is_linted_offline_as_an_estimate_that_passes_no_gate(log, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = kvtier("lint", "-", "--fail-under", 0, input=log.read_text(), env=os.environ | offline)
    assert done.returncode == 1 and "estimated from characters" in done.stderr.splitlines()[-1]
    assert "estimated without a tokenizer" in done.stdout and "[timestamp]" in done.stdout


def test_a_model_is_read_as_workers_read_it_but_without_torch(log, tiny_model):
    done = kvtier("lint", log, "--model", tiny_model, "--json", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    (refused,) = json.loads(done.stdout)["refused"]
    assert refused["reason"].endswith(f"the model's context length is {tiny.CONTEXT_TOKENS}")
    assert all(line.startswith("import time:") for line in done.stderr.splitlines())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tokenizers" in imported and "torch._C" not in imported


def gate(tmp_path, bodies, *flags):
    (tmp_path / "gated.jsonl").write_text(jsonl(bodies))
    return run(tmp_path / "gated.jsonl", "--fail-under", 0, *flags)


TOOLS = list(support_log(requests=2, tools=1))
PLAIN = [body("openai", "Be brief.", ["Hi"])] * 2
IMAGE = body("openai", "Be brief.", [[{"type": "image_url", "image_url": {"url": "data:,"}}]])
TOOL_TEMPLATE = "{{ tools | tojson }}" + tiny.CHAT_TEMPLATE
CALLS = {
    "start_anchor": "assistant",
    "fields": {"tool_calls": {"open": "<call>", "close": "</call>", "content": "json"}},
}


@pytest.mark.parametrize(
    ("bodies", "template", "why"),
    [
        (TOOLS, tiny.CHAT_TEMPLATE, ["refuse 2 requests", "tools are counted as JSON", "--chat-template that shows"]),
        (PLAIN, "{{ raise_exception('never ' ~ messages | length) }}", ["never 2", "counted as ChatML"]),
        ([*PLAIN, IMAGE], tiny.CHAT_TEMPLATE, ["refuse 1 request (line 3", "image 1", "out of the log"]),
        ([*PLAIN, {"messages": []}], tiny.CHAT_TEMPLATE, ["refuse 1 request (line 3", "0 messages"]),
        ([PLAIN[0] | {"temperature": -1}], tiny.CHAT_TEMPLATE, ["temperature is -1", "out of the log"]),
        (TOOLS, TOOL_TEMPLATE, ["refuse 2 requests", "--response-template"]),
    ],
)
def test_the_gate_fails_on_a_substitute_or_a_refusal_and_says_why(tmp_path, tiny_model, bodies, template, why):
    (tmp_path / "chat.jinja").write_text(template)
    flags = ["--model", tiny_model, "--chat-template", tmp_path / "chat.jinja"]
    failed = gate(tmp_path, bodies, *flags)
    assert failed.exit_code == 1 and [text for text in why if text not in str(failed.exception)] == []
    assert "The router would refuse" in failed.stdout and run(tmp_path / "gated.jsonl", *flags).exit_code == 0


def test_the_gate_passes_with_a_named_template_a_response_template_and_ignored_fields(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TOOL_TEMPLATE)
    (tmp_path / "calls.json").write_text(json.dumps(CALLS))
    bodies = [TOOLS[0], TOOLS[1] | {"next_years_field": 1}, *PLAIN]
    passed = gate(tmp_path, bodies, "--model", folder, "--response-template", tmp_path / "calls.json")
    assert passed.exit_code == 0, passed.exception
    assert "ignore these fields:\n   1 request (line 2): next_years_field" in passed.stdout
    assert "about" not in passed.stdout.split("\n")[1] and "refuse" not in passed.stdout


def test_special_token_text_is_plain_unless_the_tenant_opted_out(tmp_path, tiny_model):
    plain, special = (
        json.loads(gate(tmp_path, [body("openai", "</s>", ["Hi"])], "--model", tiny_model, "--json", *flags).stdout)
        for flags in ([], ["--special-tokens-in-chats"])
    )
    assert plain["prompt_tokens"] - special["prompt_tokens"] == len("</s>") - 1


def fetch(port, cache, wait_s):
    script = f"from kvtier_tools.lint.loading import find_tokenizer; print(find_tokenizer('a/b', {wait_s}))"
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    env = os.environ | hub | {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120)


class Mirror(BaseHTTPRequestHandler):
    """Like many, it does not say why it has no such file."""

    FILES = ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json")

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.data = json.dumps({"id": "a/b", "siblings": [{"rfilename": file} for file in self.FILES]}).encode()
        self.send_response(200 if name in self.FILES or self.path.startswith("/api/") else 404)
        for header, value in {
            "X-Repo-Commit": "a" * 40,
            "ETag": f'"{hashlib.sha1(name.encode()).hexdigest()}"',
            "Content-Length": len(self.data),
        }.items():
            self.send_header(header, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.data)


def test_only_the_tokenizers_files_are_fetched_and_then_no_hub_is_needed(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        fetched = fetch(mirror.server_port, tmp_path, 100)
        mirror.shutdown()
        assert (folder := fetched.stdout), fetched.stderr[-300:]
        assert sorted(file.name for file in Path(folder.strip()).iterdir()) == list(Mirror.FILES[1:])
        assert fetch(mirror.server_port, tmp_path, 100).stdout == folder


def test_a_silent_hub_is_given_up_on(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "no answer within 1 s" in fetch(silent.getsockname()[1], tmp_path, 1).stderr


def test_a_named_model_is_never_replaced_by_an_estimate(monkeypatch):
    def unreachable(name, wait_s):
        raise SetupError("no network")

    monkeypatch.setattr(loading, "find_tokenizer", unreachable)
    assert loading.load_model(loading.Serving()).name is None
    for serving in (loading.Serving(loading.DEFAULT_MODEL), loading.Serving(context_tokens=9)):
        with pytest.raises(SetupError, match="no network"):
            loading.load_model(serving)
