"""What a TRACE argument stands for."""

from pathlib import Path

from kvtier.core.errors import SetupError, quoted
from kvtier_tools.traces.reader import read_trace
from kvtier_tools.traces.rows import Row
from kvtier_tools.traces.workloads import WORKLOADS, workload


def load_trace(source: str) -> list[Row]:
    """At least one row, in the order of arrival and starting at 0. Each has a prompt and asks for a token or more."""
    if source in WORKLOADS:
        return workload(source)
    try:
        return read_trace(Path(source))
    except OSError as error:
        raise SetupError(
            f"cannot read the trace {quoted(source)}: {error.strerror}; "
            f"give a file, or a built-in workload: {', '.join(WORKLOADS)}"
        ) from None
