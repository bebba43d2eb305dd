"""A real Ray head. Ray looks beyond the machine by default, so it runs in a network namespace with only loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.waiting import wait_for

ROOT = Path(__file__).parents[2]
_AS_ROOT = os.geteuid() == 0
_UNSHARE = ["unshare", "--net", *([] if _AS_ROOT else ["--map-root-user"])]
_ENTER = ["nsenter", "--net", *([] if _AS_ROOT else ["--user", "--preserve-credentials"])]
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && exec setpriv --pdeathsig TERM "$@"', "sh"]  # and no orphan
_LIVING_ACTORS = """
import json
from ray.util.state import list_actors
print(json.dumps([actor.class_name for actor in list_actors(filters=[("state", "!=", "DEAD")])]))
"""


class RayHead:
    def __init__(self, process, environment, folder):
        self._process, self._environment, self.folder = process, environment, folder
        self.namespace = None

    def command(self, *arguments):
        """For `subprocess`, to run in the head's namespace."""
        words = [*_ENTER, f"--target={self._process.pid}", *map(str, arguments)]
        return {"args": words, "env": self._environment, "cwd": ROOT, "text": True}

    def run(self, *arguments):
        return subprocess.run(**self.command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=500)

    def submit(self, *entrypoint, options=()):
        return self.run("ray", "job", "submit", "--working-dir", ".", *options, "--", *entrypoint)

    def leftovers(self):
        """The scale test's actors, processes and folders."""
        listed = subprocess.run(**self.command("python", "-c", _LIVING_ACTORS), capture_output=True, timeout=120)
        assert listed.returncode == 0, listed.stderr
        actors = [name for name in json.loads(listed.stdout) if name.endswith("Actor")]
        return [*actors, *filter(_of_a_scale_test, self.processes()), *self.folder.glob("kvtier-scale-*")]

    def processes(self):
        """All that were started in the head's namespace, orphans too."""
        return [
            process for process in psutil.process_iter() if self.namespace and _namespace(process.pid) == self.namespace
        ]


def _namespace(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/ns/net").readlink()
    return None


def _of_a_scale_test(process):
    """A part of kvtier that `kvtier up` has not started."""
    with contextlib.suppress(psutil.Error):
        own, *above = (" ".join(other.cmdline()) for other in (process, *process.parents()))
        return "-P -m kvtier" in own and not any("kvtier_tools up" in words for words in above)
    return False


def _need_namespace():
    try:
        subprocess.run([*_UNSHARE, *_WITH_LOOPBACK, "nsenter", "-V"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        reason = f"Ray is started only in a network namespace, which util-linux and iproute2 could not make: {cause}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextlib.contextmanager
def ray_head():
    _need_namespace()
    folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # the paths of Ray's sockets must be short
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # without it Ray asks the clouds' metadata addresses
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith("RAY_") or name.lower().endswith("_proxy") or name == "PYTHONDONTWRITEBYTECODE")
    }
    environment = inherited | {
        **dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR"], str(folder)),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HF_HUB_OFFLINE": "1",
        "RAY_AUTH_MODE": "token",  # the default only from Ray 2.61 on
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265",
        "RAY_JOB_STOP_WAIT_TIME_S": "60",  # on a busy machine
        "RAY_worker_niceness": "0",
    }
    isolated = [*_UNSHARE, *_WITH_LOOPBACK]
    subprocess.run([*isolated, "ray", "get-auth-token", "--generate"], env=environment, capture_output=True, check=True)
    flags = ["--node-ip-address=127.0.0.1", "--port=26379", "--num-cpus=2", "--object-store-memory=100000000"]
    log = folder / "head.log"
    with log.open("w") as file:
        start = [*isolated, "ray", "start", "--head", "--block", "--num-gpus=0", *flags]
        process = subprocess.Popen(start, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=file, stderr=file)
    head = RayHead(process, environment, folder)
    try:
        head.namespace = wait_for(lambda: (now := _namespace(process.pid)) != _namespace(os.getpid()) and now)
        wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 240)
        assert process.poll() is None, log.read_text()
        yield head
    finally:
        family = head.processes() if process.poll() is None else []  # a dead namespace's number can be another's
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        for survivor in family:
            with contextlib.suppress(psutil.Error):
                survivor.kill()
        process.kill()
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)
