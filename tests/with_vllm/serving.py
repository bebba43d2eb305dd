"""Processes with a vLLM that serves."""

import contextlib
import re

import psutil

from kvtier.runtime.datadir import secret_file
from tests.e2e.running import server
from tests.waiting import wait_for

BLOCK = 32
VLLM_FLAGS = ["--dtype=float32", "--enforce-eager", "--gpu-memory-utilization=0.2"]
_START_S = 500


def wait_for_start(running, pattern, times=1):
    def found():
        matches = re.findall(pattern, running.log.read_text())
        assert running.process.poll() is None, running.log.read_text()
        return matches[times - 1 :]

    return wait_for(found, _START_S)[0]


@contextlib.contextmanager
def vllm_worker(model, folder, name, *flags, vllm_flags=(), block_size=BLOCK):
    """It is not yet serving on return."""
    own = [f"--data-dir={folder / name}", f"--name={name}", f"--worker-token-file={secret_file(folder, 'token')}"]
    sizes = ["--device-cache=1024tokens", "--host-cache=8192tokens", "--disk-cache=256MiB", "--load-policy=always"]
    vllm = [model, "--served-model-name", "tiny", *VLLM_FLAGS, *vllm_flags]
    own += [f"--block-size={block_size}"] if block_size else []
    with server(folder / f"{name}.log", "worker", "--engine=vllm", *own, *sizes, *flags, "--", *vllm) as running:
        yield running


def family(running):
    return psutil.Process(running.process.pid).children(recursive=True)


def named(running, title):
    return [child for child in family(running) if title in " ".join(child.cmdline())]
