"""One router, with a scripted worker for each model."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from kvtier_tools.cluster import get_page
from tests.clients.models import CONTEXT_TOKENS
from tests.e2e.running import write_tenants
from tests.waiting import wait_for

# The suite has a network of its own, so these ports are free.
ADDRESS = "127.0.0.1:8080"
URL = f"http://{ADDRESS}"
KEY = "key-agents"
_FIRST_WORKER_PORT = 8081
_PYTHON = os.environ.get("SERVER_PYTHON", sys.executable)  # the servers run without the clients' packages
_WORKER = Path(__file__).with_name("scripted_worker.py")


@contextlib.contextmanager
def serving(models, folder):
    """Every model is served on entry."""
    (folder / "token").write_text("t" * 32)
    processes = []
    with contextlib.ExitStack() as stack:

        def start(name, *arguments, **variables):
            shared = [f"--data-dir={folder / name}", f"--worker-token-file={folder / 'token'}"]
            process = subprocess.Popen([_PYTHON, "-P", *arguments, *shared], env=os.environ | variables)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        def is_ready():
            assert all(process.poll() is None for process in processes), "a server has stopped"
            return get_page(ADDRESS, "/readyz") is not None

        ports = range(_FIRST_WORKER_PORT, _FIRST_WORKER_PORT + len(models))
        for model, port in zip(models, ports, strict=True):
            flags = [f"--model={model.folder}", f"--served-model-name={model.name}", f"--name={model.name}"]
            flags += [f"--grpc-port={port}", "--device=cpu", "--threads=1", "--disk-cache=0"]
            flags += [f"--device-cache={2 * CONTEXT_TOKENS}tokens", f"--host-cache={CONTEXT_TOKENS}tokens"]
            start(model.name, _WORKER, "worker", *flags, SCRIPT=model.script_file, PROMPTS=model.prompts_file)
        addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
        flags = [f"--worker-addresses={addresses}", f"--min-workers={len(models)}", "--grpc-port=0"]
        start("router", "-m", "kvtier_tools", "router", *flags, f"--tenants={write_tenants(folder / 't', 'agents')}")
        wait_for(is_ready, 180)
        yield
