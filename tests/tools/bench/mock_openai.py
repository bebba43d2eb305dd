"""An OpenAI-compatible server on loopback that caches prefixes token by token, and misbehaves on request."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _shared(a, b):
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def refuse(self, status, message):
        self.answer(status, {"error": {"message": message}})

    def admitted(self, path):
        given = self.headers.get("Authorization")
        if self.server.key and given != f"Bearer {self.server.key}":
            return self.refuse(401, f"wrong key\n{given}")
        return self.path == path or self.refuse(404, "no such route")

    def do_GET(self):
        if self.admitted("/v1/models"):
            self.answer(200, self.server.page or {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.admitted("/v1/completions"):
            return None
        if request["model"] not in server.models:
            return self.refuse(404, "no such model")
        if not (server.token_ids or isinstance(request["prompt"], str)):
            return self.refuse(400, "the prompt must be text")
        if not server.streams:
            return self.answer(200, {"choices": [{"text": "a"}]})
        prompt = list(request["prompt"])[: server.context_tokens]
        cached = max((_shared(prompt, seen) for seen in server.prompts), default=0)
        server.prompts.append(prompt)
        server.turns.append(server)
        chunks = [{"choices": [{"text": "a"}]}] * request["max_tokens"]
        if server.usage:
            counts = {"prompt_tokens": len(prompt), "completion_tokens": len(chunks)}
            chunks.append({"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}})
        events = [*map(json.dumps, chunks if server.chunks is None else server.chunks), "[DONE]"]
        return self.answer(200, "".join(f": ping\n\ndata: {event}\n\n" for event in events), "text/event-stream")


@contextlib.contextmanager
def mock_openai(**traits):
    """Servers that are given the same list as `turns` note in it who was asked when."""
    usual = {"models": ["m"], "token_ids": True, "streams": True, "usage": True, "prompts": [], "turns": []}
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(dict.fromkeys(["key", "page", "chunks", "context_tokens"]) | usual | traits)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
