"""Real kvtier processes, on loopback."""

import contextlib
import hashlib
import json
import re
import subprocess
import sys
import urllib.request
from unittest import mock

import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from kvtier.runtime.children import module_command
from kvtier.runtime.datadir import read_secret
from kvtier.worker_auth.access import WorkerAccess
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.settings import UpSettings
from tests.waiting import wait_for

KVTIER = [sys.executable, "-m", "kvtier_tools"]
SMALL = {
    "block_size": 8,
    "device_cache": "256tokens",
    "host_cache": "1024tokens",
    "disk_cache": "16MiB",
    "device": "cpu",
    "load_policy": "always",  # a tiny model recomputes faster than a busy machine loads
}
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]

_EVEN_ROUTER = """
from unittest import mock
from kvtier_tools.__main__ import main
with mock.patch("kvtier_router.routing.estimates._SAME_SPEED", float("inf")):
    main()
"""
EVEN_ROUTER = [sys.executable, "-P", "-c", _EVEN_ROUTER]


class _EvenCluster(LocalCluster):
    """Its router takes the workers for equally fast, as they are.

    A tiny model's warm-up lasts milliseconds, so a busy machine can make one worker seem several times slower than
    its sibling. The router would then rightly avoid it, and no test could say where a request goes.
    """

    def _start(self):
        def command(module, *arguments):
            even = [*EVEN_ROUTER, *arguments]
            return even if arguments[0] == "router" else module_command(module, *arguments)

        with mock.patch("kvtier_tools.server_process.module_command", command):
            super()._start()


def cluster_of(model, data_dir, **settings):
    fixed = {"model": str(model), "data_dir": data_dir, "grpc_port": 0, "http_port": 0, "served_model_name": "tiny"}
    log = []
    cluster = _EvenCluster(UpSettings(**SMALL | fixed | settings), lambda line: (log.append(line), print(line)))
    cluster.log = log
    return cluster


def write_tenants(path, *names, groups=(), **options):
    """Each tenant's key is `key-NAME`. `options` maps a name to more of its entry."""
    entries = [
        {"id": name, "api_key_sha256": [hashlib.sha256(f"key-{name}".encode()).hexdigest()], **options.get(name, {})}
        for name in names
    ]
    path.write_text(json.dumps({"tenants": entries, "groups": [{"id": name} for name in groups]}))
    return path


def tiers(answer):
    return {tier: tokens for tier, tokens in answer.cache.by_tier.items() if tokens}


def metrics(http_address, name, label, token=""):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", f"Bearer {token}")] if token else []
    with opener.open(f"http://{http_address}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return {item.labels[label]: item.value for family in families for item in family.samples if item.name == name}


def kvtier(*arguments, **options):
    return subprocess.run([*KVTIER, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def wait_for_line(self, pattern):
        def found():
            match = re.search(pattern, self.log.read_text())
            assert match or self.process.poll() is None, self.log.read_text()
            return match

        return wait_for(found, 180)


@contextlib.contextmanager
def server(log, *arguments, command=None):
    with log.open("w") as file:
        process = subprocess.Popen([*(command or KVTIER), *map(str, arguments)], stdout=file, stderr=file)
    try:
        yield Server(process, log)
    finally:
        process.kill()
        process.wait()


def part(pid, module):
    """The engine or the disk process of a worker."""
    (found,) = [child for child in psutil.Process(pid).children() if module in " ".join(child.cmdline())]
    return found


def all_gone(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_for(lambda: not any(map(alive, processes)), 30)


def worker_channel(address, token_file):
    """A blocking channel, to call a worker as a router would."""
    return WorkerAccess(read_secret(token_file)).channel(address, grpc)
