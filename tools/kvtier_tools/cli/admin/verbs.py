"""What all verbs share: the client's options, which may stand before or after the verb, confirmation, and exits."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.addresses import DEFAULT_ROUTER
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit

Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")]
_MAX_TIMEOUT_S = 86_400


def client_options(
    context: Context,
    router: Annotated[
        str | None, Option(envvar="KVTIER_ROUTER", help=f"Any router's gRPC HOST:PORT. Default: {DEFAULT_ROUTER}.")
    ] = None,
    token_file: Annotated[
        Path | None, Option(envvar="KVTIER_ADMIN_TOKEN_FILE", help="A file with the admin or the read-only token.")
    ] = None,
    token: Annotated[str | None, Option(envvar="KVTIER_ADMIN_TOKEN", help="Or that token itself.")] = None,
    data_dir: Annotated[
        Path | None, Option(envvar="KVTIER_DATA_DIR", help="Or the router's data folder, which has the token.")
    ] = None,
    tls: Annotated[bool, Option("--tls", help="Use TLS, and trust the usual authorities.")] = False,
    tls_ca: Annotated[Path | None, Option(envvar="KVTIER_TLS_CA", help="Use TLS, and trust this authority.")] = None,
    timeout_s: Annotated[float | None, Option(help="Give up a call after so long.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Watch and run a cluster."""


_CLIENT_PARAMETERS = list(inspect.signature(client_options).parameters.values())
_TOKEN_OPTIONS = {"token_file", "token", "data_dir"}


def verb(run: Callable[..., None]) -> Callable[..., None]:
    """Make a Typer command of `run`. Its first parameter, the client, is replaced by `client_options`."""

    @functools.wraps(run)
    def command(context: Context, **options: Any) -> None:
        if context.invoked_subcommand:  # a group's own verb runs only without a subcommand
            return
        own = {name: value for name, value in options.items() if name not in AdminClient.__dataclass_fields__}
        try:
            run(_client(context), **own)
        except AdminError as error:
            error.exit()
        except SetupError as error:
            AdminError(Exit.FAILED, str(error)).exit()

    parameters = [*list(inspect.signature(run).parameters.values())[1:], *_CLIENT_PARAMETERS]
    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    del command.__wrapped__
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _client(context: Any) -> AdminClient:
    """A flag wins over a variable, wherever it stands."""
    from_variables: dict[str, Any] = {}
    typed: dict[str, Any] = {}
    while context:
        for name, value in context.params.items():
            if name in AdminClient.__dataclass_fields__ and value not in (None, ""):
                source = typed if context.get_parameter_source(name).name == "COMMANDLINE" else from_variables
                source.setdefault(name, Path(value) if name in ("token_file", "data_dir", "tls_ca") else value)
        context = context.parent
    if typed.keys() & _TOKEN_OPTIONS:
        from_variables = {name: value for name, value in from_variables.items() if name not in _TOKEN_OPTIONS}
    client = AdminClient(**from_variables | typed)
    if client.timeout_s is not None and not 0 < client.timeout_s <= _MAX_TIMEOUT_S:
        raise AdminError(Exit.USAGE, f"--timeout-s must be above 0 and at most {_MAX_TIMEOUT_S}")
    return client


def confirm(question: str, *, yes: bool) -> None:
    if yes:
        return
    print(f"{one_line(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = "" if not sys.stdin or sys.stdin.closed else sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise AdminError(Exit.FAILED, "nothing was changed; confirm, or give --yes")
