"""kvtier's scale test. From the repository's root:

    ray job submit --working-dir . -- python deploy/ray/scale_test.py --workers 8 --simulated --out /tmp/scale

`--help` lists the flags, and docs/operating/scale-test.md explains them. The code that runs is always this folder's.
If kvtier is not installed, runtime-env.yaml installs it, and so what it needs, on each node.
"""

import importlib.metadata
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [".", "workers", "router", "tools"]
_INSIDE = "_KVTIER_IN_RUNTIME_ENV"


def shipped_environment() -> dict[str, Any]:
    import yaml  # Ray needs it too

    environment: dict[str, Any] = yaml.safe_load((ROOT / "deploy/ray/runtime-env.yaml").read_text())
    return environment


def run_here() -> None:
    own = [str(ROOT / source) for source in SOURCES]
    sys.path[:0] = own
    from kvtier_tools.scale.command import main

    environment = shipped_environment() if os.environ.pop(_INSIDE, None) else {}
    # An actor starts in its own node's copy of a submitted folder.
    paths = [*(SOURCES if Path.cwd() == ROOT else []), *own, *filter(None, [os.environ.get("PYTHONPATH")])]
    main(environment | {"env_vars": {"PYTHONPATH": os.pathsep.join(paths), "GRPC_ENABLE_FORK_SUPPORT": "0"}})


def run_in_shipped_environment() -> int:
    """Start this script again with the environment's Python. Ray keeps that while an actor uses it."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    class Keeper:
        def python(self) -> str:
            return sys.executable

    print("kvtier is not installed here, so Ray installs it; the first time, that takes minutes", file=sys.stderr)
    ray.init(address="auto", logging_level="ERROR")
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    keeper = (
        ray.remote(Keeper).options(num_cpus=0, scheduling_strategy=here, runtime_env=shipped_environment()).remote()
    )
    try:
        python = ray.get(keeper.python.remote())
    except ray.exceptions.RayError as error:
        sys.exit(f"{error}\nerror: Ray could not install kvtier; pip's words are above")
    child = subprocess.Popen([python, __file__, *sys.argv[1:]], env=os.environ | {_INSIDE: "1"})
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: child.terminate())
    return child.wait()


def is_installed(name: str) -> bool:
    try:
        importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 (a cluster has the Python that it has)
        sys.exit(f"error: kvtier needs Python 3.11 or later, and this is {sys.version.split()[0]}")
    if not is_installed("ray"):
        sys.exit("error: Ray is not installed; run this with `ray job submit`, or install kvtier's extra `ray`")
    if is_installed("kvtier") or _INSIDE in os.environ:
        run_here()
    elif "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and Path.cwd() == ROOT:
        sys.exit(run_in_shipped_environment())
    else:
        sys.exit("error: kvtier is not installed; install it, or run this with `ray job submit --working-dir .`")
