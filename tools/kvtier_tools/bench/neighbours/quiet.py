"""The quiet tenant: one request at a time, each on a new connection, of the kinds that take different paths."""

import contextlib
import http.client
import itertools
import json
import secrets
import time
from dataclasses import dataclass

from kvtier import Client, RequestError
from kvtier_tools.bench.neighbours.cases import CHAT, chat
from kvtier_tools.cluster import LocalCluster

KINDS = ("short chat", "longer chat", "new schema", "gRPC")
_TIMEOUT_S = 15.0


@dataclass(frozen=True)
class Sample:
    kind: str
    ttft_s: float
    failure: str = ""


class QuietTenant:
    """An answer has one token, so its whole time is its TTFT."""

    def __init__(self, cluster: LocalCluster, key: str) -> None:
        self._cluster = cluster
        self._key = key
        self._kinds = itertools.cycle(KINDS)

    def ask(self) -> Sample:
        kind, label, started_at = next(self._kinds), secrets.token_hex(4), time.perf_counter()
        try:
            failure = self._grpc(label) if kind == "gRPC" else self._http(kind, label)
        except (OSError, http.client.HTTPException, RequestError) as error:
            failure = str(error) or type(error).__name__
        return Sample(kind, time.perf_counter() - started_at, failure)

    def _http(self, kind: str, label: str) -> str:
        text = f"{label}: what is new?" + " in the end" * 100 * (kind == "longer chat")
        schema = {"type": "object", "properties": {label: {"type": "string"}}} if kind == "new schema" else None
        status, body = request(self._cluster, self._key, CHAT, json.dumps(chat(text, schema)))
        return "" if status == http.HTTPStatus.OK else f"{status} {body[:200].decode(errors='replace')}"

    def _grpc(self, label: str) -> str:
        with Client(self._cluster.grpc_address, api_key=self._key, timeout_s=_TIMEOUT_S) as client:
            client.generate(f"{label}: what is new?", max_tokens=1)
        return ""


def request(cluster: LocalCluster, key: str, path: str, body: str | None = None) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection(cluster.http_address, timeout=_TIMEOUT_S)) as connection:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()
