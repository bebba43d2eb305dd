"""One start of the tiers, in a fresh process: `python -m kvtier_tools.bench.tiers.startup_process FOLDER BLOCKS`."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError
from kvtier.runtime.children import obey_parent
from kvtier_tools.bench.memory import worker_memory_bytes
from kvtier_tools.bench.tiers.driver import TierDriver
from kvtier_tools.bench.tiers.startup import store_plan


def _start(folder: Path, blocks: int) -> dict[str, Any]:
    with TierDriver([folder], store_plan(blocks)) as driver:
        started_at = time.perf_counter()
        driver.start()
        driver.expect_on_disk(blocks)
        ready_s = time.perf_counter() - started_at
        return {"ready_s": ready_s, "memory_bytes": worker_memory_bytes(os.getpid())}


if __name__ == "__main__":
    obey_parent()
    try:
        answer = _start(Path(sys.argv[1]), int(sys.argv[2]))
    except SetupError as error:
        answer = {"error": str(error)}
    print(json.dumps(answer), flush=True)
