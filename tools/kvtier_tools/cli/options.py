"""Server commands, built from their settings: each field is a flag, a `KVTIER_*` variable and a key of a YAML file."""

import difflib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import typer
from pydantic import BaseModel, ValidationError

from kvtier.config.sizes import Size
from kvtier.config.yamlfile import first_problem, read_mapping
from kvtier.core.errors import SetupError, quoted
from kvtier.core.units import format_bytes
from kvtier_router.settings import RouterSettings
from kvtier_tools.server_process import flag
from kvtier_tools.settings import UpSettings
from kvtier_workers.settings import WorkerSettings

_S = TypeVar("_S", bound=BaseModel)

# One file may serve all three commands; each takes its own keys.
_ALL_KEYS = sorted({*UpSettings.model_fields, *WorkerSettings.model_fields, *RouterSettings.model_fields})


def settings_command(kind: type[_S], run: Callable[[_S], None], trailing: str = "") -> Callable[..., None]:
    """The words after `--` are the value of the setting that `trailing` names."""

    def command(config: Path | None, words: list[str] | None = None, **flags: Any) -> None:
        if words:
            flags[trailing] = words
        run(read_settings(kind, config, {name: value for name, value in flags.items() if value is not None}))

    config = typer.Option(None, envvar="KVTIER_CONFIG", help="A YAML file of these settings. Flags and variables win.")
    parameters = [_parameter("config", Path, config)]
    if trailing:
        parameters.append(_parameter("words", list[str], typer.Argument(None, metavar=f"[-- {trailing.upper()}]")))
    for name, field in kind.model_fields.items():
        switch = field.annotation is bool
        default = format_bytes(field.default.amount) if isinstance(field.default, Size) else field.default
        option = typer.Option(
            None,
            f"{flag(name)}/{flag(f'no_{name}')}" if switch else flag(name),
            envvar=f"KVTIER_{name.upper()}",
            show_envvar=False,
            metavar=None if switch else "VALUE",
            help=f"{field.description} Default: {default}." if default else field.description,
        )
        parameters.append(_parameter(name, bool if switch else str, option))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = f"{run.__doc__}\n\nEach option is also a variable: --data-dir is KVTIER_DATA_DIR."
    return command


def _parameter(name: str, kind: type, option: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None)


def read_settings(kind: type[_S], config: Path | None, flags: dict[str, Any]) -> _S:
    from_file = _read_config(config) if config else {}
    try:
        return kind.model_validate({name: v for name, v in from_file.items() if name in kind.model_fields} | flags)
    except ValidationError as error:
        (name, *_), reason = first_problem(error)
        source = flag(str(name)) if name in flags else f"{name} in {config}"
        raise SetupError(f"{source}: {reason}") from None


def _read_config(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in read_mapping(path, "config file").items():
        name = key.replace("-", "_")
        if name not in _ALL_KEYS:
            hint = "".join(
                f"; did you mean {close}?" for close in difflib.get_close_matches(name.lower(), _ALL_KEYS, 1)
            )
            raise SetupError(f"the config file {path} has the unknown key {quoted(key)}{hint}")
        if name in values:
            raise SetupError(f"the config file {path} sets {name} twice")
        if value in ("", "~", "null"):
            raise SetupError(f"{name} in {path} has no value; give one or remove the line")
        values[name] = value
    return values
