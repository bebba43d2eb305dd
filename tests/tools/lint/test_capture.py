"""The hook in docs/using/prompts.md, with the real SDKs."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from kvtier_tools.lint.log.prompts import read_prompts

PAGE = Path(__file__).parents[3] / "docs/using/prompts.md"


class RefusingOnce(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(429 if len(self.server.bodies) == 1 else 200)
        for name, value in {"Content-Type": "application/json", "Content-Length": 2, "retry-after-ms": 1}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"{}")


def test_the_documented_hook_logs_each_prompt_once_and_lint_reads_it(tmp_path, monkeypatch):
    (snippet,) = [
        code for code in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S) if "capture" in code
    ]
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), RefusingOnce) as server:
        server.bodies, names = [], {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for vendor in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{vendor}_BASE_URL", f"http://127.0.0.1:{server.server_port}")
            monkeypatch.setenv(f"{vendor}_API_KEY", "a-secret")
        exec(snippet, names)
        with names["log"], names["gpt"] as gpt, names["claude"] as claude:
            messages = [{"role": "user", "content": "你好\nthere"}]
            gpt.chat.completions.create(model="m", messages=messages)
            gpt.responses.create(model="m", input=messages)
            claude.messages.create(model="m", max_tokens=1, messages=messages)
            claude.messages.count_tokens(model="m", messages=messages)
        server.shutdown()
    log = tmp_path / "requests.jsonl"
    assert [json.loads(line) for line in log.read_bytes().splitlines()] == server.bodies[1:4]
    with log.open("rb") as file:
        assert [prompt.content.messages for prompt in read_prompts(file)] == [messages] * 3
    assert b"a-secret" not in log.read_bytes() and log.stat().st_mode & 0o077 == 0
