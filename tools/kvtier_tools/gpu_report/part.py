"""One part's process: `python -m kvtier_tools.gpu_report.part NAME SCRATCH SECONDS`."""

import faulthandler
import os
import sys
import traceback
from pathlib import Path

from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.children import when_parent_dies
from kvtier_tools.gpu_report.journal import Journal
from kvtier_tools.gpu_report.plan import ON_CPU, ON_GPU, Plan


def run_part(name: str, scratch: Path, journal: Journal) -> None:
    """Each part imports only what it needs, for time is short and any import may fail."""
    plan = _plan(journal)
    match name:
        case "floors":
            from kvtier_tools.gpu_report.floors import measure_floors

            measure_floors(plan, scratch, journal)
        case "copy" | "connector":
            from kvtier_tools.gpu_report.copies import measure_connector, measure_engine

            (measure_engine if name == "copy" else measure_connector)(plan, journal)
        case "worker" | "disk":
            from kvtier_tools.gpu_report.serving import measure_disk_hits, measure_worker

            (measure_worker if name == "worker" else measure_disk_hits)(plan, scratch, journal)
        case "plain":
            from kvtier_tools.gpu_report.baseline import measure_plain

            measure_plain(plan, journal)
        case "doctor":
            _doctor(plan, scratch, journal)
        case "tests":
            from kvtier_tools.gpu_report.gpu_tests import run_gpu_tests

            run_gpu_tests(plan, scratch, journal)


def _plan(journal: Journal) -> Plan:
    if (on_gpu := journal.read().get("plan", {}).get("on_gpu")) is None:
        import torch

        on_gpu = torch.cuda.is_available()
        journal.record("plan", value=vars(ON_GPU if on_gpu else ON_CPU))
    return ON_GPU if on_gpu else ON_CPU


def _doctor(plan: Plan, scratch: Path, journal: Journal) -> None:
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
        run_part(name, scratch, journal)
    except Exception as error:  # whatever a driver or a library throws is a finding
        traceback.print_exc()
        kind = "" if isinstance(error, SetupError) else f"{type(error).__name__}: "
        journal.record("parts", name, "error", value=f"{kind}{one_line(error)[:500]}")
        return 1
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os._exit(main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])))  # unloading torch is slow
