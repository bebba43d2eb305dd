"""One part's process: `python -m kvtier_tools.gpu_report.part NAME SCRATCH SECONDS`."""

import faulthandler
import os
import pkgutil
import sys
import traceback
from pathlib import Path

from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.children import when_parent_dies
from kvtier_tools.gpu_report.plan import ON_CPU, ON_GPU, PARTS, Journal, ReportPlan


def _plan(journal: Journal) -> ReportPlan:
    if (on_gpu := journal.read().get("plan", {}).get("on_gpu")) is None:
        import torch

        on_gpu = torch.cuda.is_available()
        journal.record("plan", value=vars(ON_GPU if on_gpu else ON_CPU))
    return ON_GPU if on_gpu else ON_CPU


def run_doctor(plan: ReportPlan, scratch: Path, journal: Journal) -> None:
    from kvtier_tools.doctor.examination import examine
    from kvtier_workers.settings import WorkerSettings

    report = examine(WorkerSettings.model_validate({"data_dir": scratch}), plan.model, print)
    journal.record("doctor", value=report)
    if failed := [check["name"] for check in report["checks"] if check["status"] == "failed"]:
        raise SetupError(f"failed: {', '.join(failed)}")


def main(name: str, scratch: Path, seconds: float) -> int:
    when_parent_dies(lambda: os._exit(1))
    os.environ.update(HF_HUB_OFFLINE="1", GRPC_ENABLE_FORK_SUPPORT="0")
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(seconds - 2, 1))  # so that the log shows where it hung
    journal = Journal(scratch)
    try:
        (function,) = (part.function for part in PARTS if part.name == name)
        pkgutil.resolve_name(f"{__package__}.{function}")(_plan(journal), scratch, journal)
    except Exception as error:  # whatever a driver or a library throws is a finding
        traceback.print_exc()
        kind = "" if isinstance(error, SetupError) else f"{type(error).__name__}: "
        journal.record("parts", name, "error", value=f"{kind}{one_line(error)[:500]}")
        return 1
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os._exit(main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])))  # unloading torch is slow
