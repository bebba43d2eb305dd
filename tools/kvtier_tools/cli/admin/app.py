"""The verbs of `kvtier admin`."""

import typer

from kvtier_tools.cli.admin import changes, explain, fleet, tenants, top, warm
from kvtier_tools.cli.admin.verbs import client_options, verb

admin = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, add_completion=False)
admin.callback()(client_options)
for run in (
    fleet.status, fleet.workers, top.top, explain.explain, explain.lookup, warm.warm, changes.pin, changes.unpin,
    changes.purge, changes.drain, changes.undrain, fleet.verify, tenants.cache,
):  # fmt: skip
    admin.command(cls=warm.WarmCommand if run is warm.warm else None)(verb(run))

_tenants = typer.Typer(rich_markup_mode=None)
_tenants.callback(invoke_without_command=True, help="List, add, rotate and remove tenants.")(verb(tenants.list_tenants))
_tenants.command("list")(verb(tenants.list_tenants))
for run in (tenants.add, tenants.rotate, tenants.remove):
    _tenants.command()(verb(run))
admin.add_typer(_tenants, name="tenants")
