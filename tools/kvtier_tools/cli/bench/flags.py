"""Makes a command of a benchmark: a flag for each field of its options, and `--out` and `--json`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from kvtier.core.errors import SetupError
from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench.output import AsJson, Out, publish


class Measured(NamedTuple):
    """A benchmark's result, with its chart and the way to print it."""

    name: str  # of its files
    result: dict[str, Any]
    panels: list[Panel]
    show: Callable[[dict[str, Any]], None]
    failure: str | None = None  # the command fails with this, once the result is out


def benchmark(measure: Callable[[Any], Measured]) -> Callable[..., None]:
    """`measure` takes `options`, a dataclass. It imports its benchmark itself, so that `kvtier --help` stays quick."""
    kind = measure.__annotations__["options"]

    def command(*, out: Out = None, as_json: AsJson = False, **flags: Any) -> None:
        described = (options := kind(**flags)).describe()
        name, result, panels, show, failure = measure(options)
        publish(name, {"options": described} | result, panels, show, out=out, as_json=as_json)
        if failure:
            raise SetupError(failure)

    *output, _ = inspect.signature(command).parameters.values()
    parameters = [*inspect.signature(kind).parameters.values(), *output]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__name__, command.__doc__ = measure.__name__, measure.__doc__
    return command
