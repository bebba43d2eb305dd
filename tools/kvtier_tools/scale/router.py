"""A router as an actor. The router is the actor's child, so that its CPU time and memory have none of Ray's in them."""

import contextlib
import hashlib
import http.client
import json
import secrets
from dataclasses import dataclass, field

import psutil
import ray
from prometheus_client.parser import text_string_to_metric_families

from kvtier.core.errors import SetupError
from kvtier.runtime.addresses import join_address
from kvtier_router.settings import RouterSettings
from kvtier_tools.probes.process import cpu_s, worker_memory_bytes
from kvtier_tools.scale.node import NodeResources
from kvtier_tools.scale.plan import Policy
from kvtier_tools.scratch import show_problems
from kvtier_tools.server_process import ServerProcess

_METRICS_S = 60


def _secret() -> str:
    return secrets.token_hex(32)


@dataclass(frozen=True, repr=False)
class Secrets:
    """The keys and tokens that are made for one fleet."""

    api_keys: list[str]
    salt: str = field(default_factory=_secret)
    worker_token: str = field(default_factory=_secret)
    admin_token: str = field(default_factory=_secret)
    metrics_token: str = field(default_factory=_secret)


class RouterActor:
    def start(self, name: str, policy: Policy, workers: list[str], keys: Secrets) -> str:
        """Returns the address on which it will soon listen."""
        self._node = node = NodeResources(ray.util.get_node_ip_address())
        self._muted = False
        self._metrics_token = keys.metrics_token
        tenants = [
            {"id": f"tenant-{number}", "api_key_sha256": [hashlib.sha256(key.encode()).hexdigest()]}
            for number, key in enumerate(keys.api_keys)
        ]
        self._settings = settings = RouterSettings.model_validate(
            {
                "bind": node.ip,
                "data_dir": node.folder,
                "grpc_port": node.reserve_port(),
                "http_port": node.reserve_port(),
                "worker_addresses": workers,
                "tenants": node.write("tenants.yaml", json.dumps({"tenants": tenants})),
                "salt_secret_file": node.write("salt-secret", keys.salt),
                "worker_token_file": node.write("worker-token", keys.worker_token),
                "admin_token_file": node.write("admin-token", keys.admin_token),
                "metrics_token_file": node.write("metrics-token", keys.metrics_token),
            }
        )
        if policy == "kvtier":
            self._process = ServerProcess(name, "router", settings, self._show)
        else:
            self._process = ServerProcess(name, policy, settings, self._show, "kvtier_tools.scale.round_robin")
        return join_address(node.ip, settings.grpc_port)

    def problem(self) -> str | None:
        return self._process.failure()

    def cpu_s(self) -> float:
        return cpu_s(self._running())

    def memory_bytes(self) -> int | None:
        return worker_memory_bytes(self._running().pid)

    def failovers(self) -> int:
        address = join_address(self._node.ip, self._settings.http_port)
        with contextlib.closing(http.client.HTTPConnection(address, timeout=_METRICS_S)) as connection:
            connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {self._metrics_token}"})
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        (failovers,) = (family for family in families if family.name == "kvtier_failovers")
        return round(sum(sample.value for sample in failovers.samples))

    def mute_logs(self) -> None:
        self._muted = True

    def _show(self, line: str) -> None:
        if not self._muted:
            show_problems(line)

    def _running(self) -> psutil.Process:
        if problem := self.problem():
            raise SetupError(problem)
        return psutil.Process(self._process.pid)
